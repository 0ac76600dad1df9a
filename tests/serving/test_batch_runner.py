"""Tests of the batch runner. An error in one batch must not block later batches."""

import asyncio
import errno
import gzip
import io
import json
import os

import pytest

from app.compat.openai_batches import run_batch_request
from finetune.registry.versions import Registry
from finetune.serving.batch_runner import BatchRunner, cancel_batch, create_batch
from finetune.serving.service import InferenceService
from finetune.store.base_models import BaseModelStore
from finetune.store.database import get_row
from finetune.store.storage import Storage
from finetune.store.tables import Batch
from finetune.store.uploads import add_file
from tests.support.server import wait_until


@pytest.fixture
def storage(tmp_path):
    storage = Storage(tmp_path)
    storage.run_migrations()
    yield storage
    storage.engine.dispose()


def submit_batch(storage, behavior="succeed", compress=bytes):
    """Create a batch of one request, for which `handle_request` shows `behavior`."""
    line = json.dumps({"custom_id": behavior, "body": {"behavior": behavior}})
    file = add_file(storage, io.BytesIO(compress(line.encode())), "batch.jsonl", "batch")
    return create_batch(storage, file.id, "/v1/classify", None)


def wait_for_status(storage, batch, status):
    def find_batch():
        with storage.open_session() as session:
            row = get_row(session, Batch, batch.id)
        return row if row.status == status else None

    return wait_until(find_batch, 30)


async def handle_request(endpoint, body):
    if body["behavior"] == "hang":
        await asyncio.Event().wait()
    if body["behavior"] == "crash":
        raise RuntimeError("unexpected")
    if body["behavior"] == "disk full":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return 200, {}


def run_with_runner(storage, scenario):
    """Call `scenario(runner)` on a thread while a runner processes the batches."""

    async def run_scenario():
        runner = BatchRunner(storage, handle_request)
        try:
            await asyncio.to_thread(scenario, runner)
        finally:
            runner.close()

    asyncio.run(run_scenario())


def test_batch_runner_continues_after_failed_batches(storage):
    missing_input = submit_batch(storage)
    crashing = submit_batch(storage, "crash")
    disk_full = submit_batch(storage, "disk full")
    valid = submit_batch(storage, compress=gzip.compress)
    (storage.files_directory / missing_input.input_file_id).unlink()

    def check_batches(runner):
        assert wait_for_status(storage, valid, "completed").details["request_counts"]["completed"] == 1
        (error,) = wait_for_status(storage, missing_input, "failed").details["errors"]["data"]
        assert f"{missing_input.input_file_id} cannot be read" in error["message"]
        assert wait_for_status(storage, crashing, "failed").details["errors"]["data"][0]["code"] == "internal_error"
        assert cancel_batch(storage, disk_full.id).status == "cancelling"
        runner.wake()
        wait_for_status(storage, disk_full, "cancelled")

    run_with_runner(storage, check_batches)


def test_cancel_batch_interrupts_running_batch_and_ends_queued_batch_immediately(storage):
    running = submit_batch(storage, "hang")
    queued = submit_batch(storage)
    valid = submit_batch(storage)

    def check_batches(runner):
        wait_for_status(storage, running, "in_progress")
        assert cancel_batch(storage, queued.id).status == "cancelled"
        cancel_batch(storage, running.id)
        wait_for_status(storage, running, "cancelled")
        wait_for_status(storage, valid, "completed")

    run_with_runner(storage, check_batches)


def test_run_batch_request_rejects_n_above_request_limit(storage):
    async def run_oversized_request():
        inference = InferenceService(Registry(storage, BaseModelStore(storage)), 0, 2)
        try:
            return await run_batch_request(inference, "/v1/completions", {"model": "m", "prompt": "a", "n": 3})
        finally:
            inference.close()

    status, body = asyncio.run(run_oversized_request())
    assert status == 422
    assert body["error"]["param"] == "n"
    assert "FINETUNE_MAX_REQUESTS" in body["error"]["message"]
