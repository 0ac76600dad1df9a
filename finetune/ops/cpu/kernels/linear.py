"""The prologue and the epilogue of the int8 GEMM: quantization, dequantization, LoRA and the activation.

The unit of work is a block of consecutive rows that share an adapter. See `finetune.ops.cpu.lora` for the adapters'
layout, and `finetune.ops.cpu.int8_linear` for the quantization scheme.
"""

from typing import Annotated, Any, NamedTuple

from numba import carray, prange, types
from numba.extending import intrinsic

from finetune.ops.cpu.kernels.jit import (
    Array,
    FloatMatrix,
    FloatVector,
    IndexMatrix,
    IndexVector,
    Int8Array,
    Int32Array,
    format_tuple_type,
    inlined,
    parallel,
    serial,
)
from finetune.ops.cpu.kernels.matmul import matmul
from finetune.ops.cpu.kernels.quantize import CHUNK_SIZE, quantize_row_range
from finetune.ops.cpu.kernels.simd import (
    LANES,
    STRIP_WIDTH,
    exp,
    fma,
    greater,
    load,
    load_splat,
    prefetch,
    splat,
    store,
)

NO_ACTIVATION, RELU, GELU = range(3)
ROW_START, ROW_STOP, SEGMENT = range(3)  # the columns of `blocks`
LORA_A_ADDRESS, LORA_B_ADDRESS, LORA_RANK = range(3)  # the columns of `lora_table`
ACTIVATION_GRAD_SCALE = 100  # an activation's derivative is in [-0.13, 1.13], and is stored in int8
_TILE_ROWS = 6  # the tile functions below are unrolled for this number of rows


class LayerParameters(NamedTuple):
    """The arguments that are constant for a layer."""

    input_scales: FloatVector  # 0 for outlier channels
    output_scales: FloatVector
    bias: FloatVector  # empty if the layer has none
    outlier_channels: IndexVector
    outlier_weight: FloatMatrix  # [outliers, outputs]
    projection_offsets: IndexVector  # the first output of each fused projection, followed by the output count
    activation: int


class BatchArrays(NamedTuple):
    """The arguments that change with each batch."""

    row_scales: FloatVector  # written by the prologue
    side_inputs: FloatMatrix  # written by the prologue: each row's outlier channels, followed by x @ lora_a
    residual: FloatMatrix  # has no rows if there is no residual
    activation_grads: Int8Array  # written by the epilogue, unless it has no rows
    lora_table: IndexMatrix  # one row for each segment


LayerTuple = Annotated[tuple, format_tuple_type(LayerParameters)]
BatchTuple = Annotated[tuple, format_tuple_type(BatchArrays)]


@intrinsic
def _to_float_pointer(_: Any, address: Any) -> Any:
    pointer_type = types.CPointer(types.float32)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(pointer_type))

    return pointer_type(address), emit_ir


@serial
def dequantize_rows(output: Array, integers: Array, row_scales: Array, column_scales: Array) -> None:
    """Set output[i, j] = integers[i, j] * row_scales[i] * column_scales[j]."""
    for row in range(len(output)):
        row_scale = splat(row_scales[row])
        for column in range(0, output.shape[1], LANES):
            store(output, (row, column), load(integers, (row, column)) * row_scale * load(column_scales, column))


@parallel
def dequantize_matrix(
    output: FloatMatrix, integers: Int32Array, row_scales: FloatVector, column_scales: FloatVector
) -> None:
    """Run `dequantize_rows` on all threads."""
    for row in prange(len(output)):
        dequantize_rows(output[row : row + 1], integers[row:], row_scales[row:], column_scales)


@serial
def run_block_prologue(
    x: Array, quantized_x: Array, layer_tuple: LayerTuple, batch_tuple: BatchTuple, block: Array
) -> None:
    """Fill the block's rows of `quantized_x`, `row_scales` and `side_inputs`."""
    layer = LayerParameters(*layer_tuple)
    batch = BatchArrays(*batch_tuple)
    start = block[ROW_START]
    stop = block[ROW_STOP]
    segment = block[SEGMENT]
    quantize_row_range(x, layer.input_scales, quantized_x, batch.row_scales, start, stop, True, CHUNK_SIZE)
    outlier_count = len(layer.outlier_channels)
    for row in range(start, stop):
        for index in range(outlier_count):
            batch.side_inputs[row, index] = x[row, layer.outlier_channels[index]]
    lora_width = batch.lora_table[segment, LORA_RANK] * (len(layer.projection_offsets) - 1)
    lora_a = carray(_to_float_pointer(batch.lora_table[segment, LORA_A_ADDRESS]), (x.shape[1], lora_width))
    matmul(batch.side_inputs[start:stop, outlier_count : outlier_count + lora_width], x[start:stop], lora_a, False)


@inlined
def _dequantize_tile(
    accumulators: Array, row_scales: Array, rows: tuple, row_offset: int, column: int, scale: Any, bias: Any
) -> tuple:
    """Return one vector for each of `rows`. `accumulators` starts at the row `row_offset`."""

    def dequantize_row(row: int) -> Any:
        return load(accumulators, (row - row_offset, column)) * load_splat(row_scales, row) * scale + bias

    return (
        dequantize_row(rows[0]),
        dequantize_row(rows[1]),
        dequantize_row(rows[2]),
        dequantize_row(rows[3]),
        dequantize_row(rows[4]),
        dequantize_row(rows[5]),
    )


@inlined
def _add_side_product(tile: tuple, side_inputs: Array, rows: tuple, offset: int, weight: Array, column: int) -> tuple:
    """Return tile + side_inputs[rows, offset : offset + len(weight)] @ weight[:, column : column + 16]."""
    sum_0, sum_1, sum_2, sum_3, sum_4, sum_5 = tile
    for index in range(len(weight)):
        weights = load(weight, (index, column))
        channel = offset + index
        sum_0 = fma(load_splat(side_inputs, (rows[0], channel)), weights, sum_0)
        sum_1 = fma(load_splat(side_inputs, (rows[1], channel)), weights, sum_1)
        sum_2 = fma(load_splat(side_inputs, (rows[2], channel)), weights, sum_2)
        sum_3 = fma(load_splat(side_inputs, (rows[3], channel)), weights, sum_3)
        sum_4 = fma(load_splat(side_inputs, (rows[4], channel)), weights, sum_4)
        sum_5 = fma(load_splat(side_inputs, (rows[5], channel)), weights, sum_5)
    return sum_0, sum_1, sum_2, sum_3, sum_4, sum_5


@inlined
def _apply_activation(x: Any, activation: int) -> tuple:
    """Return the activation's value and its derivative at `x`."""
    if activation == RELU:
        return x * greater(x, 0), greater(x, 0)
    # The tanh approximation of GELU is within 5e-4 of the exact function, far below the quantization error.
    square = x * x
    gate = 1 / (1 + exp(x * (square * -0.0713548163 - 1.5957691216)))
    return x * gate, gate + x * gate * (1 - gate) * (square * 0.2140644488 + 1.5957691216)


@serial
def run_strip_epilogue(
    output: Array,
    accumulators: Array,
    layer_tuple: LayerTuple,
    batch_tuple: BatchTuple,
    blocks: Array,
    strip_start: int,
) -> None:
    """Compute activation(dequantized accumulators + bias + outlier product + LoRA update) + residual.

    This covers the rows of `blocks` and the strip of columns from `strip_start`, which is where `accumulators` starts.
    A tile of 6 rows is held in registers, with its row indices clamped to the last row of the block.
    """
    layer = LayerParameters(*layer_tuple)
    batch = BatchArrays(*batch_tuple)
    # Reading a field inside the loops would update its reference count, which is an atomic operation.
    output_scales = layer.output_scales
    biases = layer.bias
    outlier_weight = layer.outlier_weight
    offsets = layer.projection_offsets
    row_scales = batch.row_scales
    side_inputs = batch.side_inputs
    residual = batch.residual
    lora_table = batch.lora_table
    row_offset = blocks[0, ROW_START]
    for projection in range(len(offsets) - 1):
        column_start = max(strip_start, offsets[projection])
        column_stop = min(strip_start + STRIP_WIDTH, offsets[projection + 1])
        if column_start >= column_stop:
            continue
        # These views stop a store at `column_stop`, since another thread may own the columns after it.
        destination = output[:, :column_stop]
        activation_grads = batch.activation_grads[:, :column_stop]
        for block in range(len(blocks)):
            last_row = blocks[block, ROW_STOP] - 1
            segment = blocks[block, SEGMENT]
            rank = lora_table[segment, LORA_RANK]
            lora_b = carray(_to_float_pointer(lora_table[segment, LORA_B_ADDRESS]), (rank, output.shape[1]))
            lora_offset = len(outlier_weight) + projection * rank
            for first_row in range(blocks[block, ROW_START], last_row + 1, _TILE_ROWS):
                rows = (
                    first_row,
                    min(first_row + 1, last_row),
                    min(first_row + 2, last_row),
                    min(first_row + 3, last_row),
                    min(first_row + 4, last_row),
                    min(first_row + 5, last_row),
                )
                for column in range(column_start, column_stop, LANES):
                    scale = load(output_scales, column)
                    bias = load(biases, column) if len(biases) else splat(0)
                    tile = _dequantize_tile(
                        accumulators, row_scales, rows, row_offset, column - strip_start, scale, bias
                    )
                    tile = _add_side_product(tile, side_inputs, rows, 0, outlier_weight, column)
                    tile = _add_side_product(tile, side_inputs, rows, lora_offset, lora_b, column)
                    for row in range(first_row, rows[5] + 1):
                        x = tile[row - first_row]
                        # The row stride is too large for the hardware prefetcher.
                        prefetch(output, (row, column + STRIP_WIDTH))
                        if layer.activation != NO_ACTIVATION:
                            x, derivative = _apply_activation(x, layer.activation)
                            if len(activation_grads):
                                store(activation_grads, (row, column), derivative * ACTIVATION_GRAD_SCALE)
                        store(destination, (row, column), x + load(residual, (row, column)) if len(residual) else x)


@parallel
def run_prologue(
    x: FloatMatrix, quantized_x: Int8Array, layer: LayerTuple, batch: BatchTuple, blocks: IndexMatrix
) -> None:
    """Fill `quantized_x`, `row_scales` and `side_inputs` from `x`."""
    for index in prange(len(blocks)):
        run_block_prologue(x, quantized_x, layer, batch, blocks[index])


@parallel
def run_epilogue(
    output: FloatMatrix, accumulators: Int32Array, layer: LayerTuple, batch: BatchTuple, blocks: IndexMatrix
) -> None:
    """Fill `output` from the GEMM's `accumulators`. The two may share memory."""
    for index in prange(len(blocks)):
        for column in range(0, output.shape[1], STRIP_WIDTH):
            strip = accumulators[blocks[index, ROW_START] :, column:]
            run_strip_epilogue(output, strip, layer, batch, blocks[index : index + 1], column)
