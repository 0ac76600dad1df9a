"""Reader for one sheet of an .xlsx workbook."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from finetune.data.readers.compression import ByteSource, check_expansion, open_seekable
from finetune.data.readers.header_detection import build_table
from finetune.data.table import Record, Table, build_record, normalize_header
from finetune.errors import InvalidInput
from finetune.schemas.jobs import FileFormat

MAX_SHEET_ROWS = 2**20  # Excel's limit.

warnings.filterwarnings("ignore", module="openpyxl")  # They concern styles and extensions, which are not read.


@contextmanager
def open_workbook(source: ByteSource, filename: str) -> Iterator[Any]:
    """Open a workbook read-only. Any exception in the `with` block is converted to `InvalidInput`."""
    try:
        with open_seekable(source) as stream:
            uncompressed_size = sum(member.file_size for member in zipfile.ZipFile(stream).infolist())
            check_expansion(filename, stream.seek(0, io.SEEK_END), uncompressed_size)
            with closing(openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)) as workbook:
                yield workbook
    except InvalidInput:
        raise
    except Exception as error:  # A corrupt file can raise exceptions from zipfile, zlib, the XML parser or openpyxl.
        problem = f"{filename} is a zip archive, but not a readable .xlsx workbook ({type(error).__name__})"
        raise InvalidInput(
            f"{problem}. Upload the extracted file, or save it as .xlsx or CSV.", "training_file"
        ) from error


def _iter_sheet_rows(sheet: Any) -> Iterator[Record]:
    """Yield the rows that are not blank."""
    sheet.reset_dimensions()  # Some writers declare incorrect dimensions.
    for row_number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if row_number > MAX_SHEET_ROWS:
            raise InvalidInput(f"The sheet {sheet.title!r} has over {MAX_SHEET_ROWS:,} rows.", "training_file")
        unescaped = tuple(unescape(value) if isinstance(value, str) else value for value in values)
        record = build_record(row_number, unescaped, unescaped)
        if record.error or any(str(cell).strip() for cell in record.cells):
            yield record


def _read_sheet(source: ByteSource, filename: str, title: str) -> Iterator[Record]:
    with open_workbook(source, filename) as workbook:
        yield from _iter_sheet_rows(workbook[title])


def _find_sheet(workbook: Any, filename: str, requested: str | int) -> str:
    """Return the title of the sheet whose title or index is `requested`."""
    titles = [sheet.title for sheet in workbook.worksheets]
    for index, title in enumerate(titles):
        if requested == index or normalize_header(str(requested)) == normalize_header(title):
            return title
    raise InvalidInput(f"{filename} has no sheet {requested!r}. Its sheets are {titles[:50]}.", "format.sheet")


def _detect_sheet(workbook: Any, filename: str, default_format: FileFormat, known_names: set[str]) -> str:
    """Return the title of the sheet that contains the data, preferring one with a header of `known_names`."""
    first_rows_by_title = {
        sheet.title: list(islice(_iter_sheet_rows(sheet), 10))
        for sheet in workbook.worksheets
        if sheet.sheet_state == "visible" or sheet.title == default_format.sheet
    }
    non_empty_titles = [title for title, rows in first_rows_by_title.items() if rows]
    if not non_empty_titles:
        non_empty_titles = [sheet.title for sheet in workbook.worksheets[:1]]
    titles_with_header = [
        title
        for title, rows in first_rows_by_title.items()
        if any(sum(normalize_header(str(cell)) in known_names for cell in row.cells) > 1 for row in rows)
    ]
    candidates = titles_with_header or non_empty_titles
    if default_format.sheet in (non_empty_titles if default_format.header is False else candidates):
        return str(default_format.sheet)
    if len(candidates) != 1:
        raise InvalidInput(f"{filename} has data on the sheets {candidates[:50]}. Set format.sheet.", "format.sheet")
    return candidates[0]


def read_excel(
    source: ByteSource, filename: str, file_format: FileFormat, default_format: FileFormat, known_names: set[str]
) -> Table:
    with open_workbook(source, filename) as workbook:
        if file_format.sheet is None:
            title = _detect_sheet(workbook, filename, default_format, known_names)
        else:
            title = _find_sheet(workbook, filename, file_format.sheet)
    detected_format = FileFormat(sheet=title, header=file_format.header)
    iter_rows = partial(_read_sheet, source, filename, title)
    return build_table(filename, iter_rows, detected_format, default_format.header, known_names, "excel")
