"""Deletion of files left by attempts, batches and deleted resources, once the database shows them as unused."""

import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

from sqlalchemy import select

from finetune.jobs.attempt import Attempt
from finetune.store.storage import Storage
from finetune.store.tables import ACTIVE_BATCH_STATUSES, ACTIVE_JOB_STATUSES, Batch, File, Job, Version

_ATTEMPT_PATH_PATTERN = re.compile(r"(?P<job>ftjob-[0-9a-f]+)([.-](?P<attempt>\d+))?(\.\d+)?")
_SEARCH_PATH_PATTERN = re.compile(r"(?P<job>ftjob-[0-9a-f]+)-[0-9a-f]{24}")  # a copy of the best trial's version
_TEMP_FILE_TTL_SECONDS = 86_400


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def delete_stale_files(storage: Storage, ended_attempt: Attempt | None = None) -> None:
    """Delete unreferenced workspaces, checkpoints, model directories, uploads and logs.

    `ended_attempt` is an attempt whose processes have exited. Its files are stale although it still holds the lease.
    """
    # Read the paths, then the jobs, then the versions. In this order, the files of a job that starts or registers a
    # version concurrently are never classified as stale.
    paths = [
        path
        for directory in (storage.work_directory, storage.checkpoints_directory, storage.models_directory)
        for path in directory.iterdir()
    ]
    with storage.open_session() as session:
        job_ids = set(session.scalars(select(Job.id)))
        job_query = select(Job.id, Job.attempt, Job.checkpoint, Job.status, Job.lease_ends)
        active_jobs = {row.id: row for row in session.execute(job_query.where(Job.status.in_(ACTIVE_JOB_STATUSES)))}
        deleted_by_directory = {
            row.directory: row.deleted for row in session.execute(select(Version.directory, Version.deleted))
        }
        finished_batch_ids = set(session.scalars(select(Batch.id).where(Batch.status.not_in(ACTIVE_BATCH_STATUSES))))
        deleted_ids = {
            row_id for table in (File, Job) for row_id in session.scalars(select(table.id).where(table.deleted))
        }
    for path in (*storage.files_directory.iterdir(), *storage.logs_directory.iterdir()):
        if path.name in deleted_ids:
            _remove_path(path)
    for path in paths:
        attempt_match = _ATTEMPT_PATH_PATTERN.fullmatch(path.name)
        if path.parent == storage.models_directory and path.name in deleted_by_directory:
            is_stale = deleted_by_directory[path.name]
        elif (search_match := _SEARCH_PATH_PATTERN.fullmatch(path.name)) and search_match["job"] in job_ids:
            is_stale = search_match["job"] not in active_jobs
        elif attempt_match and attempt_match["job"] in job_ids:
            job = active_jobs.get(attempt_match["job"])
            has_ended = ended_attempt and f"{path.name}.".startswith(f"{ended_attempt.name}.")
            is_in_use = job and int(attempt_match["attempt"] or 0) >= job.attempt and not has_ended
            is_current_checkpoint = job and job.checkpoint and job.checkpoint["file"] == path.name
            is_stale = not is_in_use and not is_current_checkpoint
        elif path.name in finished_batch_ids:
            is_stale = True
        else:
            is_stale = False
            with suppress(FileNotFoundError):
                is_temp_file = path.parent == storage.work_directory and path.suffix != ".lock"
                is_stale = is_temp_file and path.stat().st_mtime < time.time() - _TEMP_FILE_TTL_SECONDS
        if is_stale:
            _remove_path(path)
