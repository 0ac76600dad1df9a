"""Metrics and their 95% confidence intervals, shared by validation and by evaluation on a file."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from finetune.intervals import compute_wilson_interval
from finetune.schemas import Interval, Metrics

_RESAMPLE_COUNT = 500


class RowScores(ABC):
    """Per-row statistics, from which metrics can be computed for any resample of the rows."""

    @property
    @abstractmethod
    def row_errors(self) -> np.ndarray:
        """The error of each row's prediction, which is 0 if it is correct."""

    @abstractmethod
    def compute_weighted_metrics(self, weights: np.ndarray) -> Metrics:
        """Compute the metrics with row `i` counted `weights[i]` times."""

    def get_sample_sizes(self) -> Mapping[str, int]:
        """Return the sample size of each metric that is a proportion."""
        return {}

    def compute_metrics(self) -> Metrics:
        return self.compute_weighted_metrics(np.ones(len(self.row_errors), int))

    @cached_property
    def resampled_metrics(self) -> dict[str, np.ndarray]:
        """The bootstrap replicates. Resamples depend only on the row count, so two versions' replicates are paired."""
        replicates = [self.compute_weighted_metrics(weights) for weights in _resample_rows(len(self.row_errors))]
        return {name: np.array([metrics[name] for metrics in replicates]) for name in replicates[0]}

    def compute_intervals(self) -> dict[str, Interval]:
        """Return each metric's bootstrap interval.

        A proportion's interval is widened to include Wilson's, because a result such as 19 of 19 has no bootstrap
        variance.
        """
        intervals = {}
        sample_sizes = self.get_sample_sizes()
        for name, value in self.compute_metrics().items():
            bounds = [*compute_percentile_interval(self.resampled_metrics[name], value)]
            if name in sample_sizes:
                bounds += compute_wilson_interval(value, sample_sizes[name])
            intervals[name] = (min(bounds), max(bounds))
        return intervals


def _resample_rows(row_count: int) -> Iterator[np.ndarray]:
    generator = np.random.default_rng(0)
    for _ in range(_RESAMPLE_COUNT):
        yield np.bincount(generator.integers(row_count, size=row_count), minlength=row_count)


def compute_percentile_interval(replicates: np.ndarray, value: float) -> Interval:
    """Return the central 95% of `replicates`, widened to include `value`."""
    low, high = np.quantile(replicates, [0.025, 0.975]).tolist()
    return min(low, value), max(high, value)


def compute_f1_scores(hits: np.ndarray, predicted: np.ndarray, true: np.ndarray) -> dict[str, np.ndarray]:
    """Compute precision, recall and F1 from counts, elementwise."""
    return {
        "precision": hits / np.maximum(predicted, 1),
        "recall": hits / np.maximum(true, 1),
        "f1": 2 * hits / np.maximum(predicted + true, 1),
    }


class Occurrences(NamedTuple):
    """A sparse [rows, labels] table of counts: one pair of indexes for each occurrence."""

    row_indexes: np.ndarray
    label_indexes: np.ndarray

    @classmethod
    def from_table(cls, table: np.ndarray) -> Self:
        rows, labels = np.nonzero(table)
        counts = table[rows, labels].astype(int)
        return cls(np.repeat(rows, counts), np.repeat(labels, counts))

    @classmethod
    def from_rows(cls, rows: Iterable[Iterable[int]]) -> Self:
        pairs = [(row_index, label_index) for row_index, labels in enumerate(rows) for label_index in labels]
        return cls(*np.array(pairs, int).reshape(-1, 2).T)


@dataclass(frozen=True)
class LabelScores(RowScores):
    """Scores of classes, label lists and entities. Macro-F1 averages over labels that are true or predicted."""

    metric_names: Sequence[str]
    labels: Sequence[str]
    row_count: int
    hits: Occurrences
    predicted: Occurrences
    true: Occurrences

    def count_by_label(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Return the counts of hits, predictions and true labels, as [3, labels]."""
        counts = [
            np.bincount(labels, None if weights is None else weights[rows], len(self.labels))
            for rows, labels in (self.hits, self.predicted, self.true)
        ]
        return np.stack(counts)

    @cached_property
    def row_errors(self) -> np.ndarray:
        hits = np.bincount(self.hits.row_indexes, minlength=self.row_count)
        predicted = np.bincount(self.predicted.row_indexes, minlength=self.row_count)
        true = np.bincount(self.true.row_indexes, minlength=self.row_count)
        return (predicted + true - 2 * hits) / np.maximum(predicted + true, 1)

    def compute_weighted_metrics(self, weights: np.ndarray) -> Metrics:
        counts = self.count_by_label(weights)
        is_present = counts[1] + counts[2] > 0
        metrics = compute_f1_scores(*counts.sum(1))
        metrics["micro_f1"] = metrics["f1"]
        metrics["macro_f1"] = compute_f1_scores(*counts)["f1"].sum() / max(is_present.sum(), 1)
        metrics["accuracy"] = np.average(self.row_errors == 0, weights=weights)
        return {name: float(metrics[name]) for name in self.metric_names}

    def get_sample_sizes(self) -> Mapping[str, int]:
        counts = dict.fromkeys(self.metric_names, len(self.true.row_indexes))
        return counts | {"accuracy": self.row_count, "precision": len(self.predicted.row_indexes)}

    def get_unmeasured_labels(self) -> list[str]:
        return [label for label, support in zip(self.labels, self.count_by_label()[2], strict=True) if not support]

    def compute_label_metrics(self) -> dict[str, dict[str, float | None]]:
        """Return every label's precision, recall and F1, which are None for a label that has no rows."""
        counts = self.count_by_label()
        scores = compute_f1_scores(*counts)
        label_metrics = {}
        for index, label in enumerate(self.labels):
            support = int(counts[2, index])
            values = {name: float(column[index]) if support else None for name, column in scores.items()}
            label_metrics[label] = values | {"support": support}
        return label_metrics

    def compute_recall_intervals(self) -> dict[str, Interval]:
        hits, _, true = self.count_by_label().tolist()
        return {
            label: compute_wilson_interval(hit_count / support, support)
            for label, hit_count, support in zip(self.labels, hits, true, strict=True)
            if support
        }


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) > 0 and np.ptp(second) > 0 else 0.0


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    """Rank `values`, assigning the mean rank to ties."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[inverse]


@dataclass(frozen=True)
class RegressionScores(RowScores):
    """Correlations and errors of predicted numbers."""

    true: np.ndarray
    predicted: np.ndarray

    @property
    def row_errors(self) -> np.ndarray:
        return np.abs(self.true - self.predicted)

    def compute_weighted_metrics(self, weights: np.ndarray) -> Metrics:
        true = np.repeat(self.true, weights)
        predicted = np.repeat(self.predicted, weights)
        return {
            "pearson": _compute_correlation(true, predicted),
            "spearman": _compute_correlation(_compute_ranks(true), _compute_ranks(predicted)),
            "mae": float(np.abs(true - predicted).mean()),
            "rmse": float(np.square(true - predicted).mean() ** 0.5),
        }


@dataclass(frozen=True)
class AnswerScores(RowScores):
    """Exact match and word-level F1 of extracted answers."""

    exact_match: np.ndarray
    f1: np.ndarray

    @property
    def row_errors(self) -> np.ndarray:
        return 1 - self.f1

    def compute_weighted_metrics(self, weights: np.ndarray) -> Metrics:
        return {name: float(np.average(getattr(self, name), weights=weights)) for name in ("exact_match", "f1")}

    def get_sample_sizes(self) -> Mapping[str, int]:
        return dict.fromkeys(("exact_match", "f1"), len(self.f1))


@dataclass(frozen=True)
class LossScores(RowScores):
    """The mean loss per target, and its perplexity."""

    losses: np.ndarray  # summed over each row's targets
    target_counts: np.ndarray

    @property
    def row_errors(self) -> np.ndarray:
        return self.losses

    def compute_weighted_metrics(self, weights: np.ndarray) -> Metrics:
        loss = float(self.losses @ weights / max(self.target_counts @ weights, 1))
        return {"loss": loss, "perplexity": math.exp(min(loss, 50))}
