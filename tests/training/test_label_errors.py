"""Tests of the margins that find wrong labels."""

import torch

from finetune.training.label_errors import LabelErrorTracker


def test_load_table_restores_only_a_table_of_the_same_rows():
    tracker = LabelErrorTracker(3)
    tracker.load_table(torch.ones(4, 4))
    assert torch.equal(tracker.table, torch.zeros(3, 4))
    tracker.load_table(torch.ones(3, 4))
    assert torch.equal(tracker.table, torch.ones(3, 4))
