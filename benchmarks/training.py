"""Compare training throughput and peak memory with transformers' Trainer, on the same rows, batch size and layers."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.service import describe_hardware, run_job, start_service, upload_pairs
from benchmarks.trainer_peer import select_benchmark_pairs
from benchmarks.workloads import WORKLOADS
from finetune import Client
from finetune.ops.device import select_compute

_DEFAULT_WORKLOADS = ["banking77", "e2e", "scitldr", "movie-reviews"]
_BATCH_COUNTS = {
    "banking77": 10,
    "e2e": 10,
    "scitldr": 10,
    "movie-reviews": 3,
    "nlupp": 25,
    "stsb": 25,
    "wnut17": 25,
    "e2e-questions": 25,
    "e2e-t5": 10,
    "mts-chat": 6,
    "hotels-zh": 5,
}
_EPOCH_COUNT = 2


def measure_service(client: Client, workload_name: str, data_directory: Path, tuning: str) -> dict[str, Any]:
    """Run a job on the service and return it, with examples_per_second computed without the first step."""
    workload = WORKLOADS[workload_name]
    pairs = select_benchmark_pairs(workload, data_directory, _BATCH_COUNTS[workload_name])
    training_file_id = upload_pairs(client, pairs)
    validation_file_id = upload_pairs(client, pairs[:2])  # With a validation file, no training row is held out.
    job = run_job(
        client,
        workload,
        training_file_id,
        validation_file=validation_file_id,
        tuning=tuning,
        hyperparameters={"n_epochs": _EPOCH_COUNT, "batch_size": workload.batch_size, "max_length": 512},
        long_text="truncate",
    )
    events = client.request("GET", f"/v1/fine_tuning/jobs/{job['id']}/events", params={"order": "asc"})["data"]
    first_step_metrics = next(event["data"] for event in events if event["data"])
    warmup_seconds = workload.batch_size / first_step_metrics["examples_per_second"]
    timed_example_count = _EPOCH_COUNT * len(pairs) - workload.batch_size
    return job | {"examples_per_second": timed_example_count / (job["train_seconds"] - warmup_seconds)}


def measure_peer(setup: str, workload_name: str, data_directory: Path, tuning: str) -> dict[str, Any]:
    """Run benchmarks.trainer_peer in a subprocess and return its result."""
    command = [sys.executable, "-m", "benchmarks.trainer_peer", str(data_directory), workload_name, setup]
    command += ["--tuning", tuning, "--batches", str(_BATCH_COUNTS[workload_name])]
    process = subprocess.run(command, capture_output=True, check=True)
    return json.loads(process.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("home", type=Path)
    parser.add_argument("--workloads", nargs="+", choices=_BATCH_COUNTS, default=_DEFAULT_WORKLOADS)
    parser.add_argument("--tunings", nargs="+", choices=["lora", "full"], default=["lora", "full"])
    fastest_setup = "tuned-bf16" if select_compute("auto", is_frozen=False).precision == "bf16" else "tuned"
    parser.add_argument(
        "--peers", nargs="*", choices=["stock", "tuned", "tuned-bf16"], default=["stock", fastest_setup]
    )
    args = parser.parse_args()
    print(describe_hardware())
    print("| Workload | Tuning | Trainer | Examples/s | Speedup | Peak GB | First step |\n" + "|---" * 7 + "|")
    with start_service(args.home) as client:
        for name in args.workloads:
            for tuning in args.tunings:
                job = measure_service(client, name, args.data, tuning)
                throughput = job["examples_per_second"]
                print(
                    f"| {name} | {tuning} | finetune, {job['precision']} | {throughput:.2f} | "
                    f"| {job['peak_memory_bytes'] / 1e9:.2f} | {job['first_step_seconds']:.1f} s |",
                    flush=True,
                )
                for setup in args.peers:
                    result = measure_peer(setup, name, args.data, tuning)
                    peer_throughput = result["examples_per_second"]
                    print(
                        f"| {name} | {tuning} | {setup} | {peer_throughput:.2f} | {throughput / peer_throughput:.2f}x "
                        f"| {result['peak_memory_bytes'] / 1e9:.2f} | |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
