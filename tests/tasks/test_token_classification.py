"""Tests of entity offsets and BIO decoding."""

from itertools import pairwise, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from finetune.data.examples import Example, Input, Span
from finetune.schemas.inference import PredictRequest
from finetune.tasks.token_classification import viterbi_decode
from tests.support.tiny_models import build_task, download_checkpoint


@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "roberta-base", "xlm-roberta-base"])
@pytest.mark.parametrize("max_length", [24, 512])
def test_build_prediction_returns_entity_offsets_in_original_text(name, max_length):
    task = build_task(
        download_checkpoint(name, include_weights=False), task="token_classification", max_length=max_length
    )
    text = "  🙂 Dear\r\nZoe\u0308 Featherstonehaugh, of 北京市. " * 6
    spans = [
        Span(start, start + len(entity_text), label)
        for start in range(len(text))
        for entity_text, label in (("Zoe\u0308 Featherstonehaugh", "zebra"), ("北京市", "apple"))
        if text.startswith(entity_text, start)
    ]
    ((row,),) = task.encode_examples([Example(Input(text), spans)])
    perfect_logits = np.eye(7)[row.target] * 20
    entities = task.build_prediction(Input(text), row, perfect_logits, PredictRequest(model="m", input=""))["entities"]
    assert [Span(entity["start"], entity["end"], entity["label"]) for entity in entities] == spans
    head_outputs = torch.zeros(len(row.source), perfect_logits.shape[1], dtype=torch.float32)
    head_outputs[row.token_positions] = torch.tensor(perfect_logits, dtype=torch.float32)
    assert task.compute_metrics(task.evaluate_outputs([row], head_outputs))["f1"] == 1


def is_valid_transition(previous_tag, tag):
    """Tag 0 is O, an odd tag is B-, and an even tag is I-, which must follow the B- or I- tag of its label."""
    return tag == 0 or tag % 2 == 1 or previous_tag in (tag - 1, tag)


@given(st.integers(0, 1000))
def test_viterbi_decode_matches_exhaustive_search(seed):
    logits = np.random.default_rng(seed).normal(size=(4, 5))
    valid_paths = [
        path for path in product(range(5), repeat=4) if all(is_valid_transition(*tags) for tags in pairwise((0, *path)))
    ]
    assert tuple(viterbi_decode(logits)) == max(valid_paths, key=lambda path: logits[range(4), path].sum())
