"""Tests of the default hyperparameters."""

import pytest

from finetune.training.hyperparameters import count_steps
from tests.support.training import build_training_config


@pytest.mark.parametrize("row_count", [200, 800, 3000, 15_000])
@pytest.mark.parametrize("task", ["classification", "generation", "summarization"])
def test_resolve_training_config_bounds_step_count_for_any_dataset_size(task, row_count):
    assert 200 <= count_steps(build_training_config(row_count, task), row_count * 9 // 10) <= 2000
    assert build_training_config(row_count, task).refit == (row_count < {"classification": 2000}.get(task, 500))
    assert count_steps(build_training_config(row_count, task, max_steps=5000), row_count * 9 // 10) == 5000
