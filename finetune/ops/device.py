"""Selects the device, the precision and the backend, from what this machine is measured to do well."""

import logging
import os
from functools import cache
from typing import Literal

import torch
from accelerate import PartialState

from finetune.ops.backend import Backend
from finetune.ops.compute import GPU_LIMITS, ComputeConfig
from finetune.ops.cpu import microbenchmark
from finetune.ops.cuda import CudaGraph, has_native_bf16, list_usable_gpu_indices
from finetune.ops.static.backend import StaticBackend
from finetune.schemas import Precision
from finetune.system_resources import get_memory_limit

logger = logging.getLogger(__name__)
CUDA_GRAPHS_VARIABLE = "FINETUNE_CUDA_GRAPHS"
# Speedups over fp32: the minimum at which a precision is selected by default, and at which a request for it is granted.
MIN_DEFAULT_SPEEDUP = 1.3
_MIN_REQUESTED_SPEEDUP = 0.15
_ASSUMED_GPU_SPEEDUP = 2.0
_ASSUMED_GPU_FLOPS = 2e13
# The precisions that may serve a request, in order of preference. fp32 is the fallback for all.
_CANDIDATES: dict[str, tuple[Precision, ...]] = {
    "auto": ("int8", "bf16", "fp16"),
    "int8": ("int8", "bf16", "fp16"),
    "bf16": ("bf16", "fp16"),
    "fp16": ("fp16",),
    "fp32": (),
}


def get_default_device() -> torch.device:
    usable_indices = list_usable_gpu_indices()
    device = PartialState(cpu=not usable_indices).device
    if device.type != "cuda":
        return torch.device("cpu")
    return device if (device.index or 0) in usable_indices else torch.device("cuda", usable_indices[0])


def list_visible_gpus() -> list[str]:
    """Return the usable GPUs, as CUDA_VISIBLE_DEVICES names them."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [names.split(",")[index] if names else str(index) for index in list_usable_gpu_indices()]


def get_device_memory() -> int:
    device = get_default_device()
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else get_memory_limit()


def get_free_memory(device: torch.device) -> int:
    """Return the bytes that can still be allocated. On a CPU, where pages are committed lazily, that is the limit."""
    if device.type != "cuda":
        return get_memory_limit()
    driver_free_bytes, _ = torch.cuda.mem_get_info(device)
    return driver_free_bytes + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def reserve_device_memory(size_bytes: int) -> None:
    """Limit this process so that `size_bytes` of its GPU remain for other processes."""
    if size_bytes and get_default_device().type == "cuda":
        fraction = max(1 - size_bytes / get_device_memory(), 0.1)
        torch.cuda.set_per_process_memory_fraction(fraction, torch.cuda.current_device())


@cache
def load_cpu_kernels() -> bool:
    """Compile the CPU kernels, or read them from Numba's cache. Return whether they can run."""
    thread_count = torch.get_num_threads()
    try:
        from finetune.ops.cpu.compilation import log_compilation

        with log_compilation():
            from finetune.ops.cpu import backend  # noqa: F401
    except ValueError as error:  # Numba found no thread-safe pool
        logger.warning("Using plain PyTorch, which is slower. Installing libgomp1 fixes this: %s", error)
        return False
    finally:
        torch.set_num_threads(thread_count)  # starting Numba's pool resets it
    return True


@cache
def _measure_int8_speedup() -> float:
    if not load_cpu_kernels():
        return 0
    from finetune.ops.cpu.int8_matrix import select_matrix_class

    return select_matrix_class()[1]


@cache
def _measure_bf16_speedup() -> float:
    x, weight = (operand.bfloat16() for operand in microbenchmark.build_operands())
    return microbenchmark.measure_speedup(lambda: x @ weight.T)


def get_speedups(device: torch.device) -> dict[Precision, float]:
    """Return each precision's speedup over fp32, measured on a CPU and assumed on a GPU. It is 0 if unavailable."""
    if device.type == "cuda":
        bf16_speedup = _ASSUMED_GPU_SPEEDUP if has_native_bf16(device) else 0
        return {"int8": 0, "bf16": bf16_speedup, "fp16": _ASSUMED_GPU_SPEEDUP, "fp32": 1}
    with microbenchmark.LOCK:
        return {"int8": _measure_int8_speedup(), "bf16": _measure_bf16_speedup(), "fp16": 0, "fp32": 1}


def estimate_flops(compute: ComputeConfig, is_frozen: bool) -> float:
    """Return the floating-point operations per second of a training step's matrix products."""
    if compute.device.type == "cuda":
        return _ASSUMED_GPU_FLOPS
    speedup = get_speedups(compute.device)[compute.precision]
    if compute.precision == "int8" and not is_frozen:  # one product in three is fp32
        speedup = 3 / (1 + 2 / speedup)
    return microbenchmark.measure_fp32_flops() * torch.get_num_threads() * speedup


def select_compute(
    requested: Precision | Literal["auto"], *, is_frozen: bool = True, supports_fp16: bool = False
) -> ComputeConfig:
    """Select `requested` if this machine can run it, else the fastest precision with at least as many significant bits.

    Args:
        is_frozen: Whether the base is frozen. If not, int8 speeds up only the backward pass, so bf16 is preferred.
        supports_fp16: Whether the model family's activations stay within the range of fp16.
    """
    device = get_default_device()
    speedups = get_speedups(device)
    candidates = [precision for precision in _CANDIDATES[requested] if supports_fp16 or precision != "fp16"]
    if requested == "auto" and not is_frozen:
        candidates.sort(key=lambda precision: precision == "int8")
    suitable = [
        precision
        for precision in candidates
        if speedups[precision] > (_MIN_REQUESTED_SPEEDUP if precision == requested else MIN_DEFAULT_SPEEDUP)
    ]
    precision = suitable[0] if suitable else "fp32"
    if device.type == "cpu":
        return ComputeConfig(device, precision, use_cpu_kernels=load_cpu_kernels())
    graph_type = None if os.environ.get(CUDA_GRAPHS_VARIABLE) == "0" else CudaGraph
    return ComputeConfig(device, precision, graph_type=graph_type, limits=GPU_LIMITS)


def create_backend(compute: ComputeConfig) -> Backend:
    if compute.use_cpu_kernels:
        from finetune.ops.cpu.backend import CpuBackend  # importing it compiles the kernels

        return CpuBackend(compute)
    return StaticBackend(compute)
