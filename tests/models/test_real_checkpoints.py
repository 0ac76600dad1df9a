"""Tests that need pretrained weights: outlier activation channels, and Flan-T5's untied LM head."""

import pytest
import torch
from torch.nn import functional as F
from transformers import AutoModelForSeq2SeqLM

from finetune.data.examples import Example, Input
from tests.support.generation import generate_hf_text, generate_outputs
from tests.support.gradients import compute_loss_and_gradients, flatten_gradients
from tests.support.tiny_models import TrainedModelFixture, download_checkpoint, export_version

ARTICLE = (
    "The town library will close for six weeks from June while its roof is repaired. Books can be returned at the "
    "post office, and no late fees will be charged. A van with a small collection will visit the market on Fridays."
)
SUMMARY = "The library closes for six weeks for roof repairs, and a van will bring books on Fridays."


@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "distilgpt2", "t5-small", "flan-t5-small"])
def test_int8_loss_and_gradients_approximate_fp32(name):
    losses = {}
    gradients = {}
    for precision in ("fp32", "int8"):
        fixture = TrainedModelFixture.create(download_checkpoint(name), precision, lora_std=0.003)
        target = "apple" if fixture.task.spec.labels else SUMMARY
        (rows,) = fixture.task.encode_examples([Example(Input(ARTICLE), target)])
        loss, named_gradients = compute_loss_and_gradients(fixture, rows, 1000)
        losses[precision] = loss.item()
        gradients[precision] = flatten_gradients(named_gradients)
    assert all(linear.quantized_weight for linear in fixture.trainable_model.backbone.linears)
    assert losses["int8"] == pytest.approx(losses["fp32"], rel=0.03, abs=0.03)
    assert F.cosine_similarity(gradients["fp32"], gradients["int8"], 0) > 0.95


@pytest.mark.parametrize("rank", [4, None])
def test_flan_t5_merged_export_keeps_untied_lm_head(tmp_path, rank):
    fixture = TrainedModelFixture.create(download_checkpoint("flan-t5-small"), rank=rank, lora_std=0.003)
    export_version(fixture, tmp_path, "merged")
    merged = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "model")
    assert not torch.equal(merged.lm_head.weight, merged.shared.weight)
    for options in ({"max_tokens": 60}, {"max_tokens": 60, "num_beams": 4}):
        (output,) = generate_outputs(fixture, [ARTICLE], **options)
        assert output.text == generate_hf_text(merged, fixture.task, ARTICLE, **options)
        assert "library" in output.text
        assert output.finish_reason == "stop"
