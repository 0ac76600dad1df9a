"""Exception handlers, which return errors in OpenAI's format, or in Hugging Face's under /hf/."""

import json
import re
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException

from finetune.errors import DiskFull, FinetuneError, InvalidInput, is_disk_full

INTERNAL_ERROR_MESSAGE = "An internal error occurred. See the service log for details."
_ERROR_TYPES_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 409: {"x-should-retry": "false"}, 429: {"Retry-After": "1"}}
# Matches the union member names that pydantic inserts into an error's `loc`.
_UNION_MEMBER_PATTERN = re.compile(r"(constrained-)?(str|int|bool|float)|.*\[.*")


def build_error_body(status: int, message: str, code: str | None = None, param: str | None = None) -> dict[str, Any]:
    error_type = _ERROR_TYPES_BY_STATUS.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": error_type, "param": param, "code": code}}


def build_error_response(status: int, message: str, code: str | None = None, param: str | None = None) -> Response:
    body = build_error_body(status, message, code, param)
    return Response(json.dumps(body), status, _HEADERS_BY_STATUS.get(status), "application/json")


def _convert_validation_errors(errors: list[Mapping[str, Any]]) -> InvalidInput:
    """Convert the most specific of pydantic's `errors` to an InvalidInput."""
    # A union reports one error per member. The relevant one is from the member whose type matched.
    error = max(errors, key=lambda candidate: (not candidate["type"].endswith("_type"), len(candidate["loc"])))
    if error["type"] == "json_invalid":
        return InvalidInput(f"The body is not valid JSON: {error['ctx']['error']}, at character {error['loc'][-1]}.")
    if isinstance(error.get("input"), bytes):
        return InvalidInput("Send the body as JSON, with the header Content-Type: application/json.")
    param = ".".join(str(part)[:100] for part in error["loc"][1:] if not _UNION_MEMBER_PATTERN.fullmatch(str(part)))
    cause = "There is no such field" if error["type"] == "extra_forbidden" else error["msg"]
    return InvalidInput(f"{param or 'The body'}: {cause.removeprefix('Value error, ')}.", param or None)


def validate_body[Model: BaseModel](schema: type[Model], values: object) -> Model:
    """Validate `values` against `schema`, and raise InvalidInput with the message that a route would return."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        errors = error.errors()
        raise _convert_validation_errors([{**detail, "loc": ("body", *detail["loc"])} for detail in errors]) from None


async def handle_exception(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = _convert_validation_errors([*error.errors()])
    if isinstance(error, FinetuneError) and request.scope["path"].startswith("/hf/"):
        body = {"error": str(error), "error_type": "overloaded" if error.status == 429 else "validation"}
        return Response(json.dumps(body), error.status, _HEADERS_BY_STATUS.get(error.status), "application/json")
    if isinstance(error, FinetuneError):
        return build_error_response(error.status, str(error), error.code, error.param)
    if is_disk_full(error.__cause__):  # FastAPI reports any exception while reading a body as a client error.
        return build_internal_error_response(DiskFull())
    assert isinstance(error, HTTPException)
    response = build_error_response(error.status_code, error.detail)
    response.headers.update(error.headers or {})
    return response


def build_internal_error_response(error: Exception) -> Response:
    if is_disk_full(error):
        return build_error_response(DiskFull.status, str(DiskFull()), DiskFull.code)
    if isinstance(error, OperationalError):
        return build_error_response(503, "The database is unavailable. Try again shortly.", "no_database")
    return build_error_response(500, INTERNAL_ERROR_MESSAGE, "internal_error")


def add_exception_handlers(app: FastAPI) -> None:
    for exception_class in (FinetuneError, RequestValidationError, HTTPException):
        app.add_exception_handler(exception_class, handle_exception)
