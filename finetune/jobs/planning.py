"""Validation of a job request and its expansion, once at submission, into a complete `JobPlan`."""

import re
import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from finetune.data.dataset import ExampleDataset
from finetune.data.language import is_english
from finetune.data.statistics import describe_excess_skips
from finetune.errors import InvalidInput
from finetune.jobs.base_checks import require_readable_inputs, require_writable_targets
from finetune.jobs.distillation import ENGLISH_STUDENT_MODEL, open_unlabelled_dataset
from finetune.models.loader import read_config, read_tokenizer
from finetune.models.tokenizer import TextTokenizer
from finetune.pluralization import format_count
from finetune.registry.artifact import read_adapter_config
from finetune.registry.versions import Registry, validate_model_name
from finetune.schemas import TaskName
from finetune.schemas.inference import MAX_INPUT_BYTES
from finetune.schemas.jobs import (
    BaseModelRef,
    Columns,
    DataFile,
    DataReport,
    FileFormat,
    Hyperparameters,
    JobPlan,
    JobRequest,
    SearchPlan,
    TrainingConfig,
)
from finetune.schemas.manifest import Manifest
from finetune.store.base_models import BaseModelStore
from finetune.store.database import get_row
from finetune.store.model_references import format_version_id
from finetune.store.storage import Storage
from finetune.store.tables import File, Version
from finetune.tasks import TASKS, list_task_names
from finetune.tasks.detection import CandidateTasks
from finetune.training.duration import estimate_training_seconds
from finetune.training.hyperparameters import resolve_training_config
from finetune.training.tokenization import TokenizationStatistics, build_task, encode_dataset
from model_cards import BASE_MODEL_CATALOG, get_default_base, list_search_bases


def open_dataset(
    storage: Storage,
    training_files: list[DataFile],
    validation_file: DataFile | None,
    file_format: FileFormat,
    columns: Columns,
    tasks: tuple[TaskName, ...],
    resolved_columns: Columns | None = None,
    cancelled: threading.Event | None = None,
) -> ExampleDataset:
    """Open a job's uploaded files as one dataset, whose task is detected among `tasks`."""
    validation_source = (
        (storage.files_directory / validation_file.id, validation_file.filename) if validation_file else None
    )
    training_sources = [(storage.files_directory / file.id, file.filename) for file in training_files]
    return ExampleDataset(
        training_sources,
        validation_source,
        file_format,
        columns,
        CandidateTasks(tasks),
        resolved_columns,
        cancelled=cancelled,
    )


def _get_data_file(storage: Storage, file_id: str, param: str) -> DataFile:
    with storage.open_session() as session:
        file = get_row(session, File, file_id, param)
    return DataFile(id=file.id, filename=file.filename, sha256=file.sha256)


def _choose_model_name(request: JobRequest, filename: str, task: TaskName) -> str:
    """Return the new model's name: `request.suffix`, else the sanitized stem of `filename`, else `task`."""
    reserved_names = {entry.short_name for entry in BASE_MODEL_CATALOG}
    validate_model_name(request.suffix, "suffix")
    stem = re.sub(r"[^A-Za-z0-9_-]+", "-", Path(filename).stem).strip("_-")[:64]
    return request.suffix or (stem if stem and stem not in reserved_names else task)


def _list_sibling_tasks(task: TaskName) -> tuple[TaskName, ...]:
    """Return the tasks that use the same base models as `task`, including itself."""
    return list_task_names(TASKS[task].architecture)


def _resolve_candidate_tasks(
    registry: Registry, base: BaseModelRef | None, parent: Manifest | None, task: TaskName | None
) -> tuple[TaskName, ...]:
    """Return the tasks that the job can train. Raise `InvalidInput` if the model does not support `task`."""
    tasks: tuple[TaskName, ...]
    if parent:
        tasks = (parent.spec.task,)
    elif base:
        family, _ = read_config(registry.base_models.get_directory(base))
        tasks = list_task_names(family.architecture)
    else:
        tasks = tuple(TASKS)
    if base and task and task not in tasks:
        name = "That version" if parent else base.id
        suggested_base = get_default_base(_list_sibling_tasks(task), is_english=True).short_name
        raise InvalidInput(f"{name} is for {' or '.join(tasks)}. For {task}, try {suggested_base}.", "model")
    return (task,) if task else tasks


def _resolve_labels(dataset: ExampleDataset) -> list[str] | None:
    """Validate the dataset's targets and return its labels, or None if the task has no labels."""
    min_label_count = TASKS[dataset.task].min_label_count
    labels = list(dataset.report.labels) if min_label_count else None
    if describe_excess_skips(dataset.report):  # the job is created as failed, and reports the skipped rows
        return labels
    if min_label_count and len(labels or ()) < min_label_count:
        raise InvalidInput(
            f"{dataset.task} needs {format_count(min_label_count, 'label')} or more, and the file has only {labels}.",
            "columns.target",
        )
    if (target_range := dataset.report.target_range) and target_range.min == target_range.max:
        raise InvalidInput(f"Every target is {target_range.min:g}, so there is nothing to learn.", "columns.target")
    return labels


def _require_same_labels(registry: Registry, version: Version, labels: list[str] | None, param: str) -> None:
    new_labels = set(labels or ())
    old_labels = registry.get_manifest(version).spec.normalized_labels
    if new_labels != old_labels:
        difference = f"new: {sorted(new_labels - old_labels)[:20]}; missing: {sorted(old_labels - new_labels)[:20]}"
        raise InvalidInput(
            f"The labels differ from those of {format_version_id(version)} ({difference}). Train from a base.", param
        )


def _inherit_hyperparameters(
    registry: Registry, parent: Version, request: JobRequest, labels: list[str] | None
) -> Hyperparameters:
    """Return the hyperparameters for continued training, which keeps the parent's labels, `tuning` and LoRA rank."""
    manifest = registry.get_manifest(parent)
    name = format_version_id(parent)
    _require_same_labels(registry, parent, labels, "model")
    if request.tuning not in (None, manifest.tuning):
        raise InvalidInput(f"{name} can only be trained further with tuning {manifest.tuning}.", "tuning")
    rank = read_adapter_config(registry.get_directory(parent))["r"] if manifest.tuning == "lora" else None
    if rank and request.hyperparameters.lora_rank not in (None, rank):
        raise InvalidInput(f"{name} has LoRA rank {rank}, which cannot change.", "hyperparameters.lora_rank")
    return request.hyperparameters.model_copy(update={"lora_rank": rank} if rank else {})


def _find_parent(registry: Registry, model: str | None) -> tuple[Version, Manifest] | tuple[None, None]:
    """Return the version that `model` refers to and its manifest, or `(None, None)` if it is not a version."""
    if model is None:
        return None, None
    # A reference with a version number or an alias must exist. A bare name can also be a base model.
    version = registry.get_version(model) if re.search("[:@]", model) else registry.find_version(model)
    if version and version.job_id is None:
        raise InvalidInput(
            f"{format_version_id(version)} is an imported model. To fine-tune it, set model to its source.", "model"
        )
    return (version, registry.get_manifest(version)) if version else (None, None)


def _choose_default_base(request: JobRequest, dataset: ExampleDataset) -> str:
    is_english_input = is_english(dataset.statistics.input_sample)
    return (
        ENGLISH_STUDENT_MODEL
        if request.teacher and is_english_input
        else get_default_base(_list_sibling_tasks(dataset.task), is_english_input).id
    )


def _validate_distillation(registry: Registry, request: JobRequest, dataset: ExampleDataset) -> DataFile | None:
    """Validate `teacher` and `unlabelled_file`, and return the unlabelled file if there is one."""
    if request.teacher:
        _require_same_labels(registry, registry.get_version(request.teacher), list(dataset.report.labels), "teacher")
    if request.unlabelled_file is None:
        return None
    file = _get_data_file(registry.storage, request.unlabelled_file, "unlabelled_file")
    if error_message := describe_excess_skips(open_unlabelled_dataset(registry.storage, file, dataset.columns).report):
        raise InvalidInput(error_message, "unlabelled_file")
    return file


def _plan_search(
    base_models: BaseModelStore,
    request: JobRequest,
    dataset: ExampleDataset,
    base: BaseModelRef,
    resolve_config: Callable[[BaseModelRef], TrainingConfig],
) -> SearchPlan | None:
    if (search := request.search) is None:
        return None
    if not dataset.report.rows.validation or (dataset.columns.target is None and not dataset.is_chat):
        raise InvalidInput("search requires targets and enough rows for a validation split.", "search")
    default_bases = (
        []
        if request.model
        else list_search_bases(_list_sibling_tasks(dataset.task), is_english(dataset.statistics.input_sample))
    )
    names = search.models or [entry.id for entry in default_bases]
    # `base` is already pinned to the requested revision.
    candidates = [base, *(candidate for candidate in map(base_models.pin, names) if candidate.id != base.id)]
    return SearchPlan(
        minutes=search.minutes,
        max_trials=search.max_trials,
        metric=TASKS[dataset.task].search_metric,
        candidates=[(candidate, resolve_config(candidate)) for candidate in candidates],
        fixed=list(request.hyperparameters.model_dump(exclude_none=True)),
    )


@lru_cache(maxsize=2)
def _load_tokenizer(base_directory: Path) -> TextTokenizer:
    return TextTokenizer(read_tokenizer(base_directory).backend_tokenizer.to_str())


def plan_job(
    registry: Registry, request: JobRequest, cancelled: threading.Event | None = None
) -> tuple[JobPlan, ExampleDataset]:
    """Validate `request`, and return its plan and dataset. Setting `cancelled` aborts the scan of the files."""
    storage = registry.storage
    base_models = registry.base_models
    file_ids = [request.training_file] if isinstance(request.training_file, str) else request.training_file or []
    training_files = [_get_data_file(storage, file_id, "training_file") for file_id in file_ids]
    validation_file = (
        _get_data_file(storage, request.validation_file, "validation_file") if request.validation_file else None
    )
    if request.search and request.search.models:
        if request.model not in (None, *request.search.models):
            raise InvalidInput("model must be one of search.models, or unset.", "model")
        request = request.model_copy(update={"model": request.search.models[0]})
    parent, parent_manifest = _find_parent(registry, request.model)
    base = None
    if parent_manifest:
        base = parent_manifest.base
    elif request.model:
        base = base_models.pin(request.model, request.revision)
    tasks = _resolve_candidate_tasks(registry, base, parent_manifest, request.task)
    dataset = open_dataset(
        storage, training_files, validation_file, request.format, request.columns, tasks, cancelled=cancelled
    )
    dataset.require_applied_format(request.format)
    task = dataset.task
    report = dataset.report
    statistics = dataset.statistics
    labels = _resolve_labels(dataset)
    base = base or base_models.pin(_choose_default_base(request, dataset), request.revision)
    if request.revision and (parent or not base.on_hub or (request.search and len(request.search.models) > 1)):
        raise InvalidInput("revision applies only to a single base from the Hub.", "revision")
    use_windows = request.long_text == "window" and not TASKS[task].is_generative
    character_count = statistics.character_count if use_windows else statistics.truncated_character_count
    hyperparameters = _inherit_hyperparameters(registry, parent, request, labels) if parent else request.hyperparameters
    if parent:  # The head's order is that of the parent's labels, which may be in another Unicode normal form.
        labels = registry.get_manifest(parent).spec.labels
    tuning = parent_manifest.tuning if parent_manifest else request.tuning or "lora"

    def resolve_config(candidate: BaseModelRef) -> TrainingConfig:
        _resolve_candidate_tasks(registry, candidate, None, task)
        family, config = read_config(base_models.get_directory(candidate))
        tokenizer = _load_tokenizer(base_models.get_directory(candidate))
        require_readable_inputs(candidate, tokenizer, dataset)
        if TASKS[task].requires_writable_targets:
            require_writable_targets(candidate, tokenizer, dataset)
        return resolve_training_config(
            hyperparameters,
            task,
            tuning,
            report.rows,
            character_count,
            family.get_position_limit(config),
            validation_file is not None,
        )

    if request.search and parent:
        raise InvalidInput("search requires a base model, but model is a fine-tuned version.", "search")
    plan = JobPlan(
        name=parent.name
        if parent and not request.suffix
        else _choose_model_name(request, training_files[0].filename, task),
        task=task,
        base=base,
        parent=format_version_id(parent) if parent else None,
        training_files=training_files,
        validation_file=validation_file,
        columns=dataset.columns,
        format=report.format,
        labels=labels,
        tuning=tuning,
        precision=request.precision,
        long_text=request.long_text,
        teacher=request.teacher,
        unlabelled_file=_validate_distillation(registry, request, dataset),
        devices=request.devices,
        seed=request.seed,
        recipe=resolve_config(base),
        search=_plan_search(base_models, request, dataset, base, resolve_config),
    )
    return plan, dataset


def preview_job(
    registry: Registry, request: JobRequest, cancelled: threading.Event | None = None
) -> tuple[JobPlan, DataReport]:
    """Return the plan and the data report after tokenization, without creating a job."""
    plan, dataset = plan_job(registry, request, cancelled)
    base_directory = registry.base_models.get_directory(plan.base)
    hf_tokenizer = read_tokenizer(base_directory)
    task = build_task(plan, dataset, base_directory, hf_tokenizer, _load_tokenizer(base_directory))
    statistics = TokenizationStatistics(task)
    for _ in encode_dataset(dataset, task.encode_examples, statistics, MAX_INPUT_BYTES):
        pass
    report = statistics.build_report(dataset.report)
    _, model_config = read_config(base_directory)
    return plan, report.replace(estimated_seconds=estimate_training_seconds(plan, model_config, report))
