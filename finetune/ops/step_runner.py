"""The interfaces for running one training or serving step."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

type StepOutputs = tuple[Tensor, ...]


class Graph(Protocol):
    """A recording of device operations. A replay repeats them on the same memory, without running Python."""

    def __init__(self, device: torch.device, sibling: Any) -> None:
        """`sibling` is an earlier graph whose memory pool this one shares, or None."""

    def warm_up(self, function: Callable[[], StepOutputs]) -> StepOutputs:
        """Run `function` eagerly, so that lazy initialization is not captured."""

    def capture(self, function: Callable[[], StepOutputs]) -> StepOutputs:
        """Record `function` without any effect on existing tensors. Each replay overwrites the returned tensors."""

    def replay(self) -> None: ...


class StepRunner:
    """Runs steps eagerly, on inputs that are already in the device's memory."""

    graph_count = 0
    replay_count = 0
    fallback_reason: str | None = None  # why graphs were abandoned

    def run[Inputs](
        self, function: Callable[[Inputs], StepOutputs], inputs: Inputs, get_state: Callable[[], list[Tensor]] = list
    ) -> StepOutputs:
        """Return `function(inputs)`.

        Args:
            function: The step. It may be captured in a graph, so it must not read device values on the host, and
                whatever differs between calls must come from `inputs`.
            inputs: Host tensors, nested in dataclasses, dicts and lists. Other values must be hashable.
            get_state: Returns the tensors that `function` updates in place, unless repeating the update is harmless.
        """
        return function(inputs)

    def clear_graphs(self) -> None:
        """Release the captured graphs and their memory."""
