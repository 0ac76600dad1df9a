"""The static backend. It serves every GPU, and a CPU on which the kernels cannot run."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from finetune.ops.backend import Backend
from finetune.ops.compute import ComputeConfig
from finetune.ops.indexing import ceil_divide, compute_offsets, concatenate_ranges, round_up_to_power_of_two
from finetune.ops.linear import Linear
from finetune.ops.lora import LoraAdapter
from finetune.ops.static.attention import TiledAttentionMetadata, build_tiled_metadata, compute_tiled_attention
from finetune.ops.static.graph_runner import GraphRunner
from finetune.ops.static.lora import (
    MAX_STACKED_RANK,
    LoraStack,
    StackedLinear,
    StackedLoraMapping,
    build_stacked_adapter,
    round_up_stacked_rank,
)
from finetune.ops.static.step_inputs import StepInputs

_ALIGNMENT = 16  # the fused attention kernel copies a mask whose rows are not aligned to this
_MAX_COARSE_BUCKET = 1024  # up to here a GPU is bound by latency, so padding costs less than more graphs would


class StaticBackend(Backend):
    learning_rate_dtype = torch.float32  # required by the fused optimizer on CUDA
    max_batch_lora_rank = MAX_STACKED_RANK
    mixes_prefill_and_decode = False  # every tile would be sized for the longest prompt

    def __init__(self, compute: ComputeConfig) -> None:
        super().__init__(compute)
        self.kv_cache_dtype = compute.dtype
        self._lora_stack = LoraStack()

    def get_padded_size(self, size: int) -> int:
        """With graphs, the buckets are 16, 32, ..., 1024, 1536, 2048, 3072, 4096 and so on."""
        if self.compute.graph_type is None:
            return ceil_divide(max(size, 1), _ALIGNMENT) * _ALIGNMENT
        bucket = round_up_to_power_of_two(max(size, _ALIGNMENT))
        if bucket > _MAX_COARSE_BUCKET and size <= bucket * 3 // 4:
            return bucket * 3 // 4
        return bucket

    def build_attention_metadata(
        self, query_counts: np.ndarray, key_counts: np.ndarray, block_ids: np.ndarray | None = None
    ) -> TiledAttentionMetadata:
        return build_tiled_metadata(query_counts, key_counts, block_ids, self.get_padded_size)

    def build_lora_mapping(
        self, adapters: Sequence[LoraAdapter | None], token_counts: Sequence[int]
    ) -> StackedLoraMapping | None:
        offsets = self._lora_stack.load_adapters(filter(None, adapters))
        if not offsets:
            return None
        indices = {adapter: index for index, adapter in enumerate([None, *offsets])}
        ranges = np.array([(0, 0), *((offset, offset + adapter.rank) for adapter, offset in offsets.items())])
        token_ranges = ranges[list(map(indices.__getitem__, adapters))].repeat(token_counts, 0)
        rank = round_up_stacked_rank(int(ranges.max()))
        return StackedLoraMapping(self._lora_stack, self._lora_stack.capacity, rank, self.pad(token_ranges))

    def build_uniform_lora_mapping(self, adapter: LoraAdapter | None, token_count: int) -> LoraAdapter | None:
        return adapter

    def transfer[Inputs](self, inputs: Inputs) -> Inputs:
        step_inputs = StepInputs(inputs, self.device)
        return step_inputs.build_views(step_inputs.upload())

    def create_step_runner(self) -> GraphRunner:
        return GraphRunner(self.device, self.compute.graph_type)

    def accumulate_gradients(self, loss: Tensor, parameters: Sequence[Tensor]) -> None:
        """Add with one operator, into buffers whose addresses never change."""
        buffers = []
        gradients = []
        for parameter, gradient in zip(
            parameters, torch.autograd.grad(loss, parameters, allow_unused=True), strict=True
        ):
            if gradient is None:
                continue
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            buffers.append(parameter.grad)
            gradients.append(gradient)
        torch._foreach_add_(buffers, gradients)

    def clear_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad(set_to_none=False)

    def create_linear(self, modules: dict[str, nn.Module], layer_index: int | None, activation: str | None) -> Linear:
        return StackedLinear(modules, layer_index, self.compute.dtype, activation)

    def freeze_linears(self, linears: Sequence[Linear], run_calibration: Callable[[], None]) -> None:
        for linear in linears:
            linear.freeze()

    def build_adapter(self, linears: Sequence[Linear], tensors: Mapping[str, Tensor], scaling: float) -> LoraAdapter:
        return build_stacked_adapter(linears, tensors, scaling)

    def allocate_kv_cache(self, shape: Sequence[int]) -> tuple[Tensor, int]:
        # Zeroed, because attention reads whole blocks and multiplies their unused slots by 0.
        blocks = torch.zeros(shape, dtype=self.kv_cache_dtype, device=self.device)
        return blocks, blocks.nbytes

    def compute_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        metadata: TiledAttentionMetadata,
        scale: float,
        is_causal: bool = False,
        bias: Tensor | None = None,
        window_size: int | None = None,
    ) -> Tensor:
        return compute_tiled_attention(query, key, value, metadata, scale, is_causal, bias, window_size)

    def compute_rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, epsilon)

    def apply_heads(self, inputs: Sequence[Tensor], heads: Sequence[tuple[Tensor, Tensor]]) -> list[np.ndarray]:
        """Apply all heads to all rows in one product, and transfer only each row's own outputs."""
        weights, biases = zip(*heads, strict=True)
        outputs = F.linear(torch.cat(list(inputs)), torch.cat(weights), torch.cat(biases))
        row_counts = np.array([len(rows) for rows in inputs])
        widths = np.array([len(bias) for bias in biases])
        row_starts = np.arange(len(outputs)) * outputs.shape[1] + compute_offsets(widths).repeat(row_counts)
        indices = self.transfer(torch.from_numpy(concatenate_ranges(row_starts, widths.repeat(row_counts))))
        values = outputs.flatten().index_select(0, indices).numpy(force=True)
        parts = np.split(values, (row_counts * widths).cumsum()[:-1])
        return [part.reshape(-1, width) for part, width in zip(parts, widths, strict=True)]

    def find_argmax(self, scores: Tensor) -> Tensor:
        return scores.argmax(1)

    def sort_rows(self, scores: Tensor) -> Tensor:
        return scores.sort(1).values
