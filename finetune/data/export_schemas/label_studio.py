"""Adapters for Label Studio's JSON export, and for its flat exports: JSON-MIN, CSV and TSV."""

from dataclasses import replace
from typing import Any

from finetune.data.export_schemas.conversion import Row, convert_rows, get_first_values, has_columns
from finetune.data.serialized_cells import parse_structured_cell
from finetune.data.table import NOT_ANNOTATED, ExportSchema, Table

_NAME = "Label Studio"
_FLAT_METADATA = ("id", "annotation_id", "annotator", "created_at", "updated_at", "lead_time", "agreement")
_MAX_ANNOTATIONS = 100  # Bounds the pairwise comparison of a task's annotations.
_VALUE_TYPES = ("choices", "taxonomy", "rating", "number", "text")


def _read_value(value: Row) -> Any:
    """Return the answer in a result's `value`. A taxonomy's path is one label, and a single answer is a string."""
    value_type = next(key for key in _VALUE_TYPES if key in value)
    answer = value[value_type]
    if value_type == "taxonomy":
        answer = [" > ".join(path) for path in answer]
    return answer[0] if isinstance(answer, list) and len(answer) == 1 else answer


def _read_results(results: list[Row]) -> Row:
    """Return a cell for each control that labels spans of a text, or that has an answer for the whole task."""
    cells: Row = {}
    for result in results:
        value = result.get("value") or {}  # A relation has no value.
        if "start" in value:
            if value.get("labels"):
                cells.setdefault(result["from_name"], []).append(value)
        elif not value.keys().isdisjoint(_VALUE_TYPES):
            cells[result["from_name"]] = _read_value(value)
    return cells


def _select_results(annotations: list[Row]) -> Row:
    """Return the cells of the ground-truth annotation, or else the most frequent ones. The last wins a tie."""
    ground_truths = [annotation for annotation in annotations if annotation.get("ground_truth") == "true"]
    results = [_read_results(annotation["result"]) for annotation in reversed(ground_truths or annotations)]
    return max(results[:_MAX_ANNOTATIONS], key=results.count)


def adapt_tasks(table: Table) -> Table | None:
    """Read each task's `data`, and one of its annotations."""
    key = "annotations" if "annotations" in table.columns else "completions"  # The name before version 1.0.
    data_values = get_first_values(table, "data") if key in table.columns else []
    first_annotations = [value[0] for value in get_first_values(table, key) if isinstance(value, list)]
    if not data_values or not isinstance(data_values[0], dict):
        return None
    if not all(isinstance(annotation, dict) and "result" in annotation for annotation in first_annotations):
        return None
    control_names: set[str] = set()

    def convert(row: Row) -> tuple[Row, str | None]:
        data = dict(row["data"])
        annotations = [annotation for annotation in row[key] if annotation.get("was_cancelled") != "true"]
        if not annotations:
            return data, NOT_ANNOTATED
        # A control can have the name of a field of `data`, such as the text or a label that was imported with it.
        results = _select_results(annotations)
        cells = {f"{key}.{name}" if name in data or name in row else name: cell for name, cell in results.items()}
        control_names.update(cells)
        return data | cells, None

    converted = convert_rows(table, ExportSchema(_NAME), convert)
    data_names = {name for data in data_values for name in data}
    metadata = tuple(name for name in table.columns if name not in data_names)
    schema = ExportSchema(_NAME, targets=tuple(sorted(control_names)), metadata=metadata, may_be_unlabelled=True)
    return replace(converted, schema=schema)


def _read_flat_cell(cell: Any) -> Any:
    """Return the answer in a cell such as {"choices": [...]} or [{"rating": 4}], and any other cell as is."""
    value = parse_structured_cell(cell)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    is_answer = isinstance(value, dict) and len(value) == 1 and next(iter(value)) in _VALUE_TYPES
    return _read_value(value) if isinstance(value, dict) and is_answer else cell


def _has_choices(cells: tuple[Any, ...]) -> bool:
    """Return whether a column mixes objects of several choices with single choices, which are short strings."""
    other_cells = [cell for cell in cells if not str(cell).startswith(('{"choices": [', "{'choices': ["))]
    return 0 < len(other_cells) < len(cells) and all(len(str(cell)) <= 60 for cell in other_cells)


def adapt_flat_export(table: Table) -> Table | None:
    """Recognize the export by its metadata, or by its choices if the metadata was removed."""
    has_metadata = has_columns(table, "annotation_id", "annotator")
    if not has_metadata and not any(map(_has_choices, zip(*table.preview_rows, strict=False))):
        return None

    def convert(row: Row) -> tuple[Row, str | None]:
        cells = {name: _read_flat_cell(cell) for name, cell in row.items()}
        return cells, NOT_ANNOTATED if row.get("annotation_id") == "" else None

    return convert_rows(table, ExportSchema(_NAME, metadata=_FLAT_METADATA, may_be_unlabelled=True), convert)
