"""The CPU backend. Batches have no padding, and a sequence's result does not depend on the others in its batch."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from finetune.ops.backend import Backend
from finetune.ops.cpu.attention import CpuAttentionMetadata, build_cpu_metadata, compute_cpu_attention
from finetune.ops.cpu.linear import FloatLinear, Int8Linear
from finetune.ops.cpu.lora import CpuLoraAdapter, SegmentedLoraMapping
from finetune.ops.cpu.norm import compute_cpu_rms_norm
from finetune.ops.linear import Linear
from finetune.ops.lora import LoraAdapter
from finetune.ops.step_runner import StepRunner


class CpuBackend(Backend):
    kv_cache_dtype = torch.float32
    learning_rate_dtype = torch.float64
    max_batch_lora_rank = math.inf
    mixes_prefill_and_decode = True

    def get_padded_size(self, size: int) -> int:
        return size

    def build_attention_metadata(
        self, query_counts: np.ndarray, key_counts: np.ndarray, block_ids: np.ndarray | None = None
    ) -> CpuAttentionMetadata:
        return build_cpu_metadata(query_counts, key_counts, block_ids)

    def build_lora_mapping(
        self, adapters: Sequence[LoraAdapter | None], token_counts: Sequence[int]
    ) -> SegmentedLoraMapping:
        return SegmentedLoraMapping(adapters, token_counts)

    def build_uniform_lora_mapping(self, adapter: LoraAdapter | None, token_count: int) -> SegmentedLoraMapping:
        return SegmentedLoraMapping([adapter], [token_count])

    def transfer[Inputs](self, inputs: Inputs) -> Inputs:
        return inputs

    def create_step_runner(self) -> StepRunner:
        return StepRunner()

    def accumulate_gradients(self, loss: Tensor, parameters: Sequence[Tensor]) -> None:
        loss.backward()

    def clear_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()

    def create_linear(self, modules: dict[str, nn.Module], layer_index: int | None, activation: str | None) -> Linear:
        if self.compute.precision == "int8":
            return Int8Linear(modules, layer_index, activation)
        return FloatLinear(modules, layer_index, self.compute.dtype, activation)

    def freeze_linears(self, linears: Sequence[Linear], run_calibration: Callable[[], None]) -> None:
        for linear in linears:
            linear.freeze()
        if self.compute.precision == "int8":
            run_calibration()

    def build_adapter(self, linears: Sequence[Linear], tensors: Mapping[str, Tensor], scaling: float) -> LoraAdapter:
        return CpuLoraAdapter(linears, tensors, scaling)

    def allocate_kv_cache(self, shape: Sequence[int]) -> tuple[Tensor, int]:
        return torch.empty(shape, dtype=self.kv_cache_dtype), 0  # a page is committed when it is first written

    def compute_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        metadata: CpuAttentionMetadata,
        scale: float,
        is_causal: bool = False,
        bias: Tensor | None = None,
        window_size: int | None = None,
    ) -> Tensor:
        return compute_cpu_attention(query, key, value, metadata, scale, is_causal, bias, window_size)

    def compute_rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return compute_cpu_rms_norm(x, weight, epsilon)

    def compute_chunk_losses(
        self,
        lm_head: Linear,
        weights: tuple[Tensor, Tensor | None],
        hidden: Tensor,
        targets: Tensor,
        grad_hidden: Tensor | None,
        on_grad_logits: Callable[[Tensor], None] | None,
    ) -> Tensor:
        if isinstance(lm_head, Int8Linear) and lm_head.quantized_weight:
            return lm_head.quantized_weight.compute_token_losses(hidden, targets, weights[0], grad_hidden)
        return super().compute_chunk_losses(lm_head, weights, hidden, targets, grad_hidden, on_grad_logits)

    def apply_heads(self, inputs: Sequence[Tensor], heads: Sequence[tuple[Tensor, Tensor]]) -> list[np.ndarray]:
        return [F.linear(rows, *head).numpy(force=True) for rows, head in zip(inputs, heads, strict=True)]

    # NumPy's forms of these two are several times faster than PyTorch's.

    def find_argmax(self, scores: Tensor) -> Tensor:
        return torch.from_numpy(scores.numpy().argmax(1))

    def sort_rows(self, scores: Tensor) -> Tensor:
        return torch.from_numpy(np.sort(scores.numpy()))
