"""Writers that add columns to a table. They raise `InvalidInput` rather than lose an input value."""

import shutil
import sys
import tempfile
from pathlib import Path

from finetune.data.table import FileType, Table
from finetune.data.writers.annotations import Annotations
from finetune.data.writers.delimited import extend_delimited, write_delimited
from finetune.data.writers.json_files import write_json, write_json_lines
from finetune.errors import InvalidInput

_FILE_TYPE_BY_SUFFIX: dict[str, FileType] = {
    ".csv": "delimited",
    ".tsv": "delimited",
    ".xlsx": "excel",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
}


def _choose_file_type(table: Table, output: Path, is_in_place: bool) -> FileType:
    if is_in_place:
        if table.file_type == "other":
            raise InvalidInput(
                f"{table.name} has a layout that columns cannot be added to in place. Write to another file."
            )
        return table.file_type
    file_type = _FILE_TYPE_BY_SUFFIX.get(output.suffix.lower())
    if file_type is None:
        suffixes = ", ".join(_FILE_TYPE_BY_SUFFIX)
        raise InvalidInput(f"The name of the output, {output.name}, must end in one of {suffixes}.")
    if file_type == "parquet" and table.file_type != "parquet":
        raise InvalidInput(f"Parquet is written only from Parquet, which {table.name} is not. Write .jsonl instead.")
    return file_type


def _choose_delimiter(table: Table, path: Path) -> str:
    if path.suffix.lower() == ".tsv":
        return "\t"
    return "," if table.format.delimiter in (None, "\t") else str(table.format.delimiter)


def _write_text_file(annotations: Annotations, path: Path, file_type: FileType, is_in_place: bool) -> None:
    # Excel needs the byte-order mark to read UTF-8. A backslash-escaped lone surrogate is valid JSON.
    encoding = "utf-8-sig" if file_type == "delimited" else "utf-8"
    with path.open("w", encoding=encoding, newline="", errors="backslashreplace") as output:
        if file_type == "json":
            write_json(annotations, output)
        elif file_type == "jsonl":
            write_json_lines(annotations, output, is_in_place)
        elif is_in_place:
            extend_delimited(annotations, output)
        else:
            write_delimited(annotations, output, _choose_delimiter(annotations.table, path))


def _write_file(annotations: Annotations, path: Path, file_type: FileType, is_in_place: bool) -> None:
    if file_type == "excel":
        from finetune.data.writers.excel import extend_workbook, write_workbook

        if annotations.table.file_type == "excel":
            extend_workbook(annotations, path)
        else:
            write_workbook(annotations, path)
    elif file_type == "parquet":
        from finetune.data.writers.parquet import extend_parquet

        extend_parquet(annotations, path)
    else:
        _write_text_file(annotations, path, file_type, is_in_place)


def write_annotated(annotations: Annotations, output: Path | None, as_json: bool) -> None:
    """Write `output` atomically. If it is None, write CSV to stdout, or JSON Lines if `as_json`."""
    if output is None:
        if as_json:
            write_json_lines(annotations, sys.stdout)
        else:
            write_delimited(annotations, sys.stdout, annotations.table.format.delimiter or ",")
        return
    is_in_place = output.exists() and output.samefile(annotations.path)
    file_type = _choose_file_type(annotations.table, output, is_in_place)
    resolved_path = output.resolve()  # Replace a symbolic link's target, not the link.
    with tempfile.TemporaryDirectory(dir=resolved_path.parent) as temp_directory:
        temp_path = Path(temp_directory, output.name)
        _write_file(annotations, temp_path, file_type, is_in_place)
        if resolved_path.exists():
            shutil.copymode(resolved_path, temp_path)
        temp_path.replace(resolved_path)
