"""A float32 matrix product for other kernels to call on small operands that are in the cache."""

from typing import Any

from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from finetune.ops.cpu.kernels.jit import Array
from finetune.ops.cpu.kernels.simd import (
    CPU_FEATURES,
    F32X16,
    LANES,
    ArrayOperand,
    call_llvm,
    emit_broadcast,
    emit_load,
    emit_store,
    unpack_operands,
)


def _build_microkernel(row_count: int, vector_count: int, is_masked: bool = False) -> Any:
    """Return an intrinsic that computes a tile of `row_count` x `vector_count` output vectors in registers.

    Row indices are clamped to the last row. A masked tile is one vector wide, and may extend past the last column.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        output, a, b, row_start, column_start, accumulate = unpack_operands(context, builder, signature, args)
        intp = row_start.type
        height, width = output.shape
        lane_count = builder.sub(width, column_start) if is_masked else intp(LANES)
        last_row = builder.sub(height, intp(1))
        rows = [
            call_llvm(builder, "smin.i64", intp, builder.add(row_start, intp(offset)), last_row)
            for offset in range(row_count)
        ]

        def get_vector_pointer(array: ArrayOperand, row: Any, vector_index: int) -> Any:
            return builder.gep(array.get_pointer(row, column_start), [intp(vector_index * LANES)])

        accumulators = {
            (i, j): cgutils.alloca_once_value(builder, F32X16(None))
            for i in range(row_count)
            for j in range(vector_count)
        }
        with builder.if_then(accumulate):
            for (i, j), slot in accumulators.items():
                builder.store(emit_load(builder, get_vector_pointer(output, rows[i], j), lane_count), slot)
        with cgutils.for_range(builder, a.shape[1]) as loop:
            b_vectors = [
                emit_load(builder, get_vector_pointer(b, loop.index, j), lane_count) for j in range(vector_count)
            ]
            a_vectors = [emit_broadcast(builder, builder.load(a.get_pointer(row, loop.index))) for row in rows]
            for (i, j), slot in accumulators.items():
                operands = (a_vectors[i], b_vectors[j], builder.load(slot))
                builder.store(call_llvm(builder, f"fmuladd.v{LANES}f32", F32X16, *operands), slot)
        for (i, j), slot in accumulators.items():
            emit_store(builder, get_vector_pointer(output, rows[i], j), lane_count, builder.load(slot))

    @intrinsic
    def multiply_tile(_: Any, output: Any, a: Any, b: Any, row: Any, column: Any, accumulate: Any) -> Any:
        return types.void(output, a, b, types.intp, types.intp, types.boolean), emit_ir

    return multiply_tile


# The tile shapes are chosen to fill the registers. They do not affect the order of any sum.
_HAS_AVX512 = "avx512f" in CPU_FEATURES
_MAIN_TILE_ROWS = 4 if _HAS_AVX512 else 6
_MAIN_TILE_VECTORS = 4 if _HAS_AVX512 else 1
_EDGE_TILE_ROWS = 8 if _HAS_AVX512 else 4
_ROW_TILE_VECTORS = 4
_multiply_main_tile = _build_microkernel(_MAIN_TILE_ROWS, _MAIN_TILE_VECTORS)
_multiply_row_tile = _build_microkernel(1, _ROW_TILE_VECTORS)
_multiply_edge_tile = _build_microkernel(_EDGE_TILE_ROWS, 1)
_multiply_masked_tile = _build_microkernel(_EDGE_TILE_ROWS, 1, is_masked=True)


@njit("void(f4[:, :], f4[:, :], f4[:, :], b1)", cache=True, nogil=True)
def matmul(output: Array, a: Array, b: Array, accumulate: bool) -> None:
    """Compute output = a @ b, or output += a @ b if `accumulate`. The rows of `output` and `b` must be contiguous."""
    height, width = output.shape
    tile_width = _ROW_TILE_VECTORS * LANES if height == 1 else _MAIN_TILE_VECTORS * LANES
    edge_start = width - width % tile_width
    for column in range(0, edge_start, tile_width):
        for row in range(0, height, _MAIN_TILE_ROWS):
            if height == 1:
                _multiply_row_tile(output, a, b, row, column, accumulate)
            elif _MAIN_TILE_VECTORS == 1 and height - row <= _EDGE_TILE_ROWS:
                _multiply_edge_tile(output, a, b, row, column, accumulate)
            else:
                _multiply_main_tile(output, a, b, row, column, accumulate)
    for row in range(0, height, _EDGE_TILE_ROWS):
        for column in range(edge_start, width, LANES):
            if column + LANES <= width:
                _multiply_edge_tile(output, a, b, row, column, accumulate)
            else:
                _multiply_masked_tile(output, a, b, row, column, accumulate)
