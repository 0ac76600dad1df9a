"""ORM models of the database tables. A schema change requires a migration."""

import secrets
import time
from typing import Any, ClassVar

from sqlalchemy import JSON, BigInteger, ForeignKey, ForeignKeyConstraint, String, TypeDecorator, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from finetune.schemas import Json

ACTIVE_JOB_STATUSES = ("queued", "running", "paused")
ACTIVE_BATCH_STATUSES = ("validating", "in_progress", "cancelling")
JOB_STATUSES = (*ACTIVE_JOB_STATUSES, "succeeded", "failed", "cancelled")


def get_unix_time() -> int:
    return int(time.time())


def generate_id(prefix: str) -> str:
    return f"{prefix}-{secrets.token_hex(12)}"


class _SanitizedString(TypeDecorator):
    """A string type that replaces NUL, which PostgreSQL rejects, and lone surrogates, which every database rejects."""

    impl = String
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Any) -> str | None:
        return value and value.replace("\0", "\ufffd").encode(errors="replace").decode()


class Table(DeclarativeBase):
    type_annotation_map: ClassVar = {Json: JSON, list[str]: JSON, str: _SanitizedString}


class ResourceTable(Table):
    """A table whose rows have a public `id`. `serial` is the sort key for pagination."""

    __abstract__ = True
    serial: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    created_at: Mapped[int] = mapped_column(BigInteger, default=get_unix_time)


class SoftDeleteTable(ResourceTable):
    """A table whose deleted rows remain as tombstones, so their ids stay valid cursors. `get_row` ignores them."""

    __abstract__ = True
    deleted: Mapped[bool] = mapped_column(default=False)


class File(SoftDeleteTable):
    __tablename__ = "files"
    filename: Mapped[str]
    purpose: Mapped[str]
    bytes: Mapped[int] = mapped_column(BigInteger)
    sha256: Mapped[str] = mapped_column(index=True)


class Job(SoftDeleteTable):
    __tablename__ = "jobs"
    status: Mapped[str] = mapped_column(index=True)
    # Incremented each time a worker claims the job. Writes from earlier attempts are rejected.
    attempt: Mapped[int] = mapped_column(default=0)
    request: Mapped[Json]
    plan: Mapped[Json]
    report: Mapped[Json]
    progress: Mapped[Json] = mapped_column(default=dict)
    result: Mapped[Json] = mapped_column(default=dict)
    error: Mapped[Json | None]
    finished_at: Mapped[int | None] = mapped_column(BigInteger)
    worker: Mapped[str | None]
    lease_ends: Mapped[int | None] = mapped_column(BigInteger)  # Unix time on the database's clock
    checkpoint: Mapped[Json | None]
    crashes: Mapped[int] = mapped_column(default=0)  # since the last checkpoint
    interruptions: Mapped[int] = mapped_column(default=0)  # worker failures since the last checkpoint
    request_hash: Mapped[str | None] = mapped_column(index=True)
    idempotency_key: Mapped[str | None] = mapped_column(index=True)
    # Set while a full disk pauses the job: it resumes once this many bytes are free, or at `lease_ends`.
    resume_free_bytes: Mapped[int | None] = mapped_column(BigInteger)


class JobFile(Table):
    """A file that a job reads. A file that release 0.3.0 or earlier deleted has no row in `files`."""

    __tablename__ = "job_files"
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), primary_key=True)
    file_id: Mapped[str] = mapped_column(primary_key=True, index=True)
    erased: Mapped[bool] = mapped_column(default=False)  # whether the job's copies of the file's text are erased


class Event(ResourceTable):
    __tablename__ = "events"
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), index=True)
    level: Mapped[str]
    message: Mapped[str]
    data: Mapped[Json | None]


class Version(Table):
    """A model version. A deleted version keeps its row, so that its number is never reused."""

    __tablename__ = "versions"
    __table_args__ = (UniqueConstraint("job_id"),)
    name: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    job_id: Mapped[str | None] = mapped_column(ForeignKey("jobs.id"))  # None for an imported model
    directory: Mapped[str] = mapped_column("folder")  # a name under `Storage.models_directory`
    created_at: Mapped[int] = mapped_column(BigInteger, default=get_unix_time)
    deleted: Mapped[bool] = mapped_column(default=False)


class Alias(Table):
    __tablename__ = "aliases"
    __table_args__ = (ForeignKeyConstraint(["name", "number"], ["versions.name", "versions.number"]),)
    name: Mapped[str] = mapped_column(primary_key=True)
    alias: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int]


class Batch(ResourceTable):
    __tablename__ = "batches"
    status: Mapped[str]
    endpoint: Mapped[str]
    input_file_id: Mapped[str]
    lease_ends: Mapped[int] = mapped_column(BigInteger, default=0)
    details: Mapped[Json]


class Key(ResourceTable):
    """An API key. A revoked key keeps its row, so that revoking the last key does not disable authentication."""

    __tablename__ = "keys"
    name: Mapped[str]
    scope: Mapped[str]
    sha256: Mapped[str] = mapped_column(unique=True)
    revoked: Mapped[bool] = mapped_column(default=False)


class WebhookEvent(ResourceTable):
    """An undelivered webhook event, inserted in the same transaction as the change that it reports."""

    __tablename__ = "notices"
    type: Mapped[str]
    subject: Mapped[str]
    due_at: Mapped[int] = mapped_column(BigInteger, default=0)
    tries: Mapped[int] = mapped_column(default=0)
    delivered: Mapped[list[str]] = mapped_column(default=list)  # hashes of the URLs that need no retry
