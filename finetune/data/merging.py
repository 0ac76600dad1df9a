"""Merging of a job's files into one table, from which the columns and the task are inferred."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from finetune.data.columns import OPTIONAL_INPUT_NAMES
from finetune.data.table import Record, Table, normalize_header


def add_empty_columns(table: Table, names: Sequence[str]) -> Table:
    """Return `table` with an empty column for each of `names` that it lacks."""
    missing_names = list({normalize_header(name): name for name in names if not table.find_indexes(name)}.values())
    if not missing_names or table.format.header is False:
        return table
    width = len(table.columns)

    def iter_records() -> Iterator[Record]:
        return (
            record._replace(cells=record.cells[:width] + [""] * len(missing_names)) for record in table.iter_records()
        )

    return replace(table, columns=[*table.columns, *missing_names], iter_records=iter_records)


def share_optional_columns(tables: Sequence[Table]) -> list[Table]:
    """Add to each table the optional input columns, such as `subject`, that any other table has."""
    names = [name for table in tables for name in table.columns if normalize_header(name) in OPTIONAL_INPUT_NAMES]
    return [add_empty_columns(table, names) for table in tables]


def _align_rows(table: Table, first_table: Table) -> Iterator[Record]:
    """Yield the rows of `table` in the column order of `first_table`, by name, or by index if that is ambiguous."""
    indexes: list[int | None] = []
    for column_index, name in enumerate(first_table.columns):
        matches = table.find_indexes(name)
        if first_table.format.header is False or len(matches) > 1:
            matches = [column_index] if column_index < len(table.columns) else []
        indexes.append(matches[0] if matches else None)
    for record in table.iter_records():
        if not record.error:
            yield record._replace(cells=["" if index is None else record.cells[index] for index in indexes])


def merge_tables(
    training_tables: Sequence[Table], validation_tables: Sequence[Table], known_column_names: set[str]
) -> Table:
    """Concatenate the rows of all tables, with the name and columns of the first."""
    tables = (*training_tables, *validation_tables)
    first_table = tables[0]
    if len(tables) == 1:
        return first_table
    if len(first_table.columns) == 1:
        # Without these columns, the job would be inferred as plain text and another file's target ignored.
        known_names = [
            name for table in training_tables for name in table.columns if normalize_header(name) in known_column_names
        ]
        first_table = add_empty_columns(first_table, known_names)

    def iter_records() -> Iterator[Record]:
        return (record for table in tables for record in _align_rows(table, first_table))

    return replace(first_table, iter_records=iter_records, first_file=first_table)
