"""The microkernels of the int8 GEMM for AVX2.

`vpmaddubsw` multiplies unsigned by signed bytes and adds adjacent products into int16, with saturation. The bounds in
`quantize` prevent saturation, and allow a whole chunk to be accumulated in int16 before it is widened to int32.
Weights are stored with a zero point of 128, so each int16 accumulator starts at the compensation -128 * sum(inputs).
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from finetune.ops.cpu.kernels.jit import Array, serial
from finetune.ops.cpu.kernels.quantize import CHUNK_SIZE, GRADIENT_CHUNK_SIZE
from finetune.ops.cpu.kernels.simd import I32X16, INT32, LANES, call_llvm, emit_store, unpack_operands

TILE_ROWS = 6  # 12 of the 16 registers hold accumulators
_I8X32 = ir.VectorType(ir.IntType(8), 32)
_I16X16 = ir.VectorType(ir.IntType(16), 16)
_I32X8 = ir.VectorType(INT32, 8)


def _build_microkernel(row_count: int) -> Any:
    """Return an intrinsic that computes the `row_count` x 16 tile of x @ panel at output[row, column]."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        output, packed_x, panel, row_start, column_start = unpack_operands(context, builder, signature, args)
        intp = row_start.type

        def broadcast_word(words: Any, index: int, vector_type: Any) -> Any:
            word = builder.load(builder.gep(words, [intp(index)]))
            vector = builder.insert_element(_I32X8(ir.Undefined), word, INT32(0))
            return builder.bitcast(builder.shuffle_vector(vector, vector, _I32X8(None)), vector_type)

        def pin_to_register(vector: Any) -> Any:
            """Prevent LLVM from reassociating the sums, which would spill registers."""
            return builder.asm(ir.FunctionType(_I16X16, [_I16X16]), "", "=x,0", [vector], True)

        def accumulate_chunk(chunk: Any, step_count: int) -> None:
            words = packed_x.get_pointer(chunk, row_start)
            row_stride = step_count + 1
            vectors = builder.bitcast(panel.get_pointer(chunk), _I8X32.as_pointer())
            compensations = [broadcast_word(words, row * row_stride + step_count, _I16X16) for row in range(row_count)]
            partial_sums = {(row, half): compensations[row] for row, half in tile_indices}
            for step in range(step_count):
                weights = [builder.load(builder.gep(vectors, [intp(2 * step + half)]), align=1) for half in range(2)]
                for row in range(row_count):
                    inputs = broadcast_word(words, row * row_stride + step, _I8X32)
                    for half in range(2):
                        products = call_llvm(builder, "x86.avx2.pmadd.ub.sw", _I16X16, weights[half], inputs)
                        partial_sums[row, half] = pin_to_register(builder.add(partial_sums[row, half], products))
            for index, slot in accumulators.items():
                widened = call_llvm(builder, "x86.avx2.pmadd.wd", _I32X8, partial_sums[index], _I16X16([1] * 16))
                builder.store(builder.add(builder.load(slot), widened), slot)
            # This barrier keeps the int32 accumulators in aligned memory. LLVM would spill them across cache lines.
            builder.asm(ir.FunctionType(ir.VoidType(), [stack.type]), "", "r,~{memory}", [stack], True)

        tile_indices = [(row, half) for row in range(row_count) for half in range(2)]
        stack = cgutils.alloca_once(builder, _I32X8, len(tile_indices))
        accumulators = {index: builder.gep(stack, [intp(offset)]) for offset, index in enumerate(tile_indices)}
        for slot in accumulators.values():
            builder.store(_I32X8(None), slot)
        chunk_count, step_count, _ = panel.shape
        for unrolled_step_count in (CHUNK_SIZE // 4, GRADIENT_CHUNK_SIZE // 4):
            with (
                builder.if_then(builder.icmp_signed("==", step_count, intp(unrolled_step_count))),
                cgutils.for_range(builder, chunk_count) as loop,
            ):
                accumulate_chunk(loop.index, unrolled_step_count)
        column_count = builder.sub(output.shape[1], column_start)
        for row in range(row_count):
            halves = [builder.load(accumulators[row, half]) for half in range(2)]
            sums = builder.shuffle_vector(*halves, I32X16([*range(LANES)]))
            emit_store(builder, output.get_pointer(builder.add(row_start, intp(row)), column_start), column_count, sums)

    return intrinsic(
        lambda _, output, x, panel, row, column: (types.void(output, x, panel, types.intp, types.intp), emit_ir)
    )


_multiply_1_row = _build_microkernel(1)
_multiply_2_rows = _build_microkernel(2)
_multiply_4_rows = _build_microkernel(4)
_multiply_full_tile = _build_microkernel(TILE_ROWS)


@serial
def _multiply_panel(output: Array, packed_x: Array, panel: Array, column_start: int) -> None:
    row = 0
    while len(output) - row >= TILE_ROWS:
        _multiply_full_tile(output, packed_x, panel, row, column_start)
        row += TILE_ROWS
    if len(output) - row >= 4:
        _multiply_4_rows(output, packed_x, panel, row, column_start)
        row += 4
    if len(output) - row >= 2:
        _multiply_2_rows(output, packed_x, panel, row, column_start)
        row += 2
    if len(output) > row:
        _multiply_1_row(output, packed_x, panel, row, column_start)


@intrinsic
def _pack_chunk(_: Any, packed_x: Any, x: Any, row: Any, chunk: Any) -> Any:
    """Copy one chunk of x[row] to packed_x[chunk, row], and append its compensations."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        packed_x, x, row, chunk = unpack_operands(context, builder, signature, args)
        intp = row.type
        step_count = builder.sub(packed_x.shape[2], intp(1))
        slot = cgutils.alloca_once_value(builder, _I16X16(None))
        source = x.get_pointer(row, builder.mul(chunk, builder.mul(step_count, intp(4))))
        destination = packed_x.get_pointer(chunk, row)
        with cgutils.for_range(builder, builder.lshr(step_count, intp(3))) as loop:
            inputs = builder.load(builder.gep(builder.bitcast(source, _I8X32.as_pointer()), [loop.index]), align=1)
            builder.store(inputs, builder.gep(builder.bitcast(destination, _I8X32.as_pointer()), [loop.index]), align=1)
            # The first operand is unsigned, so -128 is read as the zero point 128.
            products = call_llvm(builder, "x86.avx2.pmadd.ub.sw", _I16X16, _I8X32([-128] * 32), inputs)
            builder.store(builder.add(builder.load(slot), products), slot)
        sums = builder.load(slot)
        for distance in (8, 4, 2):
            permutation = I32X16([lane ^ distance for lane in range(LANES)])
            sums = builder.add(sums, builder.shuffle_vector(sums, sums, permutation))
        compensations = builder.extract_element(builder.bitcast(builder.neg(sums), _I32X8), INT32(0))
        builder.store(compensations, builder.gep(destination, [step_count]))

    return types.void(packed_x, x, types.intp, types.intp), emit_ir


@serial
def pack_inputs(x: Array, step_count: int) -> Array:
    """Return int32 [chunks, rows, step_count + 1]: 4 inputs for each step, followed by 2 int16 compensations."""
    packed_x = np.empty((x.shape[1] // (4 * step_count), len(x), step_count + 1), np.int32)
    for row_start in range(0, len(x), TILE_ROWS):
        for chunk in range(len(packed_x)):
            for row in range(row_start, min(row_start + TILE_ROWS, len(x))):
                _pack_chunk(packed_x, x, row, chunk)
    return packed_x


@serial
def multiply_strip(output: Array, packed_x: Array, panels: Array, column_start: int) -> None:
    """Multiply the result of `pack_inputs` by a strip's `panels`, into the columns of `output` from `column_start`."""
    for panel in range(len(panels)):
        _multiply_panel(output, packed_x, panels[panel], column_start + panel * LANES)
