"""The prologue and the epilogue of the backward int8 GEMM, which also compute the adapter's gradients."""

from typing import Annotated, NamedTuple

import numpy as np
from numba import prange

from finetune.ops.cpu.kernels.jit import (
    Array,
    FloatMatrix,
    FloatTensor,
    FloatVector,
    IndexVector,
    Int8Array,
    Int32Array,
    format_tuple_type,
    parallel,
    partition_range,
    serial,
)
from finetune.ops.cpu.kernels.linear import ACTIVATION_GRAD_SCALE, dequantize_rows
from finetune.ops.cpu.kernels.matmul import matmul
from finetune.ops.cpu.kernels.quantize import GRADIENT_CHUNK_SIZE, quantize_row_range
from finetune.ops.cpu.kernels.simd import LANES, allocate_scratch, load, store

_BLOCK_ROWS = 24


class BackwardArrays(NamedTuple):
    """The arguments of the backward pass. See `LayerParameters` and `BatchArrays` for those of the forward pass."""

    # Saved by the forward pass
    quantized_x: Int8Array
    row_scales: FloatVector
    side_inputs: FloatMatrix
    activation_grads: Int8Array
    # Parameters
    inverse_input_scales: FloatVector
    outlier_channels: IndexVector
    output_scales: FloatVector
    projection_offsets: IndexVector
    transposed_weight_scales: FloatVector
    transposed_lora_a: FloatMatrix  # [projections * rank, inputs]
    transposed_lora_b: FloatMatrix  # [outputs, rank]
    # Gradients
    grad_output: FloatMatrix
    grad_x: FloatMatrix  # shares memory with the accumulators, and has no rows if it is not required
    grad_lora_a: FloatTensor  # [workers, projections * rank, inputs], to be summed over the workers
    grad_lora_b: FloatTensor  # [workers, rank, outputs], to be summed over the workers
    # Written by the prologue and read by the epilogue
    grad_row_scales: FloatVector
    grad_lora_hidden: FloatMatrix  # the gradient of x @ lora_a


BackwardTuple = Annotated[tuple, format_tuple_type(BackwardArrays)]


@serial
def run_rows_prologue(
    quantized_grad: Array, array_tuple: BackwardTuple, worker: int, row_start: int, row_stop: int, accumulate: bool
) -> None:
    """Backpropagate through the activation and `lora_b`, and quantize the gradient of the GEMM's output.

    If `accumulate` is set, this adds to grad_lora_b[worker] instead of overwriting it.
    """
    arrays = BackwardArrays(*array_tuple)
    grad_output = arrays.grad_output
    activation_grads = arrays.activation_grads
    offsets = arrays.projection_offsets
    lora_hidden = arrays.side_inputs[:, len(arrays.outlier_channels) :]
    rank = arrays.transposed_lora_b.shape[1]
    grad_lora_b = arrays.grad_lora_b[worker]
    has_activation = len(activation_grads) > 0
    scratch = allocate_scratch((_BLOCK_ROWS if has_activation else 0, grad_output.shape[1]))
    for start in range(row_start, row_stop, _BLOCK_ROWS):
        stop = min(start + _BLOCK_ROWS, row_stop)
        grad = scratch[: stop - start] if has_activation else grad_output[start:stop]
        if has_activation:
            for row in range(start, stop):
                for column in range(0, grad_output.shape[1], LANES):
                    derivative = load(activation_grads, (row, column)) * (1 / ACTIVATION_GRAD_SCALE)
                    store(grad, (row - start, column), load(grad_output, (row, column)) * derivative)
        integers = quantized_grad[start:stop]
        scales = arrays.grad_row_scales[start:stop]
        quantize_row_range(grad, arrays.output_scales, integers, scales, 0, stop - start, True, GRADIENT_CHUNK_SIZE)
        has_partial_sum = accumulate or start > row_start
        for projection in range(len(offsets) - 1):
            ranks = slice(projection * rank, (projection + 1) * rank)
            columns = slice(offsets[projection], offsets[projection + 1])
            matmul(
                arrays.grad_lora_hidden[start:stop, ranks], grad[:, columns], arrays.transposed_lora_b[columns], False
            )
            matmul(grad_lora_b[:, columns], lora_hidden[start:stop, ranks].T, grad[:, columns], has_partial_sum)


@serial
def run_rows_epilogue(
    accumulators: Array, array_tuple: BackwardTuple, worker: int, row_start: int, row_stop: int, accumulate: bool
) -> None:
    """Compute the gradients of `lora_a` and of x. The former uses x as dequantized from the saved integers.

    If `accumulate` is set, this adds to grad_lora_a[worker] instead of overwriting it.
    """
    arrays = BackwardArrays(*array_tuple)
    outlier_channels = arrays.outlier_channels
    side_inputs = arrays.side_inputs
    scratch = allocate_scratch((_BLOCK_ROWS, len(arrays.inverse_input_scales)))
    for start in range(row_start, row_stop, _BLOCK_ROWS):
        stop = min(start + _BLOCK_ROWS, row_stop)
        x = scratch[: stop - start]
        dequantize_rows(x, arrays.quantized_x[start:], arrays.row_scales[start:], arrays.inverse_input_scales)
        for row in range(start, stop):
            for index in range(len(outlier_channels)):
                x[row - start, outlier_channels[index]] = side_inputs[row, index]
        grad_lora_hidden = arrays.grad_lora_hidden[start:stop]
        matmul(arrays.grad_lora_a[worker], grad_lora_hidden.T, x, accumulate or start > row_start)
        if len(arrays.grad_x):
            grad_x = arrays.grad_x[start:stop]
            dequantize_rows(
                grad_x, accumulators[start:], arrays.grad_row_scales[start:], arrays.transposed_weight_scales
            )
            matmul(grad_x, grad_lora_hidden, arrays.transposed_lora_a, True)


@parallel
def run_prologue(quantized_grad: Int8Array, arrays: BackwardTuple, worker_count: int) -> None:
    """Run `run_rows_prologue` on all rows."""
    for worker in prange(worker_count):
        start, stop = partition_range(len(quantized_grad), worker, worker_count)
        run_rows_prologue(quantized_grad, arrays, np.int64(worker), start, stop, False)


@parallel
def run_epilogue(accumulators: Int32Array, arrays: BackwardTuple, row_count: int, worker_count: int) -> None:
    """Run `run_rows_epilogue` on all rows."""
    for worker in prange(worker_count):
        start, stop = partition_range(row_count, worker, worker_count)
        run_rows_epilogue(accumulators, arrays, np.int64(worker), start, stop, False)
