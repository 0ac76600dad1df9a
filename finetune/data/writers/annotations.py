"""The writers' input, which is a table with added columns, and lossless serialization of its values."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from finetune.data.readers.json_files import JsonLine
from finetune.data.readers.text import TextFile
from finetune.data.table import Record, Table, to_cell

AnnotatedRow = tuple[Record, list[str | float | None]]


class JsonNumber(Decimal):
    """A JSON number that preserves its source text."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def load_json(text: str) -> Any:
    return json.loads(text, parse_int=JsonNumber, parse_float=JsonNumber, strict=False)


def dump_json(value: Any) -> str:
    """Return `value` as JSON. Unlike `json.dumps`, this writes a `Decimal` as a number with all of its digits."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{dump_json(str(key))}: {dump_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(dump_json, value)) + "]"
    if isinstance(value, Decimal):
        return str(value)
    return json.dumps(value, ensure_ascii=False, default=to_cell)


def format_value(value: Any) -> str:
    """Return a typed value as the text of one cell."""
    return dump_json(value) if isinstance(value, list | tuple | dict) else str(to_cell(value))


def load_source(record: Record) -> Any:
    """Return a record's typed source. A line of JSON Lines that is malformed is returned as text."""
    if not isinstance(record.source, JsonLine):
        return record.source
    try:
        return load_json(record.source)
    except (ValueError, RecursionError):
        return record.source.rstrip("\r\n")


@dataclass(frozen=True)
class Annotations:
    """A table and the columns to add to it.

    Attributes:
        path: The file that `table` reads.
        table: The input table.
        names: The names of the added columns.
        rows: Each record of `table`, with its added values.
    """

    path: Path
    table: Table
    names: list[str]
    rows: Iterable[AnnotatedRow]

    def open_text(self) -> TextFile:
        return TextFile(self.path, self.table.name, self.table.format.encoding)

    def get_values(self, record: Record, source: Any) -> list[Any]:
        """Return a row's typed values: one for each column, then any that belong to no column."""
        width = len(self.table.columns)
        if isinstance(source, dict):
            return [source.get(name) for name in self.table.columns]
        if isinstance(source, tuple):
            values = list(source)
        elif record.cells:
            values = list(record.cells)
        else:
            values = [None] * width + [source]
        while len(values) > width and values[-1] in (None, ""):
            values.pop()
        return values + [None] * (width - len(values))

    def iter_output_rows(self) -> Iterator[list[Any]]:
        """Yield the header and then each row. Values that belong to no column follow the added ones."""
        width = len(self.table.columns)
        yield [*self.table.columns, *self.names]
        for record, added_values in self.rows:
            values = self.get_values(record, load_source(record))
            yield [*values[:width], *added_values, *values[width:]]
