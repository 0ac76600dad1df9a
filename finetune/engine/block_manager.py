"""Assigns the blocks of a paged KV cache to sequences. It holds no tensors."""

import heapq
from dataclasses import dataclass, field

from finetune.engine.sequence import SequenceGroup
from finetune.ops.backend import BLOCK_SIZE
from finetune.ops.indexing import ceil_divide
from finetune.ops.kv_cache import RESERVED_BLOCK_COUNT


@dataclass
class _Allocation:
    reserved_count: int
    block_ids: set[int] = field(default_factory=set)


class BlockManager:
    """Allocates blocks as sequences grow. The beams of a group share blocks, with copy-on-write.

    A group is admitted only if its maximum length fits, so none is ever preempted. Recomputing a preempted sequence
    would sum floats in another order, and its output would then depend on the load.
    """

    def __init__(self, block_count: int) -> None:
        self.capacity = block_count - RESERVED_BLOCK_COUNT
        self.reserved_count = 0
        # A heap: reusing the lowest ids keeps the number of memory pages that are ever touched small.
        self._free_ids = list(range(RESERVED_BLOCK_COUNT, block_count))
        self._allocations: dict[SequenceGroup, _Allocation] = {}

    @staticmethod
    def count_required_blocks(group: SequenceGroup) -> int:
        shared_count = group.prompt_length // BLOCK_SIZE
        sequence_count = ceil_divide(group.max_length, BLOCK_SIZE) - shared_count
        source_count = ceil_divide(len(group.encoder_input), BLOCK_SIZE)
        return source_count + shared_count + group.options.num_beams * sequence_count

    def try_reserve(self, group: SequenceGroup) -> bool:
        required_count = self.count_required_blocks(group)
        if self.reserved_count + required_count > self.capacity:
            return False
        self.reserved_count += required_count
        self._allocations[group] = _Allocation(required_count)
        source_count = ceil_divide(len(group.encoder_input), BLOCK_SIZE)
        group.source_block_table = [self._allocate_block(group) for _ in range(source_count)]
        return True

    def _allocate_block(self, group: SequenceGroup) -> int:
        block_id = heapq.heappop(self._free_ids)
        self._allocations[group].block_ids.add(block_id)
        return block_id

    def allocate_slots(self, group: SequenceGroup) -> None:
        """Extend each block table to cover its sequence's tokens and draft tokens."""
        for sequence in group.sequences:
            length = len(sequence.token_ids) + len(sequence.draft_tokens)
            while len(sequence.block_table) * BLOCK_SIZE < length:
                sequence.block_table.append(self._allocate_block(group))

    def reorder_beams(self, group: SequenceGroup) -> list[tuple[int, int]]:
        """Free the blocks of discarded beams, and give each beam a block of its own to write to.

        Returns:
            The (source, destination) blocks that must be copied before the next forward pass.
        """
        block_ids = self._allocations[group].block_ids
        unused_ids = block_ids.difference(group.source_block_table, *(beam.block_table for beam in group.sequences))
        block_ids -= unused_ids
        self._free_blocks(unused_ids)
        copies = []
        claimed_ids = set()
        for beam in group.sequences:
            if beam.computed_token_count % BLOCK_SIZE == 0:  # its next token starts a new block
                continue
            block_id = beam.block_table[-1]
            if block_id in claimed_ids:
                beam.block_table[-1] = self._allocate_block(group)
                copies.append((block_id, beam.block_table[-1]))
            claimed_ids.add(block_id)
        return copies

    def get_block_ids(self, group: SequenceGroup) -> set[int]:
        return self._allocations[group].block_ids

    def release_group(self, group: SequenceGroup) -> None:
        allocation = self._allocations.pop(group)
        self.reserved_count -= allocation.reserved_count
        self._free_blocks(allocation.block_ids)

    def _free_blocks(self, block_ids: set[int]) -> None:
        for block_id in block_ids:
            heapq.heappush(self._free_ids, block_id)
