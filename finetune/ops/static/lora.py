"""LoRA as two dense matrix products for each `Linear`, however many projections it fuses and adapters a batch uses.

For P fused projections, `lora_a` is [rank * P, inputs] and `lora_b` is [rank * P, outputs]. Row r * P + p belongs to
projection p, and is zero in `lora_b` outside that projection's outputs. Adapters are concatenated along the rank.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from finetune.errors import NonFiniteOutput
from finetune.ops.indexing import round_up_to_power_of_two
from finetune.ops.linear import Linear
from finetune.ops.lora import LoraAdapter, LoraWeights

MAX_STACKED_RANK = 512  # 32 adapters of the default rank
_MIN_STACKED_RANK = 64
_VOCABULARY_ALIGNMENT = 64


class LoraStack:
    """Fixed buffers that hold the recently used adapters of one backbone."""

    def __init__(self) -> None:
        self.layers: list[LoraWeights] = []
        self.capacity = 0  # in ranks
        self._used_rank = 0
        self._offsets: WeakKeyDictionary[LoraAdapter, int] = WeakKeyDictionary()

    def load_adapters(self, adapters: Iterable[LoraAdapter]) -> dict[LoraAdapter, int]:
        """Make the adapters resident, and return the offset of each along the rank."""
        required = dict.fromkeys(adapters)
        missing = [adapter for adapter in required if adapter not in self._offsets]
        if self._used_rank + sum(adapter.rank for adapter in missing) > MAX_STACKED_RANK:
            self._offsets.clear()
            self._used_rank = 0
            missing = list(required)
        for adapter in missing:
            self._append_adapter(adapter)
        return {adapter: self._offsets[adapter] for adapter in required}

    def _append_adapter(self, adapter: LoraAdapter) -> None:
        sources = [tensor for layer in adapter.layers for tensor in layer]
        # Other adapters' tokens multiply these weights by 0, which a NaN or an infinity would survive.
        if not torch.nn.utils.get_total_norm(sources, torch.inf).isfinite():
            raise NonFiniteOutput
        start = self._used_rank
        stop = start + adapter.rank
        if stop > self.capacity:
            self._grow_buffers(adapter, round_up_to_power_of_two(max(stop, _MIN_STACKED_RANK)))
        buffers = [tensor for layer in self.layers for tensor in layer]
        destinations = [buffer.unflatten(0, (self.capacity, -1))[start:stop].flatten(0, 1) for buffer in buffers]
        torch._foreach_copy_(destinations, sources)
        self._offsets[adapter] = start
        self._used_rank = stop

    def _grow_buffers(self, template: LoraAdapter, capacity: int) -> None:
        def grow_buffer(buffer: Tensor, source: Tensor) -> Tensor:
            return F.pad(buffer, (0, 0, 0, len(source) // template.rank * capacity - len(buffer)))

        layers = self.layers or [LoraWeights(lora_a[:0], lora_b[:0]) for lora_a, lora_b in template.layers]
        self.layers = [
            LoraWeights(*map(grow_buffer, buffers, sources))
            for buffers, sources in zip(layers, template.layers, strict=True)
        ]
        self.capacity = capacity


@dataclass(frozen=True)
class StackedLoraMapping:
    """Selects each token's adapter from a `LoraStack`."""

    stack: LoraStack
    capacity: int  # growing reallocates the stack, so a graph is valid for one capacity only
    rank: int  # how much of the stack this batch reads
    rank_ranges: Tensor  # [tokens, 2]: the start and the stop of each token's adapter

    @cached_property
    def _masks(self) -> dict[int, Tensor]:
        return {}

    def project_down(self, x: Tensor, layer_index: int, projection_count: int) -> tuple[Tensor, Tensor]:
        """Return x @ lora_a.T with zeros for the other adapters' ranks, and the `lora_b` that it is multiplied by."""
        row_count = self.rank * projection_count
        if projection_count not in self._masks:
            rows = torch.arange(row_count, device=x.device)
            starts, stops = (self.rank_ranges * projection_count).split(1, 1)
            self._masks[projection_count] = (rows < starts) | (rows >= stops)
        lora_a, lora_b = self.stack.layers[layer_index]
        return F.linear(x, lora_a[:row_count]).masked_fill_(self._masks[projection_count], 0), lora_b[:row_count]


def round_up_stacked_rank(rank: int) -> int:
    return round_up_to_power_of_two(max(rank, _MIN_STACKED_RANK))


class _LoraLinear(torch.autograd.Function):
    """A frozen projection plus one adapter. Its backward pass sums both input gradients inside a matrix product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, lora_a: Tensor, lora_b: Tensor) -> Tensor:
        activations = F.linear(x, lora_a)
        ctx.save_for_backward(x, weight, lora_a, lora_b, activations)
        return F.linear(x, weight, bias).addmm_(activations, lora_b)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, lora_a, lora_b, activations = ctx.saved_tensors
        grad_activations = grad_output @ lora_b.T
        grad_x = (grad_output @ weight).addmm_(grad_activations, lora_a) if ctx.needs_input_grad[0] else None
        return grad_x, None, None, grad_activations.T @ x, activations.T @ grad_output


class StackedLinear(Linear):
    """Its `lora_mapping` is a `StackedLoraMapping`, or the `LoraAdapter` of all tokens."""

    def __init__(
        self, modules: dict[str, nn.Module], layer_index: int | None, dtype: torch.dtype, activation: str | None = None
    ) -> None:
        super().__init__(modules, layer_index, dtype, activation)
        device = next(iter(modules.values())).get_parameter("weight").device
        # [projections, outputs]: 1 where the output belongs to the projection.
        self.projection_mask = torch.block_diag(*(torch.ones(1, size) for size in self.output_sizes)).to(device)

    def freeze(self) -> None:
        """Also pad the vocabulary of an output layer, since tensor cores are slow on unaligned sizes."""
        super().freeze()
        weight, bias = self.get_weights()
        padding = -len(weight) % _VOCABULARY_ALIGNMENT
        if self.layer_index is None and padding:
            bias = weight.new_zeros(len(weight)) if bias is None else bias
            self._frozen_weights = (F.pad(weight, (0, 0, 0, padding)), F.pad(bias, (0, padding), value=-torch.inf))

    def _project(self, x: Tensor, lora_mapping: StackedLoraMapping | LoraAdapter | None) -> Tensor:
        if self.layer_index is not None and isinstance(lora_mapping, LoraAdapter):
            return _LoraLinear.apply(x, *self.get_weights(), *lora_mapping.layers[self.layer_index])
        output = F.linear(x, *self.get_weights())
        if self.layer_index is None:
            return output[:, : sum(self.output_sizes)]
        if isinstance(lora_mapping, StackedLoraMapping):
            return output.addmm_(*lora_mapping.project_down(x, self.layer_index, len(self.output_sizes)))
        return output


def build_stacked_adapter(linears: Sequence[Linear], tensors: Mapping[str, Tensor], scaling: float) -> LoraAdapter:
    """Convert all linears of one shape together, so that the operator count does not grow with the depth."""
    groups: dict[tuple, list[StackedLinear]] = defaultdict(list)
    for linear in linears:
        assert isinstance(linear, StackedLinear)
        groups[linear.input_size, linear.output_sizes].append(linear)
    layers: dict[Linear, LoraWeights] = {}
    for group in groups.values():
        mask = group[0].projection_mask
        projections = [weights for linear in group for weights in linear.get_lora_tensors(tensors)]
        rank = len(projections[0].lora_a)
        stacked_a = torch.stack([weights.lora_a for weights in projections]).to(mask.device) * scaling
        stacked_a = stacked_a.unflatten(0, (len(group), -1)).transpose(1, 2)
        stacked_b = torch.cat([weights.lora_b for weights in projections]).to(mask.device)
        stacked_b = stacked_b.unflatten(0, (len(group), -1)).transpose(1, 2)[:, :, None] * mask
        converted = [
            stacked.to(group[0].dtype, memory_format=torch.contiguous_format).flatten(1, 2).unbind()
            for stacked in (stacked_a, stacked_b)
        ]
        layers.update(zip(group, map(LoraWeights, *converted), strict=True))
    return LoraAdapter([layers[linear] for linear in linears], rank)
