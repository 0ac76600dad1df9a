"""Job leases and checkpoints, a directory for each version, API keys, and webhook events."""

import time

import sqlalchemy as sa
from alembic import context, op

revision = "0002"
down_revision = "0001"


def _build_resource_columns() -> list[sa.schema.SchemaItem]:
    return [
        sa.Column("serial", sa.Integer, primary_key=True),
        sa.Column("id", sa.String, nullable=False, unique=True),
        sa.Column("created_at", sa.BigInteger, nullable=False),
    ]


def upgrade() -> None:
    for column in (
        sa.Column("worker", sa.String),
        sa.Column("lease_ends", sa.BigInteger),
        sa.Column("checkpoint", sa.JSON),
        sa.Column("crashes", sa.Integer, nullable=False, server_default="0"),
        sa.Column("interruptions", sa.Integer, nullable=False, server_default="0"),
        sa.Column("request_hash", sa.String),
        sa.Column("idempotency_key", sa.String),
    ):
        op.add_column("jobs", column)
    op.create_index("ix_jobs_request_hash", "jobs", ["request_hash"])
    op.create_index("ix_jobs_idempotency_key", "jobs", ["idempotency_key"])

    op.add_column("versions", sa.Column("folder", sa.String))
    op.execute("UPDATE versions SET folder = job_id")
    with op.batch_alter_table("versions") as versions:
        versions.alter_column("folder", nullable=False)
        versions.alter_column("job_id", nullable=True)

    keys = op.create_table(
        "keys",
        *_build_resource_columns(),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("scope", sa.String, nullable=False),
        sa.Column("sha256", sa.String, nullable=False, unique=True),
        sa.Column("revoked", sa.Boolean, nullable=False),
    )
    if (first_key_path := context.config.attributes["root"] / "api-key.sha256").exists():
        key = {"id": "key-first", "name": "first start", "scope": "full", "sha256": first_key_path.read_text().strip()}
        op.bulk_insert(keys, [key | {"created_at": int(time.time()), "revoked": False}])

    op.create_table(
        "notices",
        *_build_resource_columns(),
        sa.Column("type", sa.String, nullable=False),
        sa.Column("subject", sa.String, nullable=False),
        sa.Column("due_at", sa.BigInteger, nullable=False),
        sa.Column("tries", sa.Integer, nullable=False),
        sa.Column("delivered", sa.JSON, nullable=False),
    )
