"""Tests of training on the static backend, with its steps recorded and replayed as CUDA graphs are."""

import random
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close

from finetune.data.examples import Span
from finetune.ops.compute import GPU_LIMITS
from finetune.training.checkpoints import Checkpoint
from finetune.training.label_errors import LabelErrorTracker
from finetune.training.progress import Progress
from tests.support.replay import FailingGraph, ReplayGraph, StaleGraph
from tests.support.tiny_models import LABELS, TrainedModelFixture
from tests.support.training import build_trainer, build_training_config, store_examples

WORDS = "tea rain cold day nice counter river green".split()
TARGET_SAMPLERS = {
    "classification": lambda generator: generator.choice(LABELS),
    "multilabel": lambda generator: generator.sample(LABELS, generator.randrange(3)),
    "regression": lambda generator: generator.gauss(),
    "token_classification": lambda generator: [Span(0, 3, generator.choice(LABELS))],
    "question_answering": lambda generator: Span(0, 3),
    "generation": lambda generator: " ".join(generator.choices(WORDS, k=2)),
    "summarization": lambda generator: " ".join(generator.choices(WORDS, k=2)),
    "translation": lambda generator: " ".join(generator.choices(WORDS, k=2)),
}
STEP_COUNT = 16
LIMITS = replace(GPU_LIMITS, loss_read_interval=4)


def create_run(checkpoints, directory, name, task_name, word_counts=(3, 4, 20), **options):
    """Return a trainer and its rows. The same arguments give the same initial weights and the same rows."""
    fixture = TrainedModelFixture.create(checkpoints / name, task=task_name, **options)
    generator = random.Random(0)
    texts = [" ".join(generator.choices(WORDS, k=generator.choice(word_counts))) for _ in range(32)]
    rows, _ = store_examples(
        fixture.task, directory, [(text, TARGET_SAMPLERS[task_name](generator)) for text in texts], []
    )
    config = build_training_config(batch_size=4, learning_rate=3e-4)
    return build_trainer(fixture, config, Progress(Mock())), rows


def run_training(*arguments, step_count=STEP_COUNT, **options):
    trainer, rows = create_run(*arguments, **options)
    trainer.fit(rows, None, step_count, 0)
    return trainer


def assert_same_training(actual, expected, initial_weights):
    assert actual.history.losses == pytest.approx(expected.history.losses, rel=2e-3, abs=1e-4)
    actual_weights, expected_weights = (flatten_weights(trainer) for trainer in (actual, expected))
    assert (actual_weights - expected_weights).norm() < 0.02 * (expected_weights - initial_weights).norm()


def flatten_weights(trainer):
    return torch.cat([tensor.flatten() for tensor in trainer.trainable_model.take_snapshot()])


@pytest.mark.parametrize(
    ("name", "task_name", "options"),
    [
        ("tiny-bert", "classification", {}),
        ("tiny-bert", "classification", {"rank": None}),
        ("tiny-bert", "classification", {"max_length": 16}),
        ("tiny-bert", "classification", {"word_counts": (200, 330)}),
        ("tiny-modernbert", "classification", {}),
        ("tiny-distilbert", "multilabel", {"max_length": 16}),
        ("tiny-roberta", "regression", {"max_length": 16}),
        ("tiny-modernbert", "token_classification", {"max_length": 16}),
        ("tiny-bert", "question_answering", {"max_length": 16}),
        ("byte-gpt2", "generation", {}),
        ("byte-gpt2", "generation", {"rank": None}),
        ("tiny-llama", "generation", {}),
        ("tiny-t5", "summarization", {"rank": None}),
        ("tiny-flan", "translation", {}),
        ("tiny-bart", "summarization", {}),
    ],
)
def test_replayed_training_matches_cpu_backend(checkpoints, tmp_path, name, task_name, options):
    expected, rows = create_run(checkpoints, tmp_path, name, task_name, **options)
    initial_weights = flatten_weights(expected)
    expected.fit(rows, None, STEP_COUNT, 0)
    actual = run_training(checkpoints, tmp_path, name, task_name, graph_type=ReplayGraph, limits=LIMITS, **options)
    assert actual.step_runner.fallback_reason is None
    optimizer_replay_count = STEP_COUNT - 3
    assert actual.step_runner.replay_count > optimizer_replay_count
    assert actual.step_runner.graph_count >= 2
    assert_same_training(actual, expected, initial_weights)


def test_replayed_training_accumulates_micro_batches_over_several_buckets(checkpoints, tmp_path):
    trainers = []
    for options in ({}, {"graph_type": ReplayGraph, "limits": replace(LIMITS, max_activation_tokens=32)}):
        trainer, rows = create_run(checkpoints, tmp_path, "tiny-bert", "classification", max_length=16, **options)
        initial_weights = flatten_weights(trainer)
        trainer.micro_batch_tokens = 48
        trainer.output_listener = LabelErrorTracker(len(rows))
        trainer.fit(rows, None, 24, 0)
        trainers.append(trainer)
    expected, actual = trainers
    assert actual.step_runner.fallback_reason is None
    assert actual.step_runner.graph_count >= 4
    assert_same_training(actual, expected, initial_weights)
    assert_close(actual.output_listener.table, expected.output_listener.table, atol=0.01, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_replayed_training_resumes_to_identical_weights(checkpoints, tmp_path, precision):
    options = {"graph_type": ReplayGraph, "limits": LIMITS, "precision": precision}
    uninterrupted, rows = create_run(checkpoints, tmp_path, "byte-gpt2", "generation", **options)
    saved = []

    def save_checkpoint():
        state, tensors = uninterrupted.build_checkpoint()
        saved.append(Checkpoint(state, {name: tensor.detach().clone() for name, tensor in tensors.items()}))

    uninterrupted.fit(rows, None, STEP_COUNT, 0, save_checkpoint)
    assert [len(checkpoint.tensors["losses"]) for checkpoint in saved] == [4, 8, 12, 16]
    resumed, rows = create_run(checkpoints, tmp_path, "byte-gpt2", "generation", **options)
    resumed.load_checkpoint(saved[1])
    resumed.fit(rows, None, STEP_COUNT, 0)
    assert resumed.step_runner.replay_count
    assert resumed.history.losses == uninterrupted.history.losses
    assert torch.equal(flatten_weights(resumed), flatten_weights(uninterrupted))


@pytest.mark.parametrize(("graph_type", "cause"), [(FailingGraph, "capturing a graph failed"), (StaleGraph, "differs")])
def test_training_falls_back_and_reports_when_a_graph_fails(checkpoints, tmp_path, graph_type, cause):
    expected = run_training(checkpoints, tmp_path, "tiny-bert", "classification", graph_type=ReplayGraph)
    actual = run_training(checkpoints, tmp_path, "tiny-bert", "classification", graph_type=graph_type)
    assert (actual.step_runner.graph_count, actual.step_runner.replay_count) == (0, 0)
    assert torch.equal(flatten_weights(actual), flatten_weights(expected))
    events = [call.args for call in actual.progress._listener.event.call_args_list]
    (warning,) = (message for level, message, _ in events if level == "warn")
    assert "without CUDA graphs" in warning
    assert cause in warning


@pytest.mark.parametrize(
    ("name", "task_name", "rank"),
    [("tiny-bert", "classification", 4), ("tiny-bert", "classification", None), ("byte-gpt2", "generation", 4)],
)
def test_fp16_training_follows_fp32(checkpoints, tmp_path, name, task_name, rank):
    expected = run_training(checkpoints, tmp_path, name, task_name, rank=rank)
    trainer, rows = create_run(
        checkpoints, tmp_path, name, task_name, rank=rank, precision="fp16", graph_type=ReplayGraph
    )
    trainer.optimizer.load_state_tensors({"loss_scale": torch.tensor([1024.0, 0])})
    trainer.fit(rows, None, STEP_COUNT, 0)
    assert trainer.step_runner.fallback_reason is None
    assert trainer.history.losses == pytest.approx(expected.history.losses, rel=0.05, abs=0.02)


def test_fp16_overflow_skips_the_step_and_lowers_the_loss_scale(checkpoints, tmp_path):
    trainer, rows = create_run(
        checkpoints, tmp_path, "tiny-bert", "classification", precision="fp16", graph_type=ReplayGraph
    )
    trainer.optimizer.load_state_tensors({"loss_scale": torch.tensor([2.0**24, 0])})
    weights = [flatten_weights(trainer)]
    trainer.fit(rows, None, 24, 0, lambda: weights.append(flatten_weights(trainer)))
    assert torch.equal(weights[0], weights[4])
    assert weights[-1].isfinite().all()
    assert not torch.equal(weights[0], weights[-1])
    assert 1 < trainer.optimizer.get_state_tensors()["loss_scale"][0] <= 2**20
    assert trainer.step_runner.fallback_reason is None
