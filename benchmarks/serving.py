"""Compare the service, over HTTP, with other engines in process. HOME must hold the models of benchmarks.quality."""

import argparse
import io
import random
import shutil
import subprocess
import sys
import time
import zipfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median_high
from typing import Any

import psutil

from benchmarks.load_generator import LoadStats, send_requests
from benchmarks.service import build_serve_command, describe_hardware, start_server, upload_pairs
from benchmarks.serving_peers import PeerEngines
from benchmarks.timing import time_call
from benchmarks.workloads import WORKLOADS
from finetune import Client
from finetune.registry.versions import Registry
from finetune.store.base_models import BaseModelStore
from finetune.store.storage import Storage
from finetune.store.tables import generate_id
from finetune.system_resources import release_free_memory
from finetune.tasks import TASKS

_ADAPTER_COUNT = 50
# GPT-2 in CTranslate2's int8 rarely emits EOS, so the output length is fixed for all engines.
_SHORT_OUTPUT = {"min_tokens": 28, "max_tokens": 28}
_LONG_OUTPUT = {"min_tokens": 256, "max_tokens": 256}


@dataclass(frozen=True)
class Scenario:
    """A load pattern for the model that is named after the workload `model`."""

    model: str
    text_count: int
    concurrency: int  # 0 sends all texts in one request.
    adapter_count: int = 1
    input_workload: str | None = None  # The workload that supplies the texts, if it is not `model`.
    length_limits: dict[str, int] = field(default_factory=dict)


SCENARIOS = {
    "classify, one caller": Scenario("banking77", 200, 1),
    "classify, 32 callers": Scenario("banking77", 640, 32),
    "classify, 32 callers, 8 models": Scenario("banking77", 640, 32, 8),
    "classify, 1,000 texts a call": Scenario("banking77", 1000, 0),
    "classify, 512 tokens, 8 callers": Scenario("banking77", 16, 8, input_workload="movie-reviews"),
    "generate, one caller": Scenario("e2e", 16, 1, length_limits=_SHORT_OUTPUT),
    "generate, 16 callers": Scenario("e2e", 96, 16, length_limits=_SHORT_OUTPUT),
    "generate, 16 callers, 8 models": Scenario("e2e", 96, 16, 8, length_limits=_SHORT_OUTPUT),
    "generate, 256 tokens, 8 callers": Scenario("e2e", 8, 8, length_limits=_LONG_OUTPUT),
    "summarize, one caller": Scenario("scitldr", 16, 1),
    "summarize, 16 callers": Scenario("scitldr", 96, 16),
    "summarize, 16 callers, 8 models": Scenario("scitldr", 96, 16, 8),
    "summarize, 256 tokens, 8 callers": Scenario("scitldr", 8, 8, length_limits=_LONG_OUTPUT),
}


def _get_output(prediction: dict[str, Any]) -> str | None:
    return prediction.get("label", prediction.get("text"))


class ServingBenchmark:
    """Measurements against one running server. Each measure_* method prints its results."""

    def __init__(self, data_directory: Path, home: Path, url: str, server: subprocess.Popen) -> None:
        self.data_directory = data_directory
        self.url = url
        self.server = psutil.Process(server.pid)
        self.client = Client(url)
        self.storage = Storage(home)
        self.registry = Registry(self.storage, BaseModelStore(self.storage))

    def _register_copies(self, model: str, count: int) -> list[str]:
        """Register `count` copies of `model` and return their names. The service treats each as a separate adapter."""
        names = [f"{model}-copy-{index}" for index in range(count)]
        original = self.registry.get_version(model)
        for name in names:
            if self.registry.find_version(name):
                continue
            with self.storage.begin_transaction() as session:
                version = self.registry.add_version(session, name, None, generate_id("copy"))
                shutil.copytree(self.registry.get_directory(original), self.registry.get_directory(version))
        return names

    def _load_peers(self, model: str) -> PeerEngines:
        """Return the peer engines for a merged export of `model`, which is cached in the home directory."""
        export_directory = self.storage.root / "peers" / self.registry.get_version(model).directory
        if not export_directory.exists():
            response = self.client.http.get(f"/v1/models/{model}/export", params={"format": "merged"})
            response.raise_for_status()
            zipfile.ZipFile(io.BytesIO(response.content)).extractall(export_directory)
        return PeerEngines(export_directory)

    def _prepare_requests(self, scenario: Scenario) -> tuple[str, list[str], list[dict[str, Any]]]:
        """Warm up the models of `scenario`, and return its URL, texts and request bodies."""
        test_cases = WORKLOADS[scenario.input_workload or scenario.model].load_test_cases(self.data_directory)
        texts = [text for text, _ in random.Random(0).sample(test_cases, scenario.text_count)]
        url = f"{self.url}/v1/{TASKS[WORKLOADS[scenario.model].task].route}"
        models = self._register_copies(scenario.model, scenario.adapter_count)
        send_requests(url, [{"model": model, "input": "warm up"} for model in models], 1)
        inputs: list[Any] = texts if scenario.concurrency else [texts]
        options = scenario.length_limits | {"long_text": "truncate"}  # The peer engines also truncate.
        bodies = [{"model": models[index % len(models)], "input": item, **options} for index, item in enumerate(inputs)]
        return url, texts, bodies

    def _run_baseline_server(self, scenario: Scenario, bodies: list[dict[str, Any]]) -> LoadStats:
        adapter_directory = self.registry.get_directory(self.registry.get_version(scenario.model))
        command: list[str | Path] = [sys.executable, "-m", "benchmarks.baseline_server", adapter_directory]
        with start_server(*command, stderr=subprocess.DEVNULL) as (url, _):
            return send_requests(f"{url}/v1/classify", bodies, scenario.concurrency)[0]

    def measure_scenario(self, name: str, include_peers: bool) -> None:
        """Measure the throughput and latency of one scenario, as rows of a Markdown table."""
        scenario = SCENARIOS[name]
        url, texts, bodies = self._prepare_requests(scenario)
        stats, _ = send_requests(url, bodies, scenario.concurrency or 1)
        print(f"| {name} | finetune | {stats.format_cells()} | |", flush=True)
        if not include_peers:
            return
        concurrency = scenario.concurrency or len(texts)
        peer_results = self._load_peers(scenario.model).measure_engines(
            texts, concurrency, scenario.adapter_count, scenario.length_limits
        )
        if name == "classify, 32 callers":
            peer_results["baseline server"] = self._run_baseline_server(scenario, bodies[:128])
        for peer_name, peer_stats in peer_results.items():
            speedup = stats.throughput / peer_stats.throughput
            print(f"| | {peer_name} | {peer_stats.format_cells()} | {speedup:.2f}x |", flush=True)

    def measure_adapter_loading(self) -> None:
        """Measure the cold-start latency and the memory of many adapters. Call it before any model is loaded."""
        idle_bytes = self.server.memory_info().rss
        latencies_ms = [
            1000 * time_call(partial(self.client.classify, model, "Where is my card?"))
            for model in self._register_copies("banking77", _ADAPTER_COUNT)
        ]
        total_bytes = self.server.memory_info().rss
        added_bytes = total_bytes - idle_bytes

        peers = self._load_peers("banking77")
        process = psutil.Process()
        release_free_memory()
        initial_bytes = process.memory_info().rss
        peer_models = [peers.load_ctranslate2(1, 1, {}) for _ in range(8)]
        peer_bytes = (process.memory_info().rss - initial_bytes) / len(peer_models) * _ADAPTER_COUNT
        # The maximum excludes the first request, which also loads the base model.
        print(f"Cold adapter latency: median {median_high(latencies_ms):.0f} ms, max {max(latencies_ms[1:]):.0f} ms.")
        print(f"{_ADAPTER_COUNT} adapters: {added_bytes / 1e9:.2f} GB, in a process of {total_bytes / 1e9:.2f} GB.")
        print(f"{_ADAPTER_COUNT} CTranslate2 copies, scaled from {len(peer_models)}: {peer_bytes / 1e9:.2f} GB.")

    def measure_batch_invariance(self) -> None:
        """Count the outputs that differ between sequential requests and 16 concurrent clients."""
        for model, text_count in (("banking77", 320), ("e2e", 48), ("scitldr", 48)):
            url, _, bodies = self._prepare_requests(Scenario(model, text_count, concurrency=16, adapter_count=8))
            _, sequential_predictions = send_requests(url, bodies, 1)
            _, batched_predictions = send_requests(url, bodies, 16)
            pairs = list(zip(sequential_predictions, batched_predictions, strict=True))
            mismatch_count = sum(_get_output(single) != _get_output(batched) for single, batched in pairs)
            max_score_gap = max(abs(single.get("score", 0) - batched.get("score", 0)) for single, batched in pairs)
            print(
                f"{model}, concurrency 1 against 16: {mismatch_count} of {text_count} outputs differ; "
                f"scores differ by at most {max_score_gap:.1g}."
            )

    def measure_student(self) -> None:
        """Measure the distilled model "student" on 1,000 texts in one request, as its teacher is measured."""
        url, _, (body,) = self._prepare_requests(SCENARIOS["classify, 1,000 texts a call"])
        send_requests(url, [{"model": "student", "input": "warm up"}], 1)
        stats, _ = send_requests(url, [body | {"model": "student"}], 1)
        print(f"| the distilled student | finetune | {stats.format_cells()} | |")

    def measure_training_interference(self) -> None:
        """Measure the throughput and the /health latency while a training job runs."""
        url, _, bodies = self._prepare_requests(SCENARIOS["classify, 32 callers"])
        idle_stats, _ = send_requests(url, bodies, 32)
        workload = WORKLOADS["banking77"]
        file_id = upload_pairs(self.client, workload.load_training_pairs(self.data_directory))
        job = self.client.submit(file_id, model=workload.model)
        job_path = f"/v1/fine_tuning/jobs/{job['id']}"
        while not self.client.request("GET", job_path)["progress"]["step"]:
            time.sleep(0.5)
        busy_stats, _ = send_requests(url, bodies, 32)
        max_health_ms = max(self.client.http.get("/health").elapsed.total_seconds() * 1000 for _ in range(100))
        self.client.request("POST", f"{job_path}/cancel")
        throughput_ratio = busy_stats.throughput / idle_stats.throughput
        print(f"During training: {throughput_ratio:.0%} of idle throughput; /health within {max_health_ms:.0f} ms.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("home", type=Path)
    parser.add_argument("--only", help="run only the scenarios whose names contain this substring")
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    print(describe_hardware())
    with start_server(*build_serve_command(args.home), stderr=subprocess.DEVNULL) as (url, server):
        benchmark = ServingBenchmark(args.data, args.home, url, server)
        if args.only is None:
            benchmark.measure_adapter_loading()
            benchmark.measure_batch_invariance()
            benchmark.measure_training_interference()
        print("| Scenario | Server | Texts/s | p50 ms | p99 ms | Speedup |\n" + "|---" * 6 + "|")
        for name in SCENARIOS:
            if (args.only or "") in name:
                benchmark.measure_scenario(name, include_peers=not args.no_peers)
        if benchmark.registry.find_version("student"):
            benchmark.measure_student()


if __name__ == "__main__":
    main()
