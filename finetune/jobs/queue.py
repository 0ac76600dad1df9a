"""The job queue, backed by the jobs table: submission, status transitions and requeueing after a worker failure."""

import hashlib
import json
from dataclasses import dataclass, field

from filelock import FileLock, Timeout
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from finetune.data.statistics import find_report_error
from finetune.errors import Conflict, FinetuneError, TrainingFailed
from finetune.schemas import Json
from finetune.schemas.jobs import DataReport, JobPlan, JobRequest
from finetune.store.database import get_database_time, get_row
from finetune.store.model_references import find_version
from finetune.store.storage import Storage
from finetune.store.tables import (
    ACTIVE_JOB_STATUSES,
    Event,
    File,
    Job,
    JobFile,
    WebhookEvent,
    generate_id,
    get_unix_time,
)

MAX_CONSECUTIVE_INTERRUPTIONS = 25  # a checkpoint resets the count
SEARCH_WORKER_ID = "search"  # the `worker` of a search job, which only queues trials
_RETRY_WINDOW_SECONDS = 3600
_RETRY_KEY = "\nretried"  # cannot collide with a client's key, because a header has no newline


def add_event(session: Session, job: Job, level: str, message: str, data: Json | None = None) -> None:
    session.add(Event(id=generate_id("ftevent"), job_id=job.id, level=level, message=message, data=data))


def add_job(session: Session, job: Job, plan: JobPlan) -> None:
    """Insert `job`, and record which files its `plan` reads."""
    session.add(job)
    session.flush()
    session.add_all(JobFile(job_id=job.id, file_id=file_id) for file_id in {file.id for file in plan.files})


def finish_job(session: Session, job: Job, status: str, message: str) -> None:
    """Move `job` to the terminal `status`, and add its final event and its webhook event."""
    job.status = status
    job.finished_at = get_unix_time()
    job.checkpoint = None
    if status != "failed":
        job.error = None  # set if a full disk paused the job
    add_event(session, job, "error" if status == "failed" else "info", message)
    session.add(WebhookEvent(id=generate_id("evt"), type=f"fine_tuning.job.{status}", subject=job.id))


def serialize_error(error: FinetuneError) -> Json:
    return {"code": error.code, "message": str(error), "param": error.param}


def fail_job(session: Session, job: Job, error: FinetuneError) -> None:
    job.error = serialize_error(error)
    finish_job(session, job, "failed", str(error))


def requeue_job(session: Session, job: Job, cause: str, level: str = "warn") -> None:
    """Queue `job` again. The next attempt reports its starting step after it verifies the checkpoint."""
    job.status = "queued"
    add_event(session, job, level, f"{cause} The job is queued again.")


def unpause_job(session: Session, job: Job, message: str) -> None:
    job.status = "running" if job.worker == SEARCH_WORKER_ID else "queued"
    job.error = None
    job.resume_free_bytes = None
    add_event(session, job, "info", message)


def _hash_request(request: JobRequest) -> str:
    """Hash `request`, ignoring defaults and key order so that a field added later does not change the hash."""
    return hashlib.sha256(json.dumps(request.model_dump(exclude_defaults=True), sort_keys=True).encode()).hexdigest()


@dataclass
class Submission:
    """A request to create a job, which may repeat an earlier one."""

    storage: Storage
    request: JobRequest
    idempotency_key: str | None = None
    is_retry: bool = False  # OpenAI's client sends a retry count instead of an idempotency key
    _request_hash: str = field(init=False)
    _last_serial: int = field(init=False)

    def __post_init__(self) -> None:
        self._request_hash = _hash_request(self.request)
        with self.storage.open_session() as session:
            self._last_serial = session.scalar(select(func.max(Job.serial))) or 0

    def find_existing_job(self, session: Session) -> Job | None:
        """Return the job that a duplicate of this request has created, if any."""
        if self.idempotency_key:
            job = session.scalar(select(Job).filter_by(idempotency_key=self.idempotency_key))
            # Recompute the hash: release 0.3.0 computed `request_hash` from every field of its schema.
            if job and _hash_request(JobRequest.model_validate(job.request)) != self._request_hash:
                raise Conflict(f"This Idempotency-Key already created the job {job.id} with a different body.")
            return job
        same_request_query = select(Job).filter_by(request_hash=self._request_hash).order_by(Job.serial.desc()).limit(1)
        if self.is_retry:
            # After a cancellation or a failure, the same body creates a new job.
            is_usable = Job.status.not_in(("cancelled", "failed"))
            return session.scalar(
                same_request_query.where(Job.created_at > get_unix_time() - _RETRY_WINDOW_SECONDS, is_usable)
            )
        # A retry of this request may have created the job while this one was reading the files.
        return session.scalar(
            same_request_query.filter_by(idempotency_key=_RETRY_KEY).where(Job.serial > self._last_serial)
        )

    def create_job(self, plan: JobPlan, report: DataReport) -> Job:
        """Create the job, or return the existing job if the request is a duplicate."""
        json_columns = {"request": self.request.model_dump(), "plan": plan.model_dump(), "report": report.model_dump()}
        with self.storage.begin_transaction() as session:
            if job := self.find_existing_job(session):
                return job
            for file in plan.files:  # these may have been deleted during planning
                get_row(session, File, file.id)
            for name in filter(None, (plan.parent, plan.teacher)):
                if find_version(session, name) is None:
                    raise Conflict(f"{name} has been deleted.", "model")
            key = self.idempotency_key or (_RETRY_KEY if self.is_retry else None)
            job = Job(
                id=generate_id("ftjob"),
                status="queued",
                request_hash=self._request_hash,
                idempotency_key=key,
                **json_columns,
            )
            if plan.search:
                job.status = "running"
                job.worker = SEARCH_WORKER_ID
            add_job(session, job, plan)
            add_event(session, job, "info", f"Queued: {plan.task} with {plan.parent or plan.base.id}.")
            if error := find_report_error(report):
                fail_job(session, job, error)
        return job


def _get_job_for_action(session: Session, job_id: str, action: str) -> Job:
    """Return the job if it is active or its status equals `action`. Otherwise raise `Conflict`."""
    job = get_row(session, Job, job_id)
    if job.status not in (*ACTIVE_JOB_STATUSES, action):
        state = "been cancelled" if job.status == "cancelled" else job.status
        raise Conflict(f"The job has already {state}, so it cannot be {action}.")
    return job


def cancel_job(storage: Storage, job_id: str) -> Job:
    """Cancel a job and its active trials. Cancelling a cancelled job has no effect."""
    with storage.begin_transaction() as session:
        job = _get_job_for_action(session, job_id, "cancelled")
        if job.status != "cancelled":
            trials = [get_row(session, Job, entry["id"]) for entry in job.result.get("trials", ())]
            for active_job in (job, *(trial for trial in trials if trial.status in ACTIVE_JOB_STATUSES)):
                finish_job(session, active_job, "cancelled", "Cancelled.")
    return job


def pause_job(storage: Storage, job_id: str) -> Job:
    """Pause a job. Its supervisor detects the status, and the job's process saves a checkpoint and exits."""
    with storage.begin_transaction() as session:
        job = _get_job_for_action(session, job_id, "paused")
        if job.status != "paused":
            if job.worker == SEARCH_WORKER_ID:
                raise Conflict("A search has a wall-clock time limit, so it cannot be paused.")
            job.status = "paused"
            add_event(session, job, "info", "Paused.")
        if job.worker != SEARCH_WORKER_ID:
            job.resume_free_bytes = None  # disable automatic resumption after a full disk
            job.error = None
    return job


def resume_job(storage: Storage, job_id: str) -> Job:
    with storage.begin_transaction() as session:
        job = _get_job_for_action(session, job_id, "resumed")
        if job.status == "paused":
            unpause_job(session, job, "Resumed.")
    return job


def get_worker_lock(storage: Storage, worker_id: str) -> FileLock:
    """Return the file lock that a worker holds for its lifetime."""
    return FileLock(storage.work_directory / f"{worker_id}.lock", thread_local=False)


def _is_expired(storage: Storage, job: Job, database_time: int) -> bool:
    """Return whether the job's lease has expired or its worker has exited."""
    if job.worker == SEARCH_WORKER_ID:
        return False
    if job.worker is None or (job.lease_ends or 0) < database_time:
        return True
    if storage.is_shared:  # a file lock on a network volume may be invisible to other hosts
        return False
    try:
        with get_worker_lock(storage, job.worker).acquire(blocking=False):
            return True
    except Timeout:
        return False


def requeue_expired_jobs(storage: Storage) -> None:
    """Requeue running jobs whose worker is gone. A job fails after `MAX_CONSECUTIVE_INTERRUPTIONS` of these."""

    def find_expired_jobs(session: Session) -> list[Job]:
        database_time = get_database_time(session)
        return [
            job
            for job in session.scalars(select(Job).filter_by(status="running"))
            if _is_expired(storage, job, database_time)
        ]

    with storage.open_session() as session:
        if not find_expired_jobs(session):
            return
    with storage.begin_transaction() as session:
        for job in find_expired_jobs(session):
            job.attempt += 1  # fences the old worker if it was only stalled
            job.interruptions += 1
            if job.interruptions < MAX_CONSECUTIVE_INTERRUPTIONS:
                requeue_job(session, job, "Its worker stopped.")
            else:
                message = f"Its worker stopped {job.interruptions} times in a row. The host may be out of memory."
                fail_job(session, job, TrainingFailed(message))
