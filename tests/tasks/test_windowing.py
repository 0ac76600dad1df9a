"""Tests of splitting a long input into overlapping windows."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.tasks.windowing import build_windows, compute_window_ranges
from tests.support.tiny_models import build_task


@pytest.fixture(scope="module")
def tokenizer(checkpoints):
    return build_task(checkpoints / "tiny-bert").tokenizer


@given(st.integers(0, 3000), st.integers(1, 600), st.integers(0, 128))
def test_compute_window_ranges_covers_input_with_overlap(length, capacity, overlap):
    ranges = compute_window_ranges(length, capacity, overlap)
    assert (ranges[0].start, ranges[-1].stop) == (0, length)
    assert max(map(len, ranges)) <= capacity
    assert all(previous.stop - current.start >= min(overlap, capacity // 4) for previous, current in pairwise(ranges))


@given(st.integers(0, 200), st.integers(0, 200), st.integers(8, 64))
def test_build_windows_covers_both_texts_of_a_pair(tokenizer, first_length, second_length, max_length):
    token_ids = [list(range(1000, 1000 + first_length)), list(range(2000, 2000 + second_length))]
    row = build_windows(tokenizer, token_ids, max_length, 16, passage_index=1)
    assert {*token_ids[0], *token_ids[1]} <= set(row.source)
    assert max(length for length, _ in row.window_layouts) <= max_length
    assert [row.source[position] for position in row.token_positions] == token_ids[1]
    assert build_windows(tokenizer, token_ids, max_length, None).truncated == (len(row.window_layouts) > 1)
