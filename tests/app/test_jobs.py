"""Tests of the job lifecycle and its results, on a live service."""

import hashlib
import io
import shutil
import zipfile

import pytest
from huggingface_hub import ModelCard

from finetune.ops.device import select_compute
from tests.support.model_card import run_readme
from tests.support.server import (
    CLASSIFICATION_CSV,
    FAST_HYPERPARAMETERS,
    JOBS_PATH,
    LABEL_KEYWORDS,
    LONG_RUN_HYPERPARAMETERS,
    assert_error_response,
    wait_until,
)


def test_classification_job_predicts_original_label_names(service, classification_job):
    response = service.classify("pets", [f"{word} {word} 5" for word in LABEL_KEYWORDS.values()])
    assert [prediction["label"] for prediction in response["data"]] == list(LABEL_KEYWORDS)
    assert (response["model"], response["precision"]) == ("pets:1", classification_job["served_precision"])
    for prediction in response["data"]:
        assert sum(prediction["scores"].values()) == pytest.approx(1, abs=1e-5)


def test_job_reports_settings_metrics_and_events(service, classification_job):
    job = classification_job
    assert (job["task"], job["tuning"]) == ("classification", "lora")
    assert job["columns"] == {"text": "text", "target": "label"}
    assert job["progress"]["step"] == job["progress"]["total_steps"] == 40
    assert job["metrics"]["accuracy"] == 1 > job["baseline"]["accuracy"]
    assert job["beats_baseline"]
    assert job["report"]["rows"]["used"] == 120
    assert job["train_seconds"] > 0

    events = service.list_events(job)
    metric_names = {name for event in events for name in event["data"] or ()}
    assert {"train_loss", "valid_macro_f1", "learning_rate", "examples_per_second", "seconds_left"} <= metric_names
    page = service.request("GET", f"{JOBS_PATH}/{job['id']}/events", params={"limit": 2, "after": events[-1]["id"]})
    assert (page["data"], page["has_more"]) == ([events[-2], events[-3]], True)


def test_generation_job_learns_end_of_sequence(service, generation_job):
    assert service.generate("echoes", ["ping", "tick"])["data"] == [
        {"text": text, "finish_reason": "stop", "truncated": False} for text in ("pong", "tock 茶🙂 tock")
    ]
    assert any("training rows" in warning for warning in generation_job["report"]["warnings"])


@pytest.fixture(scope="module")
def summarization_job(service):
    """A succeeded summarization job with full fine-tuning, which registered the version `notes:1`."""
    rows = "".join(f"Note {index} says that the meeting has moved.,Moved to room nine.\n" for index in range(40))
    hyperparameters = {"max_steps": 60, "learning_rate": 1e-2}
    return service.train(
        f"text,summary\n{rows}", "notes.csv", model="tiny-flan", tuning="full", hyperparameters=hyperparameters
    )


def test_summarization_job_with_full_tuning_learns_summary(service, summarization_job):
    outputs = service.summarize("notes", ["Note 77 says that the meeting has moved.", "Note says so. " * 600])["data"]
    assert outputs[0]["text"] == "Moved to room nine."
    assert outputs[1] == {"text": "Moved to room nine.", "finish_reason": "stop", "truncated": False}
    assert service.summarize("notes", "word " * 600, long_text="truncate")["data"][0]["truncated"]
    assert summarization_job["metrics"]["rougeL"] == 1 > summarization_job["baseline"]["rougeL"]
    assert summarization_job["precision"] == select_compute("auto", is_frozen=False).precision


def test_model_card_follows_hub_format_and_escapes_labels(service, classification_job):
    card = ModelCard(service.http.get("/v1/models/pets:1/card").text)
    assert (card.data.base_model, card.data.base_model_revision) == ("tiny-bert", classification_job["revision"])
    card_metrics = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert card_metrics == pytest.approx(classification_job["metrics"], abs=1e-4)
    assert hashlib.sha256(CLASSIFICATION_CSV.encode()).hexdigest() in card.text
    for name, value in classification_job["hyperparameters"].items():
        assert f"| {name} | {value} |" in card.text
    assert "the majority class" in card.text
    assert r"| \<b\>2\</b\>\| | 30 |" in card.text


@pytest.mark.parametrize(
    ("job_fixture", "text", "expected"),
    [
        ("classification_job", "two two 1", "<b>2</b>|"),
        ("generation_job", "ping", "pong"),
        ("summarization_job", "Note 7 says so.", "Moved to room nine."),
    ],
)
def test_model_card_example_runs_on_export(
    service, checkpoints, tmp_path, monkeypatch, request, job_fixture, text, expected
):
    model = request.getfixturevalue(job_fixture)["fine_tuned_model"]
    archive = service.http.get(f"/v1/models/{model}/export").content
    zipfile.ZipFile(io.BytesIO(archive)).extractall(tmp_path / "model")
    shutil.copytree(checkpoints / "tiny-bert", tmp_path / "tiny-bert")
    assert run_readme(tmp_path, monkeypatch, text)["answer"] == expected


def test_job_refits_small_dataset_on_all_rows(service):
    job = service.train(CLASSIFICATION_CSV, model="tiny-distilbert", suffix="refitted", precision="fp32")
    assert any("again on all 120 rows" in event["message"] for event in service.list_events(job))
    assert "before the refit" in service.http.get("/v1/models/refitted/card").text
    assert service.classify("refitted", "ten")["precision"] == "fp32"


def test_job_warns_when_model_does_not_beat_baseline(service):
    swapped_file_id = service.upload_text("text,label\nten ten 1,apple\nfruit fruit 1,10\n")
    fields = {"model": "tiny-bert", "suffix": "poor", "validation_file": swapped_file_id}
    job = service.train(CLASSIFICATION_CSV, hyperparameters=FAST_HYPERPARAMETERS, **fields)
    assert job["beats_baseline"] is False
    assert "does not beat its baseline" in job["report"]["warnings"][-1]
    assert "does not beat its baseline" in service.http.get("/v1/models/poor/card").text


def test_job_on_plain_text_learns_continuation(service):
    content = "".join(f"abcabcabc {index}\n" for index in range(40))
    service.train(content, "letters.txt", model="byte-gpt2", hyperparameters={"max_steps": 80, "learning_rate": 1e-2})
    assert service.generate("letters", "abca", max_tokens=4)["data"][0]["text"] == "bcab"


def test_cancel_job_stops_process_and_registers_no_version(service):
    file_id = service.upload_text(CLASSIFICATION_CSV)
    fields = {"model": "tiny-bert", "suffix": "gone", "hyperparameters": LONG_RUN_HYPERPARAMETERS}
    running_job = service.submit(file_id, **fields)
    queued_job = service.submit(file_id, **fields)
    wait_until(lambda: service.get_job(running_job)["progress"]["step"] >= 3)
    assert len(service.list_job_processes()) == 1
    assert "needs this file" in assert_error_response(service.http.delete(f"/v1/files/{file_id}"), 409)

    for job in (queued_job, running_job):
        assert service.request("POST", f"{JOBS_PATH}/{job['id']}/cancel")["status"] == "cancelled"
    wait_until(lambda: not service.list_job_processes() and not list((service.home / "work").glob("ftjob*")), 5)
    assert service.get_job(running_job)["status"] == "cancelled"
    assert "gone:1" not in service.list_model_ids()
    assert service.request("DELETE", f"/v1/files/{file_id}")["deleted"]
    assert not (service.home / "files" / file_id).exists()


@pytest.mark.parametrize(
    ("content", "fields", "message"),
    [
        (CLASSIFICATION_CSV, {"model": "tiny-bert", "hyperparameters": {"learning_rate": 1e30}}, "not finite"),
        ("prompt,completion\nping,\ntick, \n", {"model": "tiny-gpt2"}, "No supervised token"),
    ],
    ids=["divergence", "empty targets"],
)
def test_failed_job_reports_error_and_registers_no_version(service, content, fields, message):
    job = service.run_job(content, suffix="failed", **fields)
    assert (job["status"], job["fine_tuned_model"]) == ("failed", None)
    assert message in job["error"]["message"]
    assert "failed:1" not in service.list_model_ids()
    assert not list((service.home / "models").glob(job["id"] + "*"))
    assert "already failed" in assert_error_response(service.http.post(f"{JOBS_PATH}/{job['id']}/cancel"), 409)
