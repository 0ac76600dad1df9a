"""A worker that submits queued jobs as Ray tasks. The node that runs a task claims and supervises its job."""

import logging
import os
import threading
from pathlib import Path
from typing import Any

import ray
from sqlalchemy import select

from finetune.jobs.attempt import Attempt
from finetune.jobs.queue import add_event, get_worker_lock
from finetune.jobs.supervisor import Supervisor, WorkerLimits
from finetune.jobs.worker import Worker
from finetune.store.storage import Storage
from finetune.store.tables import Job, generate_id

logger = logging.getLogger(__name__)


def _run_job(root: Path, database_url: str | None, job_id: str, device_count: int, limits: WorkerLimits) -> None:
    """Claim and supervise a job. This function is the Ray task."""
    storage = Storage(root, database_url)
    worker_id = generate_id("worker")
    with get_worker_lock(storage, worker_id):
        if attempt := Attempt.claim_job(storage, job_id, worker_id, limits.lease_seconds):
            attempt.event("info", f"Scheduled on the Ray node {ray.get_runtime_context().get_node_id()}.")
            gpu_ids: list[str | None] = [str(gpu) for gpu in ray.get_gpu_ids()]
            Supervisor(attempt, limits, gpu_ids or [None] * device_count, threading.Event()).run()


class RayWorker(Worker):
    def __init__(self, storage: Storage, limits: WorkerLimits, address: str) -> None:
        super().__init__(storage, limits)
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        ray.init(address, log_to_driver=False, configure_logging=False)
        self._tasks: dict[str, Any] = {}
        self._unschedulable_ids: set[str] = set()

    def _report_unschedulable(self, queued_jobs: list[tuple[str, int]], has_gpus: bool) -> None:
        """Add one event to each job that fits on no node. Its task stays pending, so an autoscaler sees the demand."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cpu_count = self.limits.thread_count
        gpu_counts = {job_id: device_count if has_gpus else 0 for job_id, device_count in queued_jobs}
        unschedulable_ids = {
            job_id
            for job_id, gpu_count in gpu_counts.items()
            if not any(node.get("CPU", 0) >= cpu_count and node.get("GPU", 0) >= gpu_count for node in nodes)
        }
        for job_id in unschedulable_ids - self._unschedulable_ids:
            message = (
                f"No Ray node has CPU={cpu_count} and GPU={gpu_counts[job_id]}, so the job stays queued. "
                "Add such a node, or lower FINETUNE_THREADS or the job's devices."
            )
            with self.storage.begin_transaction() as session:
                if (job := session.scalar(select(Job).filter_by(id=job_id, status="queued"))) is not None:
                    add_event(session, job, "warn", message)
        self._unschedulable_ids = unschedulable_ids

    def _dispatch_jobs(self, queued_jobs: list[tuple[str, int]]) -> None:
        for job_id, task in list(self._tasks.items()):
            if ray.wait([task], timeout=0)[0]:
                try:
                    ray.get(self._tasks.pop(job_id))
                except ray.exceptions.RayError as error:
                    logger.warning("Ray task failed", extra={"job": job_id, "cause": type(error).__name__})
        has_gpus = bool(ray.cluster_resources().get("GPU"))
        self._report_unschedulable(queued_jobs, has_gpus)
        for job_id, device_count in queued_jobs:
            if job_id not in self._tasks:
                # Ray must not retry: the queue does, because it tracks the job's checkpoint and crash count.
                task_options = {
                    "num_cpus": self.limits.thread_count,
                    "num_gpus": device_count if has_gpus else 0,
                    "max_retries": 0,
                    "max_calls": 1,
                }
                arguments = self.storage.root, self.storage.database_url, job_id, device_count, self.limits
                self._tasks[job_id] = ray.remote(**task_options)(_run_job).remote(*arguments)

    def _shut_down(self) -> None:
        """Disconnect from Ray, which kills this driver's tasks. Their jobs resume from their last checkpoints."""
        ray.shutdown()
