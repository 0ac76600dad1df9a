"""Tests of cancelling a pass over a dataset."""

import threading
from concurrent.futures import CancelledError

import pytest

from finetune.data.dataset import ExampleDataset
from finetune.schemas.jobs import Columns, FileFormat
from finetune.tasks import TASKS
from finetune.tasks.detection import CandidateTasks
from tests.support.server import CLASSIFICATION_CSV


def test_iter_examples_raises_after_cancellation(tmp_path):
    path = tmp_path / "pets.csv"
    path.write_text(CLASSIFICATION_CSV)
    cancelled = threading.Event()
    dataset = ExampleDataset(
        [(path, path.name)], None, FileFormat(), Columns(), CandidateTasks(TASKS), cancelled=cancelled
    )
    examples = dataset.iter_examples()
    next(examples)
    cancelled.set()
    with pytest.raises(CancelledError):
        next(examples)
