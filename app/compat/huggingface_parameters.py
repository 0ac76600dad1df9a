"""Conversion of Hugging Face inference `parameters`. Each behaves as in `pipeline`, or is rejected by name."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from app.errors import validate_body
from finetune.errors import InvalidInput
from finetune.schemas import Json, Schema
from finetune.schemas.inference import GenerateRequest, PredictRequest
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks import TASKS
from finetune.tasks.definitions.base import EncoderDefinition

_PIPELINE_TOP_K = 50  # transformers' default when sampling
_IGNORED_PARAMETER_VALUES = {"use_cache": (True, False), "wait_for_model": (True, False)}  # No effect on results.
# Parameters that are not configurable, with the values that match the service's behavior.
_FIXED_GENERATE_VALUES: Mapping[str, tuple[Any, ...]] = {
    **dict.fromkeys(("watermark", "decoder_input_details", "clean_up_tokenization_spaces"), (False,)),
    **dict.fromkeys(("best_of", "num_return_sequences", "typical_p"), (1,)),
    **dict.fromkeys(("frequency_penalty", "top_n_tokens"), (0,)),
}
_LONG_TEXT_MODES = {
    **dict.fromkeys((True, "longest_first"), "truncate"),
    **dict.fromkeys((False, "do_not_truncate"), "window"),
}


class _EntityFilter(Schema):
    ignore_labels: list[str]


class HuggingFaceGenerateRequest(GenerateRequest):
    """A GenerateRequest with transformers' option names. `resolve_options` applies those that are set."""

    max_tokens: int | None = Field(None, ge=1, alias="max_new_tokens")
    min_tokens: int = Field(0, ge=0, alias="min_new_tokens")
    top_k: int | None = Field(None, ge=0)
    max_length: int | None = Field(None, ge=1)
    min_length: int | None = Field(None, ge=0)
    do_sample: bool | None = None
    length_penalty: float = Field(1, ge=-10, le=10)
    early_stopping: bool | Literal["never"] = False
    details: bool = False
    return_full_text: bool = False


def _collect_options(body: Json, parameters: Json, fixed_values: Mapping[str, tuple[Any, ...]]) -> Json:
    """Check and remove the parameters in `fixed_values`. Return the others with `body`, as a request's fields."""
    options = {}
    for name, value in parameters.items():
        allowed_values = _IGNORED_PARAMETER_VALUES.get(name) or fixed_values.get(name)
        if allowed_values and value not in allowed_values:
            raise InvalidInput(
                f"{name} must be {' or '.join(map(repr, allowed_values))} for this model, or omitted.", name
            )
        if name in ("model", "input", "stream"):
            raise InvalidInput(f"{name} is not a parameter.", name)
        if not allowed_values:
            options[name] = value
    if (truncation := options.pop("truncation", None)) is not None:
        if not isinstance(truncation, bool | str) or truncation not in _LONG_TEXT_MODES or "long_text" in options:
            message = "truncation must be a boolean, longest_first or do_not_truncate, and excludes long_text."
            raise InvalidInput(message, "truncation")
        options["long_text"] = _LONG_TEXT_MODES[truncation]
    return options | body


def build_predict_request(
    body: Json, parameters: Json, definition: EncoderDefinition, spec: TaskSpec
) -> PredictRequest:
    options = _collect_options(body, parameters, definition.get_fixed_pipeline_values(spec))
    if definition.accepts_ignore_labels:
        entity_filter = validate_body(_EntityFilter, {"ignore_labels": options.pop("ignore_labels", ["O"])})
        if "O" not in entity_filter.ignore_labels:
            raise InvalidInput("ignore_labels must include 'O', since only entities are returned.", "ignore_labels")
    return validate_body(PredictRequest, options)


def build_generate_request(body: Json, parameters: Json, spec: TaskSpec | None) -> HuggingFaceGenerateRequest:
    """Build a generation request from Hugging Face `parameters`. `spec` is None for a base model."""
    options = _collect_options(body, parameters, _FIXED_GENERATE_VALUES)
    for native_name, name in (("max_tokens", "max_new_tokens"), ("min_tokens", "min_new_tokens")):
        if native_name in options and name not in options:
            options[name] = options.pop(native_name)
    defaults = spec.generation if spec else None
    if {"temperature", "top_k", "top_p"} & options.keys():
        options.setdefault("do_sample", options.get("temperature") != 0)
    if options.get("do_sample") is False:
        options["temperature"] = 0
    request = validate_body(HuggingFaceGenerateRequest, options)
    if request.do_sample:
        if options.get("num_beams", defaults.num_beams if defaults else 1) != 1:
            raise InvalidInput("do_sample requires num_beams=1, since beam search does not sample.", "do_sample")
        if request.top_k is None and defaults is None:
            request.top_k = _PIPELINE_TOP_K
    if request.details and len(request.items) > 1:
        raise InvalidInput(f"details requires a single input, but inputs has {len(request.items)}.", "details")
    is_causal = spec is None or TASKS[spec.task].architecture == "decoder"
    if request.return_full_text and not (is_causal and all(isinstance(item, str) for item in request.items)):
        raise InvalidInput(
            "return_full_text applies only to string inputs of a text generation model.", "return_full_text"
        )
    return request
