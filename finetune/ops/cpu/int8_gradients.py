"""The linear operation on a trainable weight: an fp32 GEMM in the forward pass, and two int8 GEMMs in the backward.

The loss is computed, and the model is saved, in fp32. The quantization noise in a gradient is far smaller than its
mini-batch noise.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from finetune.ops.cpu.int8_matrix import multiply_quantized
from finetune.ops.cpu.tensors import to_numpy


def _multiply_transposed(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b.T, computed in int8."""
    return torch.from_numpy(multiply_quantized(to_numpy(a), to_numpy(b)))


class _Int8Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        # The gradient gets the weight's memory layout, which saves the optimizer a copy.
        if weight.is_contiguous():
            grad_weight = _multiply_transposed(grad_output.T, x.T)
        else:
            grad_weight = _multiply_transposed(x.T, grad_output.T).T
        grad_bias = grad_output.sum(0) if ctx.needs_input_grad[2] else None
        return _multiply_transposed(grad_output, weight.T), grad_weight, grad_bias


apply_linear = _Int8Gradients.apply
