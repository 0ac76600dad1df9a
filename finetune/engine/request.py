"""The unit of work that callers submit to the engine."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, NamedTuple


class ScheduledItem(NamedTuple):
    request: "EngineRequest"
    item_index: int
    item: Any  # a `Window` for an encoder, and a `SequenceGroup` for a decoder


class EngineRequest:
    """One caller's items for one model. Cancelling `future` withdraws them."""

    def __init__(self, model: Any, items: Sequence[Any]) -> None:
        self.model = model
        self.waiting = deque(ScheduledItem(self, index, item) for index, item in enumerate(items))
        self.future: Future[list[Any]] = Future()
        self.arrival_time = time.perf_counter()
        self._item_count = len(items)
        self._results: dict[int, Any] = {}

    @property
    def running_count(self) -> int:
        return self._item_count - len(self.waiting) - len(self._results)

    def set_item_result(self, item_index: int, result: Any) -> None:
        self._results[item_index] = result
        if len(self._results) == self._item_count:
            with suppress(InvalidStateError):  # the caller has just cancelled
                self.future.set_result([self._results[index] for index in range(self._item_count)])

    def set_error(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)
