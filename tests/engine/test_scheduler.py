"""Tests of request queueing."""

from finetune.engine.request import EngineRequest
from finetune.engine.scheduler import FairQueue, TokenBudget


def take_batch(queue, max_tokens):
    """Take one batch from `queue`, whose items are their own token counts."""
    budget = TokenBudget(max_tokens)
    return [scheduled.item for scheduled in queue.pop_items(lambda scheduled: budget.try_reserve(scheduled.item))]


def test_fair_queue_is_round_robin_and_schedules_deferred_item_first():
    requests = [EngineRequest(None, token_counts) for token_counts in ([1, 2, 3, 4], [500], [7], [5])]
    queue = FairQueue()
    queue.requests.extend(requests)
    requests[2].future.cancel()
    assert [take_batch(queue, 10) for _ in range(4)] == [[1], [500], [5, 2, 3], [4]]
    assert not queue.requests


def test_engine_request_returns_results_in_item_order():
    request = EngineRequest(None, "ab")
    request.set_item_result(1, "B")
    assert not request.future.done()
    request.set_item_result(0, "A")
    assert request.future.result() == ["A", "B"]
