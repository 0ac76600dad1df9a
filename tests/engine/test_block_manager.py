"""Tests of the allocation of KV cache blocks."""

import random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.engine.block_manager import BlockManager
from finetune.engine.core import DecoderCore
from finetune.engine.sequence import Sequence
from finetune.errors import InvalidInput
from finetune.ops.backend import BLOCK_SIZE
from finetune.ops.kv_cache import RESERVED_BLOCK_COUNT
from tests.support.generation import build_request
from tests.support.tiny_models import TrainedModelFixture


class StubGroup:
    def __init__(self, prompt_length, new_token_count, beam_width, source_length):
        self.prompt_length = prompt_length
        self.max_length = prompt_length + new_token_count
        self.encoder_input = [0] * source_length
        self.options = SimpleNamespace(num_beams=beam_width)
        self.sequences = [Sequence(list(range(prompt_length)))]


@given(st.integers(1, 50), st.integers(1, 50), st.integers(1, 5), st.integers(0, 40), st.integers(0, 100))
def test_beams_read_their_own_tokens_within_the_reserved_blocks(prompt_length, new_count, width, source_length, seed):
    """The cache is simulated by storing each token's id in its slot."""
    group = StubGroup(prompt_length, new_count, width, source_length)
    manager = BlockManager(BlockManager.count_required_blocks(group) + RESERVED_BLOCK_COUNT)
    assert manager.try_reserve(group)
    assert not manager.try_reserve(StubGroup(1, 1, 1, 0))
    generator = random.Random(seed)
    blocks = {}
    for _ in range(new_count):
        for source, destination in manager.reorder_beams(group):
            blocks[destination] = dict(blocks[source])
        manager.allocate_slots(group)
        for beam in group.sequences:
            for position in range(beam.computed_token_count, len(beam.token_ids)):
                block = blocks.setdefault(beam.block_table[position // BLOCK_SIZE], {})
                block[position % BLOCK_SIZE] = beam.token_ids[position]
        for beam in group.sequences:
            slots = (divmod(position, BLOCK_SIZE) for position in range(len(beam.token_ids)))
            assert [blocks[beam.block_table[index]][offset] for index, offset in slots] == beam.token_ids
        group.sequences = [
            Sequence([*parent.token_ids, generator.random()], list(parent.block_table), len(parent.token_ids))
            for parent in generator.choices(group.sequences, k=width)
        ]
    assert not blocks.keys() & {*group.source_block_table, *range(RESERVED_BLOCK_COUNT)}
    manager.release_group(group)
    assert manager.try_reserve(StubGroup(1, manager.capacity * BLOCK_SIZE - 1, 1, 0))


def test_cache_is_sized_from_free_memory_and_refuses_a_request_that_can_never_fit(checkpoints, monkeypatch):
    fixture = TrainedModelFixture.create(checkpoints / "byte-gpt2")
    model = fixture.trainable_model.build_model()
    token_bytes = 2 * 2 * 48 * 4
    monkeypatch.setattr("finetune.ops.kv_cache.get_free_memory", lambda device: 4 * 3200 * token_bytes)
    core = DecoderCore(model.backbone)
    assert core.scheduler.block_manager.capacity * BLOCK_SIZE == 3200
    with pytest.raises(InvalidInput, match="Lower num_beams or max_tokens"):
        core.run_to_completion(build_request(fixture, model, ["Hi"], num_beams=4, max_tokens=1000))
    outputs = core.run_to_completion(
        build_request(fixture, model, ["Hi"] * 8, max_tokens=1000, stop=list("aeiou \ufffd"))
    )
    assert outputs == outputs[:1] * 8
