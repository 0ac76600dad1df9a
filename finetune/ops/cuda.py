"""NVIDIA GPUs: which of them PyTorch can use, and CUDA graphs."""

import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from finetune.ops.step_runner import StepOutputs

# The oldest NVIDIA driver for each major version of CUDA, from the CUDA toolkit's release notes.
_MINIMUM_DRIVERS = {"12": 525, "13": 580}


def _is_compatible(architecture: str, capability: tuple[int, int]) -> bool:
    """Return whether code built for `architecture`, such as sm_86 or compute_90, runs on a GPU of `capability`.

    A cubin (sm) runs on later minor versions, and PTX (compute) on all later versions. The suffix "f" restricts
    either to its major version, and "a" to its exact version.
    """
    code_type, number, suffix = re.split(r"_(\d+)", architecture)
    target = divmod(int(number), 10)
    if suffix == "a":
        return capability == target
    return capability >= target and (capability[0] == target[0] or (code_type == "compute" and not suffix))


def find_gpu_problems() -> dict[int, str]:
    """Return the reason why PyTorch cannot use a GPU, for the index of each such GPU."""
    indices = range(torch.cuda.device_count())  # counted by NVML, which works with a driver of any age
    if not indices or not (cuda_version := torch.version.cuda):
        return {}
    build = f"PyTorch {torch.__version__}"
    if not torch.cuda.is_available():
        driver_version = _MINIMUM_DRIVERS.get(cuda_version.partition(".")[0])
        driver = f"NVIDIA driver {driver_version} or later" if driver_version else "a driver that supports it"
        problem = (
            f"CUDA cannot be initialised: {build} is built for CUDA {cuda_version}, which needs {driver}. "
            "Compare the version that nvidia-smi shows, and upgrade the driver or install a PyTorch build for it."
        )
        return dict.fromkeys(indices, problem)
    architectures = torch.cuda.get_arch_list()
    capabilities = {index: torch.cuda.get_device_capability(index) for index in indices}
    return {
        index: f"GPU {index} ({torch.cuda.get_device_name(index)}) has compute capability {major}.{minor}, and {build} "
        f"has kernels only for {', '.join(architectures)}. Install a PyTorch build that supports it."
        for index, (major, minor) in capabilities.items()
        if not any(_is_compatible(architecture, (major, minor)) for architecture in architectures)
    }


def list_usable_gpu_indices() -> list[int]:
    problems = find_gpu_problems()
    return [index for index in range(torch.cuda.device_count()) if index not in problems and torch.cuda.is_available()]


def has_native_bf16(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream for all graphs, because the allocator reuses a pool's blocks only within a stream."""
    return torch.cuda.Stream(device)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """A collection could destroy an earlier graph, which would invalidate a capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CudaGraph:
    """Implements `Graph`. It avoids `torch.cuda.graph`, which empties the allocator's cache at every capture."""

    def __init__(self, device: torch.device, sibling: "CudaGraph | None") -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._pool = sibling._graph.pool() if sibling else torch.cuda.graph_pool_handle()
        self._device = device

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        stream = _get_capture_stream(self._device)
        current_stream = torch.cuda.current_stream(self._device)
        stream.wait_stream(current_stream)
        with torch.cuda.stream(stream):
            yield
        current_stream.wait_stream(stream)

    def warm_up(self, function: Callable[[], StepOutputs]) -> StepOutputs:
        with self._use_capture_stream():
            return function()

    def capture(self, function: Callable[[], StepOutputs]) -> StepOutputs:
        with self._use_capture_stream(), _pause_garbage_collection():
            # Other threads load models meanwhile, and the default mode would fail their allocations.
            self._graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                return function()
            finally:
                self._graph.capture_end()

    def replay(self) -> None:
        self._graph.replay()
