"""Tests of each backend's attention, against a loop over the sequences."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from finetune.ops.backend import BLOCK_SIZE
from finetune.ops.indexing import ceil_divide
from finetune.ops.kv_cache import RESERVED_BLOCK_COUNT
from tests.support.ops import FP32_CONFIGS, create_named_backend

HEAD_COUNT = 6
HEAD_SIZE = 20
SCALE = 0.3
MAX_DISTANCE = 512
MAX_SINGLE_TILE_TOKENS = 1024
STATIC_BACKEND_NAMES = ["static", "static-graph"]
lengths = st.integers(1, 150) | st.integers(1, 9)  # the CPU kernel has a separate path for up to 8 queries


@dataclass
class AttentionCase:
    seed: int
    query_counts: list[int]
    key_counts: list[int]
    kv_head_count: int = HEAD_COUNT
    is_causal: bool = False
    has_bias: bool = False
    window_size: int | None = None


@st.composite
def draw_case(draw, is_large=False, is_cross_attention=False):
    """Draw a batch. A large one has more keys than fit in one tile of the static backend."""
    is_causal = not is_cross_attention and draw(st.booleans())
    min_sequence_count = draw(st.integers(1, 3))
    query_counts = []
    key_counts = []
    while len(key_counts) < min_sequence_count or (is_large and sum(key_counts) <= MAX_SINGLE_TILE_TOKENS):
        query_count = draw(lengths)
        if is_cross_attention:
            key_count = draw(lengths)
        else:
            key_count = query_count + (draw(st.integers(0, 140)) if is_causal else 0)
        query_counts.append(query_count)
        key_counts.append(key_count)
    return AttentionCase(
        seed=draw(st.integers(0, 1000)),
        query_counts=query_counts,
        key_counts=key_counts,
        kv_head_count=draw(st.sampled_from([HEAD_COUNT, 3, 2, 1])),
        is_causal=is_causal,
        # A bias and a window depend on distances, which are undefined between two different sequences.
        has_bias=not is_cross_attention and draw(st.booleans()),
        window_size=None if is_cross_attention else draw(st.none() | st.integers(0, 70)),
    )


def sample_inputs(case):
    """Return the packed query, key and value, and the bias or None."""
    torch.manual_seed(case.seed)
    query = torch.randn(sum(case.query_counts), HEAD_COUNT, HEAD_SIZE, requires_grad=True)
    key = torch.randn(sum(case.key_counts), case.kv_head_count, HEAD_SIZE, requires_grad=True)
    value = torch.randn(key.shape, requires_grad=True)
    bias = torch.randn(HEAD_COUNT, 2 * MAX_DISTANCE + 1, requires_grad=True) if case.has_bias else None
    return query, key, value, bias


def compute_reference_attention(case, query, key, value, bias):
    group_size = HEAD_COUNT // case.kv_head_count
    sequences = zip(
        query.split(case.query_counts),
        key.repeat_interleave(group_size, 1).split(case.key_counts),
        value.repeat_interleave(group_size, 1).split(case.key_counts),
        strict=True,
    )
    outputs = []
    for queries, keys, values in sequences:
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * SCALE
        distances = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
        if bias is not None:
            scores = scores + bias[:, MAX_DISTANCE + distances]
        if case.is_causal:
            scores = scores.masked_fill(distances < 0, -torch.inf)
        if case.window_size is not None:
            scores = scores.masked_fill(distances.abs() > case.window_size, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(2), values).flatten(1))
    return torch.cat(outputs)


def pad_tokens(backend, tensor):
    """Pad with random values, which must not affect the result."""
    padding = backend.get_padded_size(len(tensor)) - len(tensor)
    return torch.cat([tensor, torch.randn(padding, *tensor.shape[1:])])


def compute_backend_attention(backend, case, query, key, value, bias, block_ids=None):
    metadata = backend.build_attention_metadata(np.array(case.query_counts), np.array(case.key_counts), block_ids)
    if block_ids is None:
        key = pad_tokens(backend, key)
        value = pad_tokens(backend, value)
    padded_query = pad_tokens(backend, query)
    output = backend.compute_attention(
        padded_query, key, value, metadata, SCALE, case.is_causal, bias, case.window_size
    )
    assert len(output) == len(padded_query)
    assert output.isfinite().all()
    return output[: len(query)]


def assert_output_and_gradients_match_reference(backend_name, case):
    inputs = sample_inputs(case)
    output = compute_backend_attention(create_named_backend(backend_name), case, *inputs)
    expected = compute_reference_attention(case, *inputs)
    assert_close(output, expected, atol=1e-4, rtol=1e-4)
    tensors = [tensor for tensor in inputs if tensor is not None]
    grad_output = torch.randn(output.shape)
    gradients = torch.autograd.grad(output, tensors, grad_output)
    assert_close(gradients, torch.autograd.grad(expected, tensors, grad_output), atol=1e-4, rtol=1e-4)


def build_paged_cache(case, key, value):
    """Return the keys and the values in shuffled blocks, and the block tables. Unused slots hold random values."""
    block_counts = ceil_divide(np.array(case.key_counts), BLOCK_SIZE)
    usable_block_count = 2 * int(block_counts.sum())
    block_ids = torch.randperm(usable_block_count)[: block_counts.sum()] + RESERVED_BLOCK_COUNT
    slots = [
        (block_table[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).flatten()[:key_count]
        for block_table, key_count in zip(block_ids.split(block_counts.tolist()), case.key_counts, strict=True)
    ]
    cache = torch.randn(2, (usable_block_count + RESERVED_BLOCK_COUNT) * BLOCK_SIZE, *key.shape[1:])
    cache[:, torch.cat(slots)] = torch.stack([key, value])
    return cache[0], cache[1], block_ids.numpy()


@pytest.mark.parametrize("backend_name", FP32_CONFIGS)
@given(case=draw_case())
def test_self_attention_matches_reference(backend_name, case):
    assert_output_and_gradients_match_reference(backend_name, case)


@pytest.mark.parametrize("backend_name", FP32_CONFIGS)
@settings(max_examples=20)
@given(case=draw_case(is_cross_attention=True))
def test_cross_attention_matches_reference(backend_name, case):
    assert_output_and_gradients_match_reference(backend_name, case)


@pytest.mark.parametrize("backend_name", FP32_CONFIGS)
@settings(max_examples=20)
@given(case=draw_case(is_large=True) | draw_case(is_large=True, is_cross_attention=True))
def test_batch_of_several_tiles_matches_reference(backend_name, case):
    assert_output_and_gradients_match_reference(backend_name, case)


@pytest.mark.parametrize("backend_name", FP32_CONFIGS)
@pytest.mark.parametrize("is_large", [False, True], ids=["small", "large"])
@settings(max_examples=30)
@given(data=st.data())
def test_paged_attention_matches_reference(backend_name, is_large, data):
    case = data.draw(draw_case(is_large) | draw_case(is_large, is_cross_attention=True))
    backend = create_named_backend(backend_name)
    query, key, value, bias = sample_inputs(case)
    with torch.no_grad():
        key_cache, value_cache, block_ids = build_paged_cache(case, key, value)
        output = compute_backend_attention(backend, case, query, key_cache, value_cache, bias, block_ids)
        assert_close(output, compute_reference_attention(case, query, key, value, bias), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backend_name", FP32_CONFIGS)
def test_long_sequence_among_short_ones_matches_reference(backend_name):
    counts = [8] * 50 + [400] + [8] * 50
    assert_output_and_gradients_match_reference(backend_name, AttentionCase(0, counts, counts, is_causal=True))


@pytest.mark.parametrize("backend_name", STATIC_BACKEND_NAMES)
@pytest.mark.parametrize("sequence_count", [64, 256, 1024])
@pytest.mark.parametrize("is_decode", [False, True], ids=["prefill", "decode"])
def test_tile_size_is_proportional_to_token_count(backend_name, sequence_count, is_decode):
    """Padding each sequence to the longest would take between 40 and 120 slots for each key."""
    key_counts = np.full(sequence_count, BLOCK_SIZE)
    key_counts[sequence_count // 2] = 2048
    query_counts = np.ones_like(key_counts) if is_decode else key_counts
    block_ids = np.arange(key_counts.sum() // BLOCK_SIZE) if is_decode else None
    metadata = create_named_backend(backend_name).build_attention_metadata(query_counts, key_counts, block_ids)
    _, tile_count, tile_query_count = metadata.key_ranges.shape
    assert tile_count > 1
    assert tile_count * metadata.tile_key_count <= 5 * key_counts.sum()
    assert tile_count * tile_query_count <= 5 * query_counts.sum()
