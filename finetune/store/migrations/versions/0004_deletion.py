"""Tombstones for files and jobs, the files of each job, and the resume condition of a job on a full disk."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    for table in ("files", "jobs"):
        op.add_column(table, sa.Column("deleted", sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("jobs", sa.Column("resume_free_bytes", sa.BigInteger))
    op.create_index("ix_files_sha256", "files", ["sha256"])
    job_files = op.create_table(
        "job_files",
        sa.Column("job_id", sa.String, sa.ForeignKey("jobs.id"), primary_key=True),
        sa.Column("file_id", sa.String, primary_key=True, index=True),
        sa.Column("erased", sa.Boolean, nullable=False),
    )
    jobs = sa.table("jobs", sa.column("id"), sa.column("plan", sa.JSON))
    rows = []
    for job_id, plan in op.get_bind().execute(sa.select(jobs)):
        files = [*plan["training_files"], plan["validation_file"], plan.get("unlabelled_file")]
        file_ids = {file["id"] for file in files if file}
        rows += [{"job_id": job_id, "file_id": file_id, "erased": False} for file_id in file_ids]
    op.bulk_insert(job_files, rows)
