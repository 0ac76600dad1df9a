"""Execution of a claimed job: load its plan, train, and register the resulting version."""

import threading
from collections.abc import Callable

from finetune.jobs.attempt import Attempt, StaleAttemptError
from finetune.jobs.distillation import open_unlabelled_dataset
from finetune.jobs.planning import open_dataset
from finetune.jobs.queue import finish_job
from finetune.models.loader import read_config
from finetune.ops.device import reserve_device_memory
from finetune.registry.cards import render_version_card
from finetune.registry.versions import Registry
from finetune.schemas.jobs import JobPlan, JobRequest
from finetune.schemas.manifest import Manifest
from finetune.store.base_models import BaseModelStore
from finetune.store.model_references import format_version_id
from finetune.store.storage import flush_to_disk
from finetune.store.tables import Job
from finetune.system_resources import get_peak_memory
from finetune.training.checkpoints import Checkpoint, CheckpointManager, read_checkpoint
from finetune.training.pipeline import TrainingPipeline
from finetune.training.process_group import ProcessGroup


def execute_job(
    attempt: Attempt, job: Job, reserved_gpu_bytes: int, stop_event: threading.Event, on_training: Callable[[], object]
) -> None:
    """Train the model of `job` and register it as a new version.

    `reserved_gpu_bytes` of device memory are left free for serving. `on_training` is called when training starts. After
    that call, setting `stop_event` makes the run save a checkpoint and raise `TrainingStopped`.
    """
    plan = JobPlan.model_validate(job.plan)
    request = JobRequest.model_validate(job.request)
    storage = attempt.storage
    registry = Registry(storage, BaseModelStore(storage))
    process_group = ProcessGroup.initialize(attempt.workspace)
    reserve_device_memory(reserved_gpu_bytes)
    if not registry.base_models.is_complete(plan.base):
        log_event = attempt.event if process_group.is_main_process else lambda *_: None
        log_event("info", f"Downloading {plan.base.id}.")
        registry.base_models.pull_with_retries(plan.base, lambda message: log_event("warn", message))
    base = registry.fetch_artifact(plan.base)
    parent = registry.fetch_artifact(registry.get_version(plan.parent)) if plan.parent else None
    # Pass the request's columns and format, so that each file is parsed exactly as it was at submission.
    dataset = open_dataset(
        storage, plan.training_files, plan.validation_file, request.format, request.columns, (plan.task,), plan.columns
    )
    workspace = attempt.workspace / str(process_group.rank)
    commit_checkpoint = attempt.commit_checkpoint if process_group.is_main_process else None
    checkpoint_manager = CheckpointManager(
        _load_checkpoint(attempt, job, process_group), workspace, commit_checkpoint, stop_event
    )
    pipeline = TrainingPipeline(plan, dataset, base, parent, workspace, attempt, checkpoint_manager, process_group)
    if plan.teacher:
        unlabelled_dataset = (
            open_unlabelled_dataset(storage, plan.unlabelled_file, plan.columns) if plan.unlabelled_file else None
        )
        pipeline.set_teacher(registry.fetch_artifact(registry.get_version(plan.teacher)), unlabelled_dataset)
    if manifest := pipeline.run(on_training):
        _register_version(attempt, registry, pipeline, manifest)


def _load_checkpoint(attempt: Attempt, job: Job, process_group: ProcessGroup) -> Checkpoint | None:
    """Return the job's checkpoint, or None if it has none or the file is missing or corrupt."""
    if job.checkpoint is None:
        return None
    checkpoint = read_checkpoint(
        attempt.storage.checkpoints_directory / job.checkpoint["file"], job.checkpoint.get("sha256")
    )
    if process_group.is_main_process:
        attempt.report_checkpoint(is_usable=checkpoint is not None)
    return checkpoint


def _register_version(attempt: Attempt, registry: Registry, pipeline: TrainingPipeline, manifest: Manifest) -> None:
    """Register the version and finish the job in one transaction, so that an interrupted job registers nothing."""
    plan = pipeline.plan
    family, _ = read_config(pipeline.base.weights_directory)
    assessment = manifest.assessment
    flush_to_disk(*pipeline.output_directory.iterdir())  # slow, so it runs before the write lock is acquired
    with attempt.begin_transaction() as (session, job):
        if job.status != "running":
            raise StaleAttemptError
        version = registry.add_version(session, plan.name, job.id, attempt.name)
        version_id = format_version_id(version)
        card = render_version_card(version_id, family, plan, pipeline.report, manifest, pipeline.get_result_fields())
        (pipeline.output_directory / "README.md").write_text(card, encoding="utf-8")
        registry.install_files(version, pipeline.output_directory)
        job.report = pipeline.report.model_dump()
        job.result = pipeline.get_result_fields() | {
            "fine_tuned_model": version_id,
            "served_precision": assessment.precision,
            "peak_memory_bytes": get_peak_memory(),
            **assessment.model_dump(include={"metrics", "baseline", "beats_baseline", "latency_ms"}),
        }
        finish_job(session, job, "succeeded", f"Registered {version_id}, served in {assessment.precision}.")
