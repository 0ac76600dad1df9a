"""Runs steps as graphs, one for each input shape, and falls back to eager execution if a graph fails.

A shape's first step runs eagerly, so a shape that never recurs costs no capture. Its second step is also captured.
Its third runs both ways, on inputs that the capture has not seen, and the results are compared. Later steps replay.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from finetune.ops.static.step_inputs import StepInputs
from finetune.ops.step_runner import Graph, StepOutputs, StepRunner

logger = logging.getLogger(__name__)
MAX_GRAPH_COUNT = 128
MAX_BUFFER_BYTES = 256 << 20  # the graphs' input and output buffers. Their activations share one memory pool
_MAX_TRACKED_SHAPES = 4096
_RELATIVE_TOLERANCE = 0.02  # atomic additions make some 16-bit gradients vary between runs


@dataclass
class _CapturedStep:
    graph: Graph
    input_buffer: Tensor
    outputs: StepOutputs
    is_verified: bool = False

    @property
    def buffer_bytes(self) -> int:
        return self.input_buffer.nbytes + sum(output.nbytes for output in self.outputs)


def _clone_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors]


@torch.no_grad()
def _copy_tensors(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)


@torch.no_grad()
def _compute_distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    return float(get_total_norm([torch.dist(a.float(), b.float()) for a, b in zip(first, second, strict=True)]))


def _are_outputs_close(actual: Tensor, expected: Tensor) -> bool:
    largest = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(actual, expected, rtol=0, atol=_RELATIVE_TOLERANCE * largest, equal_nan=True)


class GraphRunner(StepRunner):
    def __init__(self, device: torch.device, graph_type: type[Graph] | None) -> None:
        self._device = device
        self._graph_type = graph_type
        self._steps: OrderedDict[Hashable, _CapturedStep] = OrderedDict()  # least recently used first
        self._seen_keys: set[Hashable] = set()

    def run[Inputs](
        self, function: Callable[[Inputs], StepOutputs], inputs: Inputs, get_state: Callable[[], list[Tensor]] = list
    ) -> StepOutputs:
        step_inputs = StepInputs(inputs, self._device)
        key = (function.__qualname__, step_inputs.signature)
        step = self._steps.get(key)
        input_buffer = step_inputs.upload(step.input_buffer if step else None)

        def run_eagerly() -> StepOutputs:
            return function(step_inputs.build_views(input_buffer))

        if step:
            self._steps.move_to_end(key)
            if not step.is_verified:
                return self._verify_step(step, run_eagerly, get_state())
            step.graph.replay()
            self.replay_count += 1
            # Graphs share a memory pool, so the next replay of any graph may overwrite the outputs.
            return tuple(_clone_tensors(step.outputs))
        if self._graph_type and key in self._seen_keys:
            sibling = next((step.graph for step in self._steps.values()), None)
            return self._capture_step(key, self._graph_type(self._device, sibling), run_eagerly, input_buffer)
        if len(self._seen_keys) >= _MAX_TRACKED_SHAPES:
            self._seen_keys.clear()
        self._seen_keys.add(key)
        return run_eagerly()

    def clear_graphs(self) -> None:
        self._steps.clear()
        self._seen_keys.clear()
        self.graph_count = 0

    def _fall_back(self, reason: str) -> None:
        logger.warning("Running eagerly from now on, which is slower: %s", reason)
        self.fallback_reason = reason
        self._graph_type = None
        self.clear_graphs()

    def _capture_step(
        self, key: Hashable, graph: Graph, run_eagerly: Callable[[], StepOutputs], input_buffer: Tensor
    ) -> StepOutputs:
        outputs = graph.warm_up(run_eagerly)
        try:
            self._steps[key] = _CapturedStep(graph, input_buffer, graph.capture(run_eagerly))
        except Exception as error:
            self._fall_back(f"capturing a graph failed ({type(error).__name__}: {str(error)[:200]})")
        while len(self._steps) > MAX_GRAPH_COUNT or self._count_buffer_bytes() > MAX_BUFFER_BYTES:
            evicted_key, _ = self._steps.popitem(last=False)
            self._seen_keys.discard(evicted_key)
        self.graph_count = len(self._steps)
        return outputs

    def _count_buffer_bytes(self) -> int:
        return sum(step.buffer_bytes for step in self._steps.values())

    def _verify_step(
        self, step: _CapturedStep, run_eagerly: Callable[[], StepOutputs], state: list[Tensor]
    ) -> StepOutputs:
        """Replay the graph, undo its effect, and run the step eagerly. The eager result is the one that counts."""
        initial_state = None
        try:
            initial_state = _clone_tensors(state)
            step.graph.replay()
            replayed_outputs = _clone_tensors(step.outputs)
            replayed_state = _clone_tensors(state)
        except Exception as error:
            self._fall_back(f"replaying a graph failed ({type(error).__name__}: {str(error)[:200]})")
        if initial_state is not None:
            _copy_tensors(state, initial_state)
        outputs = run_eagerly()
        if self.fallback_reason or initial_state is None:
            return outputs
        state_change = _compute_distance(state, initial_state)
        if not state_change < torch.inf:  # an fp16 overflow leaves nothing to compare, so the next step verifies
            return outputs
        is_state_close = _compute_distance(replayed_state, state) <= _RELATIVE_TOLERANCE * state_change
        step.is_verified = is_state_close and all(map(_are_outputs_close, replayed_outputs, outputs))
        if not step.is_verified:
            self._fall_back("a graph's result differs from that of the eager step")
        return outputs
