"""A graph that runs on a CPU under the rules of a CUDA graph.

A capture records each operator with its tensors and has no effect on existing ones. A replay runs that list again, so
no Python of the step runs and every host value is frozen.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
# These wait for the device or copy from the host, which a CUDA capture rejects.
UNCAPTURABLE_OPERATORS = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.nonzero, aten.masked_select}
UNCAPTURABLE_OPERATORS |= {aten.lift_fresh, aten.equal}


def list_tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def list_mutated_tensors(operator, args, kwargs):
    arguments = operator._schema.arguments
    values = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    return list_tensors([values.get(argument.name) for argument in arguments if argument.is_write])


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.undo_log = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.overloadpacket in UNCAPTURABLE_OPERATORS:
            raise RuntimeError(f"{operator} is not permitted during a capture")
        self.undo_log += [(tensor, tensor.clone()) for tensor in list_mutated_tensors(operator, args, kwargs)]
        result = operator(*args, **kwargs)
        if operator.namespace == "aten":
            self.calls.append((operator, args, kwargs, list_tensors(result)))
        return result


class ReplayGraph:
    def __init__(self, device, sibling):
        self.calls = []

    def warm_up(self, function):
        return function()

    def capture(self, function):
        recorder = OperatorRecorder()
        try:
            with recorder:
                outputs = function()
        finally:
            with torch.inference_mode():
                for tensor, previous_value in reversed(recorder.undo_log):
                    tensor.copy_(previous_value)
        self.calls = recorder.calls
        return outputs

    @torch.inference_mode()
    def replay(self):
        for operator, args, kwargs, buffers in self.calls:
            for buffer, result in zip(buffers, list_tensors(operator(*args, **kwargs)), strict=True):
                if buffer.data_ptr() != result.data_ptr():
                    buffer.copy_(result)


class FailingGraph(ReplayGraph):
    def capture(self, function):
        super().capture(function)
        raise RuntimeError("operation not permitted when stream is capturing")


class StaleGraph(ReplayGraph):
    """Its replays omit the first half of the operators, and so compute with the values of the capture."""

    def capture(self, function):
        outputs = super().capture(function)
        self.calls = self.calls[len(self.calls) // 2 :]
        return outputs
