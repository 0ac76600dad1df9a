"""An asynchronous, reference-counted LRU cache of loaded models with a memory budget."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

# Returns a value and its size in bytes. Contexts that it enters on the stack stay open until the value is evicted.
Loader = Callable[[AsyncExitStack], Awaitable[tuple[Any, int]]]


@dataclass
class _CacheEntry:
    load_future: asyncio.Future[Any] = field(init=False)
    exit_stack: AsyncExitStack = field(default_factory=AsyncExitStack)
    size_bytes: int = 0
    reference_count: int = 0


class ModelCache:
    """An LRU cache for use from one event loop. Entries in use are never evicted, even above the budget."""

    def __init__(self, budget_bytes: int, on_evict: Callable[[], None] = lambda: None) -> None:
        self._budget_bytes = budget_bytes
        self._on_evict = on_evict
        self._entries: OrderedDict[Hashable, _CacheEntry] = OrderedDict()  # least recently used first
        self.size_bytes = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    @asynccontextmanager
    async def acquire(self, key: Hashable, loader: Loader) -> AsyncIterator[Any]:
        """Yield the value for `key` and pin it until exit. Concurrent cache misses share one call to `loader`."""
        if (entry := self._entries.get(key)) is None:
            entry = _CacheEntry()
            self._entries[key] = entry
            entry.load_future = asyncio.ensure_future(self._load_entry(key, entry, loader))
        self._entries.move_to_end(key)
        entry.reference_count += 1
        try:
            if not entry.load_future.done():
                # Shield the load from cancellation, because other requests may be waiting for it.
                await asyncio.shield(entry.load_future)
            yield entry.load_future.result()
        finally:
            entry.reference_count -= 1
            await self._evict_idle_entries()

    async def _load_entry(self, key: Hashable, entry: _CacheEntry, loader: Loader) -> Any:
        try:
            value, entry.size_bytes = await loader(entry.exit_stack)
        except BaseException:
            del self._entries[key]
            await entry.exit_stack.aclose()
            raise
        self.size_bytes += entry.size_bytes
        await self._evict_idle_entries()
        return value

    async def _evict_idle_entries(self) -> None:
        while self.size_bytes > self._budget_bytes:
            idle_keys = (
                key for key, entry in self._entries.items() if not entry.reference_count and entry.load_future.done()
            )
            if (key := next(idle_keys, None)) is None:
                return
            self.size_bytes -= self._entries[key].size_bytes
            await self._entries.pop(key).exit_stack.aclose()
            self._on_evict()
