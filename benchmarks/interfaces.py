"""Time the same classifications through REST, the Python client, the CLI and the batch API, for one text and many."""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import httpx

from benchmarks.service import describe_hardware, start_service
from benchmarks.timing import time_call
from benchmarks.workloads import WORKLOADS
from finetune import Client


def _measure_median_seconds(function: Callable[[], object], repeat_count: int) -> float:
    return median(time_call(function) for _ in range(repeat_count))


def _run_cli(*arguments: object) -> None:
    subprocess.run([Path(sys.executable).with_name("finetune"), *map(str, arguments)], check=True, capture_output=True)


def _run_batch(client: Client, input_path: Path) -> None:
    file_id = client.upload(input_path, "batch")
    batch = client.request("POST", "/v1/batches", json={"input_file_id": file_id, "endpoint": "/v1/classify"})
    while not batch["output_file_id"]:
        time.sleep(0.02)
        batch = client.request("GET", f"/v1/batches/{batch['id']}")
    client.http.get(f"/v1/files/{batch['output_file_id']}/content")


def _prepare_calls(
    client: Client, http_client: httpx.Client, model: str, texts: list[str], directory: Path
) -> dict[str, Callable[[], object]]:
    """Write the input files to `directory`, and return for each interface a function that classifies `texts`."""
    csv_path = directory / "in.csv"
    with csv_path.open("w", newline="") as file:
        csv.writer(file).writerows([["text"], *([text] for text in texts)])
    batch_path = directory / "in.jsonl"
    batch_requests = [
        {"custom_id": str(index), "body": {"model": model, "input": text, "top_k": 1}}
        for index, text in enumerate(texts)
    ]
    batch_path.write_text("\n".join(map(json.dumps, batch_requests)))
    cli_arguments = texts if len(texts) == 1 else ["--file", csv_path, "--output", directory / "out.csv"]
    return {
        "REST": lambda: http_client.post("/v1/classify", json={"model": model, "input": texts, "top_k": 1}).json(),
        "Client": lambda: client.classify(model, texts, top_k=1),
        "finetune predict": lambda: _run_cli("predict", model, *cli_arguments, "--url", http_client.base_url),
        "A batch": lambda: _run_batch(client, batch_path),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("home", type=Path)
    parser.add_argument("--model", default="banking77")
    args = parser.parse_args()
    texts = [text for text, _ in WORKLOADS["banking77"].load_test_cases(args.data)]
    print(describe_hardware())
    startup_seconds = _measure_median_seconds(lambda: _run_cli("--help"), 5)
    print(f"finetune --help: {startup_seconds:.3f} s")
    with start_service(args.home) as client, httpx.Client(base_url=client.http.base_url, timeout=None) as http_client:
        client.classify(args.model, texts[:50])
        for text_count, repeat_count in ((1, 9), (len(texts), 1)):
            with tempfile.TemporaryDirectory() as directory:
                calls = _prepare_calls(client, http_client, args.model, texts[:text_count], Path(directory))
                for name, call in calls.items():
                    seconds = _measure_median_seconds(call, repeat_count)
                    print(f"{name}, {text_count} texts: {seconds:.3f} s", flush=True)


if __name__ == "__main__":
    main()
