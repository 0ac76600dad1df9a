"""JSON logging, request ids and request latency metrics."""

import json
import logging
import random
import re
import time
from contextvars import ContextVar
from functools import cache

from prometheus_client import Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.errors import build_internal_error_response

logger = logging.getLogger("finetune.requests")
_request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_REQUEST_LATENCY = Histogram(
    "finetune_request_seconds", "Latency of requests.", ["route", "status"], buckets=_LATENCY_BUCKETS
)
_STANDARD_RECORD_FIELDS = {*vars(logging.makeLogRecord({})), "color_message"}
_UNLOGGED_ROUTES = {"/health", "/ready", "/metrics"}
_POLLED_ROUTE_PATTERN = re.compile(r"GET /v1/fine_tuning/jobs/\{\w+\}(/events)?")  # Clients poll these.
# The X-Request-Id values that are reused. API keys start with ft-, and must never be logged.
_REQUEST_ID_PATTERN = re.compile(rb"(?!ft-)[\w.-]{1,64}")
_encode_json = json.JSONEncoder(default=str).encode
_get_latency_histogram = cache(_REQUEST_LATENCY.labels)


def _generate_request_id() -> str:
    return f"req_{random.getrandbits(96):024x}"  # it is no secret, so it needs no system call


class _JsonFormatter(logging.Formatter):
    """Formats each record as one line of JSON, including its `extra` fields and the current request id."""

    def format(self, record: logging.LogRecord) -> str:
        fields = {"time": round(record.created, 3), "level": record.levelname.lower(), "message": record.getMessage()}
        fields |= {name: value for name, value in vars(record).items() if name not in _STANDARD_RECORD_FIELDS}
        if request_id := _request_id.get():
            fields["request_id"] = request_id
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return _encode_json(fields)


def configure_json_logging(level: str) -> None:
    # The formatter does not use these fields, and the logging HOWTO lists them as the cost to avoid.
    logging._srcfile = None
    logging.logThreads = False
    logging.logProcesses = False
    logging.logMultiprocessing = False
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in ("finetune", "app", "uvicorn"):  # Other loggers, such as httpx, would log full URLs.
        logging.getLogger(name).setLevel(level.upper())


class RequestLogMiddleware:
    """ASGI middleware that assigns a request id, records latency and logs each request.

    Only the route template is logged, because the path, query, headers and body may contain an API key.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        client_id = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
        request_id = client_id.decode() if _REQUEST_ID_PATTERN.fullmatch(client_id) else _generate_request_id()
        _request_id.set(request_id)
        status = 0  # Stays 0 until the response starts.
        start_time = time.perf_counter()

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                extra_headers = [(b"x-request-id", request_id.encode()), (b"x-content-type-options", b"nosniff")]
                message["headers"] = [*message.get("headers", ()), *extra_headers]
            await send(message)

        try:
            await self._app(scope, receive, send_with_headers)
        except Exception as error:
            logger.exception("Request failed")
            if not status:
                await build_internal_error_response(error)(scope, receive, send_with_headers)
        route = getattr(scope.get("route"), "path", "other")
        elapsed_seconds = time.perf_counter() - start_time
        _get_latency_histogram(route, status).observe(elapsed_seconds)
        is_poll = status == 200 and _POLLED_ROUTE_PATTERN.fullmatch(f"{scope['method']} {route}")
        if route not in _UNLOGGED_ROUTES and not is_poll:
            elapsed_ms = round(elapsed_seconds * 1000, 1)
            logger.info(
                "Request completed",
                extra={"method": scope["method"], "route": route, "status": status, "ms": elapsed_ms},
            )
