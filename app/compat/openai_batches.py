"""OpenAI's Batch API, for both OpenAI-compatible and native endpoints."""

import asyncio
import logging
import random
from contextlib import suppress
from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from app.compat.openai_completions import ChatCompletionRequest, TextCompletionRequest, generate_completion
from app.dependencies import AppStateDep
from app.errors import INTERNAL_ERROR_MESSAGE, build_error_body, validate_body
from app.routes.pagination import Page, PaginationQuery
from finetune.errors import Busy, FinetuneError, InvalidInput
from finetune.schemas import Json, Schema
from finetune.schemas.inference import GenerateRequest, PredictRequest
from finetune.schemas.jobs import Metadata, ShortText
from finetune.serving.batch_runner import cancel_batch, create_batch
from finetune.serving.service import InferenceService
from finetune.store.database import get_row
from finetune.store.tables import Batch

logger = logging.getLogger(__name__)
router = APIRouter(prefix="/v1/batches", tags=["openai"])
_MAX_BACKOFF_SECONDS = 16
Endpoint = Literal[
    "/v1/chat/completions", "/v1/completions", "/v1/classify", "/v1/extract", "/v1/generate", "/v1/summarize"
]


class BatchRequest(Schema):
    input_file_id: ShortText
    endpoint: Endpoint
    completion_window: Literal["24h"] = Field("24h", description="Not enforced: a batch runs to completion.")
    metadata: Metadata | None = None


class BatchView(BaseModel):
    model_config = ConfigDict(extra="allow")  # The extra fields are the timestamps of status changes.

    id: str
    object: Literal["batch"] = "batch"
    created_at: int
    endpoint: str
    input_file_id: str
    completion_window: str = "24h"
    status: Literal["validating", "failed", "in_progress", "completed", "cancelling", "cancelled"]
    request_counts: dict[str, int] = {"total": 0, "completed": 0, "failed": 0}
    output_file_id: str | None = None
    error_file_id: str | None = None
    errors: Json | None = None
    metadata: dict[str, str] | None = None


def _build_batch_view(batch: Batch) -> BatchView:
    return BatchView(
        **{name: getattr(batch, name) for name in ("id", "created_at", "endpoint", "input_file_id", "status")},
        **batch.details,
    )


async def _call_endpoint(inference: InferenceService, endpoint: str, body: Json) -> Json:
    route = endpoint.removeprefix("/v1/")
    if body.get("stream"):
        raise InvalidInput("stream does not apply to a request in a batch.", "stream")
    if route in ("classify", "extract"):
        return await inference.predict_batch(validate_body(PredictRequest, body), route)
    if route in ("generate", "summarize"):
        return await inference.generate_text(validate_body(GenerateRequest, body), route)
    request = validate_body(TextCompletionRequest if route == "completions" else ChatCompletionRequest, body)
    return await generate_completion(inference, request)


async def run_batch_request(inference: InferenceService, endpoint: str, body: Json) -> tuple[int, Json]:
    """Return the status code and response body of one batch request, retrying while the service is busy."""
    backoff_seconds = 1
    try:
        while True:
            with suppress(Busy):
                return 200, await _call_endpoint(inference, endpoint, body)
            # Jitter keeps concurrent requests from retrying at the same time and overloading the service again.
            await asyncio.sleep(random.uniform(0, backoff_seconds))
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
    except FinetuneError as error:
        return error.status, build_error_body(error.status, str(error), error.code, error.param)
    except Exception:  # One failing request must not block the rest of the batch.
        logger.exception("Batch request failed")
        return 500, build_error_body(500, INTERNAL_ERROR_MESSAGE, "internal_error")


@router.post("")
def submit_batch(state: AppStateDep, request: BatchRequest) -> BatchView:
    batch = create_batch(state.storage, request.input_file_id, request.endpoint, request.metadata)
    state.batch_runner.wake()
    return _build_batch_view(batch)


@router.get("")
def list_batches(state: AppStateDep, pagination: PaginationQuery) -> Page[BatchView]:
    with state.storage.open_session() as session:
        return pagination.fetch_page(session, Batch, _build_batch_view)


@router.get("/{batch_id}")
def get_batch(state: AppStateDep, batch_id: str) -> BatchView:
    with state.storage.open_session() as session:
        return _build_batch_view(get_row(session, Batch, batch_id))


@router.post("/{batch_id}/cancel")
def request_batch_cancellation(state: AppStateDep, batch_id: str) -> BatchView:
    batch = cancel_batch(state.storage, batch_id)
    state.batch_runner.wake()
    return _build_batch_view(batch)
