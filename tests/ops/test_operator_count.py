"""Tests of the operator budgets that keep a GPU step cheap to capture, and to run eagerly."""

import pytest

from benchmarks.gpu.fixtures import ModelFixture
from benchmarks.operator_count import MODELS, count_serving_steps, count_training_step


@pytest.mark.parametrize(("name", "max_training_operators"), [("bert-base", 900), ("gpt2", 900), ("t5-small", 1600)])
def test_steps_stay_within_operator_and_synchronization_budgets(tmp_path, name, max_training_operators):
    fixture = ModelFixture(name, *MODELS[name], tmp_path)
    training_counts = count_training_step(fixture)
    assert 500 < training_counts.operators <= max_training_operators
    assert training_counts.synchronizations == 0
    serving_counts = count_serving_steps(fixture, 1)
    assert serving_counts == count_serving_steps(fixture, 32)
    assert all(200 < counts.operators <= 450 for counts in serving_counts.values())
    assert sum(counts.synchronizations for counts in serving_counts.values()) == (2 if name == "gpt2" else 1)
    assert "decode" not in serving_counts or serving_counts["decode"].uploads == 1
