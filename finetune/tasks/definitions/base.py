"""The base classes of task definitions."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from finetune.data.columns import ColumnMapping, is_categorical_column
from finetune.data.row_parser import RowParser
from finetune.data.task_protocols import DataTask
from finetune.schemas import Architecture, Json
from finetune.schemas.jobs import DataReport
from finetune.schemas.registry import ImportRequest
from finetune.schemas.task_spec import HeadSpec, HeadType, TaskSpec

if TYPE_CHECKING:
    from finetune.tasks.base import Task

Route = Literal["classify", "extract", "generate", "summarize"]


class TaskDefinition(DataTask, ABC):
    """The properties of a task that need no model or tokenizer. `DataTask` declares those of its data."""

    class_path: str  # "module:class" of the `Task`, which imports torch and is therefore loaded on first use
    architecture: Architecture
    route: Route
    pipeline_tag: str  # the task's name on the Hugging Face Hub
    row_parser_class = RowParser
    min_label_count = 0  # 0 if the task has no labels
    is_single_label = False  # enables distillation and label error detection, which need one softmax over the labels
    has_named_outputs = False  # an import reads the names of the head's outputs from `labels` or `id2label`
    requires_writable_targets = False  # a target with a character outside the vocabulary cannot be learned

    main_metric: str  # selects the best checkpoint
    comparison_metric: str  # ranks versions on an evaluation file
    is_comparison_metric_minimized = False
    precision_check_metric = "loss"  # reported for both fp32 and the reduced precision

    default_max_length = 512
    lora_learning_rate = 6e-4
    refit_row_limit: int  # a smaller dataset is refitted by default
    selection_row_limit: int  # the validation rows that select a checkpoint
    evaluation_row_limit: int  # the validation rows of the final evaluation

    usage_template: str  # the file in tasks/templates with the model card's prediction code
    label_unit = "Rows"  # what the model card counts for each label

    @cached_property
    def task_class(self) -> "type[Task]":
        return pkgutil.resolve_name(self.class_path)

    @property
    def search_metric(self) -> str:
        """The metric that ranks the trials of a hyperparameter search, across base models."""
        return self.main_metric

    def is_valid_target(self, values: list[Any]) -> bool:
        return not is_categorical_column(values)

    def matches_columns(self, mapping: ColumnMapping) -> bool:
        """Return whether a table with one target column is certainly for this task. This precedes other detection."""
        return False

    def build_head_spec(self, spec: TaskSpec) -> HeadSpec | None:
        """Return the head that the task adds to its base model, if it adds one."""
        return None

    @abstractmethod
    def select_epochs_and_batch_size(self, row_count: int, character_count: int) -> tuple[int, int]:
        """Return the default `n_epochs` and `batch_size` for the size of the training set."""

    def iter_limitations(self, spec: TaskSpec, report: DataReport) -> Iterator[str]:
        """Yield the Markdown items of the model card's Limitations section."""
        yield self.describe_length_limit(spec)

    def describe_length_limit(self, spec: TaskSpec) -> str:
        subject = f"An input longer than {spec.max_length} tokens"
        if spec.long_text == "window":
            return f"{subject} is split into overlapping windows."
        return f'{subject} is truncated, and its result has `"truncated": true`.'

    def build_import_spec(self, spec: TaskSpec, request: ImportRequest, source_config: Json) -> TaskSpec:
        """Return `spec` with the task's settings for an externally trained model, whose config is `source_config`."""
        return spec.replace(pair_column="text_pair") if request.pairs else spec


class EncoderDefinition(TaskDefinition):
    """The definition of an `EncoderTask`. By default, its head has one output per label for the whole sequence."""

    architecture = "encoder"
    refit_row_limit = 2000
    selection_row_limit = 2000
    evaluation_row_limit = 10_000
    min_step_count = 300

    head_type: HeadType = "sequence"
    problem_type: str | None = None
    onnx_output_names: tuple[str, ...] = ("logits",)
    has_named_outputs = True
    accepts_ignore_labels = False  # the parameter of transformers' pipeline

    def get_output_names(self, spec: TaskSpec) -> list[str]:
        return spec.labels or []

    def build_head_spec(self, spec: TaskSpec) -> HeadSpec:
        return HeadSpec(self.head_type, self.get_output_names(spec), self.problem_type)

    def apply_output_names(self, spec: TaskSpec, names: list[str]) -> TaskSpec:
        """Return `spec` for an imported head whose outputs are `names`, or raise `InvalidInput`."""
        return spec.replace(labels=names)

    def select_epochs_and_batch_size(self, row_count: int, character_count: int) -> tuple[int, int]:
        """Use the largest batch size that leaves `min_step_count` steps."""
        epoch_count = min(max(round(4 * (500_000 / character_count) ** 0.3), 2), 20)
        for batch_size in (32, 16):
            if row_count * epoch_count / batch_size >= self.min_step_count:
                return epoch_count, batch_size
        return epoch_count, 8

    def get_fixed_pipeline_values(self, spec: TaskSpec) -> Mapping[str, tuple[Any, ...]]:
        """Map each parameter of transformers' pipeline that is not configurable to the values that match serving."""
        return {}

    def format_pipeline_output(self, spec: TaskSpec, prediction: Json, flags: Json, parameters: Json) -> Any:
        """Convert a prediction and its result `flags` to the output of transformers' pipeline with `parameters`."""
        scores = prediction["scores"].items()
        min_score = parameters["min_score"]
        return [{"label": label, "score": score, **flags} for label, score in scores if score >= min_score]


class GenerativeDefinition(TaskDefinition):
    """The definition of a `GenerativeTask`."""

    route: Route = "generate"
    is_generative = True
    main_metric = "loss"
    comparison_metric = "rougeL"
    refit_row_limit = 500
    selection_row_limit = 256
    evaluation_row_limit = 256
    usage_template = "generative.py.jinja"

    @property
    def search_metric(self) -> str:
        return self.comparison_metric  # The loss depends on the tokenizer.

    def select_epochs_and_batch_size(self, row_count: int, character_count: int) -> tuple[int, int]:
        """Aim for about 700 steps."""
        batch_size = 8
        return min(max(round(700 * batch_size / row_count), 1), 10), batch_size

    def iter_limitations(self, spec: TaskSpec, report: DataReport) -> Iterator[str]:
        yield from super().iter_limitations(spec, report)
        yield (
            f"It generates up to {spec.max_tokens} tokens unless `max_tokens` is set. It can generate false "
            "statements, and can reproduce its\n  training data verbatim."
        )


class Seq2SeqDefinition(GenerativeDefinition):
    """The definition of a task that generates its target from a source text with an encoder-decoder model."""

    architecture = "encoder_decoder"
    requires_writable_targets = True
    lora_learning_rate = 1e-3
