"""The decorators that compile kernels, and the argument types of entry points.

Numba dispatches a NamedTuple argument more slowly than a plain tuple. Entry points therefore take plain tuples, and
the kernels that read the fields convert them back.
"""

from collections.abc import Callable
from typing import Annotated, Any, get_type_hints

import numpy as np
from numba import njit

Array = np.ndarray
# Each annotation holds a Numba type. All but `StridedTensor` are C-contiguous.
FloatVector = Annotated[Array, "f4[::1]"]
FloatMatrix = Annotated[Array, "f4[:, ::1]"]
FloatTensor = Annotated[Array, "f4[:, :, ::1]"]
StridedTensor = Annotated[Array, "f4[:, :, :]"]
Int8Array = Annotated[Array, "i1[:, ::1]"]
Int32Array = Annotated[Array, "i4[:, ::1]"]
IndexVector = Annotated[Array, "i8[::1]"]
IndexMatrix = Annotated[Array, "i8[:, ::1]"]

_SCALAR_TYPES = {bool: "b1", int: "i8", float: "f8"}
_OPTIONS = {"cache": True, "nogil": True, "error_model": "numpy"}

serial: Any = njit(**_OPTIONS)
inlined: Any = njit(**_OPTIONS, forceinline=True)


def _format_types(annotated: object) -> str:
    """Return the comma-separated Numba types of a function's parameters or of a class's fields."""
    hints = get_type_hints(annotated, include_extras=True)
    hints.pop("return", None)
    return ", ".join(_SCALAR_TYPES.get(hint) or hint.__metadata__[0] for hint in hints.values())


def format_tuple_type(named_tuple: type) -> str:
    """Return the Numba type of a plain tuple that has the fields of `named_tuple`."""
    return f"Tuple(({_format_types(named_tuple)}))"


def parallel(function: Callable[..., None]) -> Any:
    """Compile a multithreaded entry point on import, for exactly the types that its parameters are annotated with."""
    return njit(f"void({_format_types(function)})", **_OPTIONS, parallel=True)(function)


@serial
def partition_range(count: int, worker: int, worker_count: int) -> tuple[np.int64, np.int64]:
    """Return the start and the stop of the part of range(count) that `worker` processes."""
    return count * np.int64(worker) // worker_count, count * (np.int64(worker) + 1) // worker_count
