"""Moves all the inputs of a step to the device in one buffer, with one asynchronous copy."""

from collections.abc import Callable, Hashable
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from finetune.ops.indexing import ceil_divide

_ALIGNMENT_BYTES = 16


def _collect_tensors(value: Any, tensors: list[Tensor]) -> Hashable:
    """Append the tensors in `value` to `tensors`. Return everything about `value` except their contents."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.dtype, value.shape
    if isinstance(value, list):
        return tuple([_collect_tensors(item, tensors) for item in value])
    if isinstance(value, dict):
        return tuple([(name, _collect_tensors(item, tensors)) for name, item in value.items()])
    if is_dataclass(value):
        return tuple([_collect_tensors(getattr(value, name), tensors) for name in value.__dataclass_fields__])
    return value


def _map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list):
        return [_map_tensors(item, function) for item in value]
    if isinstance(value, dict):
        return {name: _map_tensors(item, function) for name, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return type(value)(*[_map_tensors(getattr(value, name), function) for name in value.__dataclass_fields__])
    return value


class StepInputs[Inputs]:
    """A structure of host tensors, serialized into one buffer. Equal signatures imply equal buffer layouts."""

    def __init__(self, inputs: Inputs, device: torch.device) -> None:
        tensors: list[Tensor] = []
        self.signature = _collect_tensors(inputs, tensors)
        self._inputs = inputs
        self._device = device
        self._offsets = []
        size = 0
        for tensor in tensors:
            self._offsets.append(size)
            size += ceil_divide(tensor.nbytes, _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        # A new buffer each step: PyTorch's pinned allocator does not reuse one until its copy has completed.
        self._host_buffer = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        host_bytes = self._host_buffer.numpy()
        for offset, tensor in zip(self._offsets, tensors, strict=True):
            host_bytes[offset : offset + tensor.nbytes] = tensor.numpy().ravel().view("u1")

    def upload(self, device_buffer: Tensor | None = None) -> Tensor:
        """Copy the inputs to `device_buffer`, or to a new buffer, and return it."""
        if device_buffer is None:
            device_buffer = torch.empty(len(self._host_buffer), dtype=torch.uint8, device=self._device)
        return device_buffer.copy_(self._host_buffer, non_blocking=True)

    def build_views(self, device_buffer: Tensor) -> Inputs:
        """Return a new copy of the structure, whose tensors are views of `device_buffer`."""
        offsets = iter(self._offsets)

        def build_view(tensor: Tensor) -> Tensor:
            return device_buffer.narrow(0, next(offsets), tensor.nbytes).view(tensor.dtype).view(tensor.shape)

        return _map_tensors(self._inputs, build_view)
