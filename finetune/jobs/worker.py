"""Workers that claim queued jobs and run them in child processes: one job per GPU, or one at a time on a CPU."""

import logging
import threading
import time
from abc import ABC, abstractmethod

from sqlalchemy import select

from finetune.jobs.attempt import Attempt, list_queued_jobs
from finetune.jobs.cleanup import delete_stale_files
from finetune.jobs.deletion import complete_erasures
from finetune.jobs.disk_pauses import resume_jobs_with_space
from finetune.jobs.launcher import Launcher
from finetune.jobs.queue import SEARCH_WORKER_ID, get_worker_lock, requeue_expired_jobs
from finetune.jobs.supervisor import Supervisor, WorkerLimits
from finetune.store.disk_reserve import refill_reserve
from finetune.store.storage import Storage
from finetune.store.tables import Job, generate_id

logger = logging.getLogger(__name__)
_POLL_INTERVAL_SECONDS = 1
_CLEANUP_INTERVAL_SECONDS = 60


class Worker(ABC):
    """A background thread that maintains the queue and dispatches queued jobs."""

    def __init__(self, storage: Storage, limits: WorkerLimits) -> None:
        self.storage = storage
        self.limits = limits
        self.shutdown_event = threading.Event()
        self._wake_event = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name="worker", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive() or self.shutdown_event.is_set()

    def wake(self) -> None:
        """Run the next iteration, including cleanup, without waiting for the poll interval."""
        self._wake_event.set()

    def close(self) -> None:
        """Stop the worker. Running jobs save a checkpoint and are requeued."""
        self.shutdown_event.set()
        self.wake()
        self._thread.join()
        self._shut_down()

    def _run_loop(self) -> None:
        next_cleanup_time = 0.0
        while not self.shutdown_event.is_set():
            try:
                requeue_expired_jobs(self.storage)
                if self._wake_event.is_set() or time.monotonic() > next_cleanup_time:
                    self._wake_event.clear()
                    delete_stale_files(self.storage)
                    complete_erasures(self.storage)
                    next_cleanup_time = time.monotonic() + _CLEANUP_INTERVAL_SECONDS
                refill_reserve(self.storage.root)
                resume_jobs_with_space(self.storage)
                self._advance_searches()
                with self.storage.open_session() as session:
                    queued_jobs = list_queued_jobs(session)
                self._dispatch_jobs(queued_jobs)
            except Exception:
                logger.exception("Worker iteration failed and will be retried")
            self._wake_event.wait(_POLL_INTERVAL_SECONDS)

    def _advance_searches(self) -> None:
        with self.storage.open_session() as session:
            search_ids = list(session.scalars(select(Job.id).filter_by(status="running", worker=SEARCH_WORKER_ID)))
        for job_id in search_ids:
            from finetune.jobs.hyperparameter_search import advance_search

            try:
                advance_search(self.storage, job_id)
            except Exception:  # a failing search must not block other jobs
                logger.exception("Search step failed and will be retried")

    @abstractmethod
    def _dispatch_jobs(self, queued_jobs: list[tuple[str, int]]) -> None: ...

    @abstractmethod
    def _shut_down(self) -> None: ...


class LocalWorker(Worker):
    """A worker that runs jobs on this host."""

    def __init__(self, storage: Storage, limits: WorkerLimits, gpu_ids: list[str]) -> None:
        super().__init__(storage, limits)
        self._id = generate_id("worker")
        self._gpu_ids = gpu_ids
        self._lock = get_worker_lock(storage, self._id)
        self._lock.acquire()
        self._preloaded_launcher = None if gpu_ids else Launcher(storage, preload=True)
        self._running_jobs: dict[str, tuple[threading.Thread, list[str | None]]] = {}

    def _find_free_devices(self, device_count: int) -> list[str | None] | None:
        """Return up to `device_count` devices for a job, or None if the job must wait."""
        if not self._gpu_ids:
            return None if self._running_jobs else [None] * device_count
        busy_devices = {device for _, devices in self._running_jobs.values() for device in devices}
        free_devices: list[str | None] = [gpu for gpu in self._gpu_ids if gpu not in busy_devices]
        return free_devices[:device_count] if len(free_devices) >= min(device_count, len(self._gpu_ids)) else None

    def _dispatch_jobs(self, queued_jobs: list[tuple[str, int]]) -> None:
        self._running_jobs = {
            job_id: (thread, devices) for job_id, (thread, devices) in self._running_jobs.items() if thread.is_alive()
        }
        for job_id, device_count in queued_jobs:
            devices = self._find_free_devices(device_count)
            if job_id in self._running_jobs or devices is None:
                return  # strict FIFO order, so that a multi-GPU job is not starved
            if attempt := Attempt.claim_job(self.storage, job_id, self._id, self.limits.lease_seconds):
                thread = threading.Thread(
                    target=self._supervise_attempt, args=(attempt, devices), name=job_id, daemon=True
                )
                self._running_jobs[job_id] = thread, devices
                thread.start()

    def _supervise_attempt(self, attempt: Attempt, devices: list[str | None]) -> None:
        try:
            Supervisor(attempt, self.limits, devices, self.shutdown_event, self._preloaded_launcher).run()
        except Exception:
            logger.exception("Job supervision failed; the job will be requeued when its lease expires")
        threading.Timer(0.01, self.wake).start()  # delayed until this thread has exited and its devices are free

    def _shut_down(self) -> None:
        for thread, _ in self._running_jobs.values():
            thread.join()
        if self._preloaded_launcher:
            self._preloaded_launcher.close()
        self._lock.release()
