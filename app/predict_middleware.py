"""Serves valid prediction requests without FastAPI's router, which takes a third of a short request's time."""

import json
from contextlib import suppress

from fastapi import Request
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.errors import handle_exception
from app.routes import inference
from finetune.errors import FinetuneError
from finetune.schemas.inference import PredictRequest


def _has_sized_json_body(scope: Scope) -> bool:
    """`AuthMiddleware` has already checked a declared length, so reading such a body cannot exceed the limit."""
    headers = dict(scope["headers"])
    is_sized = b"content-length" in headers and b"transfer-encoding" not in headers
    return is_sized and headers.get(b"content-type") == b"application/json"


def _parse_request(message: Message) -> PredictRequest | None:
    if not message.get("more_body"):
        with suppress(ValueError, RecursionError):
            return PredictRequest.model_validate(json.loads(message.get("body", b"")))
    return None


class PredictMiddleware:
    """Calls the route's own function. Any request that it cannot parse goes on to FastAPI, which reports the error."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._routes = {
            ("POST", route.path): route
            for route in inference.router.routes
            if isinstance(route, APIRoute) and route.endpoint in (inference.classify, inference.extract)
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self._routes.get((scope.get("method", ""), scope.get("path", "")))
        if route is None or not _has_sized_json_body(scope):
            return await self._app(scope, receive, send)
        unread_messages = [await receive()]
        request = _parse_request(unread_messages[0])
        if request is None:

            async def receive_from_start() -> Message:
                return unread_messages.pop() if unread_messages else await receive()

            return await self._app(scope, receive_from_start, send)
        scope["route"] = route  # for the log and the metrics
        http_request = Request(scope, receive)
        try:
            response = await route.endpoint(http_request, request)
        except FinetuneError as error:
            response = await handle_exception(http_request, error)
        await response(scope, receive, send)
