"""Tests of the diagnostics that are derived from the loss history."""

from finetune.training.diagnostics import diagnose_training
from finetune.training.trainer import TrainingHistory


def test_diagnose_training_reports_only_flat_or_rising_loss():
    assert "did not fall" in next(diagnose_training(TrainingHistory([0.7] * 20)))
    assert "Lower learning_rate" in next(diagnose_training(TrainingHistory([0.7] * 10 + [2.0] * 10)))
    assert not list(diagnose_training(TrainingHistory([0.7] * 10 + [0.1] * 10, {10: {"loss": 0.6}, 20: {"loss": 0.3}})))
