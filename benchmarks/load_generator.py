"""A closed-loop HTTP load generator: each client sends its next request when it receives the previous response."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

import aiohttp
import numpy as np
import orjson


@dataclass(frozen=True)
class LoadStats:
    """The size, duration and request latencies of one run. Times are in seconds."""

    item_count: int
    seconds: float
    latencies: list[float]

    @property
    def throughput(self) -> float:
        return self.item_count / self.seconds

    def format_cells(self) -> str:
        """Return Markdown table cells with the throughput, and the p50 and p99 latencies in milliseconds."""
        p50, p99 = np.percentile(self.latencies, [50, 99]) * 1000
        return f"{self.throughput:.3g} | {p50:.0f} | {p99:.0f}"


def send_requests(url: str, bodies: list[dict[str, Any]], concurrency: int) -> tuple[LoadStats, list[dict[str, Any]]]:
    """POST each of `bodies` to `url`, and return the statistics and all predictions in request order."""
    pending_requests = enumerate(bodies)
    responses = {}
    latencies = []

    async def run_client(session: aiohttp.ClientSession) -> None:
        for index, body in pending_requests:
            send_time = time.perf_counter()
            async with session.post(url, json=body, raise_for_status=True) as response:
                responses[index] = orjson.loads(await response.read())
            latencies.append(time.perf_counter() - send_time)

    async def run_all_clients() -> None:
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(run_client(session) for _ in range(concurrency)))

    start_time = time.perf_counter()
    asyncio.run(run_all_clients())
    seconds = time.perf_counter() - start_time
    predictions = [prediction for index in range(len(bodies)) for prediction in responses[index]["data"]]
    return LoadStats(len(predictions), seconds, latencies), predictions
