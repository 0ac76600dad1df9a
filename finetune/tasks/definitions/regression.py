"""The definition of regression. A target is a float."""

from collections.abc import Iterator, Mapping
from typing import Any

from finetune.data import numbers
from finetune.data.columns import (
    ColumnMapping,
    is_numeric_column,
    parse_column_names,
)
from finetune.data.row_parser import RowParser
from finetune.data.table import Cell
from finetune.errors import InvalidInput
from finetune.schemas import Json
from finetune.schemas.jobs import DataReport, DecimalMark, FileFormat
from finetune.schemas.registry import ImportRequest
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks.definitions.base import EncoderDefinition


class RegressionRowParser(RowParser):
    def _inspect_targets(self, job_mapping: ColumnMapping, file_format: FileFormat, default_format: FileFormat) -> None:
        self.format.decimal = file_format.decimal or self._choose_decimal_mark(job_mapping, default_format.decimal)

    def _choose_decimal_mark(self, job_mapping: ColumnMapping, default: DecimalMark | None) -> DecimalMark:
        if job_mapping.table.first_file and job_mapping.target and not default:
            # The job's other files can resolve numbers that are ambiguous in this one.
            job_targets = job_mapping.table.get_distinct_texts(job_mapping.target[0])
            marks = numbers.find_decimal_marks(job_targets).keys() - {None}
            default = marks.pop() if len(marks) == 1 else None
        column_name = self.table.columns[self._used_indexes[-1]]
        is_typed = self.table.file_type != "delimited"
        return numbers.choose_decimal_mark(column_name, self._scan_targets(), default, is_typed)

    def _parse_target(self, cell: Cell, column_index: int) -> float:
        return numbers.parse_number(super()._parse_target(cell, column_index), self.format.decimal or ".")


class RegressionDefinition(EncoderDefinition):
    name = "regression"
    class_path = "finetune.tasks.regression:RegressionTask"
    route = "classify"
    pipeline_tag = "text-classification"
    row_parser_class = RegressionRowParser
    target_names = parse_column_names("score similarity label value price rating")
    accepts_pair = True
    main_metric = "loss"
    comparison_metric = "mae"
    is_comparison_metric_minimized = True
    problem_type = "regression"
    usage_template = "regression.py.jinja"

    def is_valid_target(self, values: list[Any]) -> bool:
        return is_numeric_column(values)

    def get_output_names(self, spec: TaskSpec) -> list[str]:
        return ["value"]

    def iter_limitations(self, spec: TaskSpec, report: DataReport) -> Iterator[str]:
        yield from super().iter_limitations(spec, report)
        if target_range := report.target_range:
            yield (
                f"It was trained on values from {target_range.min:g} to {target_range.max:g}, and can predict values "
                "outside that range."
            )

    def build_import_spec(self, spec: TaskSpec, request: ImportRequest, source_config: Json) -> TaskSpec:
        """Apply a sigmoid to a single output that is not declared as regression, as transformers' pipeline does."""
        is_declared = request.task == self.name or source_config.get("problem_type") == self.problem_type
        spec = super().build_import_spec(spec, request, source_config)
        return spec if is_declared else spec.replace(value_function="sigmoid")

    def apply_output_names(self, spec: TaskSpec, names: list[str]) -> TaskSpec:
        if len(names) > 1:
            raise InvalidInput(f"Regression with {len(names)} outputs is not supported, only with one.", "task")
        return spec.replace(value_label=names[0])

    def get_fixed_pipeline_values(self, spec: TaskSpec) -> Mapping[str, tuple[Any, ...]]:
        return {"function_to_apply": ("none", "sigmoid")}

    def format_pipeline_output(self, spec: TaskSpec, prediction: Json, flags: Json, parameters: Json) -> Any:
        score = spec.apply_value_function(prediction["value"], parameters.get("function_to_apply"))
        return [{"label": spec.value_label, "score": score, **flags}]
