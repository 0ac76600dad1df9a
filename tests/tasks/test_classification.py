"""Tests of the metrics and the calibration of single-label and multi-label classifiers."""

import numpy as np
import pytest
import torch

from finetune.data.examples import Example, Input
from finetune.schemas.jobs import DataReport
from finetune.tasks.classification import compute_calibration_error
from finetune.tasks.encoder import softmax
from finetune.tasks.windowing import EncodedExample
from tests.support.tiny_models import build_task


def test_compute_metrics_scores_model_and_baseline(checkpoints):
    task = build_task(checkpoints / "tiny-bert")
    examples = [Example(Input("text"), label) for label in ("zebra", "zebra", "zebra", "apple")]
    rows = [row for (row,) in task.encode_examples(examples)]
    eval_outputs = task.evaluate_outputs(rows, torch.eye(3)[[0, 0, 1, 1]] * 50)
    expected = {"accuracy": 0.75, "macro_f1": (0.8 + 2 / 3) / 2, "loss": 12.5}
    assert task.compute_metrics(eval_outputs) == pytest.approx(expected)
    baseline = task.compute_metrics(task.evaluate_baseline(rows, DataReport(labels={"zebra": 1, "apple": 8, "10": 1})))
    assert (baseline["accuracy"], baseline["macro_f1"]) == (0.25, 0.2)


def test_get_selection_score_prefers_macro_f1(checkpoints):
    balanced = {"accuracy": 0.8, "macro_f1": 0.7, "loss": 0.9}
    imbalanced = {"accuracy": 0.9, "macro_f1": 0.5, "loss": 0.3}
    assert max(imbalanced, balanced, key=build_task(checkpoints / "tiny-bert").get_selection_score) is balanced


def test_calibrate_fits_temperature_to_overconfident_logits(checkpoints):
    task = build_task(checkpoints / "tiny-bert")
    generator = np.random.default_rng(0)
    true_logits = generator.normal(size=(4000, 3)) * 2
    labels = (true_logits + generator.gumbel(size=true_logits.shape)).argmax(1)
    rows = [EncodedExample([0], [label], window_layouts=[(1, 0)]) for label in labels.tolist()]
    eval_outputs = task.evaluate_outputs(rows, torch.tensor(true_logits * 3))
    task = task.with_spec(task.calibrate(eval_outputs))
    assert task.spec.temperature == pytest.approx(3, rel=0.1)
    confidences = softmax(true_logits * 3 / task.spec.temperature).max(1)
    assert compute_calibration_error(confidences, labels == true_logits.argmax(1)) < 0.03
    assert task.build_evaluation_details(eval_outputs)["calibration_error"] > 0.03


def test_calibrate_fits_multilabel_thresholds_to_underconfident_logits(checkpoints):
    task = build_task(checkpoints / "tiny-bert", task="multilabel")
    rows = [EncodedExample([0], [index % 3], window_layouts=[(1, 0)]) for index in range(90)]
    eval_outputs = task.evaluate_outputs(rows, torch.eye(3)[[row.target[0] for row in rows]] * 2 - 3)
    assert task.compute_metrics(eval_outputs)["micro_f1"] == 0
    task = task.with_spec(task.calibrate(eval_outputs))
    assert task.compute_metrics(eval_outputs)["micro_f1"] == 1
