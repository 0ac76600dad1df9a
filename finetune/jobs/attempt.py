"""One execution attempt of a job.

The attempt number is a fencing token: every write checks that it is still the job's current attempt, so a process that
lost its lease cannot modify the job.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from finetune.errors import DiskFull, FinetuneError
from finetune.jobs.disk_pauses import pause_for_disk_space
from finetune.jobs.queue import add_event, fail_job, requeue_job
from finetune.schemas import Json
from finetune.store.database import get_database_time
from finetune.store.storage import Storage, flush_to_disk
from finetune.store.tables import ACTIVE_JOB_STATUSES, Job

MAX_CONSECUTIVE_CRASHES = 5  # a checkpoint resets the count


class StaleAttemptError(Exception):
    """Raised when an attempt writes to a job that was stopped or claimed by another attempt."""


def list_queued_jobs(session: Session) -> list[tuple[str, int]]:
    """Return `(job_id, device_count)` for up to 100 queued jobs, oldest first."""
    rows = session.execute(select(Job.id, Job.plan).filter_by(status="queued").order_by(Job.serial).limit(100))
    return [(job_id, plan.get("devices", 1)) for job_id, plan in rows]


@dataclass(frozen=True)
class Attempt:
    """A worker's lease on a job. It is also the `ProgressListener` of the job's training run."""

    storage: Storage
    job_id: str
    number: int

    @classmethod
    def claim_job(cls, storage: Storage, job_id: str, worker_id: str, lease_seconds: int) -> "Attempt | None":
        """Mark a queued job as running under a new attempt number. Return None if the job is not queued."""
        with storage.begin_transaction() as session:
            if (job := session.scalar(select(Job).filter_by(id=job_id, status="queued"))) is None:
                return None
            job.status = "running"
            job.attempt += 1
            job.worker = worker_id
            job.lease_ends = get_database_time(session) + lease_seconds
        return cls(storage, job.id, job.attempt)

    @property
    def name(self) -> str:
        """The prefix of this attempt's paths. It is unique, so a stale attempt cannot overwrite another's files."""
        return f"{self.job_id}.{self.number}"

    @property
    def workspace(self) -> Path:
        return self.storage.work_directory / self.name

    def _find_active_job(self, session: Session) -> Job | None:
        return session.scalar(
            select(Job).filter_by(id=self.job_id, attempt=self.number).where(Job.status.in_(ACTIVE_JOB_STATUSES))
        )

    def get_status(self) -> str | None:
        """Return the job's status, or None if the job has finished or this attempt is stale."""
        with self.storage.open_session() as session:
            return job.status if (job := self._find_active_job(session)) else None

    @contextmanager
    def begin_transaction(self) -> Iterator[tuple[Session, Job]]:
        """Begin a write transaction and yield it with the job, which may have been paused.

        Raises `StaleAttemptError` if the job has finished or has a newer attempt.
        """
        with self.storage.begin_transaction(use_reserve=False) as session:
            if (job := self._find_active_job(session)) is None:
                raise StaleAttemptError
            yield session, job

    def renew_lease(self, lease_seconds: int) -> None:
        with self.storage.begin_transaction(use_reserve=False) as session:
            if job := self._find_active_job(session):
                job.lease_ends = get_database_time(session) + lease_seconds

    def event(self, level: str, message: str, data: Json | None = None) -> None:
        """Add an event to the job if it is running."""
        with self.begin_transaction() as (session, job):
            if job.status == "running":
                add_event(session, job, level, message, data)

    def update(self, **fields: Json) -> None:
        """Merge each value of `fields` into the JSON column of that name if the job is running."""
        with self.begin_transaction() as (_, job):
            if job.status == "running":
                for name, values in fields.items():
                    setattr(job, name, getattr(job, name) | values)

    def commit_checkpoint(self, temp_path: Path, summary: Json) -> None:
        """Make `temp_path` the job's checkpoint, and store `summary` with it.

        The file is flushed before the database references it, and the previous checkpoint is deleted only after the
        commit.
        """
        checkpoint_path = self.storage.checkpoints_directory / f"{self.name}.{summary['step']}"
        flush_to_disk(temp_path)
        temp_path.rename(checkpoint_path)
        flush_to_disk(self.storage.checkpoints_directory)
        with self.begin_transaction() as (_, job):
            previous_checkpoint = job.checkpoint
            job.checkpoint = summary | {"file": checkpoint_path.name}
            job.crashes = 0
            job.interruptions = 0
        if previous_checkpoint and previous_checkpoint["file"] != checkpoint_path.name:
            (self.storage.checkpoints_directory / previous_checkpoint["file"]).unlink(missing_ok=True)

    def report_checkpoint(self, is_usable: bool) -> None:
        """Add an event that states whether the job resumes from its checkpoint. Discard an unusable checkpoint."""
        with self.begin_transaction() as (session, job):
            if job.checkpoint is None:
                return
            description = f"checkpoint at step {job.checkpoint['step']}"
            if is_usable:
                return add_event(session, job, "info", f"The job resumes from its {description}.")
            add_event(session, job, "warn", f"The {description} is damaged or missing, so training restarts at step 1.")
            job.checkpoint = None
            job.progress = {}

    def fail_job(self, error: FinetuneError) -> None:
        """Mark the job as failed unless it has finished. A `DiskFull` error pauses the job instead."""
        with self.storage.begin_transaction() as session:
            if (job := self._find_active_job(session)) is None:
                return
            if isinstance(error, DiskFull):
                pause_for_disk_space(self.storage, session, job)
            else:
                fail_job(session, job, error)

    def release_job(self, crash: FinetuneError | None) -> None:
        """Release the lease after the attempt's processes have exited.

        A job that is still running is requeued, or fails after `MAX_CONSECUTIVE_CRASHES` crashes. `crash` is None after
        a graceful shutdown.
        """
        with self.storage.begin_transaction() as session:
            if (job := self._find_active_job(session)) is None or job.status != "running":
                return
            if crash is None:
                return requeue_job(session, job, "Its worker is shutting down.", "info")
            if isinstance(crash, DiskFull):
                return pause_for_disk_space(self.storage, session, job)
            job.crashes += 1
            if job.crashes < MAX_CONSECUTIVE_CRASHES:
                requeue_job(session, job, str(crash))
            else:
                fail_job(session, job, type(crash)(f"{crash} That happened {job.crashes} times in a row."))
