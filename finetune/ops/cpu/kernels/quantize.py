"""Symmetric per-row int8 quantization, within bounds that make the integer GEMM exact on every CPU.

Each chunk of a row has two groups: the indices 0 and 1 mod 4, and the indices 2 and 3 mod 4. The Euclidean norm of a
group is at most 181, so the dot product of two groups fits in int16. In the GEMM's left operand, the sum of the pair
at indices 2i and 2i + 1 is also within [-128, 128]. Gradients use longer chunks, which makes their GEMM faster and
their quantization step about 20% larger.
"""

import numpy as np
from numba import prange

from finetune.ops.cpu.kernels.jit import Array, FloatMatrix, FloatVector, Int8Array, parallel, serial
from finetune.ops.cpu.kernels.simd import (
    LANES,
    STRIP_WIDTH,
    absolute,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
    sum_groups,
    sum_pairs,
    transpose_tile,
)

CHUNK_SIZE = 2 * LANES
GRADIENT_CHUNK_SIZE = 4 * LANES


@serial
def quantize_row_range(
    x: Array,
    channel_scales: Array,
    output: Array,
    row_scales: Array,
    start: int,
    stop: int,
    limit_pair_sums: bool,
    chunk_size: int,
) -> None:
    """Fill the rows from `start` to `stop`, so that output * row_scales approximates x * channel_scales.

    `output` may be wider than `x`, up to a multiple of `chunk_size`. The additional columns are set to 0.
    """
    max_norm = 180.9 - np.sqrt(chunk_size / 2) / 2  # rounding adds at most 0.5 to each element of a group
    for row in range(start, stop):
        max_magnitudes = splat(1e-30)
        max_squared_norms = splat(0)
        nan_flags = splat(0)  # becomes NaN if an input is not finite, which the conversion to int8 would hide
        for chunk_start in range(0, x.shape[1], chunk_size):
            square_sums = splat(0)
            for column in range(chunk_start, chunk_start + chunk_size, 2 * LANES):
                a = load(x, (row, column)) * load(channel_scales, column)
                b = load(x, (row, column + LANES)) * load(channel_scales, column + LANES)
                max_magnitudes = maximum(max_magnitudes, maximum(absolute(a), absolute(b)))
                nan_flags = nan_flags + (a + b) * 0
                if limit_pair_sums:
                    max_magnitudes = maximum(max_magnitudes, maximum(absolute(sum_pairs(a)), absolute(sum_pairs(b))))
                square_sums = square_sums + (a * a + b * b)
            max_squared_norms = maximum(max_squared_norms, sum_groups(square_sums))
        scale = max(reduce_max(max_magnitudes) / 127, np.sqrt(reduce_max(max_squared_norms)) / max_norm)
        row_scales[row] = scale + reduce_sum(nan_flags)
        inverse_scale = splat(1 / row_scales[row])
        for column in range(0, output.shape[1], LANES):
            store(output, (row, column), load(x, (row, column)) * load(channel_scales, column) * inverse_scale)


@parallel
def quantize_rows(
    x: FloatMatrix,
    channel_scales: FloatVector,
    output: Int8Array,
    row_scales: FloatVector,
    limit_pair_sums: bool,
    chunk_size: int,
) -> None:
    """Run `quantize_row_range` on all rows of `x`."""
    for index in prange(len(x)):
        row = np.int64(index)
        quantize_row_range(x, channel_scales, output, row_scales, row, row + 1, limit_pair_sums, chunk_size)


@serial
def _quantize_strip(
    x: Array,
    channel_scales: Array,
    output: Array,
    row_scales: Array,
    start: int,
    limit_pair_sums: bool,
    chunk_size: int,
) -> None:
    """Transpose and quantize the strip of columns of `x` from `start`."""
    width = min(STRIP_WIDTH, x.shape[1] - start)
    transposed = np.empty((STRIP_WIDTH, len(x)), np.float32)
    for tile_row in range(0, len(x), LANES):
        for tile_column in range(0, width, LANES):
            if tile_row + LANES <= len(x) and tile_column + LANES <= width:
                transpose_tile(transposed, (tile_column, tile_row), x, (tile_row, start + tile_column))
                continue
            for row in range(tile_row, min(tile_row + LANES, len(x))):
                for column in range(tile_column, min(tile_column + LANES, width)):
                    transposed[column, row] = x[row, start + column]
    quantize_row_range(
        transposed, channel_scales, output[start:], row_scales[start:], 0, width, limit_pair_sums, chunk_size
    )


@parallel
def quantize_columns(
    x: FloatMatrix,
    channel_scales: FloatVector,
    output: Int8Array,
    row_scales: FloatVector,
    limit_pair_sums: bool,
    chunk_size: int,
) -> None:
    """Compute the same result as `quantize_rows` does for x.T."""
    for strip in prange(-(-x.shape[1] // STRIP_WIDTH)):
        _quantize_strip(
            x, channel_scales, output, row_scales, np.int64(strip) * STRIP_WIDTH, limit_pair_sums, chunk_size
        )
