"""Handling of rare labels: oversampling, and their inclusion in checkpoint selection."""

from collections import Counter

import numpy as np

from finetune.tasks.base import Task
from finetune.training.dataset import EncodedDataset

_MIN_LABEL_ROWS = 32
_MAX_REPEATS = 8
_IMBALANCE_RATIO = 4
_SAMPLE_ROWS_PER_LABEL = 4
_MAX_SAMPLE_ROWS = 512


def oversample_rare_labels(task: Task, rows: EncodedDataset) -> EncodedDataset:
    """Repeat rows until each label has about 32, or a quarter as many as the most frequent label if that is fewer.

    A row occurs at most 8 times, and the result is at most twice as long as `rows`.
    """
    if not task.spec.labels:
        return rows
    row_labels = [tuple(task.get_label_indexes(row)) for row in rows]
    label_counts = Counter(label for labels in row_labels for label in labels)
    target_count = min(_MIN_LABEL_ROWS, max(label_counts.values(), default=0) / _IMBALANCE_RATIO)
    rarest_counts = np.array([min(map(label_counts.__getitem__, labels), default=np.inf) for labels in row_labels])
    extra_copies = np.clip(np.rint(target_count / rarest_counts), 1, _MAX_REPEATS).astype(int) - 1
    if extra_copies.sum() > len(rows):
        extra_copies = extra_copies * len(rows) // extra_copies.sum()
    return rows.select(np.repeat(rows.indexes, 1 + extra_copies))


def sample_unmeasured_rows(
    task: Task, training_rows: EncodedDataset, validation_rows: EncodedDataset
) -> EncodedDataset | None:
    """Return a few training rows of each label that has no validation row."""
    if not task.spec.labels:
        return None
    measured_labels = {label for row in validation_rows for label in task.get_label_indexes(row)}
    quotas = {label: _SAMPLE_ROWS_PER_LABEL for label in range(len(task.spec.labels)) if label not in measured_labels}
    if not quotas:
        return None
    unique_indexes = list(dict.fromkeys(training_rows.indexes.tolist()))
    selected_indexes = []
    for row in training_rows.select(unique_indexes):
        if labels := [label for label in task.get_label_indexes(row) if quotas.get(label)]:
            selected_indexes.append(row.dataset_index)
            for label in labels:
                quotas[label] -= 1
    return training_rows.select(selected_indexes).sample(_MAX_SAMPLE_ROWS) or None
