"""Claims, leases and crash counts of job attempts, on SQLite and on PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from finetune.errors import TrainingFailed
from finetune.jobs import queue
from finetune.jobs.attempt import MAX_CONSECUTIVE_CRASHES, Attempt, StaleAttemptError
from finetune.jobs.cleanup import delete_stale_files
from tests.support.job_queue import WORKER_ID, load_job, save_checkpoint, submit_job


def test_attempt_claims_each_job_once(storage):
    job_ids = [submit_job(storage) for _ in range(10)]
    with ThreadPoolExecutor(6) as pool:
        claims = pool.map(
            lambda job_id: Attempt.claim_job(storage, job_id, WORKER_ID, 30),
            [job_id for job_id in job_ids for _ in range(6)],
        )
    assert sorted(attempt.job_id for attempt in claims if attempt) == sorted(job_ids)
    queue.requeue_expired_jobs(storage)
    assert {load_job(storage, job_id).status for job_id in job_ids} == {"running"}


def test_attempt_cannot_write_after_lease_expires(storage):
    job_id = submit_job(storage)
    stale_attempt = Attempt.claim_job(storage, job_id, WORKER_ID, -1)
    save_checkpoint(stale_attempt, 5)
    queue.requeue_expired_jobs(storage)
    current_attempt = Attempt.claim_job(storage, job_id, WORKER_ID, 30)
    save_checkpoint(current_attempt, 9)
    for write in (lambda: save_checkpoint(stale_attempt, 9), lambda: stale_attempt.event("info", "late")):
        with pytest.raises(StaleAttemptError):
            write()
    stale_attempt.fail_job(TrainingFailed("late"))
    stale_attempt.release_job(None)
    delete_stale_files(storage, ended_attempt=stale_attempt)
    assert (load_job(storage, job_id).status, stale_attempt.get_status()) == ("running", None)
    assert [path.read_text() for path in storage.checkpoints_directory.iterdir()] == [f"{current_attempt.number} at 9"]


def test_attempt_fails_job_only_after_consecutive_crashes(storage):
    job_id = submit_job(storage)
    for crash_count in range(1, 2 * MAX_CONSECUTIVE_CRASHES - 1):
        attempt = Attempt.claim_job(storage, job_id, WORKER_ID, 30)
        if crash_count == MAX_CONSECUTIVE_CRASHES - 1:
            save_checkpoint(attempt, 1)
        attempt.release_job(TrainingFailed("Simulated failure."))
    assert (
        load_job(storage, job_id).error["message"]
        == f"Simulated failure. That happened {MAX_CONSECUTIVE_CRASHES} times in a row."
    )
    delete_stale_files(storage)
    assert not list(storage.checkpoints_directory.iterdir())
