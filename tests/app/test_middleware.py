"""Tests of the default access rules, the body size limits and the request log, on a live service."""

import stat

import httpx
import psutil

from finetune.store.keys import list_keys, revoke_key
from finetune.store.storage import Storage
from tests.support.server import JOBS_PATH, Service, assert_error_response, wait_until


def test_non_loopback_host_generates_key_once_and_requires_it(tmp_path):
    service = Service(tmp_path / "home", host="0.0.0.0", worker=False)
    key_path = service.home / "first-api-key"
    models_url = f"{service.url}/v1/models"
    keys = set()
    for _ in range(2):
        with service:
            key = key_path.read_text().strip()
            keys.add(key)
            for headers in ({}, {"Authorization": "Bearer wrong"}):
                assert "API key" in assert_error_response(httpx.get(models_url, headers=headers), 401)
            assert httpx.get(models_url, headers={"Authorization": f"Bearer {key}"}).is_success
        service.http = httpx.Client(base_url=service.url)  # leaving the `with` block closed the previous client
    assert len(keys) == 1
    assert stat.S_IMODE(key_path.stat().st_mode) == 0o600

    output = service.log_path.read_text()  # stdout and stderr
    assert f"cat {key_path}" in output
    assert key not in output
    paths_with_key = [path for path in service.home.iterdir() if path.is_file() and key.encode() in path.read_bytes()]
    assert paths_with_key == [key_path]

    storage = Storage(service.home)
    revoke_key(storage, list_keys(storage)[0].id)
    assert not key_path.exists()


def test_default_service_binds_loopback_and_rejects_foreign_host_and_origin(service):
    connections = psutil.Process(service.process.pid).net_connections()
    assert [connection.laddr.ip for connection in connections if connection.status == "LISTEN"] == ["127.0.0.1"]
    for headers in ({"Host": "rebound.example"}, {"Origin": "http://page.example"}):
        assert "FINETUNE_API_KEY" in assert_error_response(service.http.get("/v1/models", headers=headers), 403)
    assert service.http.get("/v1/models", headers={"Origin": service.url}).is_success
    assert "/v1/classify" in service.http.get("/openapi.json").json()["paths"]


def test_empty_and_oversized_bodies_are_rejected_and_not_stored(service):
    initial_paths = set((service.home / "files").iterdir())
    assert "empty" in assert_error_response(service.http.post("/v1/files", files={"file": ("a.csv", b"")}), 422)
    assert "16 MB" in assert_error_response(
        service.http.post("/v1/files", files={"file": ("a.csv", b"x" * 2**24)}), 413
    )
    chunked_body = iter([b'{"model": "' + b"x" * 2**20, b'"}'])  # sent without Content-Length
    assert "1 MB" in assert_error_response(service.http.post("/v1/classify", content=chunked_body), 413)
    assert set((service.home / "files").iterdir()) == initial_paths


def test_request_log_omits_successful_job_polling(service, classification_job):
    job_path = f"{JOBS_PATH}/{classification_job['id']}"
    paths = [job_path, f"{job_path}/events", f"{JOBS_PATH}/absent"]
    request_ids = [service.http.get(path).headers["x-request-id"] for path in paths]
    wait_until(lambda: request_ids[-1] in service.log_path.read_text())
    log = service.log_path.read_text()
    assert [request_id in log for request_id in request_ids] == [False, False, True]
