"""Tests of the behaviour that all encoder tasks share: head outputs, long inputs and scoring."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from finetune.data.examples import Example, Input, Span
from finetune.models.loader import read_tokenizer
from finetune.schemas.inference import PredictRequest
from finetune.training.trainer import evaluate_model
from finetune.training.verification import reload_model
from tests.support.gradients import compute_loss_and_gradients
from tests.support.tiny_models import LABELS, TrainedModelFixture, build_task

TEXT = "one two three four five six"
TARGET_SAMPLERS = {
    "classification": lambda generator: LABELS[generator.integers(3)],
    "multilabel": lambda generator: [label for label in LABELS if generator.random() < 0.4],
    "regression": lambda generator: float(generator.normal()),
    "token_classification": lambda generator: [Span(4, 7, LABELS[generator.integers(3)]), Span(14, 23, LABELS[0])],
    "question_answering": lambda generator: Span(4, [7, 13, 18][generator.integers(3)]),
}


@pytest.mark.parametrize("name", ["tiny-bert", "tiny-distilbert", "tiny-roberta", "tiny-modernbert"])
@pytest.mark.parametrize("task_name", ["multilabel", "regression", "token_classification", "question_answering"])
@pytest.mark.parametrize("rank", [4, None])
def test_input_ids_and_head_outputs_match_transformers(checkpoints, tmp_path, name, task_name, rank):
    text = "Is Élan's tea warm?"
    pair = None if task_name == "token_classification" else "The tea is cold, and nobody came."
    fixture = TrainedModelFixture.create(
        checkpoints / name, rank=rank, task=task_name, pair_column="second" if pair else None, target_std=3
    )
    hf_inputs = read_tokenizer(fixture.base_directory)(text, pair, return_tensors="pt")
    hf_output = fixture.load_hf_model(tmp_path / "hf")(**hf_inputs)
    expected = torch.stack(hf_output.to_tuple(), 2) if task_name == "question_answering" else hf_output.logits
    (row,) = fixture.task.encode_inputs([Input(text, pair)])
    assert row.source == hf_inputs.input_ids[0].tolist()
    reloaded_model = reload_model(fixture.save_artifact(tmp_path / "version"), fixture.compute)
    for model in (fixture.trainable_model.build_model(), reloaded_model):
        output = fixture.task.compute_head_outputs(model, [row])
        assert_close(output, expected.view(output.shape), atol=2e-3, rtol=1e-4)


def test_activation_checkpointing_of_long_document_preserves_gradients(checkpoints, monkeypatch):
    fixture = TrainedModelFixture.create(checkpoints / "tiny-bert", "int8")
    (rows,) = fixture.task.encode_examples([Example(Input(" ".join(map(str, range(1800)))), "apple")])
    assert len(rows[0].source) > 2048
    checkpointed_result = compute_loss_and_gradients(fixture, rows, 768)
    monkeypatch.setattr("finetune.tasks.encoder.checkpoint", lambda function, *args, **_: function(*args))
    assert_close(checkpointed_result, compute_loss_and_gradients(fixture, rows, 768))


def test_roberta_input_is_truncated_at_position_limit(checkpoints):
    fixture = TrainedModelFixture.create(checkpoints / "tiny-roberta", long_text="truncate")
    examples = [Example(Input("a" + " a" * (token_count - 3)), "apple") for token_count in (512, 513, 514)]
    rows = [row for (row,) in fixture.task.encode_examples(examples)]
    assert [(len(row.source), row.truncated) for row in rows] == [(512, False), (512, True), (512, True)]
    assert np.isfinite(evaluate_model(fixture.task, fixture.trainable_model.build_model(), rows).loss)


@pytest.mark.parametrize("task_name", TARGET_SAMPLERS)
def test_score_predictions_matches_validation_metrics(checkpoints, task_name):
    is_question = task_name == "question_answering"
    task = build_task(checkpoints / "tiny-bert", task=task_name, pair_column="context" if is_question else None)
    generator = np.random.default_rng(0)
    item = Input("Which?", TEXT) if is_question else Input(TEXT)
    examples = [Example(item, TARGET_SAMPLERS[task_name](generator)) for _ in range(200)]
    rows = [row for (row,) in task.encode_examples(examples)]
    shape = (sum(window.output_token_count for window in task.get_windows(rows[0])), task.head_output_count)
    head_outputs = torch.tensor(generator.normal(size=(len(rows), *shape)), dtype=torch.float32)
    outputs = list(map(task.pool_outputs, rows, head_outputs))
    options = PredictRequest(model="m", input="")
    predictions = [
        task.build_prediction(item, row, output.numpy(), options) for row, output in zip(rows, outputs, strict=True)
    ]

    expected = task.score_eval_outputs(task.evaluate_outputs(rows, head_outputs.flatten(0, 1))).compute_metrics()
    assert task.score_predictions(examples, predictions, LABELS).compute_metrics() == pytest.approx(expected, abs=1e-6)
    assert all(value not in (0, 1) for value in expected.values())
