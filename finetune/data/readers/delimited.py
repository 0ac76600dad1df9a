"""Reader for CSV, TSV and other delimited text, with detection of the delimiter and quoting."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

from finetune.data.readers.header_detection import build_table
from finetune.data.readers.text import TextFile
from finetune.data.table import MAX_CELL_CHARACTERS, Record, Table, normalize_header
from finetune.errors import InvalidInput
from finetune.schemas.jobs import FileFormat

_DELIMITERS = "\t;,|"  # In order of preference: tabs and semicolons are rarer than commas in free text.
_SEP_DIRECTIVE_PATTERN = re.compile(r"sep=([^\"\r\n])[\r\n]")  # Excel's optional first line.
_LABEL_PATTERN = re.compile(r"[\w/&-]{1,30}( [\w/&-]{1,30})?")

csv.field_size_limit(MAX_CELL_CHARACTERS)


def read_rows(file: TextFile, delimiter: str, is_quoted: bool) -> Iterator[Record]:
    """Yield every row, including blank ones, with its raw text as `source`."""
    row_lines: list[str] = []

    def read_lines() -> Iterator[str]:
        for line in file.iter_lines():
            row_lines.append(line)
            yield line

    reader = csv.reader(
        read_lines(), delimiter=delimiter, quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE, strict=True
    )
    while True:
        line_number = reader.line_num + 1
        row_lines.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if reader.line_num > line_number:  # The unclosed quote consumed the following rows.
                message = f"{file.name}: a quote mark on line {line_number} is not closed properly ({error})."
                raise InvalidInput(message, "training_file") from error
            cells = row_lines[0].rstrip("\r\n").split(delimiter)
            yield Record(line_number, cells, f"the row is malformed ({error})", row_lines[0])  # type: ignore[arg-type]
        else:
            yield Record(line_number, cells, None, "".join(row_lines))  # type: ignore[arg-type]


def _read_non_blank_rows(file: TextFile, delimiter: str, is_quoted: bool) -> Iterator[Record]:
    rows = read_rows(file, delimiter, is_quoted)
    if _SEP_DIRECTIVE_PATTERN.match(file.head):
        rows = islice(rows, 1, None)
    return (row for row in rows if any(map(str.strip, row.cells)))  # type: ignore[arg-type]


def score_delimiter(file: TextFile, delimiter: str) -> float:
    """Return the largest fraction of rows that `delimiter` splits into the same number of cells, at least two."""
    if delimiter not in file.head:
        return 0
    try:
        width_counts = Counter(map(len, filter(any, csv.reader(file.iter_lines(), delimiter=delimiter))))
    except csv.Error:  # With this delimiter, a quote is never closed.
        return 0
    consistent_count = max((count for width, count in width_counts.items() if width > 1), default=0)
    return consistent_count / max(width_counts.total(), 1)


def is_header_delimiter(file: TextFile, delimiter: str, known_names: set[str]) -> bool:
    """Return whether `delimiter` splits one of the first 10 rows into at least two of `known_names`."""
    rows = islice(csv.reader(io.StringIO(file.head, newline=""), delimiter=delimiter), 10)
    return any(sum(normalize_header(cell) in known_names for cell in row) > 1 for row in rows)


def _has_label_field(lines: list[str], delimiter: str) -> bool:
    """Return whether `delimiter` separates one of a few short values from the start or the end of nearly every line."""
    rows = [line.strip().split(delimiter) for line in lines if delimiter in line]
    if len(rows) < max(0.95 * len(lines), 10):
        return False
    value_sets = [{row[index] for row in rows} for index in (0, -1)]
    return (
        any(1 < len(values) <= len(rows) / 4 and all(map(_LABEL_PATTERN.fullmatch, values)) for values in value_sets)
        and max(map(len, value_sets)) > len(rows) / 4
    )


def is_tabular(file: TextFile, default_delimiter: str | None, known_names: set[str]) -> bool:
    """Return whether a file that may be plain text is tab-separated, or has a header or a label on each line."""
    if default_delimiter and is_header_delimiter(file, default_delimiter, known_names):
        return True
    for delimiter in _DELIMITERS:
        header = [normalize_header(cell.strip('"\r\n')) for cell in file.first_lines[0].split(delimiter)]
        is_header = len(known_names.intersection(header)) > 1 and all(name.count(" ") < 3 for name in header)
        if is_header or _has_label_field(file.first_lines, delimiter):
            return True
    return score_delimiter(file, "\t") >= 0.9


def _detect_wrapping(file: TextFile, known_names: set[str]) -> tuple[str, str] | None:
    """Return the outer and the inner delimiter if a spreadsheet saved each line of a CSV file as a single cell."""
    line = file.first_lines[0].strip()
    for outer, inner in (";,", ",;"):
        cell = line.rstrip(outer)
        is_quoted = re.fullmatch(r'"([^"]|"")*+"', cell)
        names = {normalize_header(name.strip('"')) for name in cell.split(inner)}
        if outer not in cell and (is_quoted or cell != line) and len(names & known_names) > 1:
            return outer, inner
    return None


def _read_wrapped_rows(file: TextFile, outer: str, inner: str) -> Iterator[Record]:
    for record in _read_non_blank_rows(file, outer, is_quoted=True):
        line = outer.join(map(str, record.cells)).rstrip(outer)
        try:
            yield record._replace(cells=list(next(csv.reader([line], delimiter=inner, strict=True), [])))
        except csv.Error as error:
            yield record._replace(error=f"the row is malformed ({error})")


def _detect_delimiter(file: TextFile, default: str | None, known_names: set[str]) -> str:
    if directive := _SEP_DIRECTIVE_PATTERN.match(file.head):
        return directive[1]
    # The first candidate wins a tie. A default of "," gets no priority, since text and numbers also contain commas.
    candidates = list(dict.fromkeys((default or "").strip(",") + _DELIMITERS))
    header_delimiters = [delimiter for delimiter in candidates if is_header_delimiter(file, delimiter, known_names)]
    if len(header_delimiters) == 1:
        return header_delimiters[0]
    scores = {delimiter: score_delimiter(file, delimiter) for delimiter in header_delimiters or candidates}
    return max(scores, key=scores.__getitem__) if any(scores.values()) else ","


def uses_quotes(file: TextFile, delimiter: str) -> bool:
    """Return whether quote marks enclose cells. Scripts often write TSV with no quoting, where they are literal."""
    if delimiter != "\t":
        return True
    try:
        return not any(
            record.error or any("\t" in cell and len(str(cell).splitlines()) > 1 for cell in record.cells)
            for record in _read_non_blank_rows(file, delimiter, is_quoted=True)
        )
    except InvalidInput:
        return False


def read_delimited(file: TextFile, file_format: FileFormat, default_format: FileFormat, known_names: set[str]) -> Table:
    wrapping = _detect_wrapping(file, known_names)
    if wrapping and file_format.delimiter in (None, wrapping[1]):
        detected_format = FileFormat(encoding=file.encoding, delimiter=wrapping[1], header=file_format.header)
        iter_rows = partial(_read_wrapped_rows, file, *wrapping)
        table = build_table(file.name, iter_rows, detected_format, default_format.header, known_names, "delimited")
        return replace(table, is_packed=True)
    delimiter = file_format.delimiter or _detect_delimiter(file, default_format.delimiter, known_names)
    detected_format = FileFormat(encoding=file.encoding, delimiter=delimiter, header=file_format.header)
    iter_rows = partial(_read_non_blank_rows, file, delimiter, uses_quotes(file, delimiter))
    return build_table(file.name, iter_rows, detected_format, default_format.header, known_names, "delimited")
