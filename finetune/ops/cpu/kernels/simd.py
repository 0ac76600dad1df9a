"""A SIMD vector of 16 floats for Numba, which LLVM lowers to AVX-512, AVX2 or Neon.

Explicit vectors fix the order of every sum, which auto-vectorization does not.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from finetune.ops.cpu.kernels.jit import serial

LANES = 16
STRIP_WIDTH = 4 * LANES  # the number of output columns in one unit of a thread's work
CPU_FEATURES = {name for name, is_present in binding.get_host_cpu_features().items() if is_present}
INT32 = ir.IntType(32)
F32X16 = ir.VectorType(ir.FloatType(), LANES)
I32X16 = ir.VectorType(INT32, LANES)
_ELEMENT_SUFFIXES = {"float": "f32", "i32": "i32", "i8": "i8"}


def allocate_aligned(shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    """Return an uninitialized array of a 4-byte `dtype` that is aligned to a cache line."""
    return torch.empty(shape, dtype=torch.float32).numpy().view(dtype)


@serial
def allocate_scratch(shape: tuple[int, ...]) -> np.ndarray:
    """Return an uninitialized float32 array that is aligned to a cache line. Kernels can call this."""
    size = 1
    for length in shape:
        size *= length
    buffer = np.empty(size + LANES, np.float32)
    offset = -(np.int64(buffer.ctypes.data) // 4) % LANES
    return buffer[offset : offset + size].reshape(shape)


class _VectorType(types.Type):
    pass


_vector = _VectorType("FloatVector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, F32X16)


def call_llvm(builder: Any, name: str, return_type: Any, *args: Any) -> Any:
    """Emit a call to the LLVM intrinsic `llvm.<name>`."""
    signature = ir.FunctionType(return_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), args)


def emit_broadcast(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, INT32(0))
    return builder.shuffle_vector(vector, vector, I32X16([0] * LANES))


def _emit_access(builder: Any, pointer: Any, count: Any, emit_unmasked: Any, emit_masked: Any) -> None:
    """Emit a memory access that is masked only if `count` < 16, because masking is slow without AVX-512."""
    vector_type = ir.VectorType(pointer.type.pointee, LANES)
    pointer = builder.bitcast(pointer, vector_type.as_pointer())
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (unmasked, masked):
        with unmasked:
            emit_unmasked(pointer)
        with masked:
            counts = emit_broadcast(builder, builder.trunc(count, INT32))
            mask = builder.icmp_signed("<", I32X16(list(range(LANES))), counts)
            emit_masked(f"v{LANES}{_ELEMENT_SUFFIXES[str(vector_type.element)]}.p0", pointer, INT32(1), mask)


def emit_load(builder: Any, pointer: Any, count: Any) -> Any:
    """Emit a load of min(count, 16) elements. The remaining lanes are 0."""
    vector_type = ir.VectorType(pointer.type.pointee, LANES)
    slot = cgutils.alloca_once(builder, vector_type)

    def emit_unmasked(address: Any) -> None:
        builder.store(builder.load(address, align=1), slot)

    def emit_masked(suffix: str, *args: Any) -> None:
        builder.store(call_llvm(builder, f"masked.load.{suffix}", vector_type, *args, vector_type(None)), slot)

    _emit_access(builder, pointer, count, emit_unmasked, emit_masked)
    return builder.load(slot)


def emit_store(builder: Any, pointer: Any, count: Any, value: Any) -> None:
    """Emit a store of the first min(count, 16) lanes of `value`."""
    _emit_access(
        builder,
        pointer,
        count,
        lambda address: builder.store(value, address, align=1),
        lambda suffix, *args: call_llvm(builder, f"masked.store.{suffix}", ir.VoidType(), value, *args),
    )


def emit_prefetch(builder: Any, pointer: Any) -> None:
    read_access = INT32(0)
    l2_locality = INT32(2)
    data_cache = INT32(1)
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    call_llvm(builder, "prefetch.p0", ir.VoidType(), address, read_access, l2_locality, data_cache)


class ArrayOperand:
    """An array argument of an intrinsic."""

    def __init__(self, context: Any, builder: Any, array_type: Any, value: Any) -> None:
        array = context.make_array(array_type)(context, builder, value)
        self.shape = cgutils.unpack_tuple(builder, array.shape)
        self._get_item_pointer = partial(cgutils.get_item_pointer, context, builder, array_type, array)

    def get_pointer(self, *indices: Any) -> Any:
        """Return the address of an element. Omitted trailing indices are 0."""
        return self._get_item_pointer([*indices, *[cgutils.intp_t(0)] * (len(self.shape) - len(indices))])


def unpack_operands(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """Return an intrinsic's arguments, with each array wrapped in an `ArrayOperand`."""
    return [
        ArrayOperand(context, builder, arg_type, arg) if isinstance(arg_type, types.Array) else arg
        for arg_type, arg in zip(signature.args, args, strict=True)
    ]


def _locate_element(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, Any]:
    """Return the address of array[index], and the number of elements from there to the end of its row."""
    array, index, *_ = unpack_operands(context, builder, signature, args)
    indices = cgutils.unpack_tuple(builder, index) if isinstance(signature.args[1], types.BaseTuple) else [index]
    return array.get_pointer(*indices), builder.sub(array.shape[-1], indices[-1])


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Load 16 elements from array[index] along the last axis, as floats. Lanes past the end of the row are 0."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = emit_load(builder, *_locate_element(context, builder, signature, args))
        return value if array.dtype == types.float32 else builder.sitofp(value, F32X16)

    return _vector(array, index), emit_ir


@intrinsic
def load_splat(_: Any, array: Any, index: Any) -> Any:
    """Load array[index] into all 16 lanes."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_broadcast(builder, builder.load(_locate_element(context, builder, signature, args)[0]))

    return _vector(array, index), emit_ir


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c, as a fused multiply-add if the CPU has one."""
    return _vector(_vector, _vector, _vector), lambda _, builder, __, args: _emit_fma(builder, *args)


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store `vector` at array[index], except for lanes past the end of the row. An int8 array gets rounded values."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = args[2]
        if array.dtype == types.int8:
            rounded = builder.fptosi(call_llvm(builder, f"rint.v{LANES}f32", F32X16, value), I32X16)
            value = builder.trunc(rounded, ir.VectorType(ir.IntType(8), LANES))
        emit_store(builder, *_locate_element(context, builder, signature, args), value)

    return types.void(array, index, vector), emit_ir


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Prefetch array[index] into the L2 cache. `index` may be out of bounds."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, _locate_element(context, builder, signature, args)[0])

    return types.void(array, index), emit_ir


@intrinsic
def transpose_tile(_: Any, destination: Any, destination_index: Any, source: Any, source_index: Any) -> Any:
    """Transpose the 16 x 16 tile at source[source_index] to destination[destination_index]. Both must be in bounds."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        half_type = ir.VectorType(ir.FloatType(), LANES // 2)
        output, output_origin, x, x_origin = unpack_operands(context, builder, signature, args)

        def get_pointer(array: ArrayOperand, origin: Any, *offsets: int) -> Any:
            pairs = zip(cgutils.unpack_tuple(builder, origin), offsets, strict=True)
            indices = [builder.add(index, index.type(offset)) for index, offset in pairs]
            return builder.bitcast(array.get_pointer(*indices), half_type.as_pointer())

        def emit_shuffle(a: Any, b: Any, lanes: list[int]) -> Any:
            return builder.shuffle_vector(a, b, ir.VectorType(INT32, LANES // 2)(lanes))

        for row_start, column_start in ((0, 0), (0, 8), (8, 0), (8, 8)):
            rows = [builder.load(get_pointer(x, x_origin, row_start + row, column_start), align=4) for row in range(8)]
            for bit in (1, 2, 4):  # each round swaps one bit of the row index with that bit of the lane index
                low_lanes = [lane - bit + 8 if lane & bit else lane for lane in range(8)]
                for row in (row for row in range(8) if not row & bit):
                    pair = (rows[row], rows[row + bit])
                    rows[row] = emit_shuffle(*pair, low_lanes)
                    rows[row + bit] = emit_shuffle(*pair, [lane + bit for lane in low_lanes])
            for row, vector in enumerate(rows):
                builder.store(vector, get_pointer(output, output_origin, column_start + row, row_start), align=4)

    return types.void(destination, destination_index, source, source_index), emit_ir


def _define_intrinsic(emit_operation: Callable[..., Any], arity: int, return_type: Any = _vector) -> Any:
    """Return an intrinsic over vectors, which broadcasts scalar arguments."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = [
            arg if arg_type == _vector else emit_broadcast(builder, context.cast(builder, arg, arg_type, types.float32))
            for arg, arg_type in zip(args, signature.args, strict=True)
        ]
        return emit_operation(builder, *vectors)

    if arity == 1:
        return intrinsic(lambda _, a: (return_type(a), emit_ir))
    return intrinsic(lambda _, a, b: (return_type(a, b), emit_ir))


def _emit_butterfly(builder: Any, vector: Any, emit_operation: Callable[..., Any], distances: tuple[int, ...]) -> Any:
    """For each distance in turn, combine lane i with lane i ^ distance."""
    for distance in distances:
        swapped = builder.shuffle_vector(vector, vector, I32X16([lane ^ distance for lane in range(LANES)]))
        vector = emit_operation(builder, vector, swapped)
    return vector


def _emit_reduction(builder: Any, vector: Any, emit_operation: Callable[..., Any]) -> Any:
    return builder.extract_element(_emit_butterfly(builder, vector, emit_operation, (8, 4, 2, 1)), INT32(0))


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"fmuladd.v{LANES}f32", F32X16, a, b, c)


def _build_constant(value: float) -> Any:
    return F32X16([float(value)] * LANES)


def _emit_exp(builder: Any, x: Any) -> Any:
    """Emit exp(x) = 2^n * exp(r), where |r| <= ln(2) / 2, with a relative error of 3e-7.

    The result is exactly 0 for x < -60, which avoids denormals.
    """
    underflows = builder.fcmp_ordered("<", x, _build_constant(-60))
    x = builder.select(builder.fcmp_ordered(">", x, _build_constant(60)), _build_constant(60), x)
    n = call_llvm(builder, f"rint.v{LANES}f32", F32X16, builder.fmul(x, _build_constant(1.4426950409)))
    r = _emit_fma(builder, n, _build_constant(-0.693359375), x)
    r = _emit_fma(builder, n, _build_constant(2.12194440e-4), r)
    series = _build_constant(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1, 1):
        series = _emit_fma(builder, series, r, _build_constant(coefficient))
    power = builder.shl(builder.add(builder.fptosi(n, I32X16), I32X16([127] * LANES)), I32X16([23] * LANES))
    return builder.select(underflows, _build_constant(0), builder.fmul(series, builder.bitcast(power, F32X16)))


splat = _define_intrinsic(lambda _, x: x, 1)
exp = _define_intrinsic(_emit_exp, 1)
absolute = _define_intrinsic(lambda builder, x: call_llvm(builder, f"fabs.v{LANES}f32", F32X16, x), 1)
maximum = _define_intrinsic(_emit_maximum, 2)
# Returns 1.0 in the lanes where a > b, and 0.0 in the others.
greater = _define_intrinsic(lambda builder, a, b: builder.uitofp(builder.fcmp_ordered(">", a, b), F32X16), 2)
# Returns start, start + 1, ..., start + 15.
iota = _define_intrinsic(lambda builder, start: builder.fadd(start, F32X16([*map(float, range(LANES))])), 1)
# These set each lane to the sum of its pair or of its group, as `quantize` defines them.
sum_pairs = _define_intrinsic(lambda builder, x: _emit_butterfly(builder, x, ir.IRBuilder.fadd, (1,)), 1)
sum_groups = _define_intrinsic(lambda builder, x: _emit_butterfly(builder, x, ir.IRBuilder.fadd, (8, 4, 1)), 1)
reduce_sum = _define_intrinsic(lambda builder, x: _emit_reduction(builder, x, ir.IRBuilder.fadd), 1, types.float32)
reduce_max = _define_intrinsic(lambda builder, x: _emit_reduction(builder, x, _emit_maximum), 1, types.float32)


def _overload_operator(python_operator: Any, instruction: Any) -> None:
    operation = _define_intrinsic(instruction, 2)
    overload(python_operator)(lambda a, b: (lambda a, b: operation(a, b)) if _vector in (a, b) else None)


_overload_operator(operator.add, ir.IRBuilder.fadd)
_overload_operator(operator.sub, ir.IRBuilder.fsub)
_overload_operator(operator.mul, ir.IRBuilder.fmul)
_overload_operator(operator.truediv, ir.IRBuilder.fdiv)
