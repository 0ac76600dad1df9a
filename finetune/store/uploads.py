"""Uploaded files, stored unmodified. Identical uploads are hard links to one copy."""

import filecmp
import hashlib
from collections import defaultdict
from contextlib import suppress
from typing import BinaryIO

from sqlalchemy import select
from sqlalchemy.orm import Session

from finetune.errors import Conflict, InvalidInput
from finetune.store.database import get_row
from finetune.store.model_references import format_version_id
from finetune.store.storage import Storage, flush_to_disk
from finetune.store.tables import (
    ACTIVE_BATCH_STATUSES,
    ACTIVE_JOB_STATUSES,
    Batch,
    File,
    Job,
    JobFile,
    Version,
    generate_id,
)


def _deduplicate_file(storage: Storage, file: File) -> None:
    """Replace `file` with a hard link to the oldest identical upload.

    This runs after the commit, so that concurrent uploads find each other.
    """
    with storage.open_session() as session:
        original_id = session.scalar(select(File.id).filter_by(sha256=file.sha256).order_by(File.serial).limit(1))
    if original_id in (None, file.id):
        return
    link_path = storage.work_directory / generate_id("link")
    with suppress(OSError):  # the original was deleted or cannot have another link: the copy remains
        link_path.hardlink_to(storage.files_directory / str(original_id))
        if filecmp.cmp(link_path, storage.files_directory / file.id, shallow=False):  # the original may be damaged
            link_path.replace(storage.files_directory / file.id)
    link_path.unlink(missing_ok=True)


def add_file(storage: Storage, content: BinaryIO, filename: str, purpose: str) -> File:
    """Store `content` as a new upload. Raise `InvalidInput` if it is empty."""
    path = storage.files_directory / generate_id("file")
    digest = hashlib.sha256()
    temp_path = storage.work_directory / path.name  # cleanup deletes it if the service is killed
    try:
        with temp_path.open("wb") as temp_file:
            while chunk := content.read(1 << 20):
                temp_file.write(chunk)
                digest.update(chunk)
        size = temp_path.stat().st_size
        if size == 0:
            raise InvalidInput(f"{filename} is empty.", "file")
        flush_to_disk(temp_path)
        temp_path.rename(path)
        flush_to_disk(storage.files_directory)
        file = File(id=path.name, filename=filename, purpose=purpose, bytes=size, sha256=digest.hexdigest())
        with storage.begin_transaction() as session:
            session.add(file)
    except BaseException:
        temp_path.unlink(missing_ok=True)
        path.unlink(missing_ok=True)
        raise
    _deduplicate_file(storage, file)
    return file


def find_dependents(session: Session, file_ids: list[str]) -> dict[str, str]:
    """Map each of `file_ids` that is in use to an active job or batch that reads it, as "job ID" or "batch ID"."""
    job_query = (
        select(JobFile.file_id, Job.id)
        .join(Job)
        .where(JobFile.file_id.in_(file_ids), Job.status.in_(ACTIVE_JOB_STATUSES))
    )
    batch_query = select(Batch.input_file_id, Batch.id).where(
        Batch.input_file_id.in_(file_ids), Batch.status.in_(ACTIVE_BATCH_STATUSES)
    )
    return {
        file_id: f"{dependent_type} {dependent_id}"
        for dependent_type, query in (("batch", batch_query), ("job", job_query))
        for file_id, dependent_id in session.execute(query)
    }


def find_trained_versions(session: Session, file_ids: list[str]) -> dict[str, list[str]]:
    """Map each of `file_ids` to the ids of the live versions whose jobs read it."""
    query = select(JobFile.file_id, Version).join(Version, Version.job_id == JobFile.job_id)
    query = query.where(JobFile.file_id.in_(file_ids), ~Version.deleted).order_by(Version.name, Version.number)
    version_ids = defaultdict(list)
    for file_id, version in session.execute(query):
        version_ids[file_id].append(format_version_id(version))
    return version_ids


def remove_upload(storage: Storage, file_id: str) -> None:
    """Remove the upload only. `finetune.jobs.deletion` also erases the text that jobs copied from it."""
    with storage.begin_transaction() as session:
        file = get_row(session, File, file_id)
        if dependent := find_dependents(session, [file.id]).get(file.id):
            raise Conflict(f"The {dependent} needs this file. Wait for it to end, or cancel it.")
        file.deleted = True
        file.filename = ""
        file.sha256 = ""
    (storage.files_directory / file.id).unlink(missing_ok=True)
