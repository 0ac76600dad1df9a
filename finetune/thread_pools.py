"""Thread pools for long-running work, so that it does not starve short requests in the default executor."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# Parsing holds the GIL, so more threads would add no throughput and would delay the event loop.
_FILE_POOL = ThreadPoolExecutor(2, "files")
_TEXT_POOL = ThreadPoolExecutor(2, "text")


async def run_file_task[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Run a function that reads a whole file. Cancelling the call removes it from the queue."""
    return await asyncio.wrap_future(_FILE_POOL.submit(function, *arguments))


async def run_text_task[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Run a function that tokenizes or postprocesses one chunk of a large request."""
    return await asyncio.wrap_future(_TEXT_POOL.submit(function, *arguments))
