"""Job submission, idempotency and version registration, on SQLite and on PostgreSQL."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import func, select

from finetune.errors import Conflict, NotFound, TrainingFailed
from finetune.jobs import queue
from finetune.jobs.attempt import Attempt
from finetune.registry.versions import Registry
from finetune.schemas.jobs import DataReport
from finetune.store.base_models import BaseModelStore
from finetune.store.database import get_row
from finetune.store.model_references import format_version_id
from finetune.store.tables import Job
from tests.support.job_queue import PLAN, WORKER_ID, create_submission, submit_job


def test_submission_deduplicates_retried_requests(storage):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: submit_job(storage, idempotency_key="k"), range(8)))) == 1
    with pytest.raises(Conflict, match="different body"):
        submit_job(storage, idempotency_key="k", seed=1)
    assert submit_job(storage, seed=2) == submit_job(storage, seed=2, is_retry=True) != submit_job(storage, seed=2)
    slow_submission = create_submission(storage, seed=3)
    assert (
        submit_job(storage, seed=3, is_retry=True)
        == slow_submission.create_job(PLAN, DataReport(rows={"training": 8})).id
    )
    with storage.open_session() as session:
        assert session.scalar(select(func.count(Job.id))) == 4


def test_registry_assigns_unique_version_numbers_and_protects_versions_in_use(storage):
    registry = Registry(storage, BaseModelStore(storage))

    def register_version(_):
        job_id = submit_job(storage)
        with storage.begin_transaction() as session:
            version = registry.add_version(session, "m", job_id, job_id)
            time.sleep(0.005)
        return format_version_id(version)

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(register_version, range(4))) == ["m:1", "m:2", "m:3", "m:4"]
    assert registry.get_version("m").number == 1
    registry.set_alias("m", "production", 2)
    child_job_id = submit_job(storage, PLAN.model_copy(update={"parent": "m:3"}))
    for reference, expected_message in (("m:2", "m@production"), ("m:3", child_job_id)):
        with pytest.raises(Conflict, match=expected_message):
            registry.delete_version(reference)
    registry.delete_version("m:4")
    assert (registry.get_version("m").number, register_version(None)) == (2, "m:5")
    for reference in ("m:4", "m\0", "m@\ud800"):
        with pytest.raises(NotFound):
            registry.get_version(reference)


def test_submission_retry_creates_new_job_after_cancellation_or_failure(storage):
    cancelled_id = queue.cancel_job(storage, submit_job(storage)).id
    failed_id = submit_job(storage, is_retry=True)
    Attempt.claim_job(storage, failed_id, WORKER_ID, 30).fail_job(TrainingFailed("Simulated failure."))
    queued_id = submit_job(storage, is_retry=True)
    assert len({cancelled_id, failed_id, queued_id}) == 3
    assert submit_job(storage, is_retry=True) == queued_id


def test_submission_matches_idempotency_key_stored_by_older_schema(storage):
    job_id = submit_job(storage, idempotency_key="k", metadata={"a": "1", "b": "2"})
    with storage.begin_transaction() as session:
        row = get_row(session, Job, job_id)
        row.request = {name: value for name, value in row.request.items() if name != "devices"}
        row.request_hash = "the hash of the earlier schema"
    assert submit_job(storage, idempotency_key="k", metadata={"b": "2", "a": "1"}) == job_id
    with pytest.raises(Conflict, match="different body"):
        submit_job(storage, idempotency_key="k", metadata={"a": "1", "b": "2"}, devices=2)
