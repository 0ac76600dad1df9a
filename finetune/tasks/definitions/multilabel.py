"""The definition of multi-label classification. A target is a sorted list of labels."""

from collections.abc import Mapping
from typing import Any

from finetune.data import targets
from finetune.data.columns import ColumnMapping, parse_column_names
from finetune.data.examples import normalize_label
from finetune.data.numbers import is_number
from finetune.data.row_parser import RowParser
from finetune.data.serialized_cells import BOOLEAN_VALUES
from finetune.data.table import Cell, InvalidRowError
from finetune.schemas.jobs import FileFormat
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks.definitions.base import EncoderDefinition


class MultilabelRowParser(RowParser):
    def _inspect_targets(self, job_mapping: ColumnMapping, file_format: FileFormat, default_format: FileFormat) -> None:
        self.format.label_separator = file_format.label_separator or self._choose_separator(
            job_mapping, default_format.label_separator
        )
        indexes = job_mapping.target if len(job_mapping.target) > 1 else []
        values = [str(value).lower() for index in indexes for value in job_mapping.sampled_values[index]]
        flag_count = sum(value in BOOLEAN_VALUES or len(value) == 1 or is_number(value) for value in values)
        self._has_boolean_columns = flag_count >= len(values) / 2

    def _choose_separator(self, job_mapping: ColumnMapping, default: str | None) -> str | None:
        has_single_target = len(job_mapping.target) == 1
        job_targets = job_mapping.table.get_distinct_texts(job_mapping.target[0]) if has_single_target else []
        job_separator = default or targets.choose_label_separator(job_targets, job_targets)
        return targets.choose_label_separator(self._scan_targets(), job_targets, job_separator)

    def _parse_target_columns(self, cells: list[Cell]) -> list[str]:
        return (
            self._parse_label_columns(cells) if len(self.mapping.target) > 1 else super()._parse_target_columns(cells)
        )

    def _parse_target(self, cell: Cell, column_index: int) -> list[str]:
        return targets.parse_labels(cell, self.format.label_separator)

    def _parse_label_columns(self, cells: list[Cell]) -> list[str]:
        """Return the labels of a row that has a boolean column for each label, or several columns of labels."""
        indexes = self.mapping.target
        if not self._has_boolean_columns:
            return sorted({label for index in indexes for label in self._parse_target(cells[index], index)})
        values = {self.table.columns[index]: str(cells[index]).strip().lower() or "0" for index in indexes}
        if not all(value in BOOLEAN_VALUES for value in values.values()):
            raise InvalidRowError("a label column has a value other than 0 or 1")
        return sorted({normalize_label(label) for label, value in values.items() if BOOLEAN_VALUES[value]})


class MultilabelDefinition(EncoderDefinition):
    name = "multilabel"
    class_path = "finetune.tasks.multilabel:MultilabelTask"
    route = "classify"
    pipeline_tag = "text-classification"
    row_parser_class = MultilabelRowParser
    target_names = parse_column_names("labels tags label categories intents topics")
    accepts_pair = True
    accepts_label_columns = True
    min_label_count = 1
    main_metric = "micro_f1"
    comparison_metric = "micro_f1"
    min_step_count = 600  # most of its targets are negatives, which carry little signal
    problem_type = "multi_label_classification"
    usage_template = "multilabel.py.jinja"

    def get_target_labels(self, target: list[str]) -> list[str]:
        return target

    def get_fixed_pipeline_values(self, spec: TaskSpec) -> Mapping[str, tuple[Any, ...]]:
        return {"function_to_apply": ("sigmoid",)}
