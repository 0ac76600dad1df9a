"""Deletion of files and jobs, and erasure of every stored copy of a deleted file's text.

A deletion first commits a tombstone. Pending erasures are derived from the database, so an interrupted erasure is
completed later.
"""

import json
import logging
import re
from pathlib import Path

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from finetune.errors import Conflict
from finetune.jobs.cleanup import delete_stale_files
from finetune.schemas import Json
from finetune.schemas.jobs import DataReport
from finetune.schemas.manifest import EVALUATION_FILE
from finetune.store.database import get_row
from finetune.store.model_references import LIVE_VERSIONS
from finetune.store.storage import Storage, flush_to_disk
from finetune.store.tables import ACTIVE_JOB_STATUSES, Event, File, Job, JobFile, Version, generate_id
from finetune.store.uploads import remove_upload
from finetune.tasks.ngram_table import NGRAM_TABLE_FILE

logger = logging.getLogger(__name__)
# A message includes user data only after a colon, an opening quote or an opening bracket.
_USER_DATA_PATTERN = re.compile(r"""(:\s|\s*(?<!\w)['"\[]).*""", re.DOTALL)
_LIVE_FILE_IDS = select(File.id).where(~File.deleted)
_PENDING_ERASURES = select(JobFile).where(~JobFile.erased, JobFile.file_id.not_in(_LIVE_FILE_IDS))


def _redact_message(message: str) -> str:
    return _USER_DATA_PATTERN.sub(" [erased]", message)


def _replace_json(storage: Storage, path: Path, content: object) -> None:
    """Atomically replace the file at `path` with `content` as JSON."""
    temp_path = storage.work_directory / generate_id("erasure")
    try:
        temp_path.write_text(json.dumps(content), encoding="utf-8")
        flush_to_disk(temp_path)
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)
    flush_to_disk(path.parent)


def _filter_evaluation(path: Path, kept_filenames: set[str]) -> Json:
    """Return the evaluation at `path` without the rows whose file is not in `kept_filenames`."""

    def should_keep(entry: object) -> bool:
        return not isinstance(entry, dict) or "file" not in entry or entry["file"] in kept_filenames

    try:
        evaluation = json.loads(path.read_bytes())
    except ValueError:  # a truncated file cannot be filtered, but still contains text
        return {}
    return {
        name: list(filter(should_keep, value)) if isinstance(value, list) else value
        for name, value in evaluation.items()
    }


def _erase_version_text(storage: Storage, session: Session, job: Job, version: Version) -> None:
    directory = storage.models_directory / version.directory
    if (directory / EVALUATION_FILE).exists():
        files = list(filter(None, [*job.plan["training_files"], job.plan["validation_file"]]))
        live_ids = set(session.scalars(_LIVE_FILE_IDS.where(File.id.in_([file["id"] for file in files]))))
        # Rows identify their file by filename, so rows of a live file with a deleted file's name are erased too.
        deleted_filenames = {file["filename"] for file in files if file["id"] not in live_ids}
        kept_filenames = {file["filename"] for file in files} - deleted_filenames
        evaluation = _filter_evaluation(directory / EVALUATION_FILE, kept_filenames)
        _replace_json(storage, directory / EVALUATION_FILE, evaluation)
    if (directory / NGRAM_TABLE_FILE).exists():
        _replace_json(storage, directory / NGRAM_TABLE_FILE, [])


def _erase_job_text(storage: Storage, session: Session, job: Job) -> None:
    (storage.logs_directory / job.id).unlink(missing_ok=True)
    job.report = job.report | {
        "examples": [],
        "columns": [],
        "skipped": [row | {"reason": _redact_message(row["reason"])} for row in job.report["skipped"]],
        "warnings": [_redact_message(warning) for warning in job.report["warnings"]],
    }
    if job.error:
        job.error = job.error | {"message": _redact_message(job.error["message"])}
    for event in session.scalars(select(Event).where(Event.job_id == job.id, Event.level != "info")):
        event.message = _redact_message(event.message)
    if version := session.scalar(LIVE_VERSIONS.filter_by(job_id=job.id)):
        _erase_version_text(storage, session, job, version)
    else:  # no model needs the labels, which are free text if the target column was wrong
        job.report = job.report | {"labels": {}}
        job.plan = job.plan | {"labels": None}


def erase_deleted_text(storage: Storage, file_id: str | None = None) -> None:
    """Erase the text that jobs and versions copied from the deleted file `file_id` (default: all deleted files)."""
    pending_query = _PENDING_ERASURES.filter_by(file_id=file_id) if file_id else _PENDING_ERASURES
    with storage.open_session() as session:
        job_ids = {job_file.job_id for job_file in session.scalars(pending_query)}
    for job_id in job_ids:
        # The write lock also serialises changes to the version's files.
        with storage.begin_transaction() as session:
            _erase_job_text(storage, session, session.scalars(select(Job).filter_by(id=job_id)).one())
            for job_file in session.scalars(_PENDING_ERASURES.filter_by(job_id=job_id)).all():
                job_file.erased = True
    if job_ids:
        storage.purge_deleted_content()


def complete_erasures(storage: Storage) -> None:
    """Complete interrupted erasures, and those of files that an earlier release deleted. Errors are logged."""
    try:
        erase_deleted_text(storage)
    except Exception:
        logger.exception("The text of a deleted file could not be erased, and the erasure will be retried")


def delete_file(storage: Storage, file_id: str) -> None:
    """Delete an upload and erase every stored copy of its text."""
    remove_upload(storage, file_id)
    delete_stale_files(storage)  # checkpoints and temporary files also contain rows
    erase_deleted_text(storage, file_id)


def delete_job(storage: Storage, job_id: str) -> None:
    """Delete a finished job, including the trials of a search. Registered versions are unaffected."""
    with storage.begin_transaction() as session:
        job = get_row(session, Job, job_id)
        if job.status in ACTIVE_JOB_STATUSES:
            raise Conflict(f"The job is {job.status}. Wait for it to end, or cancel it.")
        if job.plan.get("is_trial"):
            search_id = job.request["metadata"]["search"]
            if session.scalar(select(Job.id).where(Job.id == search_id, Job.status.in_(ACTIVE_JOB_STATUSES))):
                raise Conflict(f"The search {search_id} needs this trial. Wait for it to end, or cancel it.")
        job_ids = [job.id, *(trial["id"] for trial in job.result.get("trials", ()))]
        session.execute(delete(Event).where(Event.job_id.in_(job_ids)))
        for tombstone in session.scalars(select(Job).where(Job.id.in_(job_ids))):
            tombstone.deleted = True
            tombstone.request = tombstone.request | {"metadata": None}
            tombstone.report = DataReport().model_dump()
            tombstone.result = {}
            tombstone.error = None
            tombstone.request_hash = None
            tombstone.idempotency_key = None
    delete_stale_files(storage)
    storage.purge_deleted_content()
