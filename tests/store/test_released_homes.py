"""Home directories that earlier code wrote must serve the same predictions, and resume their paused jobs.

`release-0.3.0/home` is from release 0.3.0, and `format-3` from 0.4.0 (commit 26a4aaa). Each also contains what that
code computed: `recorded.json` has its responses, and the results of the paused job's request in an uninterrupted run,
whose weights are `uninterrupted.safetensors`. Base models and tokenizers are restored from the `checkpoints` fixture.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.server import JOBS_PATH, Service

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
SCORE_TOLERANCE = 0.02  # the classifiers are served in int8, whose rounding depends on the CPU
WEIGHT_TOLERANCE = 1e-3  # relative L2 error; the paused jobs train in fp32


def load_weight_vector(path):
    """Return the tensors of a safetensors file as one vector, in the order of their names."""
    return np.concatenate([tensor.ravel() for _, tensor in sorted(load_file(path).items())]).astype(np.float64)


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def restore_home(name, home_directory, checkpoints):
    """Copy the stored home directory `name` to `home_directory`, and restore its database, bases and tokenizers."""
    shutil.copytree(STORED_DIRECTORY / name, home_directory)
    with closing(sqlite3.connect(home_directory / "finetune.db")) as database:
        database.executescript((home_directory / "database.sql").read_text(encoding="utf-8"))
    expected_sums = read_json(home_directory / "recorded.json")["base_weight_sums"]
    for base_directory in (home_directory / "bases").iterdir():
        base_id = read_json(base_directory / "base.json")["id"]
        shutil.copytree(checkpoints / base_id, base_directory, dirs_exist_ok=True)
        weight_sum = load_weight_vector(base_directory / "model.safetensors").sum()
        assert weight_sum == pytest.approx(expected_sums[base_id], abs=0.01), (
            f"The random weights of {base_id} changed. In write_tiny_checkpoints, create new models last."
        )
    for model_directory in (home_directory / "models").iterdir():
        base_id = read_json(model_directory / "finetune.json")["base"]["id"]
        shutil.copy(checkpoints / base_id / "tokenizer.json", model_directory)


@pytest.fixture(scope="module", params=["release-0.3.0/home", "format-3"])
def restored_service(request, tmp_path_factory, checkpoints):
    """A running service on a copy of a stored home directory."""
    home_directory = tmp_path_factory.mktemp("released") / "home"
    restore_home(request.param, home_directory, checkpoints)
    with Service(home_directory) as service:
        yield service


def test_stored_versions_reproduce_recorded_predictions(restored_service):
    for answer in read_json(restored_service.home / "recorded.json")["answers"]:
        response = restored_service.request("POST", answer["path"], json=answer["request"])
        expected_response = answer["response"]
        assert (response["model"], response["usage"]) == (expected_response["model"], expected_response["usage"])
        for prediction, expected_prediction in zip(response["data"], expected_response["data"], strict=True):
            for key, expected in expected_prediction.items():
                is_score = key in ("score", "scores")
                assert prediction[key] == (pytest.approx(expected, abs=SCORE_TOLERANCE) if is_score else expected)


def test_paused_job_resumes_from_checkpoint_and_matches_uninterrupted_run(restored_service):
    service = restored_service
    (job,) = [job for job in service.request("GET", JOBS_PATH)["data"] if job["status"] == "paused"]
    job_path = f"{JOBS_PATH}/{job['id']}"
    (checkpoint,) = service.request("GET", f"{job_path}/checkpoints")["data"]
    stored_event_count = len(service.list_events(job))

    service.request("POST", f"{job_path}/resume")
    job = service.wait(job["id"])
    assert (job["status"], job["fine_tuned_model"]) == ("succeeded", "resumed:1"), job["error"]

    new_events = service.list_events(job)[stored_event_count:]
    logged_steps = [event["data"]["step"] for event in new_events if "train_loss" in (event["data"] or {})]
    assert logged_steps[0] == checkpoint["step_number"] + 1

    # Release 0.3.0 ordered rows differently. Its job is comparable because each batch is the whole training set.
    expected_job = read_json(service.home / "recorded.json")["uninterrupted_job"]
    assert job["trained_tokens"] == expected_job["trained_tokens"]
    assert job["metrics"]["loss"] == pytest.approx(expected_job["metrics"]["loss"], rel=0.01, abs=1e-3)
    (weights_path,) = service.home.glob(f"models/{job['id']}*/adapter_model.safetensors")
    expected_weights = load_weight_vector(service.home / "uninterrupted.safetensors")
    error = np.linalg.norm(load_weight_vector(weights_path) - expected_weights) / np.linalg.norm(expected_weights)
    assert error < WEIGHT_TOLERANCE
