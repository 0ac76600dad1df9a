"""Tests of which columns and labels a version's metrics cover, and of how the promotion gate treats label changes."""

import random

import pytest

from tests.support.server import CLASSIFICATION_CSV, FAST_HYPERPARAMETERS, LABEL_KEYWORDS, assert_error_response

ALIAS_PATH = "/v1/models/corrected/aliases/production"
OLD_LABELS = {"stripes": "zebra", "fruit": "apple", "ten": "apple", "two": "lost"}
NEW_LABELS = {"stripes": "zebra", "fruit": "apple", "ten": "number", "two": "number"}


def build_two_target_csv(indices, new_labels=NEW_LABELS, seed=0):
    """Return a shuffled CSV with OLD_LABELS in the column `label` and `new_labels` in the column `corrected`."""
    rows = [
        f"{word} {word} {index},{OLD_LABELS[word]},{new_labels[word]}\n" for index in indices for word in OLD_LABELS
    ]
    random.Random(seed).shuffle(rows)
    return "message,label,corrected\n" + "".join(rows)


def evaluate_version(service, version, file_id, **fields):
    return service.request("POST", f"/v1/models/corrected:{version}/evaluation", json={"file": file_id, **fields})


@pytest.fixture(scope="module")
def evaluation_file_id(service):
    """A held-out file for `corrected:1`, trained on the column `label`, and `corrected:2`, trained on `corrected`."""
    for target in ("label", "corrected"):
        fields = {"model": "tiny-bert", "suffix": "corrected", "columns": {"target": target}}
        service.train(build_two_target_csv(range(30)), hyperparameters=FAST_HYPERPARAMETERS, **fields)
    return service.upload_text(build_two_target_csv(range(40, 50)), "test.csv")


def test_evaluation_uses_target_column_of_each_version(service, evaluation_file_id):
    for version, target in ((1, "label"), (2, "corrected")):
        result = evaluate_version(service, version, evaluation_file_id)
        assert (result["file"], result["columns"]) == ("test.csv", {"text": "message", "target": target})
        assert result["models"][0]["value"] == 1
    assert service.request("GET", "/v1/models/corrected:2")["columns"]["target"] == "corrected"


def test_comparison_uses_newer_target_column_in_either_order(service, evaluation_file_id):
    for version, other_version in ((1, 2), (2, 1)):
        result = evaluate_version(service, version, evaluation_file_id, against=f"corrected:{other_version}")
        assert {model["model"]: model["value"] for model in result["models"]} == {"corrected:1": 0.5, "corrected:2": 1}


@pytest.mark.parametrize("seed", [1, 2])
def test_evaluation_is_invariant_to_row_order(service, evaluation_file_id, seed):
    shuffled_file_id = service.upload_text(build_two_target_csv(range(40, 50), seed=seed), "test.csv")
    expected = evaluate_version(service, 2, evaluation_file_id, against="corrected:1")
    actual = evaluate_version(service, 2, shuffled_file_id, against="corrected:1")
    assert actual | {"notable_rows": []} == expected | {"notable_rows": []}


def test_evaluation_detects_columns_under_different_header(service, evaluation_file_id):
    file_id = service.upload_text("intent,text\nzebra,stripes stripes 70\napple,fruit fruit 70\n")
    result = evaluate_version(service, 2, file_id)
    assert (result["columns"], result["models"][0]["value"]) == ({"text": "text", "target": "intent"}, 1)
    assert result["models"][0]["unmeasured_labels"] == ["number"]


def test_evaluation_counts_unknown_labels_separately(service, evaluation_file_id):
    file_id = service.upload_text(build_two_target_csv(range(40, 50), NEW_LABELS | {"stripes": "Zebra"}))
    result = evaluate_version(service, 2, file_id)
    assert (result["rows"], result["unknown_labels"], result["models"][0]["value"]) == (30, {"Zebra": 10}, 1)
    assert "10 rows with labels that are not compared, ['Zebra']" in " ".join(result["summary"])


def test_promotion_gate_rejects_lost_label_despite_higher_score(service, evaluation_file_id):
    body = {"version": 2, "if_not_worse_on": evaluation_file_id}
    message = assert_error_response(service.http.put(ALIAS_PATH, json=body), 409)
    assert "would lose the labels ['lost']" in message
    assert "adds 1 label: ['number']" in message
    response = service.http.put(ALIAS_PATH, json={"version": 2, "allow_lost_labels": ["a"]})
    assert "needs if_not_worse_on" in assert_error_response(response, 422)
    promoted = service.request("PUT", ALIAS_PATH, json=body | {"allow_lost_labels": ["lost"]})
    assert (promoted["aliases"], promoted["comparison"]["difference"]["value"]) == (["production"], 0.5)


def test_promotion_gate_rejects_label_regression_despite_higher_score(service, evaluation_file_id):
    rows = [f"ten ten {index},number\n" for index in range(40, 70)]
    rows += [f"ten ten {index},apple\n" for index in range(70, 80)]
    file_id = service.upload_text("message,corrected\n" + "".join(rows))
    service.request("PUT", ALIAS_PATH, json={"version": 1})
    body = {"version": 2, "if_not_worse_on": file_id, "allow_lost_labels": ["lost"]}
    message = assert_error_response(service.http.put(ALIAS_PATH, json=body), 409)
    assert "is worse on the labels ['apple']" in message
    assert "falls from 10 of 10 to 0" in message


def test_rare_labels_are_learned_and_reported_as_unmeasured(service):
    rare_labels = ["river", "piano", "doctor", "winter"]
    rows = [f"{word} {word} {index},{word}\n" for word in ("yes", "no") for index in range(200)]
    rows += [f"{word} {word} {index},{word}\n" for word in rare_labels for index in range(4)]
    content = "text,label\n" + "".join(rows)
    hyperparameters = {"n_epochs": 3, "batch_size": 16, "learning_rate": 3e-3}
    job = service.train(content, model="tiny-bert", suffix="rare", hyperparameters=hyperparameters)
    predictions = service.classify("rare", [f"{word} {word} 9" for word in rare_labels])["data"]
    assert [prediction["label"] for prediction in predictions] == rare_labels

    evaluation = service.request("GET", "/v1/models/rare/evaluation")
    assert evaluation["per_class"]["piano"] == {"precision": None, "recall": None, "f1": None, "support": 0}
    row_count = job["report"]["rows"]["validation"]
    for view in (job, evaluation, service.request("GET", "/v1/models/rare")):
        assert (view["unmeasured_labels"], view["metric_rows"]["macro_f1"]) == (sorted(rare_labels), row_count)
        assert view["intervals"].keys() == view["metrics"].keys()
        assert 0.85 < view["intervals"]["accuracy"][0] < view["metrics"]["accuracy"] == 1
    card = service.request("GET", "/v1/models/rare/card")
    assert "cover 2 of the 6 labels" in card
    assert f"to 1.0000 | {row_count} |" in card
    assert "| piano | 4 | no |" in card


def test_wrong_labels_is_empty_after_short_run_on_clean_data(service):
    hyperparameters = {"max_steps": 12, "learning_rate": 3e-3}
    service.train(CLASSIFICATION_CSV, model="tiny-bert", suffix="clean", hyperparameters=hyperparameters)
    assert service.request("GET", "/v1/models/clean/wrong_labels")["data"] == []
    assert service.classify("clean", "ten ten 3")["data"][0]["label"] in LABEL_KEYWORDS
