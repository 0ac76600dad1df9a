"""A real service in a subprocess, small training files for it, and polling helpers."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil

from finetune import Client

JOBS_PATH = "/v1/fine_tuning/jobs"
FAST_HYPERPARAMETERS = {"max_steps": 40, "learning_rate": 3e-3}
LONG_RUN_HYPERPARAMETERS = {"max_steps": 10**6, "patience": 1000}  # the job runs until it is cancelled
# Maps each label of CLASSIFICATION_CSV to the word that its texts contain.
LABEL_KEYWORDS = {"zebra": "stripes", "apple": "fruit", "10": "ten", "<b>2</b>|": "two"}
CLASSIFICATION_CSV = "text,label\n" + "".join(
    f"{word} {word} {index},{label}\n" for index in range(30) for label, word in LABEL_KEYWORDS.items()
)
GENERATION_JSONL = "".join(
    json.dumps({"prompt": prompt, "completion": completion}) + "\n"
    for prompt, completion in [("ping", "pong"), ("tick", "tock 茶🙂 tock")] * 8
)


def wait_until(condition, timeout=180):
    """Poll `condition` and return its first truthy result. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was not met within timeout={timeout} s."
        time.sleep(0.1)
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def has_exited(process):
    """Return whether the psutil `process` has exited, even if it has not been reaped."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Service(Client):
    """A client that also starts and stops its own `finetune serve` process.

    Each keyword in `settings` becomes a `FINETUNE_*` environment variable of that process.
    """

    executable = Path(sys.executable).with_name("finetune")

    def __init__(self, home, **settings):
        port = find_free_port()
        self.home = home
        self.url = f"http://127.0.0.1:{port}"
        self.log_path = home.with_name(f"{home.name}.log")
        self.workers = []
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("FINETUNE_")}
        for name, value in ({"threads": 1} | settings | {"home": home, "port": port}).items():
            self.environment[f"FINETUNE_{name.upper()}"] = str(value)
        super().__init__(self.url, settings.get("api_key"))

    def _spawn_command(self, command):
        with self.log_path.open("ab") as log:
            return subprocess.Popen(
                [self.executable, command], env=self.environment, stdout=log, stderr=log, cwd=self.home.parent
            )

    def start(self):
        self.process = self._spawn_command("serve")
        wait_until(self._is_healthy)

    def start_worker(self):
        worker = self._spawn_command("worker")
        self.workers.append(worker)
        return worker

    def _is_healthy(self):
        assert self.process.poll() is None, self.log_path.read_text()
        try:
            return self.http.get("/health").is_success
        except httpx.TransportError:
            return False

    def stop(self):
        """Terminate the workers and the server, and return the server's exit code."""
        for process in (*self.workers, self.process):
            process.terminate()
            process.send_signal(signal.SIGCONT)  # a test may have suspended it
        for worker in self.workers:
            worker.wait(60)
        return self.process.wait(60)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        super().__exit__()

    def list_job_processes(self):
        """Return the live job processes, which are grandchildren of the server or of a worker."""
        parents = [psutil.Process(process.pid) for process in (self.process, *self.workers) if process.poll() is None]
        launcher_pids = {child.pid for parent in parents for child in parent.children()}
        return [
            process
            for process in psutil.process_iter(["ppid"])
            if process.info["ppid"] in launcher_pids and not has_exited(process)
        ]

    def upload_text(self, content, filename="data.csv"):
        """Upload the string `content` and return the file's id."""
        return self.request("POST", "/v1/files", files={"file": (filename, content.encode())})["id"]

    def wait(self, job_id):
        try:
            wait_until(lambda: self.get_job({"id": job_id})["finished_at"])
        finally:  # a job that is still running after the timeout would block every later test
            self.http.post(f"{JOBS_PATH}/{job_id}/cancel")
        return super().wait(job_id)

    def run_job(self, content, filename="data.csv", **fields):
        """Submit a job on `content` and return it once it has ended, with any status."""
        job = self.submit(self.upload_text(content, filename), **fields)
        return self.wait(job["id"])

    def train(self, content, filename="data.csv", **fields):
        """Run a job on `content`, assert that it succeeded, and return it."""
        job = self.run_job(content, filename, **fields)
        assert job["status"] == "succeeded", (job["error"], (self.home / "logs" / job["id"]).read_text())
        return job

    def get_job(self, job):
        return self.request("GET", f"{JOBS_PATH}/{job['id']}")

    def list_events(self, job):
        return self.request("GET", f"{JOBS_PATH}/{job['id']}/events", params={"order": "asc"})["data"]

    def list_model_ids(self):
        return [model["id"] for model in self.request("GET", "/v1/models")["data"]]


def assert_error_response(response, status):
    """Assert that `response` has the HTTP `status` and OpenAI's error format, and return the error's message."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error["message"]
