"""The host's work around a GPU step: python -m benchmarks.host_overhead [decode] [http].

Everything runs as it would with a GPU, including batch limits, padding and the copy of the inputs, except that the
graph's replay is replaced by returning constant outputs. The figures are therefore upper bounds on a GPU's throughput.
"""

import argparse
import asyncio
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import orjson
import psutil

from benchmarks.service import describe_hardware, start_server, start_service
from finetune.system_resources import configure_process

_BATCH_SIZE = 256
_PROMPT_TOKENS = 64
_NEW_TOKENS = 128
_ADAPTER_COUNT = 8
_DECODE_CASES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "sampling and penalties": {"temperature": 0.8, "top_p": 0.9, "top_k": 50, "repetition_penalty": 1.2, "seed": 0},
}
_CONNECTION_COUNT = 64
_REQUEST_COUNT = 10_000
_REPEAT_COUNT = 5
_TRAINING_FILE = Path(__file__).parents[1] / "examples/tickets.csv"
_BODY = orjson.dumps({"model": "tickets", "input": "I was charged twice for my order last month, please refund it"})


def _stub_device_steps() -> None:
    """Make every backbone of this process use the static backend with a GPU's limits, and skip its steps."""
    configure_process(1)

    import torch

    from finetune.ops.compute import GPU_LIMITS, ComputeConfig
    from finetune.ops.cuda import CudaGraph
    from finetune.ops.static.backend import StaticBackend
    from finetune.ops.static.step_inputs import StepInputs
    from finetune.ops.step_runner import StepOutputs, StepRunner

    compute = ComputeConfig(torch.device("cpu"), "fp32", graph_type=CudaGraph, limits=GPU_LIMITS)

    class StubStepRunner(StepRunner):
        def __init__(self) -> None:
            self._outputs: dict[Hashable, StepOutputs] = {}

        def run(self, function: Callable[[Any], StepOutputs], inputs: Any, get_state: Any = list) -> StepOutputs:
            step_inputs = StepInputs(inputs, compute.device)
            device_buffer = step_inputs.upload()
            if step_inputs.signature not in self._outputs:
                outputs = function(step_inputs.build_views(device_buffer))
                self._outputs[step_inputs.signature] = tuple(torch.full_like(output, 5) for output in outputs)
            return self._outputs[step_inputs.signature]

    patch.object(StaticBackend, "create_step_runner", lambda _: StubStepRunner()).start()
    patch("finetune.models.base.create_backend", lambda _: StaticBackend(compute)).start()


def measure_decoding() -> None:
    """Print the engine's CPU time for each decoded token, with `_BATCH_SIZE` callers."""
    _stub_device_steps()

    from benchmarks.gpu.fixtures import TINY_MODELS, ModelFixture
    from finetune.engine.core import create_sequence_group
    from finetune.engine.request import EngineRequest
    from finetune.models.base import Decoder
    from finetune.schemas.inference import SamplingParams
    from finetune.tasks.generative import GenerativeTask

    print("| Decoding | µs per token |\n|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        fixture = ModelFixture("gpt2", "generation", TINY_MODELS["gpt2"].config, Path(directory))
        core, models = fixture.build_engine("fp32", True, _ADAPTER_COUNT)
        assert isinstance(fixture.task, GenerativeTask) and isinstance(core.backbone, Decoder)
        for name, options in _DECODE_CASES.items():
            params = SamplingParams(max_tokens=_NEW_TOKENS, **options)
            durations = []
            for _ in range(_REPEAT_COUNT):
                for index in range(_BATCH_SIZE):
                    group = create_sequence_group(
                        fixture.task, core.backbone, list(range(2, 2 + _PROMPT_TOKENS)), params
                    )
                    core.add_request(EngineRequest(models[index % _ADAPTER_COUNT], [group]))
                start_time = time.thread_time()
                while core.has_work:
                    core.step()
                durations.append(time.thread_time() - start_time)
            print(f"| {name} | {min(durations) / (_BATCH_SIZE * _NEW_TOKENS) * 1e6:.1f} |")


async def _send_requests(url: str) -> None:
    """Send prebuilt bytes, since an HTTP client library would be slower than the empty route."""
    address = urlsplit(url)
    request = b"POST /v1/classify HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    request += b"Content-Length: %d\r\n\r\n%s" % (len(_BODY), _BODY)
    remaining = iter(range(_REQUEST_COUNT))

    async def run_connection() -> None:
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        for _ in remaining:
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(head.partition(b"content-length: ")[2].partition(b"\r")[0]))
            if not head.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(body.decode())
        writer.close()

    await asyncio.gather(*(run_connection() for _ in range(_CONNECTION_COUNT)))


def _measure_server(url: str, process: subprocess.Popen) -> tuple[float, float]:
    """Return the requests per second, and the server's CPU microseconds per request."""
    import uvloop

    server = psutil.Process(process.pid)
    start_cpu_seconds = sum(server.cpu_times()[:2])
    start_time = time.perf_counter()
    uvloop.run(_send_requests(url))
    rate = _REQUEST_COUNT / (time.perf_counter() - start_time)
    return rate, (sum(server.cpu_times()[:2]) - start_cpu_seconds) / _REQUEST_COUNT * 1e6


def measure_http(home: Path) -> None:
    """Print the rate of one-text classify calls, beside that of an empty FastAPI route."""
    with start_service(home) as client:
        if not any(model["id"].startswith("tickets") for model in client.request("GET", "/v1/models")["data"]):
            client.train(_TRAINING_FILE, suffix="tickets", model="all-MiniLM-L6-v2", hyperparameters={"max_steps": 1})
    command = (sys.executable, "-m", "benchmarks.host_overhead")
    with (
        start_server(*command, "serve-empty") as empty_server,
        start_server(*command, "serve-stubbed", "--home", home, stderr=subprocess.DEVNULL) as stubbed_server,
    ):
        servers = {"Empty FastAPI route": empty_server, "finetune": stubbed_server}
        rounds = [[_measure_server(*server) for server in servers.values()] for _ in range(_REPEAT_COUNT)]
    print("| Server | Requests/s | CPU µs per request |\n|---|---|---|")
    for name, results in zip(servers, zip(*rounds, strict=True), strict=True):
        rates, cpu_times = zip(*results, strict=True)
        print(f"| {name} | {max(rates):,.0f} | {min(cpu_times):.0f} |")


def _serve_empty(port: int) -> None:
    import uvicorn
    from fastapi import FastAPI

    app = FastAPI()

    @app.post("/v1/classify")
    async def classify() -> dict:
        return {}

    uvicorn.run(app, port=port, log_level="error", access_log=False)


def _serve_stubbed(home: Path, port: int) -> None:
    from app.cli import main as run_cli

    _stub_device_steps()
    sys.argv = ["finetune", "serve", "--no-worker", "--home", str(home), "--port", str(port)]
    with patch.dict("os.environ", FINETUNE_THREADS="1"):
        run_cli()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=["decode", "http", "serve-empty", "serve-stubbed"])
    parser.add_argument("--home", type=Path, help="a home directory to reuse; by default a temporary one")
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    parts = args.parts or ["decode", "http"]
    if "serve-empty" in parts:
        return _serve_empty(args.port)
    if "serve-stubbed" in parts:
        return _serve_stubbed(args.home, args.port)
    print(describe_hardware())
    if "http" in parts:
        with tempfile.TemporaryDirectory() as directory:
            measure_http(args.home or Path(directory))
    if "decode" in parts:
        measure_decoding()


if __name__ == "__main__":
    main()
