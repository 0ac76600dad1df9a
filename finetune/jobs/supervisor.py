"""Supervision of one attempt: start its processes, renew its lease, and classify their exit."""

import logging
import signal
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from sqlalchemy.exc import SQLAlchemyError

from finetune.errors import DiskFull, FinetuneError, OutOfMemory, TrainingFailed, is_disk_full
from finetune.jobs.attempt import Attempt
from finetune.jobs.cleanup import delete_stale_files
from finetune.jobs.job_process import EXIT_CODE_STOPPED, HEARTBEAT_FILE
from finetune.jobs.launcher import Launcher
from finetune.store.disk_reserve import is_nearly_full
from finetune.system_resources import count_oom_kills

logger = logging.getLogger(__name__)
_POLL_INTERVAL_SECONDS = 0.2
_STARTUP_GRACE_SECONDS = 120  # extra time for imports before the first heartbeat
_STOP_TIMEOUT_SECONDS = 25  # time to save a checkpoint after SIGTERM


@dataclass(frozen=True)
class WorkerLimits:
    thread_count: int
    lease_seconds: int = 30
    stall_seconds: int = 300
    reserved_gpu_bytes: dict[str | None, int] = field(default_factory=dict)  # memory for serving, by GPU id
    use_cuda_graphs: bool = True


def _build_exit_error(exit_code: int, was_out_of_memory: bool) -> FinetuneError:
    advice = "Try a smaller base or a lower max_length."
    if exit_code == -signal.SIGKILL and was_out_of_memory:
        return OutOfMemory(f"The job's process ran out of memory and was terminated by the OOM killer. {advice}")
    if exit_code == -signal.SIGKILL:
        return OutOfMemory(f"The job's process was killed, most likely for running out of memory. {advice}")
    cause = f"signal {signal.strsignal(-exit_code)}" if exit_code < 0 else f"exit code {exit_code}"
    return TrainingFailed(f"The job's process ended with {cause}. See its log under logs/ in the home directory.")


class Supervisor:
    """Runs one attempt with one process per entry of `devices`, which is a GPU id or None for the CPU."""

    def __init__(
        self,
        attempt: Attempt,
        limits: WorkerLimits,
        devices: list[str | None],
        shutdown_event: threading.Event,
        preloaded_launcher: Launcher | None = None,
    ) -> None:
        self._attempt = attempt
        self._limits = limits
        self._devices = devices
        self._shutdown_event = shutdown_event
        self._preloaded_launcher = preloaded_launcher

    def run(self) -> None:
        """Run the attempt until its processes exit, then delete its files and release the job."""
        attempt = self._attempt
        logger.info("Job attempt started", extra={"job": attempt.job_id, "attempt": attempt.number})
        try:
            with ExitStack() as stack:
                attempt.workspace.mkdir()
                heartbeat_path = attempt.workspace / HEARTBEAT_FILE
                heartbeat_path.touch()
                launchers = [self._launch_rank(rank, stack) for rank in range(len(self._devices))]
                crash = self._monitor_processes(launchers, heartbeat_path)
        except OSError as error:
            crash = TrainingFailed(f"The job's process could not start: {error.strerror}.")
            if is_disk_full(error):
                crash = DiskFull()
        if crash and is_nearly_full(attempt.storage.root):  # the process may have been unable to report the cause
            crash = DiskFull()
        # Delete files first, because on a full disk the next transaction needs the space.
        delete_stale_files(attempt.storage, ended_attempt=attempt)
        attempt.release_job(crash)
        logger.info("Job attempt ended", extra={"job": attempt.job_id, "attempt": attempt.number})

    def _launch_rank(self, rank: int, stack: ExitStack) -> Launcher:
        world_size = len(self._devices)
        environment: dict[str, str] = {}
        if world_size > 1:
            environment |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
            environment |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size))
        if gpu_ids := list(filter(None, self._devices)):
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpu_ids)
            if not self._limits.use_cuda_graphs:  # a Ray node does not inherit the environment of the worker
                environment["FINETUNE_CUDA_GRAPHS"] = "0"
        launcher = self._preloaded_launcher
        if environment or launcher is None:
            launcher = stack.enter_context(closing(Launcher(self._attempt.storage, environment)))
        thread_count = max(self._limits.thread_count // world_size, 1)
        reserved_gpu_bytes = self._limits.reserved_gpu_bytes.get(self._devices[rank], 0)
        launcher.launch_job(self._attempt, thread_count, reserved_gpu_bytes)
        stack.callback(launcher.kill_job)
        return launcher

    def _monitor_processes(self, launchers: list[Launcher], heartbeat_path: Path) -> FinetuneError | None:
        """Renew the lease until rank 0 exits, another rank fails, or the processes must be killed.

        Return the error if a process crashed or hung, and None if the attempt was stopped.
        """
        limits = self._limits
        main_launcher = launchers[0]
        initial_oom_kill_count = count_oom_kills()
        last_renewal = time.monotonic()
        status: str | None = "running"
        heartbeat_mtime = heartbeat_path.stat().st_mtime_ns
        last_heartbeat = last_renewal + _STARTUP_GRACE_SECONDS
        stop_deadline = float("inf")
        while main_launcher.poll_exit_code() is None and not any(launcher.poll_exit_code() for launcher in launchers):
            now = time.monotonic()
            try:
                status = self._attempt.get_status()
                if now - last_renewal > limits.lease_seconds / 5:
                    self._attempt.renew_lease(limits.lease_seconds)
                    last_renewal = now
            except SQLAlchemyError:
                logger.exception("The job's lease could not be renewed")
            if status is None or now > stop_deadline:
                return None
            if (status != "running" or self._shutdown_event.is_set()) and stop_deadline == float("inf"):
                main_launcher.signal_job(signal.SIGTERM)
                stop_deadline = now + _STOP_TIMEOUT_SECONDS
            if heartbeat_path.exists():
                mtime = heartbeat_path.stat().st_mtime_ns
                if mtime != heartbeat_mtime:
                    heartbeat_mtime = mtime
                    last_heartbeat = now
            if now - last_heartbeat > limits.stall_seconds:
                return TrainingFailed(f"The job's process hung for {limits.stall_seconds} s.")
            time.sleep(_POLL_INTERVAL_SECONDS)
        exit_code = min(filter(None, (launcher.poll_exit_code() for launcher in launchers)), default=0)
        if stop_deadline < float("inf") or exit_code in (EXIT_CODE_STOPPED, -signal.SIGTERM):
            return None
        return _build_exit_error(exit_code, count_oom_kills() > initial_oom_kill_count)
