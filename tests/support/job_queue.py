"""Functions that submit and inspect jobs directly in the database, without a running worker."""

from finetune.jobs import queue
from finetune.schemas.jobs import DataReport, JobPlan, JobRequest
from finetune.store.database import get_row
from finetune.store.tables import Job
from tests.support.training import build_training_config

WORKER_ID = "live-worker"  # the `storage` fixture holds this worker's lock
PLAN = JobPlan(
    name="m",
    task="classification",
    base={"id": "b", "revision": "r"},
    parent=None,
    labels=[],
    training_files=[],
    validation_file=None,
    columns={},
    format={},
    tuning="lora",
    precision="auto",
    seed=0,
    recipe=build_training_config(),
)


def create_submission(storage, idempotency_key=None, is_retry=False, **fields):
    return queue.Submission(storage, JobRequest(training_file="f", **fields), idempotency_key, is_retry)


def submit_job(storage, plan=PLAN, **options):
    return create_submission(storage, **options).create_job(plan, DataReport(rows={"training": 8})).id


def load_job(storage, job_id):
    with storage.open_session() as session:
        return get_row(session, Job, job_id)


def save_checkpoint(attempt, step):
    temp_path = attempt.storage.work_directory / "file"
    temp_path.write_text(f"{attempt.number} at {step}")
    attempt.commit_checkpoint(temp_path, {"step": step})
