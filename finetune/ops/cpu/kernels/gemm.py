"""An exact int8 GEMM for x86 CPUs, fused with the prologue and the epilogue of the linear operation.

The weight is packed into panels of 16 output columns. A strip is 4 panels, and a step is 4 input channels.
"""

from typing import Annotated, Any

import numpy as np
from numba import prange, types
from numba.extending import intrinsic

from finetune.ops.cpu.kernels.jit import (
    Array,
    FloatMatrix,
    IndexMatrix,
    IndexVector,
    Int8Array,
    Int32Array,
    parallel,
    partition_range,
    serial,
)
from finetune.ops.cpu.kernels.linear import (
    ROW_START,
    ROW_STOP,
    BatchTuple,
    LayerTuple,
    run_block_prologue,
    run_strip_epilogue,
)
from finetune.ops.cpu.kernels.linear_backward import BackwardTuple, run_rows_epilogue, run_rows_prologue
from finetune.ops.cpu.kernels.simd import CPU_FEATURES, LANES, STRIP_WIDTH, allocate_aligned, allocate_scratch

if "avx512vnni" in CPU_FEATURES:
    from finetune.ops.cpu.kernels.gemm_vnni import TILE_ROWS, multiply_strip, pack_inputs
else:
    from finetune.ops.cpu.kernels.gemm_avx2 import TILE_ROWS, multiply_strip, pack_inputs

Panels = Annotated[Array, "u1[:, :, :, ::1]"]
_Int32Panels = Annotated[Array, "i4[:, :, :, ::1]"]
_L2_INPUT_BYTES = 200_000  # the size of the inputs that stay in the L2 cache while the weight is streamed
_MIN_ROWS_PER_WORKER = 48  # from this size workers split the rows, which needs no barrier, instead of the columns
_SIGN_BITS = np.int32(-0x7F7F7F80)  # 0x80808080: XOR with it adds 128 to each of 4 signed bytes


@parallel
def _fill_panels(panels: _Int32Panels, words: Int32Array) -> None:
    for panel in prange(len(panels)):
        for lane in range(LANES):
            row = np.int64(panel) * LANES + lane
            for chunk in range(panels.shape[1]):
                for step in range(panels.shape[2]):
                    word = words[row, chunk * panels.shape[2] + step] if row < len(words) else np.int32(0)
                    panels[panel, chunk, step, lane] = word ^ _SIGN_BITS


def pack_weight(weight: Array, chunk_size: int) -> Array:
    """Convert an int8 [outputs, chunks * chunk_size] weight to uint8 [panels, chunks, steps, 16 outputs * 4 inputs]."""
    shape = (-(-len(weight) // LANES), weight.shape[1] // chunk_size, chunk_size // 4, LANES)
    panels = allocate_aligned(shape, np.int32)
    _fill_panels(panels, np.ascontiguousarray(weight).view(np.int32))
    return panels.view(np.uint8)


def unpack_weight(panels: Array) -> Array:
    """Invert `pack_weight`. The result is padded to whole panels."""
    words = np.ascontiguousarray(panels.view(np.int32).transpose(0, 3, 1, 2))
    return (words.view(np.uint8) ^ 128).view(np.int8).reshape(len(panels) * LANES, -1)


@serial
def _compute_group_size(row_count: int, depth: int) -> int:
    """Return the size of equal groups of rows that fit in the L2 cache, as a multiple of 2 * TILE_ROWS."""
    group_count = row_count * depth // _L2_INPUT_BYTES + 1
    return (max(row_count - 1, 0) // (group_count * 2 * TILE_ROWS) + 1) * 2 * TILE_ROWS


@serial
def _get_strip(panels: Array, column_start: int) -> Array:
    return panels[column_start // LANES : (column_start + STRIP_WIDTH) // LANES]


@serial
def multiply_partition(output: Array, x: Array, panels: Array, worker: int, worker_count: int) -> None:
    """Compute the columns of x @ weight.T that are assigned to `worker`."""
    group_size = _compute_group_size(len(x), x.shape[1])
    strip_start, strip_stop = partition_range(-(-output.shape[1] // STRIP_WIDTH), worker, worker_count)
    for row in range(0, len(x), group_size):
        packed_x = pack_inputs(x[row : row + group_size], panels.shape[2])
        for column in range(strip_start * STRIP_WIDTH, strip_stop * STRIP_WIDTH, STRIP_WIDTH):
            multiply_strip(output[row : row + group_size], packed_x, _get_strip(panels, column), column)


@parallel
def run_gemm(output: Int32Array, x: Int8Array, panels: Panels, worker_count: int) -> None:
    """Compute output = x @ weight.T. `panels` comes from `pack_weight`, and `x` is zero-padded to whole chunks."""
    for worker in prange(worker_count):
        if len(x) >= _MIN_ROWS_PER_WORKER * worker_count:
            start, stop = partition_range(len(x), worker, worker_count)
            multiply_partition(output[start:stop], x[start:stop], panels, 0, 1)
        else:
            multiply_partition(output, x, panels, np.int64(worker), worker_count)


@intrinsic
def _fetch_and_increment(_: Any, counters: Any, index: Any) -> Any:
    """Atomically increment counters[index], and return its previous value."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(counters)(context, builder, args[0])
        return builder.atomic_rmw("add", builder.gep(array.data, [args[1]]), args[1].type(1), "monotonic")

    return types.int64(counters, types.int64), emit_ir


@serial
def _process_strips(
    output: Array, x: Array, panels: Array, layer: LayerTuple, batch: BatchTuple, blocks: Array, strip_counters: Array
) -> None:
    """Run the GEMM and the epilogue. Strips are scheduled dynamically, so a preempted thread delays only one."""
    group_size = _compute_group_size(blocks[-1, ROW_STOP] - blocks[0, ROW_START], x.shape[1])
    block_start = 0
    while block_start < len(blocks):
        row_start = blocks[block_start, ROW_START]
        block_stop = block_start + 1
        while block_stop < len(blocks) and blocks[block_stop, ROW_STOP] - row_start <= group_size:
            block_stop += 1
        rows = x[row_start : blocks[block_stop - 1, ROW_STOP]]
        packed_x = pack_inputs(rows, panels.shape[2])
        accumulators = allocate_scratch((len(rows), STRIP_WIDTH)).view(np.int32)
        column = _fetch_and_increment(strip_counters, block_start) * STRIP_WIDTH
        while column < output.shape[1]:
            multiply_strip(accumulators, packed_x, _get_strip(panels, column), 0)
            run_strip_epilogue(output, accumulators, layer, batch, blocks[block_start:block_stop], column)
            column = _fetch_and_increment(strip_counters, block_start) * STRIP_WIDTH
        block_start = block_stop


@parallel
def run_forward(
    output: FloatMatrix,
    x: FloatMatrix,
    quantized_x: Int8Array,
    panels: Panels,
    layer: LayerTuple,
    batch: BatchTuple,
    blocks: IndexMatrix,
    strip_counters: IndexVector,
    worker_count: int,
) -> None:
    """Run the prologue, the GEMM and the epilogue in one call, so that the accumulators stay in the cache.

    `strip_counters` must hold a 0 for each block.
    """
    if len(x) >= _MIN_ROWS_PER_WORKER * worker_count:
        for worker in prange(worker_count):
            start, stop = partition_range(len(blocks), worker, worker_count)
            for block in range(start, stop):
                run_block_prologue(x, quantized_x, layer, batch, blocks[block])
            _process_strips(output, quantized_x, panels, layer, batch, blocks[start:stop], strip_counters[start:stop])
    else:
        for index in prange(len(blocks)):
            run_block_prologue(x, quantized_x, layer, batch, blocks[index])
        for _ in prange(worker_count):
            _process_strips(output, quantized_x, panels, layer, batch, blocks, strip_counters)


@serial
def _run_backward_partition(
    accumulators: Array, quantized_grad: Array, panels: Array, arrays: BackwardTuple, worker: int, worker_count: int
) -> None:
    row_start, row_stop = partition_range(len(quantized_grad), worker, worker_count)
    group_size = _compute_group_size(row_stop - row_start, quantized_grad.shape[1])
    for start in range(row_start, row_stop, group_size):
        stop = min(start + group_size, row_stop)
        run_rows_prologue(quantized_grad, arrays, worker, start, stop, start > row_start)
        if len(accumulators):
            multiply_partition(accumulators[start:stop], quantized_grad[start:stop], panels, 0, 1)
        run_rows_epilogue(accumulators, arrays, worker, start, stop, start > row_start)


@parallel
def run_backward(
    accumulators: Int32Array, quantized_grad: Int8Array, panels: Panels, arrays: BackwardTuple, worker_count: int
) -> None:
    """Run the backward prologue, GEMM and epilogue in one call, on groups of rows that stay in a thread's cache."""
    for worker in prange(worker_count):
        _run_backward_partition(accumulators, quantized_grad, panels, arrays, np.int64(worker), worker_count)
