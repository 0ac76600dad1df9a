"""Tests of the training loop: schedule, early stopping, determinism and failures."""

import random

import pytest
import torch
from torch.testing import assert_close

from finetune.errors import TrainingFailed
from finetune.training.diagnostics import diagnose_training
from finetune.training.trainer import evaluate_model
from tests.support.tiny_models import TrainedModelFixture
from tests.support.training import LABELLED_PAIRS, train_model


@pytest.mark.parametrize(("precision", "rank"), [("int8", 4), ("fp32", None)])
def test_fit_converges_with_linear_warmup_and_decay(checkpoints, tmp_path, precision, rank):
    fixture = TrainedModelFixture.create(checkpoints / "tiny-bert", precision, rank=rank)
    history, _, events = train_model(
        fixture, tmp_path, LABELLED_PAIRS, LABELLED_PAIRS, n_epochs=10, learning_rate=2e-3, warmup_ratio=0.2
    )
    assert history.evaluations[history.best_step]["accuracy"] == 1
    assert history.losses[-1] < history.losses[0] / 5
    learning_rates = [data["learning_rate"] for _, _, data in events if "learning_rate" in (data or ())]
    warmup_rates = [2e-3 * step / 4 for step in (1, 2, 3, 4)]
    decay_rates = [2e-3 * remaining_steps / 16 for remaining_steps in range(16, 0, -1)]
    assert learning_rates == pytest.approx(warmup_rates + decay_rates)


def test_fit_stops_early_and_restores_best_checkpoint(checkpoints, tmp_path):
    fixture = TrainedModelFixture.create(checkpoints / "tiny-bert")
    flipped_pairs = [("tea is nice", "apple"), ("rain all day", "zebra")]
    history, validation_rows, events = train_model(
        fixture, tmp_path, LABELLED_PAIRS, flipped_pairs, n_epochs=30, learning_rate=1e-3
    )
    assert history.best_step < len(history.losses) < 60
    eval_outputs = evaluate_model(fixture.task, fixture.trainable_model.build_model(), validation_rows)
    assert fixture.task.compute_metrics(eval_outputs) == history.evaluations[history.best_step]
    assert any("Stopping early" in message for _, message, _ in events)
    assert "overfitting" in next(diagnose_training(history))


def test_fit_is_deterministic_for_a_seed(checkpoints, tmp_path):
    snapshots = []
    for _ in range(2):
        fixture = TrainedModelFixture.create(checkpoints / "tiny-gpt2", "int8")
        train_model(fixture, tmp_path, LABELLED_PAIRS, [], n_epochs=2)
        snapshots.append(fixture.trainable_model.take_snapshot())
    assert all(map(torch.equal, *snapshots))


def test_fit_is_independent_of_row_order(checkpoints, tmp_path):
    pairs = [(f"{text} {index}", label) for index, (text, label) in enumerate(LABELLED_PAIRS * 2)]
    weights = []
    for seed in range(3):
        fixture = TrainedModelFixture.create(checkpoints / "tiny-bert")
        train_model(fixture, tmp_path, random.Random(seed).sample(pairs, len(pairs)), [], n_epochs=1)
        weights.append(torch.cat([tensor.flatten() for tensor in fixture.trainable_model.take_snapshot()]))
    assert all(torch.equal(weights[0], other) for other in weights[1:])


@pytest.mark.parametrize("name", ["tiny-bert", "tiny-gpt2", "tiny-t5"])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_fit_reports_non_finite_loss(checkpoints, tmp_path, name, precision):
    fixture = TrainedModelFixture.create(checkpoints / name, precision)
    with pytest.raises(TrainingFailed, match=r"not finite.*learning_rate"):
        train_model(fixture, tmp_path, LABELLED_PAIRS, LABELLED_PAIRS, n_epochs=3, learning_rate=1e30)


def test_fit_reduces_micro_batch_size_after_out_of_memory(checkpoints, tmp_path):
    pairs = [(text * 20, label) for text, label in LABELLED_PAIRS]
    snapshots = []
    for max_tokens in (10_000, 100):
        fixture = TrainedModelFixture.create(checkpoints / "tiny-bert")

        def build_inputs_or_raise(backbone, rows, build_inputs=fixture.task.build_inputs, max_tokens=max_tokens):
            if sum(row.token_count for row in rows) > max_tokens:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return build_inputs(backbone, rows)

        fixture.task.build_inputs = build_inputs_or_raise
        _, _, events = train_model(fixture, tmp_path, pairs, [], n_epochs=1)
        snapshots.append(fixture.trainable_model.take_snapshot())
    assert "micro-batches of 96 tokens" in str(events)
    assert_close(*snapshots, atol=1e-4, rtol=1e-3)


def test_full_tuning_uses_higher_learning_rate_for_head(checkpoints, tmp_path):
    fixture = TrainedModelFixture.create(checkpoints / "tiny-bert", rank=None)
    initial_weights = fixture.trainable_model.take_snapshot()
    train_model(fixture, tmp_path, LABELLED_PAIRS, [], tuning="full", max_steps=1, weight_decay=0)
    final_weights = fixture.trainable_model.take_snapshot()
    # Adam's first step changes each weight by its learning rate.
    *backbone_updates, head_update, _ = (
        float((final - initial).abs().max()) for final, initial in zip(final_weights, initial_weights, strict=True)
    )
    assert (max(backbone_updates), head_update) == pytest.approx((5e-5, 1e-3), rel=0.01)
