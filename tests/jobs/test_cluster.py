"""Multiple replicas and workers that share a PostgreSQL database and a volume, and workers on Ray."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.stress.fault_injection import JOB_SETTINGS, read_weights_and_metrics
from tests.support.postgres import find_postgres_executable
from tests.support.server import CLASSIFICATION_CSV, Service, has_exited, wait_until


def test_cluster_recovers_from_worker_failures_and_restores_from_backup(tmp_path, checkpoints, database_factory):
    settings = {"model_dir": checkpoints, "database_url": database_factory(), "worker": False, "lease_seconds": 4}
    with (
        Service(tmp_path / "home", **settings) as first_replica,
        Service(tmp_path / "home", **settings) as second_replica,
    ):
        first_replica.start_worker()
        first_replica.start_worker()
        file_id = first_replica.upload_text(CLASSIFICATION_CSV)
        jobs = [replica.submit(file_id, suffix="m", **JOB_SETTINGS) for replica in (first_replica, second_replica)]
        wait_until(
            lambda: (
                len(first_replica.list_job_processes()) == 2
                and all(first_replica.get_job(job)["progress"]["step"] for job in jobs)
            )
        )
        killed_process, stalled_process = first_replica.list_job_processes()
        suspended_processes = [stalled_process.parent().parent(), stalled_process]
        killed_process.parent().parent().kill()
        for process in suspended_processes:
            process.suspend()
        first_replica.start_worker()
        finished_jobs = [second_replica.wait(job["id"]) for job in jobs]
        results = [read_weights_and_metrics(first_replica, job) for job in finished_jobs]
        for process in suspended_processes:
            process.resume()
        wait_until(lambda: has_exited(stalled_process) and has_exited(killed_process))
        assert results[0] == results[1]
        assert [read_weights_and_metrics(first_replica, job) for job in finished_jobs] == results
        assert [first_replica.get_job(job) for job in jobs] == finished_jobs
        assert [name for name in second_replica.list_model_ids() if name.startswith("m:")] == ["m:1", "m:2"]

        for version, writer, reader in (
            (1, first_replica, second_replica),
            (2, first_replica, second_replica),
            (1, second_replica, first_replica),
        ):
            writer.request("PUT", "/v1/models/m/aliases/production", json={"version": version})
            assert reader.classify("m", "ten")["model"] == f"m:{version}"
        prediction = first_replica.classify("m", "ten")

    dump_path = tmp_path / "finetune.dump"
    restored_url = database_factory()
    subprocess.run(
        [find_postgres_executable("pg_dump"), "--format=custom", "--file", dump_path, settings["database_url"]],
        check=True,
    )
    subprocess.run([find_postgres_executable("pg_restore"), "--dbname", restored_url, dump_path], check=True)
    with Service(
        shutil.move(tmp_path / "home", tmp_path / "moved"), database_url=restored_url, worker=False
    ) as service:
        assert service.classify("m", "ten") == prediction
        assert service.get_job(jobs[0]) == finished_jobs[0]


def test_ray_worker_resumes_job_after_node_failure(tmp_path, checkpoints):
    """Ray runs in a loopback-only network namespace, because it probes external addresses at startup."""
    namespace_command = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*namespace_command, "true"], capture_output=True).returncode:
        pytest.skip("network namespaces are not available")
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1"}
    command = [*namespace_command, sys.executable, "-m", "tests.support.ray_cluster", tmp_path / "home", checkpoints]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stdout + result.stderr
