"""CPU and memory limits of the current process, and its thread pool and allocator settings."""

import ctypes
import math
import mmap
import os
import platform
import resource
import threading
from pathlib import Path

import psutil
from tqdm import tqdm

CGROUP_ROOT = Path("/sys/fs/cgroup")
_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
# `mallopt` parameter numbers from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def _read_integers(*files: Path) -> list[int]:
    """Return the integers in those of `files` that exist, or an empty list if any field is not a number."""
    fields = [field for file in files if file.exists() for field in file.read_text().split()]
    return [int(field) for field in fields] if all(field.isdigit() for field in fields) else []


def count_usable_cores(cgroup: Path = CGROUP_ROOT) -> int:
    """Return the number of physical cores, capped by the CPU affinity mask and the cgroup quota."""
    core_count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        core_count = min(core_count, len(os.sched_getaffinity(0)))
    quota = _read_integers(cgroup / "cpu.max", cgroup / "cpu/cpu.cfs_quota_us", cgroup / "cpu/cpu.cfs_period_us")
    return min(core_count, math.ceil(quota[0] / quota[1])) if quota else core_count


def get_memory_limit(cgroup: Path = CGROUP_ROOT) -> int:
    """Return the physical memory in bytes, capped by the cgroup limit."""
    limits = _read_integers(cgroup / "memory.max", cgroup / "memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *limits])


def count_oom_kills() -> int:
    """Return the kernel's OOM kill counter, or 0 if the platform has none."""
    vmstat_path = Path("/proc/vmstat")
    if not vmstat_path.exists():
        return 0
    return int(vmstat_path.read_text().partition("oom_kill ")[2].partition("\n")[0] or 0)


def configure_process(threads: int | None, hide_gpus: bool = False) -> None:
    """Set thread counts, library environment variables and malloc thresholds.

    Call this before importing torch, because thread pools read their settings once.
    """
    thread_count = str(threads or count_usable_cores())
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS", "RAYON_NUM_THREADS"):
        os.environ[name] = thread_count
    if hide_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    os.environ["USE_HUB_KERNELS"] = "0"
    # tqdm's default lock starts a resource tracker process, and leaks a semaphore in /dev/shm if the job is killed.
    tqdm.set_lock(threading.RLock())
    if _HAS_GLIBC:
        # By default glibc mmaps each large tensor separately, so every step incurs its page faults again.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 1 << 30)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def release_free_memory() -> None:
    """Return free heap pages to the operating system."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def discard_pages(address: int, size: int) -> None:
    """Release the whole pages in `size` bytes from `address`, which must not be read again.

    The object that owns the range, such as a mapped file, stays alive.
    """
    if _HAS_GLIBC:
        start = address + -address % mmap.PAGESIZE
        end = (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(max(end - start, 0)), mmap.MADV_DONTNEED)


def get_peak_memory() -> int:
    """Return the peak resident set size of this process in bytes.

    VmHWM is preferred because `getrusage` includes the parent process's peak.
    """
    status_path = Path("/proc/self/status")
    if status_path.exists():
        return 1024 * int(status_path.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
