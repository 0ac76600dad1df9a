"""Builds the batch for the scheduled items, and runs it on the backbone's backend."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from finetune.engine.request import ScheduledItem
from finetune.engine.sampler import Sampler, SamplingBatch
from finetune.errors import NonFiniteOutput
from finetune.models.base import Backbone, Decoder, Encoder, EncoderDecoder
from finetune.models.batches import build_encoder_batch, build_source_batch
from finetune.ops.backend import BLOCK_SIZE
from finetune.ops.indexing import ceil_divide, compute_offsets, concatenate_ranges
from finetune.ops.kv_cache import PADDING_SLOT, KVCache
from finetune.ops.packed_batch import PackedBatch, pack_token_ids
from finetune.ops.step_runner import StepOutputs


class ModelRunner(ABC):
    def __init__(self, backbone: Backbone) -> None:
        self.backend = backbone.backend
        self.step_runner = self.backend.create_step_runner()

    def split_batches(self, items: list[ScheduledItem]) -> Iterator[list[ScheduledItem]]:
        """Group the items by model, so that each adapter is read once, and within the backend's limit on adapters."""
        items_by_model: dict[Any, list[ScheduledItem]] = {}
        for scheduled in items:
            items_by_model.setdefault(scheduled.request.model, []).append(scheduled)
        batch: list[ScheduledItem] = []
        total_rank = 0
        for model, model_items in items_by_model.items():
            rank = model.adapter.rank if model.adapter else 0
            if batch and total_rank + rank > self.backend.max_batch_lora_rank:
                yield batch
                batch = []
                total_rank = 0
            batch += model_items
            total_rank += rank
        if batch:
            yield batch

    @abstractmethod
    def execute(self, items: list[ScheduledItem]) -> list[Any]:
        """Return the output for each item of one of `split_batches`. The items do not change, so it can be retried."""


class EncoderRunner(ModelRunner):
    """An item's output is the head's [output tokens, outputs] for its `Window`."""

    def __init__(self, backbone: Encoder) -> None:
        super().__init__(backbone)
        self._backbone = backbone

    def _run_encoder(self, batch: PackedBatch) -> StepOutputs:
        return (self._backbone.forward(batch),)

    def execute(self, items: list[ScheduledItem]) -> list[np.ndarray]:
        windows = [scheduled.item for scheduled in items]
        adapters = [scheduled.request.model.adapter for scheduled in items]
        (hidden,) = self.step_runner.run(self._run_encoder, build_encoder_batch(self._backbone, windows, adapters))
        head_inputs = []
        heads = []
        counts_by_model = []
        start = 0
        for model, model_items in groupby(items, key=lambda scheduled: scheduled.request.model):
            counts = [scheduled.item.output_token_count for scheduled in model_items]
            stop = start + sum(counts)
            head_inputs.append(model.apply_pooler(hidden[start:stop]))
            heads.append(model.head)
            counts_by_model.append(counts)
            start = stop
        outputs = []
        for model_outputs, counts in zip(self.backend.apply_heads(head_inputs, heads), counts_by_model, strict=True):
            if not np.isfinite(model_outputs).all():
                raise NonFiniteOutput
            start = 0
            for count in counts:
                outputs.append(model_outputs[start : start + count])
                start += count
        return outputs


@dataclass(frozen=True)
class _DecodeInputs:
    batch: PackedBatch
    sampling: SamplingBatch


def _compute_slots(block_ids: np.ndarray, block_counts: np.ndarray, starts: Any, counts: np.ndarray) -> np.ndarray:
    """Return the cache slots of each sequence's `counts` positions from `starts`."""
    positions = concatenate_ranges(compute_offsets(block_counts) * BLOCK_SIZE + starts, counts)
    return block_ids[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE


class DecoderRunner(ModelRunner):
    """An item is a `SequenceGroup`, and its output is the argument of `SequenceGroup.append_step_output`."""

    def __init__(self, backbone: Decoder) -> None:
        super().__init__(backbone)
        self._backbone = backbone
        self.kv_cache = KVCache(self.backend, backbone.kv_shape, backbone.get_position_limit(backbone.config))
        self._sampler = Sampler(self.backend, sum(backbone.lm_head.output_sizes))

    def split_batches(self, items: list[ScheduledItem]) -> Iterator[list[ScheduledItem]]:
        if self.backend.mixes_prefill_and_decode or self._backbone.has_encoder:  # whose prompts have a token or two
            yield from super().split_batches(items)
            return
        decoding = [scheduled for scheduled in items if scheduled.item.sequences[0].computed_token_count]
        yield from super().split_batches(decoding)
        if len(decoding) < len(items):
            yield from super().split_batches(
                [scheduled for scheduled in items if not scheduled.item.sequences[0].computed_token_count]
            )

    def execute(self, items: list[ScheduledItem]) -> list[list]:
        if self._backbone.has_encoder:
            self._encode_new_sources(items)
        groups = [scheduled.item for scheduled in items]
        inputs = _DecodeInputs(self._build_batch(items), self._sampler.build_batch(groups))
        output, _ = self.step_runner.run(self._run_decoder, inputs)
        return self._sampler.parse_output(output.numpy(force=True), groups)

    def _run_decoder(self, inputs: _DecodeInputs) -> StepOutputs:
        """The hidden states are returned only to verify a graph, since wrong ones may still give the same tokens."""
        hidden = self._backbone.forward(inputs.batch)
        return self._sampler.sample_tokens(self._backbone.compute_logits(hidden), inputs.sampling), hidden

    def _encode_new_sources(self, items: list[ScheduledItem]) -> None:
        new_items = [scheduled for scheduled in items if not scheduled.item.sequences[0].computed_token_count]
        if not new_items:
            return
        sources = [scheduled.item.source for scheduled in new_items]
        adapters = [scheduled.request.model.adapter for scheduled in new_items]
        block_ids, block_counts = pack_token_ids([scheduled.item.source_block_table for scheduled in new_items])
        slots = _compute_slots(block_ids, block_counts, 0, np.array([len(source) for source in sources]))
        batch = build_source_batch(self.backend, sources, adapters)
        batch = replace(batch, kv_cache=self.kv_cache, slot_mapping=self.backend.pad(slots, PADDING_SLOT))
        self.step_runner.run(self._run_source_encoder, batch)

    def _run_source_encoder(self, batch: PackedBatch) -> StepOutputs:
        """Cache the cross-attention keys and values. The last are returned only to verify a graph."""
        assert isinstance(self._backbone, EncoderDecoder)
        for layer_index, (key, value) in enumerate(self._backbone.encode_source(batch)):
            batch.write_kv_cache(layer_index, key, value)
        return (value[:, 0].clone(),)

    def _build_batch(self, items: list[ScheduledItem]) -> PackedBatch:
        backend = self.backend
        token_ids: list[int] = []
        block_list: list[int] = []
        adapters = []
        counts: list[int] = []
        for request, _, group in items:
            for sequence in group.sequences:
                computed_count = sequence.computed_token_count
                draft_tokens = sequence.draft_tokens
                length = len(sequence.token_ids) + len(draft_tokens)
                token_ids += sequence.token_ids[computed_count:]
                token_ids += draft_tokens
                block_list += sequence.block_table[: ceil_divide(length, BLOCK_SIZE)]
                adapters.append(request.model.adapter)
                counts += (computed_count, length, 1 + len(draft_tokens))
        computed_counts, key_counts, output_counts = np.array(counts).reshape(-1, 3).T
        query_counts = key_counts - computed_counts
        block_ids = np.array(block_list)
        slots = _compute_slots(block_ids, ceil_divide(key_counts, BLOCK_SIZE), computed_counts, query_counts)
        return PackedBatch(
            input_ids=backend.pad(np.array(token_ids)),
            positions=backend.pad(concatenate_ranges(computed_counts, query_counts)),
            attention_metadata=backend.build_attention_metadata(query_counts, key_counts, block_ids),
            lora_mapping=backend.build_lora_mapping(adapters, query_counts.tolist()),
            output_indices=backend.pad(concatenate_ranges(query_counts.cumsum() - output_counts, output_counts)),
            kv_cache=self.kv_cache,
            slot_mapping=backend.pad(slots, PADDING_SLOT),
            cross_attention_metadata=self._build_cross_attention_metadata(items, query_counts),
        )

    def _build_cross_attention_metadata(self, items: list[ScheduledItem], query_counts: np.ndarray) -> Any:
        if not self._backbone.has_encoder:
            return None
        groups = [group for _, _, group in items for _ in group.sequences]
        block_ids, _ = pack_token_ids([group.source_block_table for group in groups])
        source_lengths = np.array([len(group.source) for group in groups])
        return self.backend.build_attention_metadata(query_counts, source_lengths, block_ids)
