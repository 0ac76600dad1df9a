"""The route for Hugging Face's InferenceClient, which posts to one URL per model without specifying a task."""

import asyncio
from itertools import count
from typing import Any

from fastapi import APIRouter, Request, Response

from app.compat.flags import get_flags
from app.compat.huggingface_parameters import HuggingFaceGenerateRequest, build_generate_request, build_predict_request
from app.dependencies import AppStateDep
from app.scopes import INFERENCE_SCOPE
from app.streaming import EventCallback, respond_with_events, respond_with_json
from finetune.errors import InvalidInput
from finetune.registry.versions import Registry
from finetune.schemas import Json, Schema
from finetune.schemas.task_spec import TaskSpec
from finetune.serving.service import InferenceService
from finetune.tasks import TASKS
from finetune.tasks.definitions.base import EncoderDefinition

router = APIRouter(tags=["huggingface"])


class HuggingFaceRequest(Schema):
    inputs: Any
    parameters: Json | None = None
    options: Json | None = None  # Older clients send use_cache and wait_for_model here.
    stream: bool | None = None

    def flatten_parameters(self) -> Json:
        """Merge `options`, `parameters` and its `generate_parameters`, without the nulls."""
        parameters = (self.options or {}) | (self.parameters or {})
        generate_parameters = parameters.pop("generate_parameters", None) or {}
        if not isinstance(generate_parameters, dict):
            raise InvalidInput("generate_parameters must be an object.", "generate_parameters")
        return {
            name: value
            for values in (parameters, generate_parameters)
            for name, value in values.items()
            if value is not None
        }


async def _find_spec(registry: Registry, model_id: str) -> TaskSpec | None:
    """Return the task spec of a version, or None for a base model."""
    version = registry.get_cached_version(model_id) or await asyncio.to_thread(registry.find_version, model_id)
    return registry.get_manifest(version).spec if version else None


async def _run_prediction(inference: InferenceService, body: Json, route: str, parameters: Json, spec: TaskSpec) -> Any:
    definition = TASKS[spec.task]
    assert isinstance(definition, EncoderDefinition)
    request = build_predict_request(body, parameters, definition, spec)
    response = await inference.predict_batch(request, route)
    parameters = parameters | {"min_score": request.min_score}
    results = [
        definition.format_pipeline_output(spec, entry, get_flags(entry), parameters) for entry in response["data"]
    ]
    return results if route == "classify" or isinstance(request.input, list) else results[0]


def _convert_generations(request: HuggingFaceGenerateRequest, route: str, response: Json) -> list[Json]:
    """Convert a native generation response to Hugging Face's format, with one result per input."""
    results = []
    for item, entry in zip(request.items, response["data"], strict=True):
        text = f"{item}{entry['text']}" if request.return_full_text else entry["text"]
        result: Json = {"generated_text": text, "summary_text" if route == "summarize" else "translation_text": text}
        if request.details:
            result["details"] = {
                "finish_reason": "length" if entry["finish_reason"] == "length" else "eos_token",
                "seed": request.seed,
                "generated_tokens": response["usage"]["completion_tokens"],
                "prefill": [],
                "tokens": [],
            }
        results.append(result | get_flags(entry))
    return results


@router.post("/hf/{model:path}", openapi_extra=INFERENCE_SCOPE)
async def call_model(state: AppStateDep, http_request: Request, model: str, request: HuggingFaceRequest) -> Response:
    inference = state.inference
    parameters = request.flatten_parameters()
    model, route = await inference.resolve_route(model)
    body = {"model": model, "input": request.inputs}
    spec = await _find_spec(state.registry, model)
    if route in ("classify", "extract"):
        if spec is None:
            raise InvalidInput(f"{model} is a base model and has no labels. Fine-tune it first.", "model")
        if request.stream:
            raise InvalidInput(f"stream does not apply to {model}, which generates no text.", "stream")
        return await respond_with_json(http_request, _run_prediction(inference, body, route, parameters, spec))
    generate_request = build_generate_request(body, parameters, spec)
    event_indexes = count(1)

    async def generate_results(on_delta: EventCallback | None = None) -> list[Json]:
        response = await inference.generate_text(generate_request, route, on_delta)
        return _convert_generations(generate_request, route, response)

    def build_event(text: str) -> Json:
        # A delta ends on a character boundary and can span several tokens, so it has no token id.
        token = {"id": None, "text": text, "logprob": None, "special": not text}
        return {"index": next(event_indexes), "token": token}

    async def produce_events(send_event: EventCallback) -> list[Json]:
        result, *_ = await generate_results(lambda delta: send_event(build_event(delta["data"][0]["text"])))
        return [build_event("") | {"generated_text": result["generated_text"], "details": result.get("details")}]

    if not request.stream:
        return await respond_with_json(http_request, generate_results())
    if len(generate_request.items) > 1:
        raise InvalidInput(f"stream requires a single input, but inputs has {len(generate_request.items)}.", "inputs")
    return await respond_with_events(http_request, produce_events, terminator=b"")
