"""Deletion of files and jobs, and erasure of their text, on a live service."""

import json

import openai
import pytest

from tests.support.erasure import find_files_containing
from tests.support.server import (
    CLASSIFICATION_CSV,
    JOBS_PATH,
    LONG_RUN_HYPERPARAMETERS,
    Service,
    assert_error_response,
    wait_until,
)

SHORT_JOB_SETTINGS = {"model": "tiny-bert", "hyperparameters": {"max_steps": 3}}


def build_csv(marker):
    """Return a CSV whose labels are independent of its texts, so that the evaluation lists mistakes."""
    return "text,label\n" + "".join(f"{marker} {index},{'ab'[index % 2]}\n" for index in range(80))


@pytest.fixture(scope="module")
def isolated_service(tmp_path_factory, checkpoints):
    """A service whose home directory no other test module writes to."""
    with Service(tmp_path_factory.mktemp("deletion"), model_dir=checkpoints) as service:
        yield service


def test_delete_file_erases_only_its_own_text(isolated_service):
    training_id = isolated_service.upload_text(build_csv("trainingmarker"), "training.csv")
    validation_id = isolated_service.upload_text(build_csv("validationmarker"), "validation.csv")
    search = {"max_trials": 1}
    job = isolated_service.submit(
        training_id, validation_file=validation_id, suffix="erased", search=search, **SHORT_JOB_SETTINGS
    )
    assert isolated_service.wait(job["id"])["status"] == "succeeded"
    assert isolated_service.request("GET", f"/v1/files/{training_id}")["models"] == ["erased:1", "erased-trial:1"]
    expected_response = isolated_service.classify("erased", "text")
    evaluation = isolated_service.request("GET", "/v1/models/erased/evaluation")
    assert "validationmarker" in evaluation["mistakes"][0]["text"]
    assert "trainingmarker" in str(isolated_service.get_job(job)["report"]["examples"])

    isolated_service.request("DELETE", f"/v1/files/{training_id}")
    assert find_files_containing(isolated_service.home, "trainingmarker") == []
    assert isolated_service.request("GET", "/v1/models/erased/evaluation") == evaluation

    isolated_service.request("DELETE", f"/v1/files/{validation_id}")
    assert find_files_containing(isolated_service.home, "validationmarker") == []
    assert isolated_service.request("GET", "/v1/models/erased/evaluation") == evaluation | {"mistakes": []}
    assert isolated_service.classify("erased", "text") == expected_response


def test_delete_file_erases_labels_and_messages_of_cancelled_job(isolated_service):
    content = CLASSIFICATION_CSV + "".join(f"text {index},labelmarker {index}\n" for index in range(3))
    file_id = isolated_service.upload_text(content)
    job = isolated_service.submit(file_id, model="tiny-bert", hyperparameters=LONG_RUN_HYPERPARAMETERS)
    wait_until(lambda: isolated_service.request("GET", f"{JOBS_PATH}/{job['id']}/checkpoints")["data"])
    assert "labelmarker" in str(isolated_service.list_events(job))
    assert isolated_service.request("GET", "/v1/files")["data"][0]["in_use"] is True
    assert "is running" in assert_error_response(isolated_service.http.delete(f"{JOBS_PATH}/{job['id']}"), 409)
    isolated_service.request("POST", f"{JOBS_PATH}/{job['id']}/cancel")
    assert isolated_service.request("GET", "/v1/files")["data"][0]["in_use"] is False
    isolated_service.request("DELETE", f"/v1/files/{file_id}")
    wait_until(lambda: not list((isolated_service.home / "work").glob("ftjob*")))
    assert find_files_containing(isolated_service.home, "labelmarker") == []
    assert isolated_service.get_job(job)["report"]["rows"]["read"] == 123


def test_delete_job_keeps_version_usable_after_file_erasure(isolated_service):
    rows = "".join(json.dumps({"prompt": f"ping {index}", "completion": "jobmarker"}) + "\n" for index in range(20))
    job = isolated_service.train(
        rows, "rows.jsonl", suffix="orphan", model="byte-gpt2", hyperparameters={"max_steps": 2}
    )
    expected_response = isolated_service.generate("orphan", "ping", max_tokens=4)
    (ngram_table_path,) = (isolated_service.home / "models").glob(f"{job['id']}*/phrases.json")
    path = f"{JOBS_PATH}/{job['id']}"
    assert isolated_service.request("DELETE", path) == {"id": job["id"], "object": "fine_tuning.job", "deleted": True}
    for response in (
        isolated_service.http.get(path),
        isolated_service.http.get(f"{path}/events"),
        isolated_service.http.delete(path),
    ):
        assert_error_response(response, 404)
    assert job["id"] not in [entry["id"] for entry in isolated_service.request("GET", JOBS_PATH)["data"]]
    assert isolated_service.http.get(JOBS_PATH, params={"after": job["id"]}).status_code == 200
    assert not (isolated_service.home / "logs" / job["id"]).exists()
    assert find_files_containing(isolated_service.home, "jobmarker") == [f"files/{job['training_file']}"]
    assert json.loads(ngram_table_path.read_text())
    isolated_service.request("DELETE", f"/v1/files/{job['training_file']}")
    assert json.loads(ngram_table_path.read_text()) == []
    assert isolated_service.generate("orphan", "ping", max_tokens=4) == expected_response


def test_delete_file_preserves_pagination_and_identical_uploads(isolated_service):
    client = openai.OpenAI(base_url=f"{isolated_service.url}/v1", api_key="unused")
    file_ids = [client.files.create(file=("same.csv", b"same"), purpose="evals").id for _ in range(5)]
    deleted_ids = []
    for file in client.files.list(purpose="evals", limit=2, order="asc"):
        assert client.files.content(file.id).text == "same"
        deleted_ids.append(client.files.delete(file.id).id)
    assert deleted_ids == file_ids
    assert client.files.list(purpose="evals").data == []
    assert_error_response(isolated_service.http.get("/v1/files", params={"after": "file-unknown"}), 404)
