"""Conversion between a checkpoint's generation_config.json and `GenerationSettings`."""

import json
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from transformers import GenerationConfig

from finetune.errors import InvalidInput
from finetune.models.base import Backbone, EncoderDecoder
from finetune.schemas import Json
from finetune.schemas.task_spec import GenerationSettings, TaskSpec

GENERATION_CONFIG_FILE = "generation_config.json"
# These fields are read elsewhere, or affect only the speed and the return type of `generate`.
_IGNORED_FIELDS = set(
    """bos_token_id eos_token_id pad_token_id transformers_version use_cache cache_implementation cache_config
    max_cache_len compile_config disable_compile low_memory prefill_chunk_size output_attentions output_hidden_states
    output_scores output_logits return_dict_in_generate remove_invalid_values""".split()
)
_TRANSFORMERS_DEFAULTS = GenerationConfig._get_default_generation_params()
_SAMPLING_FIELDS = {"temperature", "top_k", "top_p"}
_BEAM_FIELDS = {"length_penalty", "early_stopping"}
_TOKEN_IDS: TypeAdapter[int | list[int]] = TypeAdapter(int | list[int])


def read_generation_values(directory: Path) -> Json:
    """Read the non-null generation fields. Like transformers, fall back to config.json if their file is missing."""
    path = directory / GENERATION_CONFIG_FILE
    if not path.exists():
        path = directory / "config.json"
    try:
        values = dict(json.loads(path.read_bytes())) if path.exists() else {}
        end_tokens = _TOKEN_IDS.validate_python([] if values.get("eos_token_id") is None else values["eos_token_id"])
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidInput(f"The checkpoint's {path.name} is not valid: {str(error)[:200]}", "model") from error
    values["eos_token_id"] = end_tokens if isinstance(end_tokens, list) else [end_tokens]
    fields = [name for name in vars(GenerationConfig()) if not name.startswith("_")]
    return {name: values[name] for name in fields if values.get(name) is not None}


def parse_generation_settings(values: Json, has_encoder: bool) -> GenerationSettings:
    """Return the settings that `generate` would use. Raise `InvalidInput` for an unsupported field."""
    supported_values = {name: value for name, value in values.items() if name in GenerationSettings.model_fields}
    for name in values.keys() - supported_values.keys() - _IGNORED_FIELDS:
        if values[name] and values[name] != _TRANSFORMERS_DEFAULTS.get(name):
            raise InvalidInput(f"The checkpoint's generation config sets {name}, which is not supported.", "source")
    supported_values.setdefault("top_k", _TRANSFORMERS_DEFAULTS["top_k"])
    start_token = values.get("decoder_start_token_id", values.get("bos_token_id"))
    try:
        settings = GenerationSettings(
            **supported_values | {"decoder_start_token_id": start_token if has_encoder else None}
        )
    except ValidationError as error:
        first_error = error.errors()[0]
        message = f"The checkpoint's generation config has an invalid {first_error['loc'][0]}: {first_error['msg']}."
        raise InvalidInput(message, "source") from error
    if settings.do_sample and settings.num_beams > 1:
        message = "The checkpoint's generation config sets both do_sample and num_beams, which is not supported."
        raise InvalidInput(message, "source")
    return settings


def build_generation_config(spec: TaskSpec, family: type[Backbone], config: Any) -> Any:
    """Return a `GenerationConfig` with which `generate` decodes as the service does by default."""
    settings = spec.generation or GenerationSettings()
    unused_fields: set[str] = set()
    if not settings.do_sample:
        unused_fields |= _SAMPLING_FIELDS
    if settings.num_beams <= 1:
        unused_fields |= _BEAM_FIELDS
    values = settings.model_dump(exclude=unused_fields, exclude_none=True)
    if not (settings.max_new_tokens or settings.max_length):
        values["max_new_tokens"] = spec.max_tokens
    if spec.generation is None and issubclass(family, EncoderDecoder):
        values["decoder_start_token_id"], *forced_tokens = family.get_start_tokens(config)
        if forced_tokens:  # `generate` counts BART's second start token as a new token
            values["forced_bos_token_id"] = forced_tokens[0]
            values["max_new_tokens"] += 1
    stop_tokens = spec.stop_tokens
    pad_token = stop_tokens[0] if config.pad_token_id is None else config.pad_token_id
    return GenerationConfig(**values, eos_token_id=stop_tokens, pad_token_id=pad_token)
