"""An int8 matrix, stored in the layout of this CPU's fastest GEMM. All implementations give identical results."""

from functools import cache, partial

import numpy as np
import torch

from finetune.ops.cpu import microbenchmark
from finetune.ops.cpu.kernels import linear, linear_backward
from finetune.ops.cpu.kernels.jit import Array
from finetune.ops.cpu.kernels.linear import BatchTuple, LayerTuple
from finetune.ops.cpu.kernels.linear_backward import BackwardTuple
from finetune.ops.cpu.kernels.quantize import CHUNK_SIZE, GRADIENT_CHUNK_SIZE, quantize_columns, quantize_rows
from finetune.ops.cpu.kernels.simd import CPU_FEATURES, allocate_aligned

if "avx2" in CPU_FEATURES:
    from finetune.ops.cpu.kernels import gemm


class Int8Matrix:
    """Uses `torch._int_mm`, for CPUs on which that is much faster than `kernels.gemm`, or which lack AVX2."""

    fusion_speedup = 1.0  # the gain from a fused prologue and epilogue, which timing the GEMM alone does not show

    def __init__(self, integers: Array, chunk_size: int) -> None:
        self.output_count, self._input_count = integers.shape
        # The AVX2 kernel needs whole chunks, and with VNNI `torch._int_mm` returns wrong results for a depth of 1.
        padding = -self._input_count % chunk_size
        self.depth = self._input_count + padding
        self._store_integers(np.pad(integers, ((0, 0), (0, padding))) if padding else integers, chunk_size)

    def _store_integers(self, integers: Array, chunk_size: int) -> None:
        self._integers = torch.from_numpy(integers).T

    def multiply(self, x: Array) -> Array:
        """Return x @ matrix.T in int32, for an int8 `x` of shape [rows, depth]."""
        return torch._int_mm(torch.from_numpy(x), self._integers).numpy()

    def run_forward(self, x: Array, quantized_x: Array, layer: LayerTuple, batch: BatchTuple, blocks: Array) -> Array:
        """Return the output of the linear operation. See `kernels.linear` for the arguments."""
        linear.run_prologue(x, quantized_x, layer, batch, blocks)
        accumulators = self.multiply(quantized_x)
        output = accumulators.view(np.float32)
        linear.run_epilogue(output, accumulators, layer, batch, blocks)
        return output

    def run_backward(
        self, accumulators: Array, quantized_grad: Array, arrays: BackwardTuple, worker_count: int
    ) -> None:
        """Fill the gradients of the layer whose transposed weight this is. See `kernels.linear_backward`."""
        linear_backward.run_prologue(quantized_grad, arrays, worker_count)
        if len(accumulators):
            torch._int_mm(torch.from_numpy(quantized_grad), self._integers, out=torch.from_numpy(accumulators))
        linear_backward.run_epilogue(accumulators, arrays, len(quantized_grad), worker_count)

    def get_integers(self) -> Array:
        """Return the [outputs, inputs] matrix, without padding."""
        return self._integers.numpy().T[:, : self._input_count]


class PackedInt8Matrix(Int8Matrix):
    """Uses `kernels.gemm`."""

    fusion_speedup = 1.5

    def _store_integers(self, integers: Array, chunk_size: int) -> None:
        self._panels = gemm.pack_weight(integers, chunk_size)

    def multiply(self, x: Array) -> Array:
        output = allocate_aligned((len(x), self.output_count), np.int32)
        thread_count = torch.get_num_threads()
        if thread_count > 1:
            gemm.run_gemm(output, x, self._panels, thread_count)
        else:  # bypass the thread pool, so that the microbenchmark does not time its barrier
            gemm.multiply_partition(output, x, self._panels, 0, 1)
        return output

    def run_forward(self, x: Array, quantized_x: Array, layer: LayerTuple, batch: BatchTuple, blocks: Array) -> Array:
        output = allocate_aligned((len(x), self.output_count))
        strip_counters = np.zeros(len(blocks), np.int64)
        thread_count = torch.get_num_threads()
        gemm.run_forward(output, x, quantized_x, self._panels, layer, batch, blocks, strip_counters, thread_count)
        return output

    def run_backward(
        self, accumulators: Array, quantized_grad: Array, arrays: BackwardTuple, worker_count: int
    ) -> None:
        gemm.run_backward(accumulators, quantized_grad, self._panels, arrays, worker_count)

    def get_integers(self) -> Array:
        return gemm.unpack_weight(self._panels)[: self.output_count, : self._input_count]


MATRIX_CLASSES = [Int8Matrix, PackedInt8Matrix] if "avx2" in CPU_FEATURES else [Int8Matrix]


def _quantize_operand(
    x: Array, channel_scales: Array, depth: int, chunk_size: int, *, is_left: bool
) -> tuple[Array, Array]:
    """Return the int8 rows of a GEMM operand, zero-padded to `depth` columns, and the scale of each row."""
    integers = np.empty((len(x), depth), np.int8)
    row_scales = np.empty(len(x), np.float32)
    if x.flags.c_contiguous:
        quantize_rows(x, channel_scales, integers, row_scales, is_left, chunk_size)
    else:
        quantize_columns(np.ascontiguousarray(x.T), channel_scales, integers, row_scales, is_left, chunk_size)
    return integers, row_scales


def quantize_matrix(
    weight: Array, channel_scales: Array, chunk_size: int = CHUNK_SIZE, matrix_class: type[Int8Matrix] | None = None
) -> tuple[Int8Matrix, Array]:
    """Return a matrix and its row scales, whose product approximates weight * channel_scales."""
    integers, row_scales = _quantize_operand(weight, channel_scales, weight.shape[1], chunk_size, is_left=False)
    return (matrix_class or select_matrix_class()[0])(integers, chunk_size), row_scales


def multiply_quantized(a: Array, b: Array) -> Array:
    """Return a @ b.T, with each row of both quantized to int8. Either may be the transpose of a contiguous array."""
    unit_scales = np.ones(a.shape[1], np.float32)
    depth = a.shape[1] + -a.shape[1] % GRADIENT_CHUNK_SIZE
    quantized_a, a_scales = _quantize_operand(a, unit_scales, depth, GRADIENT_CHUNK_SIZE, is_left=True)
    quantized_b, b_scales = _quantize_operand(b, unit_scales, depth, GRADIENT_CHUNK_SIZE, is_left=False)
    matrix_class, _ = select_matrix_class()
    accumulators = matrix_class(quantized_b, GRADIENT_CHUNK_SIZE).multiply(quantized_a)
    output = accumulators.view(np.float32)
    linear.dequantize_matrix(output, accumulators, a_scales, b_scales)
    return output


@cache
def select_matrix_class() -> tuple[type[Int8Matrix], float]:
    """Return the fastest implementation and its speedup over fp32, which is 0 if none is exact on this CPU."""
    x, weight = (operand.numpy() for operand in microbenchmark.build_operands())
    depth = x.shape[1]
    unit_scales = np.ones(depth, np.float32)
    quantized_x, _ = _quantize_operand(x, unit_scales, depth, CHUNK_SIZE, is_left=True)
    quantized_weight, _ = _quantize_operand(weight, unit_scales, depth, CHUNK_SIZE, is_left=False)
    expected = (torch.from_numpy(quantized_x).double() @ torch.from_numpy(quantized_weight).double().T).numpy()
    speedups = {}
    for matrix_class in MATRIX_CLASSES:
        run_gemm = partial(matrix_class(quantized_weight, CHUNK_SIZE).multiply, quantized_x)
        is_exact = np.array_equal(run_gemm(), expected)
        speedups[matrix_class] = microbenchmark.measure_speedup(run_gemm) if is_exact else 0.0
    fastest_class = max(speedups, key=lambda matrix_class: speedups[matrix_class] * matrix_class.fusion_speedup)
    return fastest_class, speedups[fastest_class]
