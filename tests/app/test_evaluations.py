"""Tests of label error detection, version comparison, gated promotion and distillation, on a live service."""

import json

import pytest

from tests.support.cli import run_finetune
from tests.support.server import (
    CLASSIFICATION_CSV,
    FAST_HYPERPARAMETERS,
    JOBS_PATH,
    LABEL_KEYWORDS,
    assert_error_response,
)

UNSEEN_ROWS = "".join(
    f"{word} {word} {index},{label}\n" for index in range(40, 50) for label, word in LABEL_KEYWORDS.items()
)


@pytest.fixture(scope="module")
def trained_versions(service):
    """Trains `scored:1` with one mislabelled row, and `scored:2` with two labels swapped."""
    fields = {"model": "tiny-bert", "suffix": "scored", "hyperparameters": FAST_HYPERPARAMETERS}
    # Some correctly labelled rows also start with "=", or the model would learn the wrong label from that character.
    formula_rows = "".join(f"=ten ten {index},10\n=fruit fruit {index},apple\n" for index in range(32, 36))
    service.train(f"{CLASSIFICATION_CSV}=ten ten 31,apple\n{formula_rows}", **fields)
    swapped_csv = CLASSIFICATION_CSV.replace("zebra", "_").replace("apple", "zebra").replace("_", "apple")
    service.train(swapped_csv, **fields)


def test_wrong_labels_ranks_mislabelled_row_first(service, trained_versions, tmp_path):
    top_row = service.request("GET", "/v1/models/scored/wrong_labels")["data"][0]
    assert (top_row["line"], top_row["label"], top_row["suggested"]) == (122, "apple", "10")
    run_finetune("wrong-labels", "scored", "--output", tmp_path / "out.csv", "--url", service.url)
    lines = (tmp_path / "out.csv").read_text("utf-8-sig").splitlines()
    assert lines[1].startswith("data.csv,122,'=ten ten 31,,apple,10,")


def test_comparison_excludes_training_rows_of_both_versions(service, trained_versions, tmp_path):
    (tmp_path / "test.csv").write_text(CLASSIFICATION_CSV + UNSEEN_ROWS)
    flags = ["--against", "scored:1", "--json", "--url", service.url]
    result = json.loads(run_finetune("evaluate", "scored:2", tmp_path / "test.csv", *flags).stdout)
    assert (result["rows"], result["rows_left_out"]) == (47, 113)
    assert result["models"][1]["value"] == 1
    lower_bound, upper_bound = result["difference"]["interval"]
    assert lower_bound < result["difference"]["value"] < upper_bound < 0
    assert {(row["target"], *row["predictions"]) for row in result["notable_rows"]} == {
        ("zebra", "apple", "zebra"),
        ("apple", "zebra", "apple"),
    }


def test_promotion_gate_rejects_worse_version(service, trained_versions):
    alias_path = "/v1/models/scored/aliases/gated"
    gate = {"if_not_worse_on": service.upload_text(f"text,label\n{UNSEEN_ROWS}")}
    assert "1.0000 for scored:1" in assert_error_response(service.http.put(alias_path, json={"version": 2} | gate), 409)

    service.request("PUT", alias_path, json={"version": 2})
    promoted = service.request("PUT", alias_path, json={"version": 1} | gate)
    assert "gated" in promoted["aliases"]
    assert promoted["comparison"]["difference"]["value"] == 0.5

    assert "0.5000 for scored:2" in assert_error_response(service.http.put(alias_path, json={"version": 2} | gate), 409)
    assert service.classify("scored@gated", "ten")["model"] == "scored:1"


def test_evaluation_scores_generated_text(service, generation_job):
    body = {"file": generation_job["training_file"]}
    assert "was trained on" in assert_error_response(service.http.post("/v1/models/echoes/evaluation", json=body), 422)
    result = service.request("POST", "/v1/models/echoes/evaluation", json=body | {"include_trained_rows": True})
    assert (result["metric"], result["models"][0]["value"], result["notable_rows"]) == ("rougeL", 1, [])


def test_distillation_student_matches_teacher_on_unlabelled_text(service, trained_versions, tmp_path):
    texts = [f"{word} {word} is a word" for word in LABEL_KEYWORDS.values()]
    (tmp_path / "more.txt").write_text("\n".join(texts * 20))
    flags = ["--unlabelled", tmp_path / "more.txt", "--model", "tiny-roberta", "--json", "--url", service.url]
    flags += ["--set", "hyperparameters.max_steps=120", "--set", "hyperparameters.learning_rate=3e-3"]
    job = json.loads(run_finetune("distil", "scored", *flags).stdout)
    assert (job["fine_tuned_model"], job["teacher"], job["metrics"]["accuracy"]) == ("scored-small:1", "scored:1", 1)

    teacher_labels = [prediction["label"] for prediction in service.classify("scored", texts)["data"]]
    student_labels = [prediction["label"] for prediction in service.classify("scored-small", texts)["data"]]
    assert student_labels == teacher_labels
    card = service.request("GET", "/v1/models/scored-small/card")
    assert "| Its teacher, scored:1 |\n|---|---|---|---|---|---|\n| accuracy | 1.0000 |" in card

    new_label_file_id = service.upload_text(CLASSIFICATION_CSV.replace("zebra", "horse"))
    body = {"teacher": "scored", "training_file": new_label_file_id, "model": "tiny-bert"}
    assert "new: ['horse']" in assert_error_response(service.http.post(JOBS_PATH, json=body), 422)
