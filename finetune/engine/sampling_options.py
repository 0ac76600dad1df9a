"""A request's decoding options, merged over its model's defaults."""

from finetune.errors import InvalidInput
from finetune.schemas.inference import SamplingParams
from finetune.schemas.task_spec import GenerationSettings, TaskSpec

_TRANSFORMERS_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}


class SamplingOptions(GenerationSettings):
    """The complete options of one sequence group. Its lengths are in new tokens."""

    max_new_tokens: int
    seed: int | None = None
    stop: str | list[str] | None = None


_REQUEST_FIELDS = {*_TRANSFORMERS_NAMES, *SamplingOptions.model_fields}


def resolve_options(
    spec: TaskSpec, request: SamplingParams, prompt_length: int, position_limit: int
) -> SamplingOptions:
    """Override the model's defaults with the fields that `request` sets, which may be any of `SearchOptions`."""
    overrides = {
        _TRANSFORMERS_NAMES.get(name, name): value
        for name in request.model_fields_set & _REQUEST_FIELDS
        if (value := getattr(request, name)) is not None
    }
    defaults = dict(spec.generation or GenerationSettings())
    for values in (overrides, defaults):
        for bound in ("min", "max"):
            if values.get(f"{bound}_new_tokens") is None and values.get(f"{bound}_length") is not None:
                values[f"{bound}_new_tokens"] = max(values[f"{bound}_length"] - prompt_length, 0)
    if "temperature" in overrides:
        overrides.setdefault("do_sample", True)
    options = defaults | overrides

    is_sampling = options["do_sample"] and options["temperature"] > 0 and options["top_p"] > 0
    # Beam search does not sample, so whichever of the two the request sets replaces the default.
    options["do_sample"] = is_sampling and overrides.get("num_beams", 1) == 1
    if options["do_sample"]:
        options["num_beams"] = 1

    if options["max_new_tokens"] == 0:
        message = f"The prompt's {prompt_length} tokens reach max_length, which is {options['max_length']}."
        raise InvalidInput(f"{message} Shorten the input, or set max_tokens.", "input")
    required = overrides.get("max_new_tokens") or overrides.get("min_new_tokens") or 1
    if prompt_length + required > position_limit:
        message = f"The prompt's {prompt_length} tokens and {required} new ones exceed this model's limit"
        raise InvalidInput(f"{message} of {position_limit}. Shorten the input, or lower max_tokens.", "input")
    max_new_tokens = max(options["max_new_tokens"] or spec.max_tokens, required)
    return SamplingOptions(**options | {"max_new_tokens": min(max_new_tokens, position_limit - prompt_length)})
