"""Batches of inference requests."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    required_columns = {
        **dict.fromkeys(("status", "endpoint", "input_file_id"), sa.String),
        **dict.fromkeys(("created_at", "lease_ends"), sa.BigInteger),
        "details": sa.JSON,
    }
    op.create_table(
        "batches",
        sa.Column("serial", sa.Integer, primary_key=True),
        sa.Column("id", sa.String, nullable=False, unique=True),
        *(sa.Column(name, column_type, nullable=False) for name, column_type in required_columns.items()),
    )
