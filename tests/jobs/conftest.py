"""Fixtures for the job queue tests."""

import pytest

from finetune.jobs import queue
from finetune.store.storage import Storage
from tests.support.job_queue import WORKER_ID


@pytest.fixture(params=["sqlite", "postgresql"])
def storage(request, tmp_path):
    database_url = request.getfixturevalue("database_factory")() if request.param == "postgresql" else None
    storage = Storage(tmp_path, database_url)
    storage.run_migrations()
    with queue.get_worker_lock(storage, WORKER_ID):
        yield storage
    storage.engine.dispose()
