"""Resumption of jobs that a full disk paused, on SQLite and on PostgreSQL."""

from finetune.errors import DiskFull
from finetune.jobs import disk_pauses, queue
from finetune.jobs.attempt import Attempt
from finetune.jobs.cleanup import delete_stale_files
from finetune.store.database import get_row
from finetune.store.tables import Job
from tests.support.job_queue import WORKER_ID, load_job, save_checkpoint, submit_job


def test_resume_jobs_with_space_skips_jobs_paused_by_user(storage, monkeypatch):
    def get_statuses(free_megabytes):
        monkeypatch.setattr(disk_pauses, "get_free_bytes", lambda _: free_megabytes << 20)
        disk_pauses.resume_jobs_with_space(storage)
        return [load_job(storage, job_id).status for job_id in job_ids]

    job_ids = [submit_job(storage) for _ in range(3)]
    get_statuses(100)
    for job_id in job_ids:
        attempt = Attempt.claim_job(storage, job_id, WORKER_ID, 30)
        save_checkpoint(attempt, 7)
        attempt.release_job(DiskFull())
    queue.pause_job(storage, job_ids[1])
    with storage.begin_transaction() as session:
        get_row(session, Job, job_ids[2]).lease_ends = 0  # its periodic retry is due
    assert get_statuses(1) == ["paused", "paused", "paused"]
    assert get_statuses(101) == ["paused", "paused", "queued"]
    assert get_statuses(200) == ["queued", "paused", "queued"]
    delete_stale_files(storage)
    assert len(list(storage.checkpoints_directory.iterdir())) == 3
