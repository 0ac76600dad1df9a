"""Measures the speed of a matrix product on this CPU, relative to fp32."""

import threading
import time
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

LOCK = threading.RLock()  # held during a measurement, which changes PyTorch's thread count
_REPEAT_COUNT = 5


def build_operands() -> tuple[Tensor, Tensor]:
    """Return a random input and weight. Their first 4 rows drive the integer accumulators to their bounds."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(96, 512, generator=generator)
    weight = torch.randn(512, 512, generator=generator)
    for operand in (x, weight):
        operand[0] = 1
        operand[1] = -1
        operand[2, :2] = 1000
        operand[3, :2] = -1000
    return x, weight


def _measure_seconds(function: Callable[[], object]) -> float:
    """Return the minimum single-threaded CPU time of `function`, which other processes do not inflate."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    durations = []
    for _ in range(_REPEAT_COUNT):
        start_time = time.thread_time()
        function()
        durations.append(time.thread_time() - start_time)
    torch.set_num_threads(thread_count)
    return max(min(durations), 1e-6)


@cache
def measure_fp32_flops() -> float:
    """Return the floating-point operations per second of an fp32 matrix product on one thread."""
    x, weight = build_operands()
    with LOCK:
        return 2 * len(x) * weight.numel() / _measure_seconds(lambda: x @ weight.T)


def measure_speedup(run_gemm: Callable[[], object]) -> float:
    """Return the speedup over fp32 of `run_gemm`, which multiplies the operands from `build_operands`."""
    x, weight = build_operands()
    return _measure_seconds(lambda: x @ weight.T) / _measure_seconds(run_gemm)
