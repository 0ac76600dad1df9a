"""Tests of loading and eviction in `ModelCache`."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from finetune.serving.model_cache import ModelCache


def test_model_cache_evicts_least_recently_used_except_entries_in_use():
    cache = ModelCache(budget_bytes=12)
    loaded_keys = []

    def acquire_entry(key, size_bytes=1, base_key=None):
        async def load_entry(exit_stack):
            loaded_keys.append(key)
            await asyncio.sleep(0)
            if base_key:
                await exit_stack.enter_async_context(acquire_entry(base_key, 10))
            return key.upper(), size_bytes

        return cache.acquire(key, load_entry)

    async def touch_entry(*args, **options):
        async with acquire_entry(*args, **options) as value:
            return value

    async def run_scenario():
        assert await asyncio.gather(*(touch_entry(key, base_key="bert") for key in "aab")) == ["A", "A", "B"]
        assert sorted(loaded_keys) == ["a", "b", "bert"]
        await touch_entry("a")
        await touch_entry("c", base_key="bert")
        assert [key in cache for key in ("a", "b", "c", "bert")] == [True, False, True, True]
        async with acquire_entry("a"):
            await touch_entry("d", base_key="gpt2")
            assert [key in cache for key in ("a", "bert", "d", "gpt2")] == [True, True, False, False]
        await touch_entry("d", base_key="gpt2")
        assert [key in cache for key in ("a", "bert", "d", "gpt2")] == [False, False, True, True]
        assert cache.size_bytes == 11

    asyncio.run(run_scenario())


def test_model_cache_retries_failed_load():
    load_entry = AsyncMock(side_effect=[OSError("load failed"), ("model", 1)])

    async def run_scenario():
        cache = ModelCache(budget_bytes=1)
        with pytest.raises(OSError, match="load failed"):
            async with cache.acquire("a", load_entry):
                pass
        async with cache.acquire("a", load_entry) as value:
            assert value == "model"

    asyncio.run(run_scenario())
