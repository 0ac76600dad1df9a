"""The microkernels of the int8 GEMM for AVX-512 VNNI, where one `vpdpbusd` computes one step of a panel.

Weights are stored with a zero point of 128, so each accumulator starts at the compensation -128 * sum(inputs).
"""

from itertools import chain
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from finetune.ops.cpu.kernels.jit import Array, serial
from finetune.ops.cpu.kernels.simd import (
    I32X16,
    INT32,
    LANES,
    STRIP_WIDTH,
    ArrayOperand,
    call_llvm,
    emit_broadcast,
    emit_prefetch,
    emit_store,
    unpack_operands,
)

TILE_ROWS = 6  # 24 of the 32 registers hold accumulators
_PANELS_PER_STRIP = STRIP_WIDTH // LANES


def _build_microkernel(row_count: int) -> Any:
    """Return an intrinsic that computes the `row_count` x 64 tile of x @ strip at output[row, column].

    Panel indices are clamped to the last panel of the strip.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        output, x, compensations, strip, row_start, column_start = unpack_operands(context, builder, signature, args)
        intp = row_start.type

        def get_typed_pointer(array: ArrayOperand, index: Any, element_type: Any) -> Any:
            return builder.bitcast(array.get_pointer(index), element_type.as_pointer())

        def broadcast_word(pointer: Any) -> Any:
            return emit_broadcast(builder, builder.load(pointer, align=1))

        panel_count, chunk_count, step_count, _ = strip.shape
        rows = [builder.add(row_start, intp(offset)) for offset in range(row_count)]
        last_panel = builder.sub(panel_count, intp(1))
        panels = [
            get_typed_pointer(strip, call_llvm(builder, "smin.i64", intp, intp(index), last_panel), I32X16)
            for index in range(_PANELS_PER_STRIP)
        ]
        # Each tile prefetches one panel of the next strip, which hides the memory latency.
        prefetch_offset = builder.urem(builder.udiv(row_start, intp(TILE_ROWS)), intp(_PANELS_PER_STRIP))
        prefetched_panel = get_typed_pointer(strip, builder.add(panel_count, prefetch_offset), I32X16)
        accumulators = [
            [cgutils.alloca_once_value(builder, broadcast_word(compensations.get_pointer(row))) for _ in panels]
            for row in rows
        ]
        columns = [builder.add(column_start, intp(index * LANES)) for index in range(_PANELS_PER_STRIP)]
        output_pointers = [[output.get_pointer(row, column) for column in columns] for row in rows]
        for pointer in chain(*output_pointers):
            emit_prefetch(builder, pointer)
        with cgutils.for_range(builder, builder.mul(chunk_count, step_count)) as loop:
            emit_prefetch(builder, builder.gep(prefetched_panel, [loop.index]))
            weights = [builder.load(builder.gep(panel, [loop.index]), align=1) for panel in panels]
            for row, slots in zip(rows, accumulators, strict=True):
                inputs = broadcast_word(builder.gep(get_typed_pointer(x, row, INT32), [loop.index]))
                for weight, slot in zip(weights, slots, strict=True):
                    sums = call_llvm(builder, "x86.avx512.vpdpbusd.512", I32X16, builder.load(slot), weight, inputs)
                    builder.store(sums, slot)
        for pointers, slots in zip(output_pointers, accumulators, strict=True):
            for pointer, column, slot in zip(pointers, columns, slots, strict=True):
                emit_store(builder, pointer, builder.sub(output.shape[1], column), builder.load(slot))

    @intrinsic
    def multiply_tile(_: Any, output: Any, x: Any, compensations: Any, strip: Any, row: Any, column: Any) -> Any:
        return types.void(output, x, compensations, strip, types.intp, types.intp), emit_ir

    return multiply_tile


_multiply_1_row = _build_microkernel(1)
_multiply_2_rows = _build_microkernel(2)
_multiply_4_rows = _build_microkernel(4)
_multiply_full_tile = _build_microkernel(TILE_ROWS)


@serial
def pack_inputs(x: Array, step_count: int) -> tuple[Array, Array]:
    """Return `x` unchanged, and the compensation of each row. Only the AVX2 version needs `step_count`."""
    compensations = np.empty(len(x), np.int32)
    for row in range(len(x)):
        row_sum = np.int32(0)
        for column in range(x.shape[1]):
            row_sum = np.int32(row_sum + x[row, column])
        compensations[row] = -128 * row_sum
    return x, compensations


@serial
def multiply_strip(output: Array, packed_x: tuple[Array, Array], panels: Array, column_start: int) -> None:
    """Multiply the result of `pack_inputs` by a strip's `panels`, into the columns of `output` from `column_start`."""
    x, compensations = packed_x
    row = 0
    while len(output) - row >= TILE_ROWS:
        _multiply_full_tile(output, x, compensations, panels, row, column_start)
        row += TILE_ROWS
    if len(output) - row >= 4:
        _multiply_4_rows(output, x, compensations, panels, row, column_start)
        row += 4
    if len(output) - row >= 2:
        _multiply_2_rows(output, x, compensations, panels, row, column_start)
        row += 2
    if len(output) > row:
        _multiply_1_row(output, x, compensations, panels, row, column_start)
