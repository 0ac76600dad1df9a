"""Files, jobs, events, versions and aliases."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _build_required_columns(**columns: type[sa.types.TypeEngine]) -> list[sa.Column]:
    return [sa.Column(name, column_type, nullable=False) for name, column_type in columns.items()]


def _build_resource_columns() -> list[sa.schema.SchemaItem]:
    columns = _build_required_columns(serial=sa.Integer, id=sa.String, created_at=sa.BigInteger)
    return [*columns, sa.PrimaryKeyConstraint("serial"), sa.UniqueConstraint("id")]


def upgrade() -> None:
    op.create_table(
        "files",
        *_build_resource_columns(),
        *_build_required_columns(filename=sa.String, purpose=sa.String, bytes=sa.BigInteger, sha256=sa.String),
    )
    op.create_table(
        "jobs",
        *_build_resource_columns(),
        *_build_required_columns(status=sa.String, attempt=sa.Integer),
        *_build_required_columns(request=sa.JSON, plan=sa.JSON, report=sa.JSON, progress=sa.JSON, result=sa.JSON),
        sa.Column("error", sa.JSON),
        sa.Column("finished_at", sa.BigInteger),
    )
    op.create_index("ix_jobs_status", "jobs", ["status"])
    op.create_table(
        "events",
        *_build_resource_columns(),
        *_build_required_columns(job_id=sa.String, level=sa.String, message=sa.String),
        sa.Column("data", sa.JSON),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"]),
    )
    op.create_index("ix_events_job_id", "events", ["job_id"])
    op.create_table(
        "versions",
        *_build_required_columns(
            name=sa.String, number=sa.Integer, job_id=sa.String, created_at=sa.BigInteger, deleted=sa.Boolean
        ),
        sa.PrimaryKeyConstraint("name", "number"),
        sa.UniqueConstraint("job_id"),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"]),
    )
    op.create_table(
        "aliases",
        *_build_required_columns(name=sa.String, alias=sa.String, number=sa.Integer),
        sa.PrimaryKeyConstraint("name", "alias"),
        sa.ForeignKeyConstraint(["name", "number"], ["versions.name", "versions.number"]),
    )
