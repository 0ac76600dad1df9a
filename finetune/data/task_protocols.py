"""The interfaces through which the data package depends on tasks. `finetune.tasks` implements them."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from finetune.data.examples import Example
from finetune.data.table import Table
from finetune.schemas import TaskName
from finetune.schemas.jobs import Columns

if TYPE_CHECKING:
    from finetune.data.columns import ColumnMapping
    from finetune.data.row_parser import RowParser


class DataTask(Protocol):
    """The columns that a task takes, and how its rows are parsed and reported."""

    name: TaskName
    row_parser_class: "type[RowParser]"
    target_names: set[str]  # the normalized names that identify a target column
    pair_names: tuple[tuple[str, str], ...] = ()  # (text, text_pair) column names, tried before the generic ones
    is_generative: bool = False  # the target is free text, so one input can have several valid targets
    predicts_spans: bool = False  # the target is character offsets, so the input must be one unmodified column
    accepts_pair: bool = False
    requires_pair: bool = False
    accepts_label_columns: bool = False  # the target may be one boolean column per label
    accepts_plain_text: bool = False  # the target is optional

    def is_valid_target(self, values: list[Any]) -> bool:
        """Return whether a column with the sampled `values` could be the target."""

    def get_target_labels(self, target: Any) -> list[str]:
        """Return the labels in an example's target."""
        return []

    def format_target(self, example: Example, passage_is_first: bool) -> Any:
        """Return the target as the report's `examples` show it."""
        return example.target

    def iter_label_warnings(self, label_counts: Mapping[str, int]) -> Iterable[str]:
        """Yield the task-specific warnings about a non-empty label distribution."""
        return ()


class TaskDetector(Protocol):
    """Chooses a table's columns and task."""

    known_column_names: set[str]  # the normalized names that identify a header row

    def infer_columns_and_task(
        self, table: Table, requested: Columns, label_separator: str | None
    ) -> "tuple[ColumnMapping, DataTask]":
        """Infer the columns that `requested` omits, and the task."""

    def infer_task(self, mapping: "ColumnMapping", label_separator: str | None) -> DataTask:
        """Infer the task for columns that are already resolved."""
