"""The definition of single-label classification. A target is a string."""

from collections.abc import Iterator, Mapping
from typing import Any

from finetune.data.columns import (
    is_categorical_column,
    parse_column_names,
)
from finetune.data.examples import normalize_label
from finetune.data.row_parser import RowParser
from finetune.data.serialized_cells import parse_structured_cell
from finetune.data.table import Cell
from finetune.errors import InvalidInput
from finetune.schemas.jobs import DataReport
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks.definitions.base import EncoderDefinition


class LabelRowParser(RowParser):
    def _parse_target(self, cell: Cell, column_index: int) -> str:
        if isinstance(cell, str) and cell.startswith("[") and self._has_list_targets:
            labels = parse_structured_cell(cell)
            cell = labels if isinstance(labels, list) and len(labels) < 2 else cell
        return normalize_label(super()._parse_target(cell, column_index))


class ClassificationDefinition(EncoderDefinition):
    name = "classification"
    class_path = "finetune.tasks.classification:ClassificationTask"
    route = "classify"
    pipeline_tag = "text-classification"
    row_parser_class = LabelRowParser
    target_names = parse_column_names("label labels category class intent sentiment topic tag")
    accepts_pair = True
    min_label_count = 2
    is_single_label = True
    main_metric = "macro_f1"
    comparison_metric = "accuracy"
    precision_check_metric = "accuracy"
    problem_type = "single_label_classification"
    usage_template = "classification.py.jinja"

    def is_valid_target(self, values: list[Any]) -> bool:
        return is_categorical_column(values)

    def get_target_labels(self, target: str | None) -> list[str]:
        return [] if target is None else [target]

    def iter_label_warnings(self, label_counts: Mapping[str, int]) -> Iterator[str]:
        if sentinels := [label for label in ("-1", "-100") if label in label_counts]:
            yield f"The label {sentinels[0]} is learned as a class. If it means unlabelled, remove those rows."
        by_frequency = sorted(label_counts.items(), key=lambda item: (-item[1], item[0]))
        majority_label, majority_count = by_frequency[0]
        minority_label, minority_count = by_frequency[-1]
        if majority_count >= 10 * minority_count:
            yield (
                f"The classes are unbalanced: {majority_label!r} has {majority_count} rows and "
                f"{minority_label!r} has {minority_count}. Evaluate with macro_f1."
            )

    def iter_limitations(self, spec: TaskSpec, report: DataReport) -> Iterator[str]:
        yield from super().iter_limitations(spec, report)
        yield (
            "It assigns one of its labels to any text that its vocabulary covers, even out-of-distribution text. "
            "`min_score` withholds low-confidence predictions."
        )

    def apply_output_names(self, spec: TaskSpec, names: list[str]) -> TaskSpec:
        if len(names) == 1:
            raise InvalidInput("The model's head has one output, so task must be regression or multilabel.", "task")
        return super().apply_output_names(spec, names)

    def get_fixed_pipeline_values(self, spec: TaskSpec) -> Mapping[str, tuple[Any, ...]]:
        return {"function_to_apply": ("softmax",)}
