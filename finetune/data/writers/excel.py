"""Writers for .xlsx workbooks."""

import datetime
import re
import zipfile
from decimal import Decimal
from html import escape
from pathlib import Path
from typing import Any

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.utils import get_column_letter

from finetune.data.readers.excel import MAX_SHEET_ROWS, open_workbook
from finetune.data.table import MAX_COLUMNS
from finetune.data.writers.annotations import Annotations, format_value
from finetune.errors import InvalidInput

_MAX_CELL_CHARACTERS = 32_767
_MAX_DIGITS = 15
# Characters that XML forbids or normalizes, and the underscore of text that already looks like an escape.
_NEEDS_ESCAPE_PATTERN = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_ROW_PATTERN = re.compile(
    r"<(?P<prefix>(?:\w+:)?)row\b(?P<attributes>[^>]*?)(?:/>|>(?P<cells>.*?)</(?P=prefix)row>)", re.S
)
_ROW_NUMBER_PATTERN = re.compile(r"""\sr=["'](\d+)""")
# Optional declarations of the used range, which added cells would invalidate.
_SPANS_PATTERN = re.compile(r"""\sspans=["'][^"']*["']""")
_DIMENSION_PATTERN = re.compile(r"""(<(?:\w+:)?dimension\s+ref=["'])[^"']*""")


def _check_sheet_size(row_count: int, column_count: int) -> None:
    if row_count > MAX_SHEET_ROWS or column_count > MAX_COLUMNS:
        limits = f"{MAX_SHEET_ROWS:,} rows and {MAX_COLUMNS:,} columns"
        raise InvalidInput(f"The output exceeds Excel's limit of {limits}. Write .csv or .jsonl instead.")


def _escape_text(text: str, row_number: int) -> str:
    escaped = _NEEDS_ESCAPE_PATTERN.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
    if len(escaped) > _MAX_CELL_CHARACTERS:
        problem = f"Row {row_number} has a cell of over {_MAX_CELL_CHARACTERS:,} characters, which Excel cannot store"
        raise InvalidInput(f"{problem}. Write .csv or .jsonl instead.")
    return escaped


def _has_excel_type(value: Any) -> bool:
    """Return whether Excel can store `value` as a number, a boolean or a time, with no loss."""
    if isinstance(value, float):
        return Decimal(value).is_finite()
    if isinstance(value, int | Decimal):
        return len(Decimal(value).as_tuple().digits) <= _MAX_DIGITS or str(value) == repr(float(value))
    return isinstance(value, datetime.date | datetime.time | datetime.timedelta) and not getattr(value, "tzinfo", None)


def _build_cell(sheet: Any, value: Any, row_number: int) -> Any:
    if value is None or _has_excel_type(value):
        return float(value) if isinstance(value, Decimal) else value
    cell = WriteOnlyCell(sheet, _escape_text(format_value(value), row_number))
    cell.data_type = "s"  # Otherwise openpyxl stores a string that starts with "=" as a formula.
    return cell


def write_workbook(annotations: Annotations, path: Path) -> None:
    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet()
    try:
        for row_number, values in enumerate(annotations.iter_output_rows(), 1):
            _check_sheet_size(row_number, len(values))
            sheet.append([_build_cell(sheet, value, row_number) for value in values])
    finally:  # Saving also removes the temporary file of a write-only sheet.
        workbook.save(path)


def _format_cell_xml(prefix: str, value: Any, row_number: int, column_number: int) -> str:
    open_tag = f'<{prefix}c r="{get_column_letter(column_number)}{row_number}"'
    if not isinstance(value, str):
        return f"{open_tag}><{prefix}v>{value}</{prefix}v></{prefix}c>"
    text = f'<{prefix}t xml:space="preserve">{escape(_escape_text(value, row_number))}</{prefix}t>'
    return f'{open_tag} t="inlineStr"><{prefix}is>{text}</{prefix}is></{prefix}c>'


def _extend_sheet_xml(xml: str, added_by_row: dict[int | None, list[Any]], first_column: int, last_column: int) -> str:
    row_number = 0

    def extend_row(row: re.Match[str]) -> str:
        nonlocal row_number
        number_match = _ROW_NUMBER_PATTERN.search(row["attributes"])
        row_number = int(number_match[1]) if number_match else row_number + 1
        prefix = row["prefix"]
        added_cells = "".join(
            _format_cell_xml(prefix, value, row_number, column_number)
            for column_number, value in enumerate(added_by_row.get(row_number, ()), first_column)
            if value not in (None, "")
        )
        return (
            f"<{prefix}row{_SPANS_PATTERN.sub('', row['attributes'])}>{row['cells'] or ''}{added_cells}</{prefix}row>"
        )

    extended_xml = _ROW_PATTERN.sub(extend_row, xml)
    return _DIMENSION_PATTERN.sub(rf"\g<1>A1:{get_column_letter(last_column)}{row_number}", extended_xml, count=1)


def extend_workbook(annotations: Annotations, path: Path) -> None:
    """Copy the input, and add the new cells to the right of its sheet's last cell.

    Only that sheet's XML is edited: loading and saving with openpyxl would drop formulas' values, charts and shapes.
    """
    table = annotations.table
    with open_workbook(annotations.path, table.name) as workbook:
        sheet = workbook[table.format.sheet]
        sheet.reset_dimensions()
        width = max(map(len, sheet.iter_rows(values_only=True)))
        sheet_member = sheet._worksheet_path
    last_column = width + len(annotations.names)
    _check_sheet_size(0, last_column)
    added_by_row: dict[int | None, list[Any]] = {record.line: values for record, values in annotations.rows}
    added_by_row[table.header_line] = annotations.names
    with zipfile.ZipFile(annotations.path) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
        for member in source.namelist():
            content = source.read(member)
            if member == sheet_member:
                content = _extend_sheet_xml(content.decode(), added_by_row, width + 1, last_column).encode()
            target.writestr(member, content)
