"""Columns for the fields of nested objects, whose names are joined with dots, as in `translation.en`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from finetune.data.serialized_cells import parse_structured_cell
from finetune.data.table import Record, Table

_MAX_FIELDS_PER_COLUMN = 1000  # An object with more fields is a map, whose keys are data.
_FieldPath = tuple[str, ...]


def _iter_paths(value: Any, prefix: _FieldPath = ()) -> Iterator[_FieldPath]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _iter_paths(item, (*prefix, key))
    elif prefix:
        yield prefix


def _get_field(value: Any, path: _FieldPath) -> Any:
    for key in path:
        value = value.get(key, "") if isinstance(value, dict) else ""
    return value


def _collect_paths(table: Table, indexes: list[int]) -> list[tuple[int, _FieldPath]]:
    """Return the column index and the path of each field, in an order that is independent of row order."""
    positions: dict[int, dict[_FieldPath, int]] = defaultdict(dict)
    for record in table.iter_records():
        for index in () if record.error else indexes:
            column_positions = positions[index]
            if len(column_positions) <= _MAX_FIELDS_PER_COLUMN:
                for position, path in enumerate(_iter_paths(parse_structured_cell(record.cells[index]))):
                    column_positions[path] = min(position, column_positions.get(path, position))
    return [
        (index, path)
        for index in indexes
        if len(positions[index]) <= _MAX_FIELDS_PER_COLUMN
        for _, path in sorted((position, path) for path, position in positions[index].items())
    ]


def _find_object_columns(table: Table, requested_names: set[str]) -> list[int]:
    """Return the columns of objects, and those that are a prefix of a name in `requested_names` that `table` lacks."""
    paths = [name for name in requested_names.difference(table.keys) if "." in name]
    indexes = {index for index, key in enumerate(table.keys) if any(path.startswith(f"{key}.") for path in paths)}
    if table.original or table.file_type not in ("delimited", "excel"):
        indexes.update(index for row in table.preview_rows for index, cell in enumerate(row) if isinstance(cell, dict))
    return sorted(indexes)


def add_nested_columns(table: Table, requested_names: set[str]) -> Table:
    """Append a column for each field of the objects in `table`.

    A serialized object is often a generation target, so it is expanded only if the normalized `requested_names`
    include one of its fields.
    """
    indexes = _find_object_columns(table, requested_names)
    if not indexes:
        return table
    fields = {".".join((table.columns[index], *path)): (index, path) for index, path in _collect_paths(table, indexes)}
    for name in table.columns:
        fields.pop(name, None)

    def iter_records() -> Iterator[Record]:
        for record in table.iter_records():
            if record.error:
                yield record
                continue
            objects = {index: parse_structured_cell(record.cells[index]) for index in indexes}
            cells = [_get_field(objects[index], path) for index, path in fields.values()]
            yield record._replace(cells=record.cells + cells)

    return replace(
        table,
        columns=[*table.columns, *fields],
        iter_records=iter_records,
        parent_indexes={index: parent for index, (parent, _) in enumerate(fields.values(), len(table.columns))},
        original=table.original or table,
    )
