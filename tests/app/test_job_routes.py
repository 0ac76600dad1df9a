"""In-process tests of the thread pools and the cancellation behind job planning and previews."""

import asyncio
import threading
from types import SimpleNamespace

import httpx
import pytest
from fastapi import FastAPI

from app.errors import add_exception_handlers
from app.routes import jobs
from finetune.errors import InvalidInput
from finetune.schemas.jobs import JobRequest
from finetune.store.storage import Storage
from tests.support.server import JOBS_PATH


def test_preview_is_cancelled_on_client_disconnect(monkeypatch):
    started = threading.Event()
    stopped = threading.Event()

    def preview_until_cancelled(registry, request, cancelled):
        started.set()
        if cancelled.wait(30):
            stopped.set()

    async def receive_disconnect():
        await asyncio.to_thread(started.wait, 30)
        return {"type": "http.disconnect"}

    monkeypatch.setattr(jobs, "preview_job", preview_until_cancelled)
    app_state = SimpleNamespace(registry=None)
    http_request = SimpleNamespace(receive=receive_disconnect)
    response = asyncio.run(jobs.create_job_preview(app_state, http_request, JobRequest(training_file="f")))
    assert response.status_code == 499
    assert stopped.wait(30)


@pytest.mark.parametrize(("path", "function_name"), [(JOBS_PATH, "plan_job"), (f"{JOBS_PATH}/preview", "preview_job")])
def test_planning_uses_bounded_pool_and_does_not_block_other_routes(tmp_path, monkeypatch, path, function_name):
    released = threading.Event()
    thread_ids = set()

    def block_until_released(*_):
        thread_ids.add(threading.get_ident())
        released.wait(60)
        raise InvalidInput("Rejected.")

    async def send_requests():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
            responses = asyncio.gather(*(client.post(path, json={"training_file": "f"}) for _ in range(50)))
            while len(thread_ids) < 2:
                await asyncio.sleep(0.01)
            assert (await client.get(JOBS_PATH)).json()["data"] == []
            assert not responses.done()
            released.set()
            return {response.status_code for response in await responses}

    monkeypatch.setattr(jobs, function_name, block_until_released)
    storage = Storage(tmp_path)
    storage.run_migrations()
    app = FastAPI()
    app.include_router(jobs.router)
    app.state.components = SimpleNamespace(storage=storage, registry=None)
    add_exception_handlers(app)
    assert asyncio.run(send_requests()) == {422}
    assert len(thread_ids) == 2
    storage.engine.dispose()
