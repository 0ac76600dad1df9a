"""The tensors of a paged key/value cache. `finetune.engine.block_manager` decides which blocks a sequence uses."""

import math

import torch
from torch import Tensor

from finetune.ops.backend import BLOCK_SIZE, Backend
from finetune.ops.device import get_free_memory
from finetune.ops.indexing import ceil_divide

# Block 0 is read by padding and never written. Block 1 is written by padding and never read.
PADDING_SLOT = BLOCK_SIZE
RESERVED_BLOCK_COUNT = 2
_MIN_CONTEXTS = 2  # one sequence and its source


class KVCache:
    """Token i of a sequence is stored in slot block_table[i // BLOCK_SIZE] * BLOCK_SIZE + i % BLOCK_SIZE."""

    def __init__(self, backend: Backend, shape: tuple[int, int, int], max_length: int) -> None:
        """Size the cache from the device's free memory. `shape` is (layers, KV heads, head size)."""
        layer_count, head_count, head_size = shape
        block_bytes = 2 * math.prod(shape) * BLOCK_SIZE * backend.kv_cache_dtype.itemsize
        affordable_blocks = (
            int(get_free_memory(backend.device) * backend.limits.kv_cache_memory_fraction) // block_bytes
        )
        context_blocks = ceil_divide(max_length, BLOCK_SIZE)
        useful_blocks = backend.limits.max_cached_contexts * context_blocks
        usable_blocks = max(min(affordable_blocks, useful_blocks), _MIN_CONTEXTS * context_blocks)
        self.block_count = usable_blocks + RESERVED_BLOCK_COUNT
        self._backend = backend
        self._blocks, self.size_bytes = backend.allocate_kv_cache(
            (layer_count, 2, self.block_count, BLOCK_SIZE, head_count, head_size)
        )
        # The keys and the values of each layer, both [slots, KV heads, head size].
        self.layers = [(keys, values) for keys, values in self._blocks.flatten(2, 3)]

    def write(self, layer_index: int, slot_mapping: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store each token's key and value in its slot. Return the layer's whole cache."""
        keys, values = self.layers[layer_index]
        keys.index_copy_(0, slot_mapping, key.to(keys.dtype))
        values.index_copy_(0, slot_mapping, value.to(values.dtype))
        return keys, values

    def copy_blocks(self, pairs: list[tuple[int, int]]) -> None:
        """Copy each (source, destination) block in all layers."""
        sources, destinations = self._backend.transfer(torch.tensor(pairs)).unbind(1)
        self._blocks[:, :, destinations] = self._blocks[:, :, sources]

    def clear_blocks(self, block_ids: list[int]) -> None:
        """Zero the blocks. Attention multiplies unused slots by 0, so a stale NaN would reach their next owner."""
        self._blocks.index_fill_(2, self._backend.transfer(torch.tensor(block_ids, dtype=torch.long)), 0)
