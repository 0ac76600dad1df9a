"""The interface that every task implements for the trainer and the serving engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from torch import Tensor

from finetune.data.dataset import ExampleDataset
from finetune.data.examples import Example, Input
from finetune.models.base import AdaptedModel, Backbone
from finetune.models.tokenizer import TextTokenizer
from finetune.ops.packed_batch import PackedBatch
from finetune.schemas import Json, Metrics
from finetune.schemas.jobs import DataReport, JobPlan
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks import TASKS
from finetune.tasks.metrics import RowScores
from finetune.tasks.ngram_table import NgramTable
from finetune.tasks.windowing import EncodedExample

# The main metric over the validation rows plus training rows of the labels that have no validation row.
SELECTION_SCORE = "selection_score"
_MAX_RELATIVE_LOSS_INCREASE = 0.01


class EvalOutputs(NamedTuple):
    """Per-row evaluation results. Checkpoints store the fields by index, so their order is fixed."""

    losses: np.ndarray  # [rows], summed over each row's targets
    target_counts: np.ndarray  # [rows]
    details: np.ndarray  # [rows, ...], the task-specific inputs of the metrics

    @classmethod
    def concatenate(cls, batches: Sequence["EvalOutputs"]) -> "EvalOutputs":
        return cls(*map(np.concatenate, zip(*batches, strict=True)))

    @property
    def loss(self) -> float:
        """The mean loss per target."""
        return float(self.losses.sum() / max(self.target_counts.sum(), 1))


@dataclass(frozen=True)
class TaskInputs:
    """The tensors of one micro-batch. The backend may pad each at its end."""

    batches: list[PackedBatch]  # one for each forward pass
    tensors: dict[str, Tensor]  # the targets, and whatever else the loss needs


class LossOutput(NamedTuple):
    loss: Tensor  # summed over all targets, so that the losses of micro-batches are additive
    outputs: Tensor | None = None  # an encoder task's pooled head outputs


class Task(ABC):
    """Defines how examples are encoded, and how the loss and the metrics are computed."""

    baseline_name: ClassVar[str]
    prefix: ClassVar[str] = ""
    suffix: ClassVar[str] = ""  # separates an input from the target that follows it
    target_dtype: ClassVar[str] = "int32"

    def __init__(self, spec: TaskSpec, tokenizer: TextTokenizer, ngram_table: NgramTable | None = None) -> None:
        self._spec = spec
        self.definition = TASKS[spec.task]
        self.head_spec = self.definition.build_head_spec(spec)
        self.tokenizer = tokenizer
        self.ngram_table = ngram_table or {}

    @property
    def spec(self) -> TaskSpec:
        return self._spec

    @property
    def head_output_count(self) -> int:
        return len(self.head_spec.output_names) if self.head_spec else 0

    def with_spec(self, spec: TaskSpec) -> Self:
        """Return a new task with `spec`, and the same tokenizer and n-gram table."""
        return type(self)(spec, self.tokenizer, self.ngram_table)

    @classmethod
    def apply_base_settings(cls, spec: TaskSpec, config: Any, hf_tokenizer: Any) -> TaskSpec:
        """Return `spec` with the task's settings from a base model's transformers `config` and tokenizer."""
        return spec

    @classmethod
    def build_spec(
        cls, base_spec: TaskSpec, family: type[Backbone], plan: JobPlan, dataset: ExampleDataset
    ) -> TaskSpec:
        """Return the spec for training on `dataset`, given the result of `build_base_spec`."""
        columns = dataset.columns
        has_unnamed_input = dataset.is_chat or (isinstance(columns.text, int) and columns.text_pair is None)
        return base_spec.replace(
            max_length=plan.recipe.max_length,
            labels=plan.labels,
            long_text=plan.long_text,
            columns=[] if has_unnamed_input else dataset.input_names,
            optional_columns=dataset.optional_names,
            pair_column=None if columns.text_pair is None else str(columns.text_pair),
            passage_is_first=dataset.passage_is_first,
        )

    @abstractmethod
    def encode_inputs(self, items: Sequence[Input], use_windows: bool = True) -> list[EncodedExample]:
        """Tokenize inputs, identically for training and serving. Long inputs are truncated unless `use_windows`."""

    @abstractmethod
    def encode_examples(self, examples: Sequence[Example]) -> list[list[EncodedExample] | str]:
        """Return, for each example, its training rows or the reason why it must be skipped."""

    def measure_target_lengths(self, rows: Sequence[EncodedExample]) -> Iterable[int]:
        """Return the lengths of one example's targets, if they determine the default `max_tokens`."""
        return ()

    @property
    def max_tokens_limit(self) -> int:
        """The upper bound of the default `max_tokens`."""
        return self.spec.max_length

    def find_lost_characters(self, example: Example, row: EncodedExample) -> set[str]:
        """Return the characters of the example's target that do not survive encoding and decoding."""
        return set()

    def compute_prior(self, report: DataReport) -> Tensor | None:
        """Return the initial bias of the head, if the task has one."""
        return None

    def get_label_indexes(self, row: EncodedExample) -> Iterable[int]:
        """Return the indexes of the labels in a row's target. Tasks without labels return none."""
        return ()

    def count_targets(self, row: EncodedExample) -> int:
        """Return the number of terms that a row contributes to the loss."""
        return 1

    @abstractmethod
    def build_inputs(self, backbone: Backbone, rows: Sequence[EncodedExample]) -> TaskInputs:
        """Convert `rows` to the inputs of `compute_loss`, on the host."""

    @abstractmethod
    def compute_loss(self, model: AdaptedModel, inputs: TaskInputs) -> LossOutput:
        """Run on the device. This may be captured in a graph, so it must not read tensor values on the host."""

    @abstractmethod
    def evaluate_batch(self, model: AdaptedModel, rows: Sequence[EncodedExample]) -> EvalOutputs:
        """Run `model` on `rows` and return the per-row results."""

    @abstractmethod
    def compute_metrics(self, eval_outputs: EvalOutputs) -> Metrics:
        """Aggregate per-row results into metrics, including `loss`."""

    @abstractmethod
    def score_predictions(
        self, examples: Sequence[Example], predictions: Sequence[Json], labels: list[str]
    ) -> RowScores:
        """Score served predictions. `labels` includes this model's labels and those of all `examples`."""

    @abstractmethod
    def describe_prediction(self, example: Example, prediction: Json) -> tuple[Any, Any]:
        """Return the target and the prediction, for display. `example` is one that `score_predictions` takes."""

    def calibrate(self, eval_outputs: EvalOutputs) -> TaskSpec:
        """Return `spec` with its temperature or thresholds fitted to the validation results."""
        return self.spec

    def beats_baseline(self, metrics: Metrics, baseline: Metrics) -> bool:
        return self.get_selection_score(metrics)[0] > self.get_selection_score(baseline)[0]

    def get_selection_score(self, metrics: Metrics) -> tuple[float, ...]:
        """Return a sort key that is higher for a better checkpoint. The loss breaks ties."""
        main_metric = self.definition.main_metric
        if main_metric == "loss":
            return (-metrics["loss"],)
        return metrics.get(SELECTION_SCORE, metrics[main_metric]), -metrics["loss"]

    def compute_degradation(self, eval_outputs: EvalOutputs, reference: EvalOutputs) -> tuple[np.ndarray, float]:
        """Return each row's degradation from `reference`, and the mean that is tolerated for reduced precision."""
        tolerance = _MAX_RELATIVE_LOSS_INCREASE * float(reference.losses.mean())
        return eval_outputs.losses - reference.losses, tolerance
