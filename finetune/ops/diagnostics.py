"""Reports the device, the precisions and the fast paths in use, and why each other fast path is not."""

import os
import subprocess
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Literal

import torch
from torch import Tensor

from finetune.ops.compute import ComputeConfig
from finetune.ops.cuda import find_gpu_problems
from finetune.ops.device import (
    CUDA_GRAPHS_VARIABLE,
    MIN_DEFAULT_SPEEDUP,
    get_device_memory,
    get_speedups,
    select_compute,
)
from finetune.ops.static.graph_runner import GraphRunner
from finetune.ops.step_runner import Graph, StepOutputs
from finetune.schemas import Precision
from finetune.schemas.diagnostics import Diagnostics, FastPath, GpuInfo, Precisions

type RequestedDevice = Literal["auto", "cpu", "cuda"]

_NVIDIA_SMI_TIMEOUT_SECONDS = 10
_PROBE_STEP_COUNT = 4  # eager, captured, verified, replayed
_PROBE_SIZE = 64
_UPGRADE_FIX = "Upgrade the NVIDIA driver, or install a PyTorch build for this driver and GPU."
_hidden_gpu_problems: list[str] = []


def hide_unusable_gpus(problems: list[str]) -> None:
    """Hide all GPUs from this process and its children. `problems` are kept, since they can no longer be detected."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    _hidden_gpu_problems[:] = problems


def _read_driver_version() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        output = subprocess.check_output(
            command, stderr=subprocess.DEVNULL, text=True, timeout=_NVIDIA_SMI_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return next(iter(output.split()), None)


def _list_gpus() -> list[GpuInfo]:
    if not torch.cuda.is_available():
        return []
    return [
        GpuInfo(
            index=index,
            name=torch.cuda.get_device_name(index),
            memory_bytes=torch.cuda.get_device_properties(index).total_memory,
            compute_capability=".".join(map(str, torch.cuda.get_device_capability(index))),
        )
        for index in range(torch.cuda.device_count())
    ]


def _run_probe_step(x: Tensor) -> StepOutputs:
    return ((x @ x.T).softmax(1),)


@cache
def _probe_graphs(device: torch.device, graph_type: type[Graph]) -> str | None:
    """Capture, verify and replay a small step. Return why that failed, or None."""
    runner = GraphRunner(device, graph_type)
    generator = torch.Generator().manual_seed(0)
    try:
        for _ in range(_PROBE_STEP_COUNT):
            runner.run(_run_probe_step, torch.randn(_PROBE_SIZE, _PROBE_SIZE, generator=generator) / _PROBE_SIZE**0.5)
    except RuntimeError as error:
        return f"running a step failed ({str(error)[:200]})"
    return runner.fallback_reason


def run_capture_test() -> str | None:
    """Return why a test capture failed, or None if it passed or graphs are not selected.

    The result is cached. The first call must not overlap another capture, because all graphs share one stream.
    """
    if not torch.cuda.is_available():  # `select_compute` would compile the CPU kernels
        return None
    compute = select_compute("fp32")
    return _probe_graphs(compute.device, compute.graph_type) if compute.graph_type else None


def _describe_gpu(compute: ComputeConfig, requested_device: RequestedDevice, driver_version: str | None) -> FastPath:
    problems = " ".join(dict.fromkeys([*_hidden_gpu_problems, *find_gpu_problems().values()]))
    if compute.device.type == "cuda":
        name = torch.cuda.get_device_name(compute.device.index or 0)
        return FastPath(name="gpu", in_use=True, detail=f"{name}. {problems}".strip())
    fix: str | None
    if requested_device == "cpu":
        detail = "FINETUNE_DEVICE is cpu."
        fix = "Set FINETUNE_DEVICE to auto." if driver_version else None
    elif problems:
        detail = problems
        fix = _UPGRADE_FIX
    elif not driver_version:
        detail = "No NVIDIA driver was found."
        fix = "If this machine has an NVIDIA GPU, install its driver, and start a container with --gpus all."
    elif not torch.version.cuda:
        detail = f"PyTorch {torch.__version__} is built without CUDA."
        fix = "Install a CUDA build of PyTorch."
    elif (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        detail = f"CUDA_VISIBLE_DEVICES is {visible_devices!r}, which names no GPU."
        fix = "Unset CUDA_VISIBLE_DEVICES."
    else:
        detail = f"The NVIDIA driver {driver_version} is installed, but PyTorch finds no GPU."
        fix = "Check that nvidia-smi lists a GPU, and that this user can open /dev/nvidia0."
    return FastPath(name="gpu", in_use=False, detail=detail, fix=fix)


def _describe_cuda_graphs(compute: ComputeConfig, fallback_reasons: list[str]) -> FastPath:
    fix = None
    if compute.device.type != "cuda":
        detail = "They need a GPU."
    elif compute.graph_type is None:
        detail = f"{CUDA_GRAPHS_VARIABLE} is false."
        fix = f"Unset {CUDA_GRAPHS_VARIABLE}."
    elif failure := run_capture_test():
        detail = f"The test capture failed, so steps are likely to run eagerly: {failure}."
        fix = f"Check that the GPU has free memory. Otherwise: {_UPGRADE_FIX}"
    elif fallback_reasons:
        detail = f"A loaded base model runs eagerly: {'; '.join(dict.fromkeys(fallback_reasons))}."
        fix = "Restart the service to try again. If it recurs, report it as a bug."
    else:
        return FastPath(name="cuda_graphs", in_use=True, detail="A test graph was captured, verified and replayed.")
    return FastPath(name="cuda_graphs", in_use=False, detail=detail, fix=fix)


def _get_instruction_set() -> str:
    """Return the widest extension that the CPU kernels use."""
    from finetune.ops.cpu.kernels.simd import CPU_FEATURES

    names = {"avx512vnni": "AVX-512 VNNI", "avx512f": "AVX-512", "avx2": "AVX2", "neon": "NEON"}
    return next((name for feature, name in names.items() if feature in CPU_FEATURES), "the baseline instruction set")


def _describe_cpu_kernels(compute: ComputeConfig) -> FastPath:
    if compute.use_cpu_kernels:
        return FastPath(name="cpu_kernels", in_use=True, detail=f"Compiled for {_get_instruction_set()}.")
    if compute.device.type == "cuda":
        return FastPath(name="cpu_kernels", in_use=False, detail="Models run on the GPU.")
    detail = "Numba found no thread-safe thread pool, so plain PyTorch runs instead."
    return FastPath(name="cpu_kernels", in_use=False, detail=detail, fix="Install libgomp1.")


def _describe_gpu_precision(precision: Precision, in_use: bool) -> str:
    if precision == "int8":
        return "It runs only on a CPU."
    if precision == "bf16":
        return "The GPU supports it natively." if in_use else "It needs compute capability 8.0 or later."
    if in_use:
        return "With loss scaling, for the model families whose activations fit its range. The others use fp32."
    return "bf16 is as fast, and has a wider range."


def _describe_precision(precision: Literal["int8", "bf16", "fp16"], compute: ComputeConfig, in_use: bool) -> FastPath:
    if compute.device.type == "cuda":
        return FastPath(name=precision, in_use=in_use, detail=_describe_gpu_precision(precision, in_use))
    if precision == "fp16":
        return FastPath(name=precision, in_use=False, detail="It runs only on a GPU.")
    if precision == "int8" and not compute.use_cpu_kernels:
        return FastPath(name=precision, in_use=False, detail="It needs the CPU kernels.", fix="Install libgomp1.")
    speedup = get_speedups(compute.device)[precision]
    detail = f"A matrix product runs at {speedup:.2f} times the speed of fp32."
    if not speedup:
        detail = "No integer matrix product gives exact results on this CPU."
    elif not in_use:
        extensions = "AVX2 or VNNI" if precision == "int8" else "AVX-512 BF16 or AMX"
        detail += f" It is selected above {MIN_DEFAULT_SPEEDUP}, which takes a CPU with {extensions}."
    return FastPath(name=precision, in_use=in_use, detail=detail, speedup=speedup)


def _select_precisions(supports_fp16: bool) -> Precisions:
    frozen_precision = select_compute("auto", supports_fp16=supports_fp16).precision
    full_precision = select_compute("auto", is_frozen=False, supports_fp16=supports_fp16).precision
    return Precisions(lora_training=frozen_precision, full_training=full_precision, serving=frozen_precision)


def collect_diagnostics(
    requested_device: RequestedDevice, fp16_support: Mapping[str, bool], fallback_reasons: Iterable[str] = ()
) -> Diagnostics:
    """Describe what this process selects.

    Args:
        requested_device: The value of FINETUNE_DEVICE, which has already been applied to this process.
        fp16_support: `supports_fp16` of each model family.
        fallback_reasons: Why the loaded base models that have abandoned their graphs did so.
    """
    compute = select_compute("fp32")
    has_gpu = compute.device.type == "cuda"
    driver_version = _read_driver_version()
    gpu_path = _describe_gpu(compute, requested_device, driver_version)
    precisions = _select_precisions(supports_fp16=True)
    precisions_without_fp16 = _select_precisions(supports_fp16=False)
    used_precisions = precisions.model_dump().values()
    is_gpu_missing = requested_device == "cuda" and not has_gpu
    return Diagnostics(
        device="cuda" if has_gpu else "cpu",
        error=f"FINETUNE_DEVICE is cuda, and no GPU is usable. {gpu_path.detail}" if is_gpu_missing else None,
        gpus=_list_gpus(),
        driver_version=driver_version,
        cuda_version=torch.version.cuda,
        torch_version=str(torch.__version__),
        threads=torch.get_num_threads(),
        memory_bytes=get_device_memory(),
        backend="cpu_kernels" if compute.use_cpu_kernels else "static",
        precision=precisions,
        family_precision={
            family: precisions_without_fp16
            for family, supports_fp16 in fp16_support.items()
            if not supports_fp16 and precisions_without_fp16 != precisions
        },
        fast_paths=[
            gpu_path,
            _describe_cuda_graphs(compute, list(fallback_reasons)),
            _describe_cpu_kernels(compute),
            *(_describe_precision(name, compute, name in used_precisions) for name in ("int8", "bf16", "fp16")),
        ],
    )
