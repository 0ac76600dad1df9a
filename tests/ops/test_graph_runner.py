"""Tests of the capture, verification and eviction of graphs."""

import pytest
import torch

from finetune.ops.static import graph_runner
from finetune.ops.static.graph_runner import GraphRunner
from tests.support.replay import ReplayGraph
from tests.support.tiny_models import CPU


def double_input(x):
    return (x * 2,)


def test_step_is_replayed_from_its_fourth_run_and_updates_state_once_each_time():
    runner = GraphRunner(CPU, ReplayGraph)
    total = torch.zeros(2)
    for value in range(1, 7):
        (output,) = runner.run(lambda x: (total.add_(x).sum(),), torch.full((2,), float(value)), lambda: [total])
        assert output == value * (value + 1)
    assert (runner.graph_count, runner.replay_count, runner.fallback_reason) == (1, 3, None)


def test_host_value_frozen_by_the_capture_is_detected():
    runner = GraphRunner(CPU, ReplayGraph)
    for factor in range(1, 7):
        (output,) = runner.run(lambda x, factor=factor: (x * factor,), torch.ones(2))
        assert output.tolist() == [factor, factor]
    assert "differs" in runner.fallback_reason


def test_wrong_state_is_detected_when_the_outputs_match():
    runner = GraphRunner(CPU, ReplayGraph)
    total = torch.zeros(1)
    for increment in range(1, 7):
        runner.run(lambda x, increment=increment: (total.add_(increment) * x,), torch.zeros(1), lambda: [total])
    assert total == 21
    assert "differs" in runner.fallback_reason


def test_synchronizing_step_fails_its_capture_and_runs_eagerly():
    runner = GraphRunner(CPU, ReplayGraph)
    for value in range(5):
        (output,) = runner.run(lambda x: (x + x.item(),), torch.tensor([float(value)]))
        assert output == 2 * value
    assert "capturing a graph failed" in runner.fallback_reason


@pytest.mark.parametrize(
    ("limit", "value", "expected_count"), [("MAX_GRAPH_COUNT", 3, 3), ("MAX_BUFFER_BYTES", 2000, 2)]
)
def test_least_recently_used_graphs_are_evicted(monkeypatch, limit, value, expected_count):
    monkeypatch.setattr(graph_runner, limit, value)
    runner = GraphRunner(CPU, ReplayGraph)
    for size in range(100, 110):
        for _ in range(4):
            assert runner.run(double_input, torch.ones(size))[0].sum() == 2 * size
            assert runner.graph_count <= expected_count
    assert (runner.graph_count, runner.replay_count) == (expected_count, 10)
