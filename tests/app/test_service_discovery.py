"""Tests of how a command finds or starts the service of a home directory."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from app import service_discovery
from tests.support.server import wait_until

# Delays the service between locking its home directory and publishing its address. The delay exceeds the 5 s for
# which a second service waits for that lock.
SLOW_START_HOOK = """
import sys, time
sys.addaudithook(lambda event, args: event == "import" and args[0] == "app.main" and time.sleep(6))
"""


def test_ensure_service_shares_one_process_and_reports_compilation_once(tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text(SLOW_START_HOOK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "kernels"))
    home = tmp_path / "home"
    barrier = threading.Barrier(3, timeout=180)
    stderr_chunks = []

    def run_command():
        try:
            with service_discovery.ensure_service(home) as (url, _):
                barrier.wait()
                barrier.wait()
                return url
        except Exception:
            barrier.abort()
            raise

    def has_compilation_notice():
        stderr_chunks.append(capsys.readouterr().err)
        return "Compiling kernels" in "".join(stderr_chunks)

    initial_children = set(psutil.Process().children())
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(run_command) for _ in range(2)]
        try:
            barrier.wait()
            wait_until(has_compilation_notice)
            service_processes = set(psutil.Process().children()) - initial_children
            barrier.wait()
        except BaseException:
            barrier.abort()
            raise
    assert len({future.result() for future in futures}) == 1
    assert len(service_processes) == 1
    assert "".join(stderr_chunks).count("Compiling kernels") == 1
    assert (home / "logs/service").read_text().count("Compiling") == 1
    _, alive_processes = psutil.wait_procs(service_processes, 60)
    assert not alive_processes


def test_ensure_service_waits_for_starting_service(tmp_path, monkeypatch):
    polled = threading.Event()
    monkeypatch.setattr(service_discovery.time, "sleep", lambda _: polled.set())

    def find_address():
        with service_discovery.ensure_service(tmp_path) as address:
            return address

    with ThreadPoolExecutor() as pool, service_discovery.mark_running(tmp_path):
        future = pool.submit(find_address)
        assert polled.wait(60)
        with service_discovery.publish_address(tmp_path, "http://127.0.0.1:1", None):
            assert future.result(60) == ("http://127.0.0.1:1", None)
    assert not (tmp_path / "logs").exists()


@pytest.mark.parametrize(
    ("host", "expected_host"),
    [("0.0.0.0", "127.0.0.1"), ("::", "::1"), ("::1", "::1"), ("fd00::5", "fd00::5"), ("localhost", "localhost")],
)
def test_build_url_returns_reachable_host_and_port(host, expected_host):
    url = httpx.URL(service_discovery.build_url(host, 8000))
    assert (url.host, url.port) == (expected_host, 8000)
