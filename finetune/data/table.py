"""The format-independent view of a file: named columns and a stream of rows."""

import datetime
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, Literal, NamedTuple

from finetune.data.sampling import MAX_SAMPLE_CHARACTERS, MAX_SAMPLE_ROWS, TableProfile
from finetune.errors import InvalidInput
from finetune.schemas.jobs import FileFormat

MAX_CELL_CHARACTERS = 10_000_000
MAX_COLUMNS = 16_384
MAX_NESTING_DEPTH = 32
MAX_UNCOMPRESSED_BYTES = 4 << 30
# The values that a spreadsheet displays, and exports, for a formula that failed.
_SPREADSHEET_ERRORS = frozenset("#N/A #VALUE! #REF! #DIV/0! #NUM! #NAME? #NULL! #SPILL! #CALC! #ERROR!".split())
# A date, with a time unless it is in ISO format.
TIMESTAMP_PATTERN = re.compile(
    r"\d{4}-\d\d-\d\d([ T][\d:.+Z-]+)?|\d{1,4}[-/.]\w{1,3}[-/.]\d{1,4},? \d\d?:\d\d[\w:.+\s-]{0,20}"
)
NOT_ANNOTATED = "the row is not annotated"
REJECTED = "the file marks the row as rejected"

Cell = str | list[Any] | dict[str, Any]  # Scalars, including numbers, are strings at every depth.
FileType = Literal["delimited", "excel", "parquet", "jsonl", "json", "other"]  # "json" has one object per row.


class InvalidRowError(Exception):
    """A row is unusable and must be skipped. The message is the reason in the data report."""


class ExcludedRowError(InvalidRowError):
    """A row is not an example, according to the file. It does not count toward the limit on skipped rows."""


class ExportSchema(NamedTuple):
    """The schema of the tool that exported a file. Columns that it names and the table lacks are ignored."""

    name: str | None = None
    inputs: tuple[str, ...] = ()  # The columns that together are the default input.
    targets: tuple[str, ...] = ()  # The columns of which one is the default target.
    metadata: tuple[str, ...] = ()  # The columns that are used only if a request names them.
    verdict: str | None = None  # The column that rejects rows. If it is the target, those rows are learned.
    is_generative: bool = False  # `inputs` and `targets` apply only to a generative task.
    may_be_unlabelled: bool = False  # An empty target marks a row that has not been labelled yet.
    has_utf16_offsets: bool = False  # The default for entity offsets that fit either unit.


class Record(NamedTuple):
    """One row of a file. `error` is set if it is malformed."""

    line: int
    cells: list[Cell]
    error: str | None = None
    source: Any = None  # The row before conversion to cells: a tuple of values, a JSON value, or its raw text.
    exclusion: str | None = None  # The reason that a well-formed row must not be learned.


@dataclass(frozen=True)
class Table:
    """A file's columns and rows. Each call of `iter_records` reads the file from the start."""

    name: str
    columns: list[str]
    format: FileFormat
    iter_records: Callable[[], Iterator[Record]]
    file_type: FileType = "other"
    header_line: int | None = None
    first_file: "Table | None" = None  # Set if this table merges several files.
    schema: ExportSchema = field(default_factory=ExportSchema)
    parent_indexes: dict[int, int] = field(default_factory=dict)  # Maps a nested field's column to its object's.
    original: "Table | None" = None  # The same rows before their cells were converted or added to.
    is_packed: bool = False  # The rows are compressed or wrapped, so the file itself is not of `file_type`.

    def __post_init__(self) -> None:
        if len(self.columns) > MAX_COLUMNS:
            raise InvalidInput(f"{self.name} has over {MAX_COLUMNS:,} columns.", "training_file")
        # JSON keys can contain lone surrogates, which UTF-8 cannot encode.
        self.columns[:] = [name.encode(errors="replace").decode() for name in self.columns]

    @cached_property
    def preview_rows(self) -> list[list[Cell]]:
        """The first rows, for display. Inference uses `profile`, which is independent of row order."""
        return [record.cells for record in read_first_records(self.iter_records()) if not record.error]

    @cached_property
    def profile(self) -> TableProfile:
        return TableProfile((record.cells for record in self.iter_records() if not record.error), len(self.columns))

    @cached_property
    def keys(self) -> list[str]:
        """The normalized column names."""
        return [normalize_header(name) for name in self.columns]

    @cached_property
    def _indexes_by_name(self) -> dict[str, list[int]]:
        return _group_indexes(self.columns)

    @cached_property
    def _indexes_by_key(self) -> dict[str, list[int]]:
        return _group_indexes(self.keys)

    def find_indexes(self, name: str) -> list[int]:
        """Return the indexes of the columns called `name`, or else of those that differ in case or spacing."""
        return self._indexes_by_name.get(name) or self._indexes_by_key.get(normalize_header(name), [])

    def is_error(self, cell: Cell) -> bool:
        """Return whether `cell` is a spreadsheet error value, such as #N/A."""
        if not isinstance(cell, str) or "#" not in cell:
            return False
        return self.file_type in ("delimited", "excel") and cell.strip() in _SPREADSHEET_ERRORS

    def sample_values(self, index: int) -> list[Any]:
        """Return a sample of a column's values, or its distinct strings if it is empty in every sampled row."""
        values = list(self._filter_values(row[index] for row in self.profile.rows))
        return values or self.get_distinct_texts(index)

    def get_distinct_texts(self, index: int) -> list[str]:
        """Return a column's distinct strings, sorted: all of them, or the sample's if there are too many to store."""
        cells = self.profile.distinct_texts.get(index) or (row[index] for row in self.profile.rows)
        return sorted({value for value in self._filter_values(cells) if isinstance(value, str)})

    def scan_texts(self, index: int) -> Iterator[str]:
        """Yield every string in a column at least once, reading the file again unless `profile` has cached them."""
        cells: Iterable[Cell] | None = self.profile.distinct_texts.get(index) if "profile" in vars(self) else None
        if cells is None:
            cells = (record.cells[index] for record in self.iter_records() if not record.error)
        return (value for value in self._filter_values(cells) if isinstance(value, str))

    def _filter_values(self, cells: Iterable[Cell]) -> Iterator[Any]:
        """Strip whitespace, and drop empty cells and spreadsheet errors."""
        stripped = (cell.strip() if isinstance(cell, str) else cell for cell in cells)
        return (cell for cell in stripped if cell != "" and not self.is_error(cell))


def _group_indexes(names: list[str]) -> dict[str, list[int]]:
    indexes_by_name = defaultdict(list)
    for index, name in enumerate(names):
        indexes_by_name[name].append(index)
    return indexes_by_name


def read_first_records(records: Iterator[Record]) -> list[Record]:
    """Return up to `MAX_SAMPLE_ROWS` records, stopping once they exceed `MAX_SAMPLE_CHARACTERS`."""
    first_records = []
    character_count = 0
    for record in islice(records, MAX_SAMPLE_ROWS):
        first_records.append(record)
        character_count += len(record.cells) + sum(map(len, record.cells))
        if character_count > MAX_SAMPLE_CHARACTERS:
            break
    return first_records


def normalize_header(name: str) -> str:
    """Case-fold `name`, and collapse whitespace and underscores to single spaces."""
    return re.sub(r"[\s_]+", " ", name).strip().casefold()


def to_cell(value: Any, depth: int = 0) -> Cell:
    """Convert a typed value to the text that a spreadsheet displays: 7.0 becomes "7", and None or NaN becomes ""."""
    if isinstance(value, str):
        if len(value) > MAX_CELL_CHARACTERS:
            raise InvalidRowError(f"a cell has over {MAX_CELL_CHARACTERS:,} characters")
        return value
    if isinstance(value, list | tuple | dict):
        if depth >= MAX_NESTING_DEPTH:
            raise InvalidRowError(f"a value is nested over {MAX_NESTING_DEPTH} deep")
        if isinstance(value, dict):
            return {key: to_cell(item, depth + 1) for key, item in value.items()}
        return [to_cell(item, depth + 1) for item in value]
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return "" if math.isnan(value) else repr(value).removesuffix(".0")
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return "" if value is None else str(value)


def build_record(line: int, values: Iterable[Any], source: Any = None) -> Record:
    """Convert typed `values` to a record, which has an `error` if a value exceeds a limit."""
    try:
        return Record(line, [to_cell(value) for value in values], None, source)
    except InvalidRowError as error:
        return Record(line, [], str(error), source)


def check_uncompressed_size(filename: str, byte_count: int) -> None:
    if byte_count > MAX_UNCOMPRESSED_BYTES:
        message = f"The uncompressed size of {filename} exceeds the limit of {MAX_UNCOMPRESSED_BYTES >> 30} GB."
        raise InvalidInput(message, "training_file")
