"""The native inference routes."""

from fastapi import APIRouter, Request, Response

from app.scopes import INFERENCE_SCOPE
from app.streaming import EventCallback, respond_with_events, respond_with_json
from finetune.schemas import Json
from finetune.schemas.inference import (
    ClassificationResult,
    GenerateRequest,
    GenerationResult,
    InferenceResponse,
    MultilabelResult,
    PredictRequest,
    QuestionAnsweringResult,
    RegressionResult,
    TokenClassificationResult,
)
from finetune.serving.service import InferenceService

router = APIRouter(prefix="/v1", tags=["inference"])


def _get_inference(http_request: Request) -> InferenceService:
    """Bypass `AppStateDep`, since resolving a dependency costs more than parsing a short request."""
    return http_request.app.state.components.inference


async def _respond_with_generation(
    inference: InferenceService, http_request: Request, request: GenerateRequest, route: str
) -> Response:
    async def produce_events(send_event: EventCallback) -> list[Json]:
        response = await inference.generate_text(request, route, send_event)
        # The deltas have already carried the text, so the final event omits it.
        entries = [entry | {"index": index, "text": ""} for index, entry in enumerate(response["data"])]
        return [response | {"data": entries}]

    if request.stream:
        return await respond_with_events(http_request, produce_events)
    return await respond_with_json(http_request, inference.generate_text(request, route))


@router.post(
    "/classify",
    response_model=InferenceResponse[ClassificationResult | MultilabelResult | RegressionResult],
    openapi_extra=INFERENCE_SCOPE,
)
async def classify(http_request: Request, request: PredictRequest) -> Response:
    return await respond_with_json(http_request, _get_inference(http_request).predict_batch(request, "classify"))


@router.post(
    "/extract",
    response_model=InferenceResponse[TokenClassificationResult | QuestionAnsweringResult],
    openapi_extra=INFERENCE_SCOPE,
)
async def extract(http_request: Request, request: PredictRequest) -> Response:
    return await respond_with_json(http_request, _get_inference(http_request).predict_batch(request, "extract"))


@router.post("/generate", response_model=InferenceResponse[GenerationResult], openapi_extra=INFERENCE_SCOPE)
async def generate(http_request: Request, request: GenerateRequest) -> Response:
    return await _respond_with_generation(_get_inference(http_request), http_request, request, "generate")


@router.post("/summarize", response_model=InferenceResponse[GenerationResult], openapi_extra=INFERENCE_SCOPE)
async def summarize(http_request: Request, request: GenerateRequest) -> Response:
    return await _respond_with_generation(_get_inference(http_request), http_request, request, "summarize")
