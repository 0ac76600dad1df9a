"""Kill job, launcher, worker and service processes at seeded times, and compare each result with an uninterrupted run.

python -m tests.stress.fault_injection --kills 30 --seed 0
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import psutil

from tests.support.server import CLASSIFICATION_CSV, Service, has_exited, wait_until

JOB_SETTINGS = {"model": "tiny-bert", "hyperparameters": {"max_steps": 350, "patience": 100, "refit": True}}
# A kill is triggered by a new file that matches the glob, or by a random delay if the glob is None.
_TRIGGER_GLOBS = {
    "checkpoint": "work/{job_id}.*/0/checkpoint",
    "registration": "work/{job_id}.*/0/model/README.md",
    "random delay": None,
}
_KILL_TARGETS = ["worker", "launcher", "all processes", "job"]
_TRIGGER_TIMEOUT_SECONDS = 300


def read_weights_and_metrics(service, job):
    (model_directory,) = (service.home / "models").glob(f"{job['id']}*")
    return (model_directory / "adapter_model.safetensors").read_bytes(), job["metrics"]


def _is_finished(service, job):
    return bool(service.get_job(job)["finished_at"])


def _wait_for_trigger(service, job, glob_template, delay_seconds):
    """Wait for a new file that matches `glob_template`, or for `delay_seconds` if it is None.

    Return False if the job finishes first.
    """

    def find_matches():
        return set(service.home.glob(glob_template.format(job_id=job["id"]))) if glob_template else set()

    last_poll_time = time.monotonic()
    deadline = last_poll_time + (_TRIGGER_TIMEOUT_SECONDS if glob_template else delay_seconds)
    existing_paths = find_matches()
    while time.monotonic() < deadline and not find_matches() - existing_paths:
        time.sleep(0.001)
        if time.monotonic() - last_poll_time > 0.5:
            if _is_finished(service, job):
                return False
            last_poll_time = time.monotonic()
    return True


def _select_processes(target, service, worker, job_process):
    if target == "all processes":
        return [psutil.Process(service.process.pid), psutil.Process(worker.pid), job_process]
    ancestors = job_process.parents()
    return [{"job": job_process, "launcher": ancestors[0], "worker": ancestors[1]}[target]]


def run_fault_injection(service, kill_count, seed):
    """Inject `kill_count` kills, assert that every job matches an uninterrupted one, and return the counts.

    `service` runs an embedded worker, and this function starts a second worker on the same queue.
    """
    generator = random.Random(seed)
    kill_counts = Counter()
    worker = service.start_worker()
    reference_job = service.train(CLASSIFICATION_CSV, suffix="reference", **JOB_SETTINGS)
    expected = read_weights_and_metrics(service, reference_job)
    jobs = []
    triggers = cycle(_TRIGGER_GLOBS)
    targets = cycle(_KILL_TARGETS)
    while kill_counts.total() < kill_count:
        if not jobs or _is_finished(service, jobs[-1]):
            jobs.append(service.submit(reference_job["training_file"], suffix="interrupted", **JOB_SETTINGS))
        trigger = next(triggers)
        state = wait_until(lambda: service.list_job_processes() or _is_finished(service, jobs[-1]))
        if state is True:  # The job finished before its process was seen.
            continue
        if not _wait_for_trigger(service, jobs[-1], _TRIGGER_GLOBS[trigger], generator.uniform(0, 8)):
            continue
        # The job process can exit at any point in this block.
        with suppress(psutil.NoSuchProcess, IndexError):
            job_processes = service.list_job_processes()
            job_process = job_processes[0]
            target = next(targets)
            for process in _select_processes(target, service, worker, job_process):
                process.kill()
            kill_counts[f"{target} at {trigger}"] += 1
            wait_until(lambda processes=job_processes: all(map(has_exited, processes)), 20)
        time.sleep(0.2)
        if service.process.poll() is not None:
            service.start()
        if worker.poll() is not None:
            worker = service.start_worker()

    finished_jobs = [service.wait(job["id"]) for job in jobs]
    expected_model_ids = [f"interrupted:{version}" for version in range(1, len(jobs) + 1)]
    assert [job["fine_tuned_model"] for job in finished_jobs] == expected_model_ids, finished_jobs
    assert sum(model_id.startswith("interrupted") for model_id in service.list_model_ids()) == len(jobs)
    wait_until(lambda: not [*(service.home / "checkpoints").iterdir(), *(service.home / "work").glob("ftjob*")], 70)
    assert all(read_weights_and_metrics(service, job) == expected for job in finished_jobs)
    resume_count = sum("its checkpoint" in event["message"] for job in jobs for event in service.list_events(job))
    return {"jobs": len(jobs), "resumed from a checkpoint": resume_count, **kill_counts}


def main():
    from tests.support.tiny_models import write_tiny_checkpoints

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        model_directory = write_tiny_checkpoints(Path(root, "bases"))
        with Service(Path(root, "home"), model_dir=model_directory) as service:
            print(run_fault_injection(service, args.kills, args.seed))


if __name__ == "__main__":
    main()
