"""Builds the `PackedBatch` for each type of forward pass, on the host.

`adapters` has one frozen adapter for each sequence. Without it, `PackedBatch.with_adapter` assigns one later.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from finetune.ops.backend import Backend
from finetune.ops.indexing import compute_offsets, concatenate_ranges
from finetune.ops.lora import LoraAdapter
from finetune.ops.packed_batch import MeanPooling, OutputQueries, PackedBatch, pack_token_ids

if TYPE_CHECKING:
    from finetune.models.base import Decoder, Encoder

type Adapters = Sequence[LoraAdapter | None]


class Window(NamedTuple):
    """One input sequence of an encoder."""

    token_ids: Sequence[int]
    output_token_count: int = 1  # the hidden states of this many leading tokens are returned
    pair_start: int = 0  # the index of the first token of type 1, or 0 if there is none


def build_uncached_batch(
    backend: Backend, token_ids: np.ndarray, lengths: np.ndarray, output_indices: np.ndarray, adapters: Adapters = ()
) -> PackedBatch:
    """Build a batch of whole sequences, each of which attends to itself."""
    return PackedBatch(
        input_ids=backend.pad(token_ids),
        positions=backend.pad(concatenate_ranges(0, lengths)),
        attention_metadata=backend.build_attention_metadata(lengths, lengths),
        lora_mapping=backend.build_lora_mapping(adapters, lengths.tolist()) if adapters else None,
        output_indices=backend.pad(output_indices),
    )


def _build_mean_pooling(backend: Backend, lengths: np.ndarray, output_counts: np.ndarray) -> MeanPooling:
    """Average the tokens of a window that has one output. In any other, map each token to its own output."""
    is_pooled = (output_counts == 1).repeat(lengths)
    positions = concatenate_ranges(0, lengths)
    has_output = is_pooled | (positions < output_counts.repeat(lengths))
    output_rows = compute_offsets(output_counts).repeat(lengths) + np.where(is_pooled, 0, positions)
    weights = np.where(is_pooled, 1 / lengths.repeat(lengths), 1).astype(np.float32)
    discarded_row = backend.get_padded_size(int(output_counts.sum()))
    return MeanPooling(
        backend.pad(np.where(has_output, output_rows, discarded_row), discarded_row), backend.pad(weights)
    )


def build_encoder_batch(encoder: "Encoder", windows: Sequence[Window], adapters: Adapters = ()) -> PackedBatch:
    backend = encoder.backend
    sequences, output_token_counts, pair_starts = zip(*windows, strict=True)
    token_ids, lengths = pack_token_ids(sequences)
    output_counts = np.array(output_token_counts)
    output_indices = concatenate_ranges(compute_offsets(lengths), output_counts)
    batch = build_uncached_batch(backend, token_ids, lengths, output_indices, adapters)
    if encoder.uses_mean_pooling:
        return replace(batch, mean_pooling=_build_mean_pooling(backend, lengths, output_counts))
    token_type_ids = None
    if any(pair_starts) and getattr(encoder.config, "type_vocab_size", 1) > 1:
        boundaries = np.where(pair_starts, pair_starts, lengths).repeat(lengths)
        token_type_ids = backend.pad((concatenate_ranges(0, lengths) >= boundaries).astype(np.int64))
    output_queries = OutputQueries(
        backend.build_attention_metadata(output_counts, lengths),
        backend.build_lora_mapping(adapters, output_token_counts) if adapters else None,
    )
    return replace(batch, token_type_ids=token_type_ids, output_queries=output_queries)


def build_source_batch(backend: Backend, sources: Sequence[Sequence[int]], adapters: Adapters = ()) -> PackedBatch:
    """Build the input of `EncoderDecoder.encode_source`."""
    return build_uncached_batch(backend, *pack_token_ids(sources), np.zeros(1, np.int64), adapters)


def build_teacher_forcing_batch(
    decoder: "Decoder",
    sources: Sequence[Sequence[int]],
    targets: Sequence[Sequence[int]],
    prompts: Sequence[Sequence[int]] | None = None,
    loss_mask: np.ndarray | None = None,
) -> PackedBatch:
    """Build a batch whose outputs predict each target token from the tokens before it.

    Args:
        prompts: The decoder's inputs before the targets. By default, those of `Decoder.build_prompt`.
        loss_mask: For each of the concatenated target tokens, whether it gets an output. By default, all do.
    """
    backend = decoder.backend
    prompts = prompts or [decoder.build_prompt(source) for source in sources]
    sequences = [[*prompt, *target[:-1]] for prompt, target in zip(prompts, targets, strict=True)]
    token_ids, lengths = pack_token_ids(sequences)
    target_lengths = np.array([len(target) for target in targets])
    output_indices = concatenate_ranges(lengths.cumsum() - target_lengths, target_lengths)
    if loss_mask is not None:
        output_indices = output_indices[loss_mask]
    batch = build_uncached_batch(backend, token_ids, lengths, output_indices)
    if not decoder.has_encoder:
        return batch
    source_lengths = np.array([len(source) for source in sources])
    return replace(
        batch,
        source=build_source_batch(backend, sources),
        cross_attention_metadata=backend.build_attention_metadata(lengths, source_lengths),
    )
