"""The row conversion that all adapters share."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from finetune.data.table import MAX_COLUMNS, ExportSchema, Record, Table

Row = dict[str, Any]  # The cells by column name.
# Returns the cells to add or replace, and the reason that the row must not be learned, if there is one.
RowConverter = Callable[[Row], tuple[Row, str | None]]
_STRUCTURE_ERRORS = (TypeError, LookupError, AttributeError, ValueError)


def has_columns(table: Table, *names: str) -> bool:
    return set(names) <= set(table.columns)


def get_first_values(table: Table, name: str) -> list[Any]:
    """Return the values that are not empty in the first rows of a column, which may be absent."""
    if name not in table.columns:
        return []
    index = table.columns.index(name)
    return [row[index] for row in table.preview_rows if row[index]]


def _iter_converted(table: Table, schema_name: str | None, convert: RowConverter) -> Iterator[tuple[Record, Row]]:
    for record in table.iter_records():
        if record.error:
            yield record, {}
            continue
        try:
            cells, exclusion = convert(dict(zip(table.columns, record.cells, strict=False)))
        except _STRUCTURE_ERRORS:
            yield record._replace(error=f"the row does not have the {schema_name} schema"), {}
        else:
            yield record._replace(exclusion=exclusion or record.exclusion), cells


def convert_rows(table: Table, schema: ExportSchema, convert: RowConverter) -> Table:
    """Apply `convert` to each row. The columns that it adds follow those of `table`, sorted by name."""
    names: set[str] = set()
    for _, cells in _iter_converted(table, schema.name, convert):
        if len(names) <= MAX_COLUMNS:
            names.update(cells)
    added_names = sorted(names.difference(table.columns))

    def iter_records() -> Iterator[Record]:
        for record, cells in _iter_converted(table, schema.name, convert):
            if record.error:
                yield record
            else:
                kept_cells = [cells.get(name, cell) for name, cell in zip(table.columns, record.cells, strict=False)]
                yield record._replace(cells=kept_cells + [cells.get(name, "") for name in added_names])

    columns = [*table.columns, *added_names]
    return replace(table, columns=columns, iter_records=iter_records, schema=schema, original=table.original or table)
