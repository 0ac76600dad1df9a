"""LoRA for the CPU kernels, which read each adapter through its address.

For P fused projections, `lora_a` is [inputs, P * rank] and `lora_b` is [rank, outputs]. Projection p multiplies the
p-th `rank` columns of x @ lora_a by its own columns of `lora_b`.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import groupby

import numpy as np
from torch import Tensor

from finetune.ops.linear import Linear, concatenate
from finetune.ops.lora import LoraAdapter, LoraWeights

# (maximum tokens in the batch, tokens in a block): a block fits the cache, and every thread gets several.
_BLOCK_SIZES = ((8, 4), (48, 6))
_MAX_BLOCK_SIZE = 12


def _make_contiguous(weights: LoraWeights) -> LoraWeights:
    return LoraWeights(weights.lora_a.detach().contiguous(), weights.lora_b.detach().contiguous())


class CpuLoraAdapter(LoraAdapter):
    def __init__(self, linears: Sequence[Linear], tensors: Mapping[str, Tensor], scaling: float) -> None:
        layers = []
        for linear in linears:
            projections = linear.get_lora_tensors(tensors)
            lora_a = concatenate([weights.lora_a for weights in projections])
            lora_b = concatenate([weights.lora_b for weights in projections])
            weights = LoraWeights(lora_a.T * scaling, lora_b.T)
            # Trainable weights stay in peft's memory layout, which is the one that the backward pass reads.
            layers.append(weights if weights.lora_a.requires_grad else _make_contiguous(weights))
        super().__init__(layers, rank=len(layers[0].lora_b))

    @cached_property
    def addresses(self) -> np.ndarray:
        """[layers, 3]: the address of `lora_a`, the address of `lora_b`, and the rank."""
        self._contiguous_layers = list(map(_make_contiguous, self.layers))  # keeps the addresses valid
        rows = [(lora_a.data_ptr(), lora_b.data_ptr(), self.rank) for lora_a, lora_b in self._contiguous_layers]
        return np.array(rows, np.int64)


class SegmentedLoraMapping:
    """Divides a batch into segments of consecutive tokens that share an adapter. None stands for the bare base."""

    def __init__(self, adapters: Sequence[LoraAdapter | None], token_counts: Sequence[int]) -> None:
        self.segments: list[tuple[int, int, LoraAdapter | None]] = []
        self.token_count = 0
        for adapter, pairs in groupby(zip(adapters, token_counts, strict=True), key=lambda pair: pair[0]):
            start = self.token_count
            self.token_count += sum(count for _, count in pairs)
            self.segments.append((start, self.token_count, adapter))

    @cached_property
    def blocks(self) -> np.ndarray:
        """[blocks, 3]: the start, the stop and the segment of each unit of work."""
        size = next((size for max_tokens, size in _BLOCK_SIZES if self.token_count <= max_tokens), _MAX_BLOCK_SIZE)
        blocks = [
            (block_start, min(block_start + size, stop), segment_index)
            for segment_index, (start, stop, _) in enumerate(self.segments)
            for block_start in range(start, stop, size)
        ]
        return np.array(blocks, np.int64)

    @cached_property
    def _weight_tables(self) -> np.ndarray:
        """[layers + 1, segments, 3]. The last table is all zeros, for a layer with no adapter."""
        adapters = [adapter for _, _, adapter in self.segments]
        layer_count = max((len(adapter.layers) for adapter in adapters if adapter), default=0)
        tables = np.zeros((layer_count + 1, len(adapters), 3), np.int64)
        for segment_index, adapter in enumerate(adapters):
            if isinstance(adapter, CpuLoraAdapter):
                tables[:layer_count, segment_index] = adapter.addresses
        return tables

    @cached_property
    def max_rank(self) -> int:
        return max(adapter.rank if adapter else 0 for _, _, adapter in self.segments)

    def get_weight_table(self, layer_index: int | None) -> np.ndarray:
        """Return each segment's row of `CpuLoraAdapter.addresses` for a layer, with rank 0 where it has no adapter."""
        if layer_index is None or not self.max_rank:
            return self._weight_tables[-1]
        return self._weight_tables[layer_index]
