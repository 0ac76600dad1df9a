"""Pausing a job when the disk is full, and resuming it once there is space."""

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from finetune.errors import DiskFull
from finetune.jobs.queue import add_event, unpause_job
from finetune.store.database import get_database_time
from finetune.store.disk_reserve import RESERVE_BYTES, get_free_bytes
from finetune.store.storage import Storage
from finetune.store.tables import Job

# Also retry periodically: free space reflects neither a quota nor space released just before the pause.
_RETRY_INTERVAL_SECONDS = 900
_PAUSE_MESSAGE = (
    "The disk is full. The job is paused, and resumes when there is space. Delete files or models, or add space."
)


def pause_for_disk_space(storage: Storage, session: Session, job: Job) -> None:
    """Pause a running `job` whose temporary files have been deleted. The job keeps its checkpoint."""
    if job.status != "running":
        return
    job.status = "paused"
    job.error = {"code": DiskFull.code, "message": _PAUSE_MESSAGE, "param": None}
    # The current free space was insufficient, so require a margin above it.
    job.resume_free_bytes = get_free_bytes(storage.root) * 5 // 4 + RESERVE_BYTES // 2
    job.lease_ends = get_database_time(session) + _RETRY_INTERVAL_SECONDS
    add_event(session, job, "warn", _PAUSE_MESSAGE)


def resume_jobs_with_space(storage: Storage) -> None:
    """Resume the jobs paused by a full disk whose free-space threshold is met or whose retry is due."""
    free_bytes = get_free_bytes(storage.root)

    def find_resumable_jobs(session: Session) -> list[Job]:
        is_retry_due = (Job.lease_ends < get_database_time(session)) & (free_bytes > RESERVE_BYTES)
        paused_query = select(Job).where(Job.status == "paused", Job.resume_free_bytes.is_not(None))
        return list(session.scalars(paused_query.where(or_(Job.resume_free_bytes <= free_bytes, is_retry_due))))

    with storage.open_session() as session:
        if not find_resumable_jobs(session):
            return
    with storage.begin_transaction() as session:
        for job in find_resumable_jobs(session):
            unpause_job(session, job, f"Resumed, with {free_bytes >> 20} MB of free disk space.")
