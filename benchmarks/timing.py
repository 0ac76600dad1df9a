"""Wall-clock timing of a function call."""

import time
from collections.abc import Callable


def time_call(function: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    """Call `function` and return the elapsed seconds on `clock`."""
    start_time = clock()
    function()
    return clock() - start_time
