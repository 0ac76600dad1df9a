"""Tests of training on labels that have few rows."""

import numpy as np
import pytest

from finetune.training.rare_labels import oversample_rare_labels, sample_unmeasured_rows
from finetune.training.trainer import evaluate_model
from tests.support.tiny_models import TrainedModelFixture, build_task
from tests.support.training import LABELLED_PAIRS, build_trainer, build_training_config, store_examples


@pytest.mark.parametrize(
    ("row_counts", "expected"),
    [
        ((400, 4, 16), (400, 32, 32)),
        ((10, 9, 8), (10, 9, 8)),
        ((150, 30, 100), (150, 30, 100)),
        ((400, 1, 1), (400, 8, 8)),
    ],
)
def test_oversample_rare_labels_leaves_other_labels_unchanged(checkpoints, tmp_path, row_counts, expected):
    task = build_task(checkpoints / "tiny-bert")
    pairs = [
        (f"row {index}", label) for label, count in zip(task.labels, row_counts, strict=True) for index in range(count)
    ]
    rows = oversample_rare_labels(task, store_examples(task, tmp_path, pairs, [])[0])
    assert tuple(np.bincount([row.target[0] for row in rows])) == expected


def test_best_checkpoint_fits_labels_missing_from_validation(checkpoints, tmp_path):
    fixture = TrainedModelFixture.create(checkpoints / "tiny-bert")
    training_pairs = [*LABELLED_PAIRS * 5, ("piano lessons", "10")]
    # The mislabelled row makes the validation loss rise, which favours the earliest checkpoint.
    validation_pairs = [*LABELLED_PAIRS, ("tea is nice", "apple")]
    training_rows, validation_rows = store_examples(fixture.task, tmp_path, training_pairs, validation_pairs)
    config = build_training_config(batch_size=4, learning_rate=3e-3, patience=10)
    trainer = build_trainer(fixture, config)
    trainer.unmeasured_rows = sample_unmeasured_rows(fixture.task, training_rows, validation_rows)
    trainer.fit(training_rows, validation_rows, 110, 0)
    assert [row.target for row in trainer.unmeasured_rows] == [[2]]
    eval_outputs = evaluate_model(fixture.task, fixture.trainable_model.build_model(), trainer.unmeasured_rows)
    assert fixture.task.compute_metrics(eval_outputs)["accuracy"] == 1
