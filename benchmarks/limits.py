"""Measure the memory that the largest allowed requests add, and their effect on the latency of small requests."""

import argparse
import json
import os
import random
import string
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import transformers as hf

from benchmarks.service import build_serve_command, describe_hardware, start_server, start_service, upload_pairs
from benchmarks.timing import time_call
from finetune import Client
from finetune.urls import JOBS_PATH

_LABEL_COUNT = 10_000
_WORDS = "the a of to in and it is was for on that with as at by".split()
_SAMPLE_INTERVAL_SECONDS = 0.02
Scenario = tuple[str, dict, int]  # (route, request body, concurrency)


def _generate_text(generator: random.Random, word_count: int) -> str:
    return " ".join(generator.choices(_WORDS, k=word_count))


def _prepare_scenarios(home: Path) -> dict[str, Scenario]:
    """Train models on a small random BERT, so that the largest requests end within seconds."""
    generator = random.Random(0)
    with start_service(home) as client:
        model_directory = home / "sources/limits-bert"
        config = hf.BertConfig(hidden_size=48, num_hidden_layers=2, num_attention_heads=2, intermediate_size=72)
        hf.BertModel(config).save_pretrained(model_directory)
        hf.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased").save_pretrained(model_directory)
        datasets: dict[str, list] = {
            "binary": [(_generate_text(generator, 12), str(index % 2)) for index in range(50_000)],
            "many-labels": [
                (_generate_text(generator, 12), f"label {index % _LABEL_COUNT}") for index in range(100_000)
            ],
            "entities": [(_generate_text(generator, 12), []) for _ in range(200)] + [("Leeds", [[0, 5, "LOC"]])],
        }
        file_ids = {name: upload_pairs(client, pairs) for name, pairs in datasets.items()}
        for name, file_id in file_ids.items():
            task = "token_classification" if name == "entities" else "classification"
            job = client.submit(file_id, model="limits-bert", task=task, suffix=name, hyperparameters={"max_steps": 20})
            client.wait(job["id"])
            peak_bytes = client.request("GET", f"{JOBS_PATH}/{job['id']}")["peak_memory_bytes"]
            print(f"Job {name}: {peak_bytes / 1e9:.2f} GB peak memory", flush=True)
        large_file_id = upload_pairs(
            client, [(_generate_text(generator, 2000), str(index % 2)) for index in range(5000)]
        )
    texts = [_generate_text(generator, 12) for _ in range(10_000)]
    dense_text = "".join(generator.choices(string.punctuation, k=1_000_000))  # Tokenizes to one token per byte.
    evaluation = {"file": file_ids["binary"], "include_trained_rows": True}
    return {
        "2,000 inputs, 10,000 labels": ("/v1/classify", {"model": "many-labels", "input": texts[:2000]}, 1),
        "180 inputs, 10,000 labels": ("/v1/classify", {"model": "many-labels", "input": texts[:180]}, 1),
        "10,000 inputs, 10,000 labels, top_k 5": (
            "/v1/classify",
            {"model": "many-labels", "input": texts, "top_k": 5},
            1,
        ),
        "14 texts of a million tokens": ("/v1/classify", {"model": "binary", "input": [dense_text] * 14}, 1),
        "3 texts of a million tokens": ("/v1/classify", {"model": "binary", "input": [dense_text] * 3}, 1),
        "Entities in 500,000 tokens": ("/v1/extract", {"model": "entities", "input": dense_text[:500_000]}, 1),
        "7 evaluations of 50,000 rows": ("/v1/models/binary/evaluation", evaluation, 7),
        "A preview of 35 MB": (f"{JOBS_PATH}/preview", {"training_file": large_file_id, "model": "limits-bert"}, 1),
    }


@contextmanager
def _start_warm_service(home: Path) -> Iterator[tuple[Client, psutil.Process]]:
    """Start a warmed-up server. Each scenario needs a new process, or it would reuse memory freed by the last."""
    command = [*build_serve_command(home), "--no-worker"]
    environment = os.environ | {"FINETUNE_MODEL_DIR": str(home / "sources")}
    with start_server(*command, stderr=subprocess.DEVNULL, env=environment) as (url, server), Client(url) as client:
        for route, model in (("classify", "binary"), ("classify", "many-labels"), ("extract", "entities")):
            client.call(route, model, "the")
        yield client, psutil.Process(server.pid)


def _sample_maximum(measure: Callable[[], float], is_done: Callable[[], bool]) -> float:
    maximum = measure()
    while not is_done():
        time.sleep(_SAMPLE_INTERVAL_SECONDS)
        maximum = max(maximum, measure())
    return maximum


def _measure_scenario(home: Path, route: str, body: dict, concurrency: int) -> str:
    content = json.dumps(body).encode()
    headers = {"content-type": "application/json"}
    with _start_warm_service(home) as (client, server), ThreadPoolExecutor(concurrency + 3) as pool:
        idle_bytes = server.memory_info().rss
        start_time = time.perf_counter()
        send_request = partial(client.http.post, route, content=content, headers=headers)
        futures = [pool.submit(send_request) for _ in range(concurrency)]
        probes: list[Callable[[], float]] = [
            lambda: server.memory_info().rss - idle_bytes,
            lambda: time_call(lambda: client.request("GET", "/health")),
            lambda: time_call(lambda: client.classify("binary", "the")),
        ]
        probe_futures = [
            pool.submit(_sample_maximum, probe, lambda: all(future.done() for future in futures)) for probe in probes
        ]
        added_bytes, health_seconds, classify_seconds = (future.result() for future in probe_futures)
        status_codes = {future.result().status_code for future in futures}
        seconds = time.perf_counter() - start_time
    latencies = f"/health {health_seconds:.2f} s, classify {classify_seconds:.2f} s"
    return f"{status_codes} in {seconds:.1f} s, +{added_bytes / 1e6:.0f} MB, {latencies}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("home", type=Path)
    args = parser.parse_args()
    print(describe_hardware())
    for name, scenario in _prepare_scenarios(args.home).items():
        print(f"{name}: {_measure_scenario(args.home, *scenario)}", flush=True)


if __name__ == "__main__":
    main()
