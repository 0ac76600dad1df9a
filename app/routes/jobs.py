"""Routes for fine-tuning jobs, which extend OpenAI's resource with additional fields."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field
from sqlalchemy import select

from app.dependencies import AppStateDep
from app.routes.pagination import DeletionResponse, Page, PaginationQuery
from app.streaming import respond_with_json
from finetune.data.statistics import find_report_error
from finetune.jobs import deletion, queue
from finetune.jobs.distillation import apply_teacher_settings
from finetune.jobs.planning import plan_job, preview_job
from finetune.schemas import Json, LongText, Metrics, Precision, TaskName, Tuning
from finetune.schemas.jobs import Columns, DataReport, FileFormat, JobPlan, JobRequest, TrainingConfig
from finetune.schemas.registry import MetricCoverage
from finetune.store.database import get_row
from finetune.store.tables import Event, Job, get_unix_time
from finetune.thread_pools import run_file_task

router = APIRouter(prefix="/v1/fine_tuning/jobs", tags=["jobs"])
# Previews tokenize every row, so in the file pool they would delay job creation and evaluations.
_PREVIEW_POOL = ThreadPoolExecutor(2, "previews")


class JobPreview(BaseModel):
    """The resolved settings and the data report of a job."""

    training_file: str | list[str]
    validation_file: str | None
    task: TaskName
    model: str
    revision: str
    columns: Columns
    format: FileFormat
    suffix: str
    tuning: Tuning
    precision: Precision | Literal["auto"]
    long_text: LongText
    devices: int
    teacher: str | None
    seed: int
    hyperparameters: TrainingConfig
    report: DataReport
    error: dict[str, str | None] | None = Field(None, description="In a preview, why the job would fail.")


class JobProgress(BaseModel):
    step: int = 0
    total_steps: int | None = None
    seconds_left: float | None = None


class Trial(BaseModel):
    id: str
    status: str
    model: str
    hyperparameters: TrainingConfig
    fine_tuned_model: str | None
    quality: float | None
    latency_ms: float | None


class SupervisedMethod(BaseModel):
    hyperparameters: TrainingConfig


class Method(BaseModel):
    type: Literal["supervised"] = "supervised"
    supervised: SupervisedMethod


class JobView(JobPreview, MetricCoverage):
    id: str
    object: Literal["fine_tuning.job"] = "fine_tuning.job"
    organization_id: str = "local"
    status: Literal["queued", "running", "paused", "succeeded", "failed", "cancelled"]
    created_at: int
    finished_at: int | None
    estimated_finish: int | None
    metadata: dict[str, str] | None
    method: Method
    progress: JobProgress
    result_files: list[str] = []
    device: str | None = None
    fine_tuned_model: str | None = None
    served_precision: Precision | None = None
    metrics: Metrics | None = None
    baseline: Metrics | None = None
    beats_baseline: bool | None = None
    trained_tokens: int | None = None
    cuda_graphs: bool | None = None
    train_seconds: float | None = None
    examples_per_second: float | None = None
    peak_memory_bytes: int | None = None
    trials: list[Trial] | None = None
    quality_metric: str | None = None


class EventView(BaseModel):
    id: str
    object: Literal["fine_tuning.job.event"] = "fine_tuning.job.event"
    created_at: int
    level: str
    type: Literal["message", "metrics"]
    message: str
    data: dict[str, Any] | None


class CheckpointView(BaseModel):
    id: str
    object: Literal["fine_tuning.job.checkpoint"] = "fine_tuning.job.checkpoint"
    created_at: int
    fine_tuning_job_id: str
    fine_tuned_model_checkpoint: str
    step_number: int
    metrics: Metrics


def _collect_job_settings(request: JobRequest, plan: JobPlan) -> dict[str, Any]:
    """Return the fields of `plan` and `request` under their API names."""
    return dict(plan) | {
        "model": plan.parent or plan.base.id,
        "revision": plan.base.revision,
        "hyperparameters": plan.recipe,
        "training_file": request.training_file,
        "validation_file": request.validation_file,
        "suffix": plan.name,
        "metadata": request.metadata,
    }


def _build_job_view(job: Job) -> JobView:
    seconds_left = job.progress.get("seconds_left") if job.status == "running" else None
    columns = {name: getattr(job, name) for name in ("id", "status", "created_at", "finished_at", "error", "progress")}
    settings = _collect_job_settings(JobRequest.model_validate(job.request), JobPlan.model_validate(job.plan))
    estimated_finish = None if seconds_left is None else get_unix_time() + round(seconds_left)
    settings["method"] = Method(supervised=SupervisedMethod(hyperparameters=settings["hyperparameters"]))
    return JobView.model_validate(
        settings | columns | job.result | {"report": job.report, "estimated_finish": estimated_finish}
    )


def _handle_job_change(state: AppStateDep, job: Job) -> JobView:
    """Notify the worker that `job` has changed, and return the job's view."""
    state.wake_worker()
    return _build_job_view(job)


def _build_event_view(event: Event) -> EventView:
    return EventView.model_validate(vars(event) | {"type": "metrics" if event.data else "message"})


@router.post("")
async def create_job(
    state: AppStateDep,
    request: JobRequest,
    idempotency_key: Annotated[str | None, Header(max_length=255)] = None,
    x_stainless_retry_count: Annotated[int, Header(include_in_schema=False)] = 0,
) -> JobView:
    def find_existing_job() -> tuple[queue.Submission, Job | None]:
        resolved_request = apply_teacher_settings(state.registry, request)
        submission = queue.Submission(state.storage, resolved_request, idempotency_key, x_stainless_retry_count > 0)
        with state.storage.open_session() as session:
            return submission, submission.find_existing_job(session)

    def submit_job() -> Job:
        plan, dataset = plan_job(state.registry, submission.request)
        return submission.create_job(plan, dataset.report)

    submission, job = await run_in_threadpool(find_existing_job)
    return _handle_job_change(state, job or await run_file_task(submit_job))


@router.post("/preview", response_model=JobPreview)
async def create_job_preview(state: AppStateDep, http_request: Request, request: JobRequest) -> Response:
    cancelled = threading.Event()

    def compute_preview() -> Json:
        resolved_request = apply_teacher_settings(state.registry, request)
        plan, report = preview_job(state.registry, resolved_request, cancelled)
        error = find_report_error(report)
        results = {"report": report, "error": error and queue.serialize_error(error)}
        return JobPreview.model_validate(_collect_job_settings(resolved_request, plan) | results).model_dump(
            mode="json"
        )

    async def run_preview() -> Json:
        try:
            return await asyncio.wrap_future(_PREVIEW_POOL.submit(compute_preview))
        finally:
            cancelled.set()

    return await respond_with_json(http_request, run_preview())


@router.get("")
def list_jobs(state: AppStateDep, http_request: Request, pagination: PaginationQuery) -> Page[JobView]:
    """List jobs, optionally filtered by `metadata[key]=value` query parameters."""
    required_metadata = {
        (name[len("metadata[") : -1], value)
        for name, value in http_request.query_params.items()
        if name.startswith("metadata[")
    }
    conditions = []
    with state.storage.open_session() as session:
        if required_metadata:
            rows = session.execute(select(Job.id, Job.request))
            job_ids = [job_id for job_id, request in rows if required_metadata <= (request["metadata"] or {}).items()]
            conditions.append(Job.id.in_(job_ids))
        return pagination.fetch_page(session, Job, _build_job_view, *conditions)


@router.get("/{job_id}")
def get_job(state: AppStateDep, job_id: str) -> JobView:
    with state.storage.open_session() as session:
        return _build_job_view(get_row(session, Job, job_id))


@router.delete("/{job_id}")
def delete_job(state: AppStateDep, job_id: str) -> DeletionResponse:
    """Delete a finished job with its events, log and report. Its version keeps working."""
    deletion.delete_job(state.storage, job_id)
    return DeletionResponse(id=job_id, object="fine_tuning.job")


@router.get("/{job_id}/events")
def list_events(state: AppStateDep, job_id: str, pagination: PaginationQuery) -> Page[EventView]:
    with state.storage.open_session() as session:
        return pagination.fetch_page(
            session, Event, _build_event_view, Event.job_id == get_row(session, Job, job_id).id
        )


@router.get("/{job_id}/checkpoints")
def list_checkpoints(state: AppStateDep, job_id: str, after: str | None = None) -> Page[CheckpointView]:
    """List at most one checkpoint: the one to resume from, or the registered one once the job has succeeded."""
    with state.storage.open_session() as session:
        job = get_row(session, Job, job_id)
    if after or not (job.checkpoint or job.status == "succeeded"):
        return Page(data=[])
    if job.checkpoint:
        step = job.checkpoint["step"]
        created_at = job.checkpoint["created_at"]
        metrics = {"train_loss": job.checkpoint["train_loss"]}
    else:
        step = job.result.get("best_step") or job.result["steps"]
        created_at = job.finished_at
        metrics = {"full_valid_loss": job.result["metrics"]["loss"]}
    view = CheckpointView(
        id=f"ftckpt-{job.id.partition('-')[2]}-{step}",
        created_at=created_at,
        fine_tuning_job_id=job.id,
        fine_tuned_model_checkpoint=job.result.get("fine_tuned_model", ""),
        step_number=step,
        metrics=metrics | {"step": step},
    )
    return Page(data=[view])


@router.post("/{job_id}/cancel")
def cancel_job(state: AppStateDep, job_id: str) -> JobView:
    return _handle_job_change(state, queue.cancel_job(state.storage, job_id))


@router.post("/{job_id}/pause")
def pause_job(state: AppStateDep, job_id: str) -> JobView:
    return _handle_job_change(state, queue.pause_job(state.storage, job_id))


@router.post("/{job_id}/resume")
def resume_job(state: AppStateDep, job_id: str) -> JobView:
    return _handle_job_change(state, queue.resume_job(state.storage, job_id))
