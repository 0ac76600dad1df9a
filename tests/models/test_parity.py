"""Tests of the packed forward and backward passes, against transformers and peft."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from finetune.data.examples import Example, Input
from finetune.models.batches import Window, build_encoder_batch
from finetune.models.lora import strip_peft_name
from finetune.training.trainer import evaluate_model
from finetune.training.verification import reload_model
from tests.support.gradients import compute_loss_and_gradients, flatten_gradients
from tests.support.tiny_models import DECODERS, ENCODERS, LABELS, TrainedModelFixture

TEXTS = ["Hi", "The tea is cold and nobody came to the counter. " * 9, "Élan ABC 007, twice over", "fine"]
TARGETS = ["a much longer answer than its question, " * 9, "cold tea", "Yes.", "ok then"]
parametrize_families = pytest.mark.parametrize("name", ENCODERS + DECODERS)


def build_rows(task):
    targets = [*LABELS, LABELS[0]] if task.spec.labels else TARGETS
    examples = [Example(Input(text), target) for text, target in zip(TEXTS, targets, strict=True)]
    return [row for rows in task.encode_examples(examples) for row in rows]


def compute_hf_logits(hf_model, fixture, row):
    """Return the logits of one unpadded row, with shape [target count, label count or vocabulary size]."""
    input_ids = torch.tensor([row.source])
    if fixture.task.spec.task == "classification":
        return hf_model(input_ids=input_ids).logits
    if fixture.task.spec.task == "summarization":
        start_ids = fixture.trainable_model.backbone.build_prompt(row.source)
        decoder_input_ids = torch.tensor([start_ids + row.target[:-1]])
        return hf_model(input_ids=input_ids, decoder_input_ids=decoder_input_ids).logits[0, len(start_ids) - 1 :]
    return hf_model(input_ids=torch.tensor([row.source + row.target])).logits[0, len(row.source) - 1 : -1]


def compute_packed_logits(model, rows):
    sources = [row.source for row in rows]
    if model.head:
        batch = build_encoder_batch(model.backbone, [Window(source) for source in sources])
        return model.forward(model.backbone.backend.transfer(batch))[: len(rows)]
    hidden_states = model.backbone.compute_target_states(sources, [row.target for row in rows], model.adapter)
    return model.backbone.compute_logits(hidden_states)


@parametrize_families
@pytest.mark.parametrize(
    ("use_cpu_kernels", "rank"),
    [(False, 4), (False, None), (True, 4), (True, None)],
    ids=["static", "static full", "kernels", "full"],
)
def test_logits_loss_and_gradients_match_transformers(checkpoints, tmp_path, name, use_cpu_kernels, rank):
    fixture = TrainedModelFixture.create(checkpoints / name, use_cpu_kernels=use_cpu_kernels, rank=rank)
    hf_model = fixture.load_hf_model(tmp_path)
    rows = build_rows(fixture.task)
    expected_logits = torch.cat([compute_hf_logits(hf_model, fixture, row) for row in rows])
    expected_loss = F.cross_entropy(expected_logits, torch.tensor([token for row in rows for token in row.target]))
    expected_loss.backward()
    expected_gradients = {strip_peft_name(key): weight.grad for key, weight in hf_model.named_parameters()}

    with torch.no_grad():
        logits = compute_packed_logits(fixture.trainable_model.build_model(), rows)
        assert_close(logits, expected_logits, atol=5e-4, rtol=1e-4)
    loss, gradients = compute_loss_and_gradients(fixture, rows, 10_000)
    assert loss.item() == pytest.approx(expected_loss.item(), abs=1e-4)
    assert flatten_gradients(gradients).abs().max() > 1e-4
    assert all(weight.dtype == torch.float32 for weight in fixture.trainable_model.parameters)
    for key, gradient in gradients.items():
        assert_close(gradient, expected_gradients[key], atol=2e-5, rtol=2e-3, msg=key)


@parametrize_families
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_packed_logits_match_single_row_logits(checkpoints, name, precision):
    fixture = TrainedModelFixture.create(checkpoints / name, precision)
    rows = build_rows(fixture.task)
    with torch.no_grad():
        model = fixture.trainable_model.build_model()
        expected = torch.cat([compute_packed_logits(model, [row]) for row in rows])
        assert_close(compute_packed_logits(model, rows), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["tiny-bert", *DECODERS])
def test_micro_batch_gradients_match_full_batch(checkpoints, name):
    fixture = TrainedModelFixture.create(checkpoints / name)
    rows = build_rows(fixture.task)
    expected = compute_loss_and_gradients(fixture, rows, 10_000)
    for max_tokens in (120, 1):
        assert_close(compute_loss_and_gradients(fixture, rows, max_tokens), expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("name", ["tiny-bert", *DECODERS])
@pytest.mark.parametrize(
    ("precision", "use_cpu_kernels", "rank"),
    [("bf16", False, 4), ("bf16", False, None), ("bf16", True, 4), ("bf16", True, None), ("int8", True, 4)],
)
def test_low_precision_loss_and_gradients_approximate_fp32(checkpoints, name, precision, use_cpu_kernels, rank):
    """The bf16 cases without CPU kernels run the same operations as CUDA."""
    fp32_fixture = TrainedModelFixture.create(checkpoints / name, rank=rank)
    fixture = TrainedModelFixture.create(checkpoints / name, precision, use_cpu_kernels, rank)
    rows = build_rows(fixture.task)[1:]
    fp32_loss, fp32_gradients = compute_loss_and_gradients(fp32_fixture, rows, 10_000)
    loss, gradients = compute_loss_and_gradients(fixture, rows, 10_000)
    assert loss.item() == pytest.approx(fp32_loss.item(), rel=0.02)
    assert F.cosine_similarity(flatten_gradients(fp32_gradients), flatten_gradients(gradients), 0) > 0.97
    assert not torch.equal(flatten_gradients(fp32_gradients), flatten_gradients(gradients))


@parametrize_families
@pytest.mark.parametrize("rank", [4, None])
def test_reload_model_reproduces_losses_under_any_seed(checkpoints, tmp_path, name, rank):
    fixture = TrainedModelFixture.create(checkpoints / name, rank=rank)
    artifact = fixture.save_artifact(tmp_path)
    rows = build_rows(fixture.task)
    expected = evaluate_model(fixture.task, fixture.trainable_model.build_model(), rows).losses
    for seed in (1, 2):
        torch.manual_seed(seed)
        reloaded_model = reload_model(artifact, fixture.compute)
        assert evaluate_model(fixture.task, reloaded_model, rows).losses == pytest.approx(expected, rel=1e-4, abs=1e-4)
