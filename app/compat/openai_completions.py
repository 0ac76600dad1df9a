"""OpenAI's Completions and Chat Completions APIs. A non-generative model returns its prediction as the text."""

import asyncio
import secrets
from abc import abstractmethod
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, model_validator

from app.compat.flags import get_flags
from app.dependencies import AppStateDep
from app.errors import validate_body
from app.scopes import INFERENCE_SCOPE
from app.streaming import EventCallback, respond_with_events, respond_with_json
from finetune.engine.sequence import find_stop_string
from finetune.errors import InvalidInput
from finetune.response_types import format_prediction
from finetune.schemas import Json, Schema
from finetune.schemas.inference import (
    MAX_REQUEST_BYTES,
    MAX_REQUEST_ITEMS,
    GenerateRequest,
    InputText,
    PredictRequest,
    SamplingParams,
    count_text_bytes,
)
from finetune.serving.service import InferenceService
from finetune.store.tables import get_unix_time

router = APIRouter(prefix="/v1", tags=["openai"])
# Unsupported fields, with the values that are accepted because they have no effect. Falsy values always are.
_UNSUPPORTED_FIELDS = {
    **dict.fromkeys(("logprobs", "top_logprobs", "logit_bias", "presence_penalty", "frequency_penalty"), ()),
    **dict.fromkeys(("suffix", "tools", "functions", "store"), ()),
    "best_of": (1,),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
}
_IGNORED_FIELDS = {"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier", "parallel_tool_calls"}
# The sampling values that a non-generative model accepts: client defaults, and those that mean greedy decoding.
_NEUTRAL_SAMPLING_VALUES = {
    **dict.fromkeys(("temperature", "top_p"), (0, 1)),
    **dict.fromkeys(("top_k", "num_beams", "repetition_penalty"), (1,)),
    **dict.fromkeys(("min_tokens", "no_repeat_ngram_size"), (0,)),
}


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _CompletionRequest(BaseModel, extra="allow"):
    """The fields common to both APIs. Extra fields are passed on as native request options."""

    object_type: ClassVar[str]
    chunk_object_type: ClassVar[str]
    model: str = Field(min_length=1, max_length=512)
    n: int | None = Field(None, ge=1, le=128)
    seed: int | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @model_validator(mode="after")
    def _reject_unsupported_fields(self) -> Self:
        extra = self.model_extra or {}
        for name, accepted_values in _UNSUPPORTED_FIELDS.items():
            value = extra.get(name)
            if value and value not in accepted_values:
                raise ValueError(f"{name} is not supported")
        if type(extra.get("logprobs")) is int:  # 0 is falsy, but requests the sampled tokens' log-probabilities.
            raise ValueError("logprobs is not supported")
        if "input" in extra:
            raise ValueError("input is not supported")
        max_tokens = extra.get("max_tokens")
        if max_tokens is not None and extra.get("max_completion_tokens") not in (None, max_tokens):
            raise ValueError("max_tokens and max_completion_tokens differ")
        if len(self.get_inputs()) * (self.n or 1) > MAX_REQUEST_ITEMS:
            raise ValueError(f"n times the number of prompts exceeds the limit of {MAX_REQUEST_ITEMS:,} choices")
        return self

    def get_native_options(self) -> Json:
        """Return the extra fields that apply to the native request, under their native names."""
        return {
            "max_tokens" if name == "max_completion_tokens" else name: value
            for name, value in (self.model_extra or {}).items()
            if value is not None and name not in _UNSUPPORTED_FIELDS and name not in _IGNORED_FIELDS
        }

    @abstractmethod
    def get_inputs(self) -> list[Any]:
        """Return the `input` list of the native request."""

    @abstractmethod
    def build_choice_content(self, input_index: int, text: str, is_delta: bool, is_first: bool) -> Json:
        """Return the fields of a choice that carry `text`. `is_first` is false after a choice's first chunk."""


class TextCompletionRequest(_CompletionRequest):
    object_type = "text_completion"
    chunk_object_type = "text_completion"
    prompt: InputText | Annotated[list[InputText], Field(min_length=1)]
    echo: bool | None = None

    def get_inputs(self) -> list[Any]:
        return self.prompt if isinstance(self.prompt, list) else [self.prompt]

    def build_choice_content(self, input_index: int, text: str, is_delta: bool, is_first: bool) -> Json:
        return {"text": self.get_inputs()[input_index] + text if self.echo and is_first else text}


class _TextPart(Schema):
    type: Literal["text"]
    text: InputText


class _Message(BaseModel, extra="allow"):
    role: str
    content: InputText | list[_TextPart]

    @model_validator(mode="after")
    def _reject_extra_fields(self) -> Self:
        if names := [name for name, value in (self.model_extra or {}).items() if value]:
            raise ValueError(f"{names[0]} is not supported")
        return self

    def get_text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)


class ChatCompletionRequest(_CompletionRequest):
    object_type = "chat.completion"
    chunk_object_type = "chat.completion.chunk"
    messages: list[_Message]

    def get_inputs(self) -> list[Any]:
        return [{"messages": [{"role": message.role, "content": message.get_text()} for message in self.messages]}]

    def build_choice_content(self, input_index: int, text: str, is_delta: bool, is_first: bool) -> Json:
        message = {"role": "assistant", "content": text} if is_first else {"content": text}
        return {"delta" if is_delta else "message": message}


async def _predict_as_text(inference: InferenceService, options: Json, body: Json, route: str) -> Json:
    """Return a non-generative model's predictions as a generation response. max_tokens does not truncate them."""
    sampling_options = {name: value for name, value in options.items() if name in SamplingParams.model_fields}
    for name, value in sampling_options.items():
        if name in _NEUTRAL_SAMPLING_VALUES and value not in _NEUTRAL_SAMPLING_VALUES[name]:
            raise InvalidInput(f"{name} does not apply to {body['model']}, which generates no text.", name)
    stop_strings = validate_body(SamplingParams, sampling_options).stop
    predict_options = {name: value for name, value in options.items() if name not in sampling_options}
    request = validate_body(PredictRequest, predict_options | body | {"top_k": 1 if route == "classify" else None})
    response = await inference.predict_batch(request, route)
    entries = []
    for entry in response["data"]:
        text = format_prediction(entry)
        stop_index = find_stop_string(text, stop_strings)
        entries.append(entry | {"text": text[:stop_index], "finish_reason": "stop"})
    return response | {"data": entries}


def _sum_usage(responses: list[Json]) -> Json:
    """Return the usage of n responses to the same inputs, counting the prompt tokens once."""
    prompt_tokens = responses[0]["usage"]["prompt_tokens"]
    completion_tokens = sum(response["usage"]["completion_tokens"] for response in responses)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


async def _run_completion(
    inference: InferenceService, request: _CompletionRequest, send_chunk: EventCallback | None = None
) -> list[Json]:
    """Return a list that contains the completion object.

    With `send_chunk`, stream the text deltas to it instead, and return the final chunks.
    """
    sample_count = request.n or 1
    if sample_count > inference.max_requests:  # Each sample is one engine request, so a retry could never succeed.
        raise InvalidInput(
            f"n={sample_count} exceeds the limit of {inference.max_requests} (FINETUNE_MAX_REQUESTS).", "n"
        )
    inputs = request.get_inputs()
    if sample_count > 1 and sample_count * count_text_bytes(inputs) > MAX_REQUEST_BYTES:
        raise InvalidInput(
            f"n={sample_count} times the input size exceeds the limit of {MAX_REQUEST_BYTES:,} bytes. Lower n.", "n"
        )
    model, route = await inference.resolve_route(request.model)
    body = {"model": model, "input": inputs}
    started_choices: set[int] = set()
    common_fields = {
        "id": f"cmpl-{secrets.token_hex(12)}",
        "object": request.chunk_object_type if send_chunk else request.object_type,
        "created": get_unix_time(),
        "model": model,
        "usage": None,
    }

    def build_choice(input_index: int, sample_index: int, text: str, finish_reason: str | None) -> Json:
        index = input_index * sample_count + sample_index
        content = request.build_choice_content(
            input_index, text, is_delta=send_chunk is not None, is_first=index not in started_choices
        )
        started_choices.add(index)
        return {"index": index, **content, "finish_reason": finish_reason, "logprobs": None}

    async def generate_sample(sample_index: int) -> Json:
        seed = None if request.seed is None else (request.seed + sample_index) % 2**63
        generate_request = validate_body(GenerateRequest, request.get_native_options() | body | {"seed": seed})
        if send_chunk is None:
            return await inference.generate_text(generate_request, route)

        def on_delta(delta: Json) -> None:
            choices = [build_choice(entry["index"], sample_index, entry["text"], None) for entry in delta["data"]]
            send_chunk(common_fields | {"choices": choices})

        response = await inference.generate_text(generate_request, route, on_delta)
        return response | {"data": [entry | {"text": ""} for entry in response["data"]]}

    if route in ("classify", "extract"):
        responses = [await _predict_as_text(inference, request.get_native_options(), body, route)] * sample_count
    else:
        responses = await asyncio.gather(*map(generate_sample, range(sample_count)))
    choices = []
    for input_index in range(len(inputs)):
        for sample_index, response in enumerate(responses):
            entry = response["data"][input_index]
            choice = build_choice(input_index, sample_index, entry["text"], entry["finish_reason"])
            choices.append(choice | get_flags(entry))
    usage = _sum_usage(responses)
    if send_chunk is None:
        return [common_fields | {"choices": choices, "usage": usage}]
    chunks = [common_fields | {"choices": [choice]} for choice in choices]
    if request.stream_options and request.stream_options.include_usage:
        chunks.append(common_fields | {"choices": [], "usage": usage})
    return chunks


async def generate_completion(inference: InferenceService, request: _CompletionRequest) -> Json:
    """Return the completion object for `request`, without streaming."""
    return (await _run_completion(inference, request))[0]


async def _respond_with_completion(
    inference: InferenceService, http_request: Request, request: _CompletionRequest
) -> Response:
    if request.stream:
        return await respond_with_events(http_request, partial(_run_completion, inference, request))
    return await respond_with_json(http_request, generate_completion(inference, request))


@router.post("/completions", openapi_extra=INFERENCE_SCOPE)
async def create_completion(state: AppStateDep, http_request: Request, request: TextCompletionRequest) -> Response:
    return await _respond_with_completion(state.inference, http_request, request)


@router.post("/chat/completions", openapi_extra=INFERENCE_SCOPE)
async def create_chat_completion(state: AppStateDep, http_request: Request, request: ChatCompletionRequest) -> Response:
    return await _respond_with_completion(state.inference, http_request, request)
