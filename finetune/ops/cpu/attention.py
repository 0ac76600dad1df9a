"""Packed attention on the CPU kernels."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from finetune.ops.backend import BLOCK_SIZE
from finetune.ops.cpu.kernels import attention as kernels
from finetune.ops.cpu.kernels.simd import allocate_aligned
from finetune.ops.cpu.tensors import to_numpy
from finetune.ops.indexing import ceil_divide, compute_offsets, concatenate_ranges, round_up_to_power_of_two

_MASKED_SCORE = -1e9


class CpuAttentionMetadata(NamedTuple):
    """See `finetune.ops.cpu.kernels.attention`."""

    spans: np.ndarray
    blocks: np.ndarray


def build_cpu_metadata(
    query_counts: np.ndarray, key_counts: np.ndarray, block_ids: np.ndarray | None
) -> CpuAttentionMetadata:
    block_counts = ceil_divide(key_counts, BLOCK_SIZE)
    spans = np.array([compute_offsets(query_counts), query_counts, compute_offsets(block_counts), key_counts]).T.copy()
    if block_ids is not None:
        return CpuAttentionMetadata(spans, block_ids * BLOCK_SIZE)
    blocks = compute_offsets(key_counts).repeat(block_counts) + concatenate_ranges(0, block_counts) * BLOCK_SIZE
    return CpuAttentionMetadata(spans, blocks)


@lru_cache(maxsize=32)
@torch.inference_mode(False)  # training may reuse the cached tensor
def _build_window_bias(head_count: int, window_size: int, max_distance: int) -> Tensor:
    is_outside = torch.arange(-max_distance, max_distance + 1).abs() > window_size
    return torch.where(is_outside, _MASKED_SCORE, 0).repeat(head_count, 1)


def _run_forward(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, options: tuple) -> Tensor:
    output = allocate_aligned(query.shape)
    inputs = map(to_numpy, (query, key, value))
    kernels.run_forward(output, *inputs, *options, to_numpy(bias), torch.get_num_threads())
    return torch.from_numpy(output.reshape(len(output), -1))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, options: tuple) -> Tensor:
        ctx.save_for_backward(query, key, value, bias)
        ctx.options = options
        return _run_forward(query, key, value, bias, options)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, bias = ctx.saved_tensors
        needs_grad_bias = ctx.needs_input_grad[3]
        grad_query = torch.empty(query.shape)
        grad_key = torch.empty(len(key), *query.shape[1:])
        grad_value = torch.empty(grad_key.shape)
        grad_bias = torch.zeros(torch.get_num_threads(), len(bias), bias.shape[1] if needs_grad_bias else 0)
        gradients = tuple(map(to_numpy, (grad_query, grad_key, grad_value)))
        inputs = tuple(map(to_numpy, (grad_output.contiguous().view_as(query), query, key, value)))
        kernels.run_backward(gradients, inputs, *ctx.options, to_numpy(bias), to_numpy(grad_bias))
        if key.shape != grad_key.shape:  # sum over the query heads that share each KV head
            grad_key = grad_key.unflatten(1, (key.shape[1], -1)).sum(2)
            grad_value = grad_value.unflatten(1, (key.shape[1], -1)).sum(2)
        return grad_query, grad_key, grad_value, grad_bias.sum(0) if needs_grad_bias else None, None


def compute_cpu_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    metadata: CpuAttentionMetadata,
    scale: float,
    is_causal: bool,
    bias: Tensor | None,
    window_size: int | None,
) -> Tensor:
    """Implement `Backend.compute_attention`. The kernel applies a window as a bias."""
    head_count = query.shape[1]
    if window_size is not None and bias is not None:
        bias = bias + _build_window_bias(head_count, window_size, bias.shape[1] // 2)
    elif window_size is not None:
        # The kernel reads the bias of a whole query block, which may extend past the last query.
        max_distance = int(metadata.spans[:, kernels.KEY_COUNT].max()) + kernels.QUERY_BLOCK_SIZE
        bias = _build_window_bias(head_count, window_size, round_up_to_power_of_two(max_distance))
    elif bias is None:
        bias = torch.empty(head_count, 0)
    arguments = (query.float(), key.float(), value.float(), bias, (*metadata, scale, is_causal))
    return _Attention.apply(*arguments) if torch.is_grad_enabled() else _run_forward(*arguments)
