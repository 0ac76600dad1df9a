"""RMS norm with a frozen weight. PyTorch's CPU implementation makes about a dozen passes over the rows."""

import numpy as np
from numba import prange

from finetune.ops.cpu.kernels.jit import Array, FloatMatrix, FloatVector, parallel, serial
from finetune.ops.cpu.kernels.simd import LANES, load, reduce_sum, splat, store


@serial
def _compute_inverse_rms(x: Array, row: int, epsilon: float) -> float:
    square_sums = splat(0)
    for column in range(0, x.shape[1], LANES):
        square_sums = square_sums + load(x, (row, column)) * load(x, (row, column))
    return 1 / np.sqrt(reduce_sum(square_sums) / x.shape[1] + epsilon)


@serial
def _normalize_row(output: Array, x: Array, weight: Array, epsilon: float, row: int) -> None:
    inverse_rms = splat(_compute_inverse_rms(x, row, epsilon))
    for column in range(0, x.shape[1], LANES):
        store(output, (row, column), load(x, (row, column)) * inverse_rms * load(weight, column))


@serial
def _compute_row_gradient(grad_x: Array, grad_output: Array, x: Array, weight: Array, epsilon: float, row: int) -> None:
    inverse_rms = _compute_inverse_rms(x, row, epsilon)
    dot_products = splat(0)
    for column in range(0, x.shape[1], LANES):
        dot_products = dot_products + load(grad_output, (row, column)) * load(weight, column) * load(x, (row, column))
    projection = splat(reduce_sum(dot_products) * inverse_rms * inverse_rms / x.shape[1])
    for column in range(0, x.shape[1], LANES):
        weighted_grad = load(grad_output, (row, column)) * load(weight, column)
        store(grad_x, (row, column), (weighted_grad - load(x, (row, column)) * projection) * inverse_rms)


@parallel
def run_forward(output: FloatMatrix, x: FloatMatrix, weight: FloatVector, epsilon: float) -> None:
    """Compute output = x / sqrt(mean(x^2) + epsilon) * weight for each row."""
    for row in prange(len(x)):
        _normalize_row(output, x, weight, epsilon, np.int64(row))


@parallel
def run_backward(
    grad_x: FloatMatrix, grad_output: FloatMatrix, x: FloatMatrix, weight: FloatVector, epsilon: float
) -> None:
    """Fill `grad_x` from `grad_output`."""
    for row in prange(len(x)):
        _compute_row_gradient(grad_x, grad_output, x, weight, epsilon, np.int64(row))
