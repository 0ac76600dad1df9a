"""Writers for CSV and TSV."""

import csv
from typing import Any, TextIO

from finetune.data.csv_escaping import escape_formula
from finetune.data.readers.delimited import read_rows, uses_quotes
from finetune.data.writers.annotations import Annotations, format_value

_ESCAPES = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r"})


def _format_cells(values: list[Any]) -> list[str]:
    return [escape_formula(format_value(value)) for value in values]


def write_delimited(annotations: Annotations, output: TextIO, delimiter: str) -> None:
    csv.writer(output, delimiter=delimiter).writerows(map(_format_cells, annotations.iter_output_rows()))


def extend_delimited(annotations: Annotations, output: TextIO) -> None:
    """Copy the input's text, and add the new cells to the right of its widest row."""
    table = annotations.table
    file = annotations.open_text()
    delimiter = table.format.delimiter or ","
    is_quoted = uses_quotes(file, delimiter)
    width = max(len(row.cells) for row in read_rows(file, delimiter, is_quoted))
    added_by_line: dict[int | None, list[Any]] = {record.line: values for record, values in annotations.rows}
    added_by_line[table.header_line] = annotations.names
    for row in read_rows(file, delimiter, is_quoted):
        text = row.source.rstrip("\r\n")
        added_values = added_by_line.get(row.line)
        if added_values is None:
            output.write(row.source)
            continue
        output.write(text + delimiter * (width - len(row.cells) + 1))
        if is_quoted:
            csv.writer(output, delimiter=delimiter, lineterminator="").writerow(_format_cells(added_values))
        else:  # With no quoting, a tab or newline in a prediction must be escaped.
            output.write(delimiter.join(cell.translate(_ESCAPES) for cell in _format_cells(added_values)))
        output.write(row.source[len(text) :])
