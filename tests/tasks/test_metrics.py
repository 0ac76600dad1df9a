"""Tests of metrics, their confidence intervals, and the comparison of two models by label."""

import pytest
import sacrebleu

from finetune.data.examples import Example, Input
from finetune.intervals import compute_wilson_interval
from finetune.serving.label_comparison import compare_labels, compute_sign_test
from finetune.tasks.text_metrics import TextScores
from tests.support.tiny_models import LABELS, build_task


def score_classes(task, true_labels, predicted_labels, labels=LABELS):
    examples = [Example(Input(""), label) for label in true_labels]
    return task.score_predictions(examples, [{"label": label} for label in predicted_labels], labels)


def test_score_predictions_matches_stored_label_in_another_unicode_form(checkpoints):
    task = build_task(checkpoints / "tiny-bert", labels=["cafe\u0301", "tea"])
    labels = sorted(task.spec.normalized_labels)
    assert task.label_to_index["caf\xe9"] == 0
    assert score_classes(task, ["caf\xe9"], ["cafe\u0301"], labels).compute_metrics()["accuracy"] == 1


def test_bleu_matches_sacrebleu_corpus_score():
    outputs = ["The cat sat on the mat today", "A dog barked", "it rains in the north of the country"]
    references = [
        ["the cat sat on a mat today", "a cat sat"],
        ["the dog barked", "dogs bark"],
        ["it rains in the north", ""],
    ]
    expected = sacrebleu.corpus_bleu(outputs, list(zip(*references, strict=True)), lowercase=True).score
    assert TextScores(outputs, references, has_bleu=True).compute_metrics()["bleu"] == pytest.approx(expected)


@pytest.mark.parametrize("text", ["чай готов", "茶已经泡好了", "चाय तैयार है"])
def test_rouge_supports_non_latin_scripts(text):
    assert TextScores([text], [["other", text]], has_bleu=True).compute_metrics()["rougeL"] == 1
    assert TextScores([text], [["other"]], has_bleu=True).compute_metrics()["rougeL"] == 0


def test_perfect_accuracy_on_few_rows_has_wide_interval(checkpoints):
    scores = score_classes(build_task(checkpoints / "tiny-bert"), ["zebra"] * 19, ["zebra"] * 19)
    assert scores.compute_intervals()["accuracy"] == pytest.approx((0.832, 1), abs=1e-3)
    assert scores.get_unmeasured_labels() == ["apple", "10"]
    assert scores.compute_label_metrics()["10"] == {"precision": None, "recall": None, "f1": None, "support": 0}
    assert compute_wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)


@pytest.mark.parametrize(
    ("support", "candidate_hits", "reference_hits", "is_dropped"),
    [(20, 0, 19, True), (40, 25, 38, True), (4, 0, 3, True), (20, 17, 19, False), (20, 19, 0, False), (2, 0, 1, False)],
)
def test_compare_labels_reports_only_significant_drops(
    checkpoints, support, candidate_hits, reference_hits, is_dropped
):
    task = build_task(checkpoints / "tiny-bert")
    candidate, reference = (
        score_classes(task, ["zebra"] * support, ["zebra"] * hits + ["apple"] * (support - hits))
        for hits in (candidate_hits, reference_hits)
    )
    expected = [{"label": "zebra", "support": support, "hits": [candidate_hits, reference_hits]}] if is_dropped else []
    assert compare_labels(candidate, reference, LABELS, LABELS)["dropped"] == expected
    assert compute_sign_test(8, 2) == pytest.approx(56 / 1024)
