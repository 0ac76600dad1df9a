"""Detection of title rows and the header row in delimited files and spreadsheets."""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import compress, count, islice
from operator import eq

from finetune.data.numbers import is_number
from finetune.data.sampling import MAX_SAMPLE_ROWS, HashSample
from finetune.data.table import TIMESTAMP_PATTERN, Cell, FileType, Record, Table, normalize_header, read_first_records
from finetune.errors import InvalidInput
from finetune.pluralization import format_count
from finetune.schemas.jobs import FileFormat

_MAX_TITLE_ROWS = 10
_NUMERIC_PATTERN = re.compile(r"[-+.,\d\s]+")
# At most four words, not numeric, and with no final sentence punctuation.
_COLUMN_NAME_PATTERN = re.compile(r"(?![-+.,\d\s]+$)(\S+\s+){0,3}\S*[^\s.!。]")
_TOTAL_PATTERN = re.compile(
    r"((grand |sub)?total(s|e|es|t)?|totaal|sum(me|a)?|gesamt(summe)?|итого|合计|合計|总计)(\s*\(.*\))?\s*:?",
    re.IGNORECASE,
)
_STATISTIC_PATTERN = re.compile(r"(average|avg|mean|median|count|min(imum)?|max(imum)?)\s*:?", re.IGNORECASE)
_TAIL_ROWS = 8


def _get_non_blank_cells(record: Record) -> dict[int, str]:
    return {index: text for index, cell in enumerate(record.cells) if (text := str(cell).strip())}


def _get_width(record: Record) -> int:
    """Return the number of cells, excluding trailing blank ones."""
    width = len(record.cells)
    while width and not str(record.cells[width - 1]).strip():
        width -= 1
    return width


def _count_known_names(record: Record, known_names: set[str]) -> int:
    return sum(normalize_header(cell) in known_names for cell in _get_non_blank_cells(record).values())


def _count_title_rows(rows: list[Record], known_names: set[str]) -> int:
    """Count the rows that precede a header of `known_names`, or else the single-cell rows that precede wider ones."""
    modal_width = Counter(map(_get_width, rows)).most_common(1)[0][0]
    known_counts = [_count_known_names(row, known_names) for row in rows[:_MAX_TITLE_ROWS]]
    if max(known_counts) > 1:
        return next(index for index, known_count in enumerate(known_counts) if known_count > 1)
    for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        if len(_get_non_blank_cells(row)) > 1:
            return index if modal_width > 1 or known_counts[index] else 0
        if known_counts[index]:
            return index
    return 0


class _RowStatistics:
    """A comparison of `first_row` with the other rows, computed in one pass and independent of their order."""

    def __init__(self, first_row: Record, other_rows: Iterable[Record]) -> None:
        self.first_row = first_row
        self._width_counts = Counter([_get_width(first_row)])
        self._repeated_indexes: set[int] = set()  # The columns in which the cell of `first_row` recurs.
        sample = HashSample[list[Cell]](MAX_SAMPLE_ROWS)
        for row in other_rows:
            self._width_counts[_get_width(row)] += 1
            if row.cells != first_row.cells and not row.error:
                self._repeated_indexes.update(compress(count(), map(eq, first_row.cells, row.cells)))
                sample.add("\0".join(map(str, row.cells)), row.cells)
        self._sampled_rows = sample.get_items()

    @property
    def modal_width(self) -> int:
        """The most common row width. The larger width wins a tie."""
        return max(self._width_counts, key=lambda width: (self._width_counts[width], width))

    def is_repeated_label(self, index: int) -> bool:
        """Return whether the first row's cell recurs in a column in which repeated values are common."""
        if index not in self._repeated_indexes:
            return False
        counts = self._count_values(index) + Counter([str(self.first_row.cells[index]).strip()])
        return len(counts) <= 0.95 * counts.total()

    def is_outlier(self, index: int) -> bool:
        """Return whether the first row's cell is above numbers, or above a closed set of values that excludes it."""
        counts = self._count_values(index)
        is_closed_set = counts.total() >= 10 and min(counts.values()) > 1
        return is_closed_set or (bool(counts) and all(map(_NUMERIC_PATTERN.fullmatch, counts)))

    def is_above_timestamps(self, index: int) -> bool:
        values = self._count_values(index)
        is_timestamp = TIMESTAMP_PATTERN.fullmatch
        return bool(values) and all(map(is_timestamp, values)) and not is_timestamp(str(self.first_row.cells[index]))

    def _count_values(self, index: int) -> Counter[str]:
        return Counter(str(row[index]).strip() for row in self._sampled_rows if index < len(row))


def _is_first_row_header(statistics: _RowStatistics, default: bool | None, known_names: set[str]) -> bool:
    cells = _get_non_blank_cells(statistics.first_row)
    if any(map(statistics.is_repeated_label, cells)):
        return False
    if any(normalize_header(cell) in known_names for cell in cells.values()):
        return True
    # The header of a survey has its questions, which are too long for column names.
    for index, cell in cells.items():
        if statistics.is_above_timestamps(index) or (cell.endswith("?") and statistics.is_outlier(index)):
            return True
    has_valid_names = all(len(cell) < 200 and _COLUMN_NAME_PATTERN.fullmatch(cell) for cell in cells.values())
    return has_valid_names and (default is not False or any(map(statistics.is_outlier, cells)))


def _get_title(record: Record, earlier_records: list[Record]) -> str | None:
    """Return the only cell that is neither a number nor a constant unit, unless `earlier_records` have it too."""
    cells = _get_non_blank_cells(record)
    earlier_rows = [_get_non_blank_cells(earlier) for earlier in earlier_records]
    has_number = any(map(is_number, cells.values()))
    titles = []
    for index, cell in cells.items():
        earlier_cells = {row.get(index) for row in earlier_rows}
        is_unit = has_number and earlier_cells == {cell}
        if not is_number(cell) and not is_unit:
            titles.append(None if cell in earlier_cells else cell)
    return titles[0] if len(titles) == 1 and len(record.cells) > 1 else None


def _exclude_total_rows(records: Iterator[Record]) -> Iterator[Record]:
    """Exclude the last rows from one titled "Total", if each has only numbers and the name of a statistic."""
    tail: deque[Record] = deque()
    for record in records:
        tail.append(record)
        if len(tail) > _TAIL_ROWS:
            yield tail.popleft()
    rows = list(tail)
    start_index = len(rows)
    for index in reversed(range(len(rows))):
        title = _get_title(rows[index], rows[:index]) or ""
        if _TOTAL_PATTERN.fullmatch(title):
            start_index = index
        elif not _STATISTIC_PATTERN.fullmatch(title):
            break
    yield from rows[:start_index]
    yield from (record._replace(exclusion="the row is a total") for record in rows[start_index:])


def build_table(
    filename: str,
    iter_rows: Callable[[], Iterator[Record]],
    file_format: FileFormat,
    default_header: bool | None,
    known_names: set[str],
    file_type: FileType,
) -> Table:
    """Return a table that omits the title rows and the header, and pads short rows.

    Args:
        filename: The table's name.
        iter_rows: Reads the non-blank rows from the start of the file.
        file_format: The table's format. `header` is detected if it is None.
        default_header: The fallback if the content does not determine whether there is a header.
        known_names: The normalized column names that identify a header row.
        file_type: The type of the file.
    """
    first_records = read_first_records(iter_rows())
    if not first_records:
        raise InvalidInput(f"{filename} has no rows.", "training_file")
    title_count = _count_title_rows(first_records, known_names)
    first_row = first_records[title_count]
    names = _get_non_blank_cells(first_row)
    has_header = file_format.header
    if has_header is None:
        has_header = _count_known_names(first_row, known_names) >= min(len(names), 2)
    if not has_header:
        statistics = _RowStatistics(first_row, islice(iter_rows(), title_count + 1, None))
        has_header = file_format.header is None and _is_first_row_header(statistics, default_header, known_names)
    if has_header:
        header_cells = first_row.cells
        header_line = first_row.line
        columns = [names.get(index, str(index)) for index in range(_get_width(first_row))]
        start_index = title_count + 1
    else:
        header_cells = []
        header_line = None
        columns = [str(index) for index in range(statistics.modal_width)]
        start_index = 0  # With no header, an apparent title may be a row with a missing target, so it is reported.
    hint = f"; text with {file_format.delimiter!r} in it needs quotes" if file_format.delimiter else ""

    def iter_records() -> Iterator[Record]:
        for record in _exclude_total_rows(islice(iter_rows(), start_index, None)):
            if record.error:
                yield record
            elif record.cells == header_cells:
                yield record._replace(error="the row repeats the header")
            elif len(record.cells) == len(columns):
                yield record
            elif _get_width(record) > len(columns):
                yield record._replace(error=f"the row has more than {format_count(len(columns), 'cell')}{hint}")
            else:
                yield record._replace(cells=record.cells + [""] * (len(columns) - len(record.cells)))

    detected_format = file_format.model_copy(update={"header": has_header})
    return Table(filename, columns, detected_format, iter_records, file_type, header_line)
