"""Tests of verifying a saved model and selecting its serving precision."""

import numpy as np
import pytest

from finetune.errors import TrainingFailed
from finetune.tasks.base import EvalOutputs
from finetune.training.verification import (
    compute_fingerprint,
    is_precision_acceptable,
    load_verified_model,
    reload_model,
    select_serving_model,
)
from tests.support.tiny_models import TrainedModelFixture, build_task
from tests.support.training import LABELLED_PAIRS, store_examples, train_model


def build_eval_outputs(error_count, row_count):
    """Return classifier outputs with a loss of 1 for each row, of which the first `error_count` are misclassified."""
    details = np.array([(0, 0.5, index < error_count) for index in range(row_count)])
    return EvalOutputs(np.ones(row_count), np.ones(row_count), details)


def test_is_precision_acceptable_allows_half_a_point_of_accuracy_beyond_noise(checkpoints):
    task = build_task(checkpoints / "tiny-bert")
    assert is_precision_acceptable(task, build_eval_outputs(5, 1000), build_eval_outputs(0, 1000))
    assert is_precision_acceptable(task, build_eval_outputs(1, 30), build_eval_outputs(0, 30))
    assert not is_precision_acceptable(task, build_eval_outputs(15, 1000), build_eval_outputs(0, 1000))


def test_is_precision_acceptable_allows_one_percent_of_generative_loss(checkpoints):
    task = build_task(checkpoints / "tiny-t5")
    fp32_outputs = build_eval_outputs(0, 100)
    assert is_precision_acceptable(task, fp32_outputs._replace(losses=fp32_outputs.losses * 1.009), fp32_outputs)
    assert not is_precision_acceptable(task, fp32_outputs._replace(losses=fp32_outputs.losses * 1.011), fp32_outputs)


def test_select_serving_model_falls_back_to_fp32_if_int8_degrades(checkpoints, tmp_path):
    fixture = TrainedModelFixture.create(checkpoints / "byte-gpt2", "int8", lora_std=0)
    _, validation_rows, _ = train_model(
        fixture, tmp_path, LABELLED_PAIRS, LABELLED_PAIRS, n_epochs=10, learning_rate=3e-3
    )
    artifact = fixture.save_artifact(tmp_path / "model", "int8")
    model = reload_model(artifact, fixture.compute)

    def load_model(compute):
        return model if compute == model.backbone.compute else reload_model(artifact, compute)

    assert select_serving_model(fixture.task, load_model, validation_rows, "int8")[0] is model
    model.backbone.adaptable_linears[0].quantized_weight.output_scales[:] *= -3
    serving_model, metrics = select_serving_model(fixture.task, load_model, validation_rows, "int8")
    assert serving_model.backbone.compute.precision == "fp32"
    assert metrics["int8_loss"] > metrics["fp32_loss"]


def test_load_verified_model_rejects_files_with_other_weights(checkpoints, tmp_path):
    fixture = TrainedModelFixture.create(checkpoints / "tiny-bert")
    rows, _ = store_examples(fixture.task, tmp_path, LABELLED_PAIRS, [])
    artifact = fixture.save_artifact(tmp_path / "model")
    fingerprint = compute_fingerprint(fixture.task, fixture.trainable_model.build_model(), rows)
    model = load_verified_model(fixture.task, artifact, fixture.compute, rows, fingerprint)
    assert model.backbone is not fixture.trainable_model.backbone
    TrainedModelFixture.create(fixture.base_directory, seed=1).save(artifact.directory)
    with pytest.raises(TrainingFailed, match="do not reproduce"):
        load_verified_model(fixture.task, artifact, fixture.compute, rows, fingerprint)
