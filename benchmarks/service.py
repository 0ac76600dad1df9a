"""Utilities that start the service under test, upload data and run jobs."""

import json
import os
import platform
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

from benchmarks.public_datasets import Pair
from benchmarks.workloads import Workload
from finetune import Client
from finetune.response_types import Event
from finetune.system_resources import count_usable_cores, get_memory_limit


@contextmanager
def start_server(*command: str | Path, **popen_options: Any) -> Iterator[tuple[str, subprocess.Popen]]:
    """Run `command` with --port set to a free port, and yield its URL and process once /health responds."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen([*map(str, command), "--port", str(port)], **popen_options) as server:
        try:
            while True:
                if server.poll() is not None:
                    raise RuntimeError(f"The server exited during startup with status {server.returncode}.")
                try:
                    httpx.get(f"{url}/health")
                    break
                except httpx.TransportError:
                    time.sleep(0.1)
            yield url, server
        finally:
            server.terminate()


def build_serve_command(home: Path) -> list[str | Path]:
    return [Path(sys.executable).with_name("finetune"), "serve", "--home", home]


@contextmanager
def start_service(home: Path) -> Iterator[Client]:
    """Run the service on `home` and yield a client. Local base models are read from `home`/sources."""
    model_directory = home / "sources"
    model_directory.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"FINETUNE_MODEL_DIR": str(model_directory)}
    command = build_serve_command(home)
    with start_server(*command, stderr=subprocess.DEVNULL, env=environment) as (url, _), Client(url) as client:
        yield client


def build_input_item(source: Any) -> dict[str, Any]:
    """Convert a text, a tuple of two texts or a list of chat messages to an input object of the API."""
    if isinstance(source, list):
        return {"messages": source}
    if isinstance(source, tuple):
        text, text_pair = source
        return {"text": text, "text_pair": text_pair}
    return {"text": source}


def upload_pairs(client: Client, pairs: list[Pair]) -> str:
    """Upload `pairs` as a JSONL file and return its id."""
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl", encoding="utf-8") as file:
        for source, target in pairs:
            if isinstance(source, list):
                row = build_input_item([*source, {"role": "assistant", "content": target}])
            else:
                row = build_input_item(source) | {"target": target}
            print(json.dumps(row), file=file)
        file.flush()
        return client.upload(file.name)


def run_job(client: Client, workload: Workload, file_id: str, **fields: Any) -> dict[str, Any]:
    """Run a job to completion and return it, with first_step_seconds and job_seconds measured from submission."""
    start_time = time.perf_counter()
    step_timestamps = []

    def record_step_time(event: Event) -> None:
        if event["data"]:
            step_timestamps.append(time.perf_counter())

    job = client.submit(file_id, **{"task": workload.task, "model": workload.model} | fields)
    job = client.wait(job["id"], record_step_time)
    if job["status"] != "succeeded":
        raise RuntimeError(job["error"])
    return job | {
        "first_step_seconds": step_timestamps[0] - start_time if step_timestamps else None,
        "job_seconds": time.perf_counter() - start_time,
    }


def describe_hardware() -> str:
    cpu_names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu_name = cpu_names[0] if cpu_names else platform.machine()
    return f"{count_usable_cores()} cores of {cpu_name}, {get_memory_limit() / 2**30:.0f} GB"
