"""RMS norm on the CPU kernels."""

from typing import Any

import torch
from torch import Tensor

from finetune.ops.cpu.kernels import norm as kernels
from finetune.ops.cpu.kernels.simd import allocate_aligned
from finetune.ops.cpu.tensors import to_numpy


def _run_forward(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    output = allocate_aligned(x.shape)
    kernels.run_forward(output, to_numpy(x), to_numpy(weight), epsilon)
    return torch.from_numpy(output)


class _RmsNorm(torch.autograd.Function):
    """Has no gradient for the weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        return _run_forward(x, weight, epsilon)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        grad_x = torch.empty(grad_output.shape)
        arrays = map(to_numpy, (grad_x, grad_output.contiguous(), *ctx.saved_tensors))
        kernels.run_backward(*arrays, ctx.epsilon)
        return grad_x, None, None


def compute_cpu_rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if not torch.is_grad_enabled():
        return _run_forward(x, weight, epsilon)
    if weight.requires_grad:
        return _RmsNorm.apply(x, torch.ones(weight.shape), epsilon) * weight
    return _RmsNorm.apply(x, weight, epsilon)
