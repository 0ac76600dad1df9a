"""The schema of finetune.json, the manifest stored with a version's weights."""

from typing import Literal, Self

from pydantic import model_validator

from finetune.intervals import compute_wilson_interval
from finetune.schemas import Interval, Json, Metrics, Precision, Schema, Tuning
from finetune.schemas.jobs import BaseModelRef
from finetune.schemas.task_spec import TaskSpec

MANIFEST_FILE = "finetune.json"
EVALUATION_FILE = "evaluation.json"


class EvaluationSummary(Schema):
    """A version's evaluation metrics, measured in its serving precision."""

    precision: Precision
    metrics: Metrics
    baseline: Metrics
    baseline_name: str
    beats_baseline: bool | None  # None for an imported version
    rows: int
    written_rows: int = 0  # the number of inputs that the text generation metrics cover
    held_out: bool = True
    before_refit: bool = False
    precision_check: Metrics = {}
    latency_ms: float | None = None  # measured only for hyperparameter search trials
    teacher: Metrics = {}  # the teacher's metrics on the same rows
    intervals: dict[str, Interval] = {}  # the 95% confidence interval of each metric
    unmeasured_labels: list[str] = []  # labels with no evaluation rows

    @model_validator(mode="after")
    def _add_proportion_intervals(self) -> Self:
        """Compute missing Wilson intervals from the row count, for versions stored without intervals."""
        for name in {"accuracy", "exact_match"} & (self.metrics.keys() - self.intervals.keys()):
            self.intervals[name] = compute_wilson_interval(self.metrics[name], self.rows)
        return self

    @property
    def metric_rows(self) -> dict[str, int]:
        """The number of rows that each metric covers."""
        return {name: self.written_rows if name.startswith(("bleu", "rouge")) else self.rows for name in self.metrics}

    def get_coverage_fields(self) -> Json:
        """Return the `MetricCoverage` fields of job and model responses."""
        return {
            "evaluation_rows": self.rows,
            "metric_rows": self.metric_rows,
            "intervals": self.intervals,
            # None means unknown: the version was stored without this field.
            "unmeasured_labels": self.unmeasured_labels if "unmeasured_labels" in self.model_fields_set else None,
        }


class Manifest(Schema):
    # Each format version only adds fields, and their defaults preserve the behaviour of earlier formats.
    format: Literal[1, 2, 3] = 3
    base: BaseModelRef
    tuning: Tuning
    spec: TaskSpec
    assessment: EvaluationSummary
