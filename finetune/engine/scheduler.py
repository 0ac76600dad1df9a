"""Decides which items run in each step. It holds no tensors."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from finetune.engine import metrics
from finetune.engine.block_manager import BlockManager
from finetune.engine.request import EngineRequest, ScheduledItem
from finetune.errors import InvalidInput
from finetune.ops.backend import BLOCK_SIZE
from finetune.ops.compute import BatchLimits


class FairQueue:
    """Yields one item from each request in turn, so that a large request does not delay a small one."""

    def __init__(self) -> None:
        self.requests: deque[EngineRequest] = deque()

    def pop_items(
        self,
        try_admit: Callable[[ScheduledItem], bool],
        should_skip: Callable[[EngineRequest], bool] = lambda _: False,
    ) -> Iterator[ScheduledItem]:
        """Stop at the first item that `try_admit` rejects, which is then the first of the next call."""
        skipped = []
        while self.requests:
            request = self.requests[0]
            if request.future.done():
                self.requests.popleft().waiting.clear()
            elif should_skip(request):
                skipped.append(self.requests.popleft())
            elif try_admit(request.waiting[0]):
                self.requests.popleft()
                scheduled = request.waiting.popleft()
                if request.waiting:
                    self.requests.append(request)
                if scheduled.item_index == 0:
                    metrics.QUEUE_SECONDS.observe(time.perf_counter() - request.arrival_time)
                yield scheduled
            else:
                break
        self.requests.extend(skipped)


class TokenBudget:
    """Limits the tokens of a step. The first item always fits, however long it is."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._reserved_tokens = 0

    def try_reserve(self, token_count: int) -> bool:
        if self._reserved_tokens and self._reserved_tokens + token_count > self._max_tokens:
            return False
        self._reserved_tokens += token_count
        return True


class SchedulerOutput(NamedTuple):
    items: list[ScheduledItem]
    block_copies: list[tuple[int, int]]


class Scheduler(ABC):
    def __init__(self, limits: BatchLimits) -> None:
        self.limits = limits
        self.queue = FairQueue()

    @property
    def has_work(self) -> bool:
        return bool(self.queue.requests)

    def add_request(self, request: EngineRequest) -> None:
        self.queue.requests.append(request)

    @abstractmethod
    def schedule(self) -> SchedulerOutput: ...

    def reset(self) -> None:
        """Drop all requests."""
        self.queue.requests.clear()


class EncoderScheduler(Scheduler):
    def schedule(self) -> SchedulerOutput:
        budget = TokenBudget(self.limits.max_batch_tokens)
        items = self.queue.pop_items(lambda scheduled: budget.try_reserve(len(scheduled.item.token_ids)))
        return SchedulerOutput(list(items), [])


class DecoderScheduler(Scheduler):
    """Continuous batching: sequence groups join and leave at any step."""

    def __init__(self, limits: BatchLimits, block_count: int) -> None:
        super().__init__(limits)
        self._block_count = block_count
        self.reset()

    @property
    def has_work(self) -> bool:
        return bool(self._running or self.queue.requests)

    def reset(self) -> None:
        super().reset()
        self.block_manager = BlockManager(self._block_count)
        self._running: list[ScheduledItem] = []
        self._sequence_count = 0  # of the running groups, at their full beam width

    def add_request(self, request: EngineRequest) -> None:
        capacity = self.block_manager.capacity
        groups = (scheduled.item for scheduled in request.waiting)
        required = max(map(self.block_manager.count_required_blocks, groups), default=0)
        if required <= capacity:
            super().add_request(request)
            return
        message = (
            f"The input needs up to {required * BLOCK_SIZE:,} tokens of KV cache, and this machine's memory holds "
            f"{capacity * BLOCK_SIZE:,}. Lower num_beams or max_tokens."
        )
        request.set_error(InvalidInput(message, "num_beams"))

    def schedule(self) -> SchedulerOutput:
        self._release_finished()
        budget = TokenBudget(self.limits.max_batch_tokens)
        self._running += self.queue.pop_items(
            lambda scheduled: self._try_admit(scheduled, budget), self._has_fair_share
        )
        max_draft_tokens = max(self.limits.max_speculative_tokens // max(self._sequence_count, 1) - 1, 0)
        block_copies = []
        for _, _, group in self._running:
            if group.options.num_beams > 1:
                block_copies += self.block_manager.reorder_beams(group)
            elif max_draft_tokens:
                group.propose_draft_tokens(max_draft_tokens)
            self.block_manager.allocate_slots(group)
        return SchedulerOutput(self._running, block_copies)

    def _release_finished(self) -> None:
        running = []
        for scheduled in self._running:
            group = scheduled.item
            if group.output or scheduled.request.future.done():
                self.block_manager.release_group(group)
                self._sequence_count -= group.options.num_beams
            else:
                running.append(scheduled)
        self._running = running

    def _try_admit(self, scheduled: ScheduledItem, budget: TokenBudget) -> bool:
        group = scheduled.item
        if self._sequence_count + group.options.num_beams > self.limits.max_sequences:
            return False
        if not (budget.try_reserve(len(group.source)) and self.block_manager.try_reserve(group)):
            return False
        self._sequence_count += group.options.num_beams
        return True

    def _has_fair_share(self, request: EngineRequest) -> bool:
        """Half of the sequences and half of the blocks are kept for requests that have nothing running."""
        is_half_full = (
            self._sequence_count >= self.limits.max_sequences // 2
            or self.block_manager.reserved_count >= self.block_manager.capacity // 2
        )
        return is_half_full and request.running_count > 0
