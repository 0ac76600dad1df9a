"""Construction of an import's `TaskSpec` from the source's files and the request.

Every request field is either applied or rejected.
"""

from pathlib import Path
from typing import Any

from finetune.errors import InvalidInput
from finetune.models.base import Backbone
from finetune.models.generation_config import GENERATION_CONFIG_FILE, parse_generation_settings, read_generation_values
from finetune.registry.external_checkpoint import read_head_size, read_json_object
from finetune.schemas import Json, TaskName
from finetune.schemas.manifest import Manifest
from finetune.schemas.registry import ImportRequest
from finetune.schemas.task_spec import HeadSpec, TaskSpec
from finetune.tasks import TASKS, list_task_names
from finetune.tasks.definitions.base import EncoderDefinition
from finetune.tasks.detection import infer_checkpoint_task
from finetune.tasks.specs import build_base_spec

_MAX_LENGTH = 2048  # bounds the duration of one engine step
_DEFAULT_MAX_TOKENS = 256  # as in transformers' text-generation pipeline


def _validate_request_fields(request: ImportRequest, task: TaskName, family: type[Backbone]) -> None:
    definition = TASKS[task]
    if definition.architecture != family.architecture:
        supported_tasks = " or ".join(list_task_names(family.architecture))
        raise InvalidInput(f"The model's architecture is for {supported_tasks}, not {task}.", "task")
    if request.labels is not None and not definition.has_named_outputs:
        raise InvalidInput(f"labels does not apply to a {task} model.", "labels")
    if request.pairs and not definition.accepts_pair:
        raise InvalidInput(f"pairs does not apply to a {task} model.", "pairs")
    if request.prefix and not family.uses_task_prefixes:
        raise InvalidInput("prefix applies only to T5 models.", "prefix")


def _apply_labels(spec: TaskSpec, names: list[str], output_count: int) -> tuple[TaskSpec, HeadSpec]:
    """Return `spec` for a head whose outputs are `names`, and that head with its labels in the source's order."""
    if len(set(names)) != len(names) or len(names) != output_count:
        message = f"The model's head has {output_count} outputs, so it needs that many different labels."
        raise InvalidInput(message, "labels")
    definition = TASKS[spec.task]
    assert isinstance(definition, EncoderDefinition)
    spec = definition.apply_output_names(spec, names)
    head_spec = definition.build_head_spec(spec)
    return spec, head_spec if spec.labels is None else head_spec._replace(output_names=names)


def _apply_generation_values(spec: TaskSpec, values: Json, has_encoder: bool) -> TaskSpec:
    """Return `spec` with the defaults and end tokens of the source's generation config."""
    generation = parse_generation_settings(values, has_encoder=has_encoder)
    max_tokens = generation.max_new_tokens or generation.max_length or _DEFAULT_MAX_TOKENS
    spec = spec.replace(generation=generation, max_tokens=max_tokens)
    end_tokens = values["eos_token_id"]
    return spec.replace(end_token=end_tokens[0], extra_end_tokens=end_tokens[1:]) if end_tokens else spec


def read_exported_spec(
    request: ImportRequest, manifest: Json, family: type[Backbone], config: Any
) -> tuple[TaskSpec, HeadSpec | None]:
    """Return the spec of a model exported by this service, and the source's head."""
    spec = Manifest.model_validate(manifest).spec
    if request.task not in (None, spec.task):
        raise InvalidInput(f"task cannot be changed: this export was trained for {spec.task}.", "task")
    if request.pairs and spec.pair_column is None:
        raise InvalidInput("pairs cannot be set: this export was trained on single texts.", "pairs")
    _validate_request_fields(request, spec.task, family)
    spec = spec.replace(
        max_length=min(spec.max_length, family.get_position_limit(config)),
        prefix=spec.prefix if request.prefix is None else request.prefix,
    )
    head_spec = TASKS[spec.task].build_head_spec(spec)
    if head_spec and request.labels is not None:
        return _apply_labels(spec, request.labels, len(head_spec.output_names))
    return spec, head_spec


def read_source_generation_values(source_directory: Path, config: Any) -> Json:
    """Read the source's generation config, falling back to that of an adapter's base model."""
    has_generation_config = (source_directory / GENERATION_CONFIG_FILE).exists()
    return read_generation_values(source_directory if has_generation_config else Path(config.name_or_path))


def infer_external_spec(
    request: ImportRequest,
    source_directory: Path,
    adapter_config: Json,
    family: type[Backbone],
    config: Any,
    hf_tokenizer: Any,
) -> tuple[TaskSpec, HeadSpec | None]:
    """Return the spec of an externally trained model, and the source's head."""
    source_config = read_json_object(source_directory / "config.json")
    id2label = (source_config.get("id2label") or {}) if adapter_config else config.id2label
    names = [name for _, name in sorted((int(index), str(name)) for index, name in id2label.items())]
    output_count = (read_head_size(source_directory) if adapter_config else len(names)) or 2
    task = request.task or infer_checkpoint_task(source_config, adapter_config, output_count)
    _validate_request_fields(request, task, family)
    spec = build_base_spec(task, family, config, hf_tokenizer)
    spec = spec.replace(max_length=min(family.get_position_limit(config), _MAX_LENGTH), prefix=request.prefix or "")
    definition = TASKS[task]
    spec = definition.build_import_spec(spec, request, source_config)
    if definition.has_named_outputs:
        names = names or [f"LABEL_{index}" for index in range(output_count)]
        return _apply_labels(spec, names if request.labels is None else request.labels, output_count)
    if definition.is_generative:
        generation_values = read_source_generation_values(source_directory, config)
        spec = _apply_generation_values(spec, generation_values, has_encoder=family.architecture == "encoder_decoder")
    return spec, definition.build_head_spec(spec)
