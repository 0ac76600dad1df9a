"""Tests of tokenizing a long text in segments."""

import random

import pytest

from tests.support.tiny_models import build_task


@pytest.mark.parametrize("base", ["tiny-bert", "tiny-roberta", "tiny-t5"])
def test_encode_in_segments_matches_single_pass(checkpoints, base):
    tokenizer = build_task(checkpoints / base).tokenizer
    text = "".join(random.Random(0).choices(["It's ", "naïve,  ", "word", "\n\n", " 1984 ", "茶 "], k=30_000))
    expected = tokenizer.backend.encode(text, add_special_tokens=False)
    assert tokenizer.encode(["a", text])[1] == expected.ids
    assert tokenizer.encode_with_offsets([text, "a"])[0] == (expected.ids, expected.offsets)
