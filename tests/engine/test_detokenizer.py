"""Tests of incremental decoding, against decoding the whole output."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models

from finetune.engine.detokenizer import REPLACEMENT_CHARACTER, IncrementalDetokenizer
from finetune.models.tokenizer import TextTokenizer
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks.generation import GenerationTask
from tests.support.tiny_models import build_task


@pytest.mark.parametrize("name", ["byte-gpt2", "tiny-gpt2", "tiny-llama", "tiny-t5"])
def test_incremental_text_is_a_prefix_of_the_whole_text_and_catches_up(checkpoints, name):
    task = build_task(checkpoints / name)
    generator = random.Random(0)
    for _ in range(20):
        token_ids = generator.choices(range(257), k=30) + task.tokenizer.encode([" the end"])[0]
        expected = task.decode_output(token_ids)
        detokenizer = IncrementalDetokenizer(task)
        texts = [detokenizer.decode(token_ids[:length]) for length in range(1, len(token_ids) + 1)]
        assert all(map(expected.startswith, texts))
        assert texts[-1] == expected


def test_invalid_fallback_byte_switches_to_decoding_the_whole_output():
    """The byte 0x80 makes its whole run of bytes invalid, including the euro sign that was already decoded."""
    vocabulary = {token: index for index, token in enumerate(["a", "<0xE2>", "<0x82>", "<0xAC>", "<0x80>"])}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    task = GenerationTask(TaskSpec(task="generation", max_length=32), TextTokenizer(backend.to_str()))
    token_ids = [1, 2, 3, 4, 0, 0, 0]
    detokenizer = IncrementalDetokenizer(task)
    texts = [detokenizer.decode(token_ids[:length]) for length in range(1, len(token_ids) + 1)]
    assert texts[2] == "€"
    assert texts[-1] == REPLACEMENT_CHARACTER * 4 + "aaa"
