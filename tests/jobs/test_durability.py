"""Job recovery after kills, hangs, pauses, shutdowns and a full disk, on live services."""

import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from safetensors.torch import load
from torch.testing import assert_close

from tests.stress.fault_injection import JOB_SETTINGS, read_weights_and_metrics, run_fault_injection
from tests.support.server import (
    CLASSIFICATION_CSV,
    FAST_HYPERPARAMETERS,
    GENERATION_JSONL,
    JOBS_PATH,
    LONG_RUN_HYPERPARAMETERS,
    Service,
    assert_error_response,
    has_exited,
    wait_until,
)


def test_job_survives_random_process_kills(tmp_path, checkpoints):
    with Service(tmp_path / "home", model_dir=checkpoints) as service:
        assert run_fault_injection(service, kill_count=3, seed=0)["resumed from a checkpoint"]


def test_job_weights_are_identical_after_pause_hang_and_shutdown(tmp_path, checkpoints):
    settings = {"model": "byte-gpt2", "tuning": "full", "hyperparameters": {"max_steps": 400, "patience": 100}}
    with Service(tmp_path / "home", model_dir=checkpoints, stall_seconds=8, threads=2) as service:
        reference_job = service.train(GENERATION_JSONL, "echoes.jsonl", **settings)
        job = service.submit(reference_job["training_file"], **settings)
        job_path = f"{JOBS_PATH}/{job['id']}"

        def wait_for_more_steps():
            start_step = service.get_job(job)["progress"]["step"]
            wait_until(lambda: service.get_job(job)["progress"]["step"] > start_step + 5)

        wait_for_more_steps()
        assert service.request("POST", f"{job_path}/pause")["status"] == "paused"
        wait_until(lambda: not service.list_job_processes())
        (checkpoint,) = service.request("GET", f"{job_path}/checkpoints")["data"]
        assert checkpoint["step_number"] >= service.get_job(job)["progress"]["step"] > 0
        assert "needs this file" in assert_error_response(service.http.delete(f"/v1/files/{job['training_file']}"), 409)
        assert service.request("POST", f"{job_path}/resume")["status"] == "queued"

        wait_for_more_steps()
        service.list_job_processes()[0].suspend()
        wait_until(lambda: any("hung" in event["message"] for event in service.list_events(job)))

        wait_for_more_steps()
        (process,) = service.list_job_processes()
        with ThreadPoolExecutor() as pool:
            pending_request = pool.submit(service.generate, "echoes", ["ping"] * 8, max_tokens=500, min_tokens=500)
            wait_until(lambda: "finetune_queue_requests 1" in service.http.get("/metrics").text)
            assert service.stop() == 0
            assert has_exited(process)
            assert pending_request.result()["usage"]["completion_tokens"] == 4000
        service.environment["FINETUNE_THREADS"] = "1"  # the checkpoint stores its own thread count
        service.start()
        assert service.wait(job["id"])["status"] == "succeeded"
        messages = [event["message"] for event in service.list_events(job)]
        shutdown_index = messages.index("Its worker is shutting down. The job is queued again.")
        assert messages[shutdown_index + 1].startswith("The job resumes from its checkpoint")
        first_weights, second_weights = (
            (directory / "model.safetensors").read_bytes() for directory in (service.home / "models").iterdir()
        )
        assert first_weights == second_weights


def test_job_fails_with_out_of_memory_after_repeated_sigkill(service):
    job = service.submit(
        service.upload_text(CLASSIFICATION_CSV), model="tiny-bert", hyperparameters=LONG_RUN_HYPERPARAMETERS
    )
    while not service.get_job(job)["finished_at"]:
        for process in service.list_job_processes():
            os.kill(process.pid, signal.SIGKILL)
            wait_until(lambda process=process: has_exited(process))
    error = service.get_job(job)["error"]
    assert error["code"] == "out_of_memory"
    assert "5 times in a row" in error["message"]


def test_data_parallel_job_matches_single_process_job(service):
    settings = JOB_SETTINGS | {"precision": "fp32", "hyperparameters": {"max_steps": 6, "batch_size": 7, "refit": True}}
    single_process_job = service.train(CLASSIFICATION_CSV, suffix="data-parallel", devices=1, **settings)
    parallel_job = service.train(CLASSIFICATION_CSV, suffix="data-parallel", devices=2, **settings)
    assert_close(
        load(read_weights_and_metrics(service, parallel_job)[0]),
        load(read_weights_and_metrics(service, single_process_job)[0]),
        atol=2e-4,
        rtol=1e-3,
    )
    assert parallel_job["metrics"] == pytest.approx(single_process_job["metrics"], abs=1e-4)
    wait_until(lambda: not service.list_job_processes())


@pytest.fixture
def small_disk(tmp_path):
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=96m", "tmpfs", mount_point], capture_output=True).returncode:
        pytest.skip("mounting a tmpfs requires root")
    yield mount_point
    subprocess.run(["umount", "--lazy", mount_point], check=True)


def fill_disk(path):
    """Append to the file `path` until no byte is free."""
    with suppress(OSError), path.open("ab", buffering=0) as file:
        while True:
            file.write(bytes(1 << 20))


def test_full_disk_rejects_uploads_pauses_jobs_and_allows_delete_and_cancel(small_disk, checkpoints, tmp_path):
    service = Service(small_disk / "home", model_dir=checkpoints)
    service.log_path = tmp_path / "log"
    with service:
        finished_job = service.train(
            CLASSIFICATION_CSV, model="tiny-bert", suffix="kept", hyperparameters=FAST_HYPERPARAMETERS
        )
        filler_path = small_disk / "filler"
        filler_path.write_bytes(bytes(shutil.disk_usage(small_disk).free - (2 << 20)))
        part_header = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.csv"\r\n\r\n'
        chunked_upload = {"content": iter([part_header, bytes(4 << 20), b"\r\n--x--\r\n"])}
        for upload in (
            {"files": {"file": b"text"}},
            chunked_upload | {"headers": {"content-type": "multipart/form-data; boundary=x"}},
        ):
            assert "disk is full" in assert_error_response(service.http.post("/v1/files", **upload), 507)
        filler_path.unlink()

        job = service.submit(
            service.upload_text(CLASSIFICATION_CSV + "ten,10\n"),
            model="tiny-bert",
            hyperparameters=LONG_RUN_HYPERPARAMETERS,
        )
        job_path = f"{JOBS_PATH}/{job['id']}"

        def fill_disk_and_check_paused():
            fill_disk(filler_path)
            return service.get_job(job)["status"] == "paused"

        wait_until(lambda: service.request("GET", f"{job_path}/checkpoints")["data"])
        wait_until(fill_disk_and_check_paused)
        wait_until(lambda: not service.list_job_processes())
        assert service.get_job(job)["error"]["code"] == "disk_full"
        fill_disk(filler_path)
        (checkpoint,) = service.request("GET", f"{job_path}/checkpoints")["data"]
        assert service.request("DELETE", f"/v1/files/{finished_job['training_file']}")["deleted"]
        assert service.get_job(finished_job)["report"]["examples"] == []
        fill_disk(filler_path)
        assert service.request("DELETE", f"{JOBS_PATH}/{finished_job['id']}")["deleted"]
        assert service.classify("kept", "ten ten")["data"][0]["label"] == "10"

        filler_path.unlink()
        resume_message = f"The job resumes from its checkpoint at step {checkpoint['step_number']}."
        wait_until(lambda: resume_message in str(service.list_events(job)))
        assert service.get_job(job)["error"] is None
        fill_disk(filler_path)
        assert service.request("POST", f"{job_path}/cancel")["status"] == "cancelled"
        filler_path.unlink()
        assert service.upload_text(CLASSIFICATION_CSV)


def test_corrupt_checkpoint_is_reported_and_training_restarts(service):
    job = service.submit(
        service.upload_text(CLASSIFICATION_CSV), model="tiny-bert", hyperparameters=LONG_RUN_HYPERPARAMETERS
    )
    job_path = f"{JOBS_PATH}/{job['id']}"

    def count_first_steps():
        return sum(event["message"].startswith("Step 1/") for event in service.list_events(job))

    try:
        wait_until(count_first_steps)
        service.request("POST", f"{job_path}/pause")
        wait_until(lambda: not service.list_job_processes())
        (checkpoint,) = (service.home / "checkpoints").glob(f"{job['id']}*")
        content = bytearray(checkpoint.read_bytes())
        content[-1] ^= 1  # the file still parses
        checkpoint.write_bytes(content)
        service.request("POST", f"{job_path}/resume")
        wait_until(lambda: "checkpoint" in str(service.list_events(job)))
        wait_until(lambda: count_first_steps() == 2)
    finally:
        service.request("POST", f"{job_path}/cancel")
    (event,) = (event for event in service.list_events(job) if "checkpoint" in event["message"])
    assert event["level"] == "warn"
    assert "damaged or missing, so training restarts at step 1" in event["message"]
