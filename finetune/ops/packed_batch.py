"""The one batch type of training and serving: sequences packed end to end."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np
from torch import Tensor

from finetune.ops.backend import AttentionMetadata, Backend, LoraMapping
from finetune.ops.kv_cache import KVCache
from finetune.ops.lora import LoraAdapter


@dataclass(frozen=True)
class OutputQueries:
    """Describes the tokens at `output_indices` alone, so that an encoder's last layer can skip all others."""

    attention_metadata: AttentionMetadata
    lora_mapping: LoraMapping


@dataclass(frozen=True)
class MeanPooling:
    """Token i is added to output `output_rows[i]` with the weight `weights[i]`."""

    output_rows: Tensor
    weights: Tensor


@dataclass(frozen=True)
class PackedBatch:
    """The complete input of a forward pass. The backend may pad each tensor at its end."""

    input_ids: Tensor
    positions: Tensor
    attention_metadata: AttentionMetadata
    lora_mapping: LoraMapping
    output_indices: Tensor  # the tokens whose hidden states are returned
    # Encoders
    token_type_ids: Tensor | None = None
    output_queries: OutputQueries | None = None
    mean_pooling: MeanPooling | None = None
    # Generation
    kv_cache: KVCache | None = None
    slot_mapping: Tensor | None = None
    # Encoder-decoders. The source's keys and values are computed from `source`, or else read from `kv_cache`.
    cross_attention_metadata: AttentionMetadata = None
    source: "PackedBatch | None" = None

    def write_kv_cache(self, layer_index: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store the tokens' keys and values if there is a cache. Return those that the attention metadata indexes."""
        if self.kv_cache is None or self.slot_mapping is None:
            return key, value
        return self.kv_cache.write(layer_index, self.slot_mapping, key, value)

    def with_adapter(self, backend: Backend, adapter: LoraAdapter | None) -> Self:
        """Return a copy in which all tokens use `adapter`. Training builds its adapter inside the step."""
        output_queries = self.output_queries
        if output_queries:
            output_mapping = backend.build_uniform_lora_mapping(adapter, len(self.output_indices))
            output_queries = replace(output_queries, lora_mapping=output_mapping)
        return replace(
            self,
            lora_mapping=backend.build_uniform_lora_mapping(adapter, len(self.input_ids)),
            output_queries=output_queries,
            source=self.source and self.source.with_adapter(backend, adapter),
        )


def pack_token_ids(sequences: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated ids and the length of each sequence."""
    return np.fromiter(chain.from_iterable(sequences), np.int64), np.fromiter(map(len, sequences), np.int64)
