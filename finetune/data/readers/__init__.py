"""File readers. The format is detected mainly from the content, because file extensions are often wrong.

A file is read in four steps: its container, its records, the schema of the tool that exported it, and nested fields.
"""

import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from finetune.data.export_schemas import apply_export_schema
from finetune.data.nested_fields import add_nested_columns
from finetune.data.readers.compression import ByteSource, decompress_file, read_signature
from finetune.data.readers.conll import is_conll, read_conll
from finetune.data.readers.delimited import is_tabular, read_delimited
from finetune.data.readers.fasttext import is_fasttext, read_fasttext
from finetune.data.readers.json_files import read_json
from finetune.data.readers.text import TextFile, read_plain_text
from finetune.data.readers.zip_archive import ZipArchive
from finetune.data.table import Record, Table
from finetune.errors import InvalidInput
from finetune.schemas.jobs import FileFormat

_ZIP_SIGNATURE = b"PK\x03\x04"
_UNSUPPORTED_SIGNATURES = {  # By a pattern of the file's first bytes.
    rb"\xd0\xcf\x11\xe0": "an .xls or password-protected workbook. Save it as .xlsx with no password",
    rb"\x1f\x8b": "compressed twice. Decompress it before uploading",
    rb"%PDF-": "a PDF. Save its text as CSV or plain text",
    rb"(?s).{257}ustar[\0 ]": "a tar archive. Upload a zip archive, or the extracted file",
    rb"\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a": "a Zstandard, 7z or RAR archive. Upload the extracted file",
    rb"\x78\x9c": "a spaCy DocBin or other zlib data. Save each document's Doc.to_json() as JSON Lines",
    rb"\x89PNG|\xff\xd8\xff": "an image. Upload a file of texts",
    rb"(\xef\xbb\xbf)?\s*<\?xml ": "XML. Export it as CSV or JSON",
}
_CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".bmes")


def _read_text_file(
    file: TextFile, suffix: str, file_format: FileFormat, default_format: FileFormat, known_names: set[str]
) -> Table:
    if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\s*((\[\s*)?\{|\[\s*\[)\s*"', file.head):
        return read_json(file, file_format.key, default_format.key)
    if suffix in _CONLL_SUFFIXES or (not file_format.delimiter and is_conll(file)):
        return read_conll(file)
    if not file_format.delimiter:
        # A version that was trained on such lines as a table has labels that include the prefix.
        if default_format.header is not False and is_fasttext(file):
            return read_fasttext(file)
        if suffix in (".txt", ".md") and not is_tabular(file, default_format.delimiter, known_names):
            return read_plain_text(file)
    return read_delimited(file, file_format, default_format, known_names)


def _read_file(
    source: ByteSource,
    filename: str,
    suffix: str,
    file_format: FileFormat,
    default_format: FileFormat,
    known_names: set[str],
) -> Table:
    signature = read_signature(source)
    if signature.startswith(_ZIP_SIGNATURE):
        from finetune.data.readers.excel import read_excel

        return read_excel(source, filename, file_format, default_format, known_names)
    if signature.startswith((b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff")):
        from finetune.data.readers.parquet import read_arrow, read_parquet

        return (read_parquet if signature.startswith(b"PAR1") else read_arrow)(source, filename)
    for pattern, problem in _UNSUPPORTED_SIGNATURES.items():
        if re.match(pattern, signature):
            raise InvalidInput(f"{filename} is {problem}.", "training_file")
    file = TextFile(source, filename, file_format.encoding, default_format.encoding)
    return _read_text_file(file, suffix, file_format, default_format, known_names)


def _concatenate_shards(shards: list[Table]) -> Table:
    if len(shards) == 1:
        return shards[0]
    if any(shard.columns != shards[0].columns for shard in shards):
        raise InvalidInput(f"The shards in {shards[0].name} have different columns.", "training_file")

    def iter_records() -> Iterator[Record]:
        records = (record for shard in shards for record in shard.iter_records())
        return (record._replace(line=row_number) for row_number, record in enumerate(records, 1))

    return replace(shards[0], iter_records=iter_records)


def _open_zip_archive(path: Path, filename: str) -> ZipArchive | None:
    """Return the file as an archive, or None if it is not a zip archive or is a workbook."""
    if not read_signature(path).startswith(_ZIP_SIGNATURE) or not zipfile.is_zipfile(path):
        return None
    archive = ZipArchive(path, filename)
    return None if archive.is_office_document else archive


def _read_container(
    path: Path, filename: str, file_format: FileFormat, default_format: FileFormat, known_names: set[str]
) -> Table:
    def read_source(source: ByteSource, name: str) -> Table:
        suffix = Path(re.sub(r"\.(gz|bz2|xz)$", "", name.lower())).suffix
        table = _read_file(source, filename, suffix, file_format, default_format, known_names)
        return table if source is path else replace(table, is_packed=True)

    archive = _open_zip_archive(path, filename)
    if archive is None:
        return read_source(decompress_file(path, filename), filename)
    member, names = archive.select_dataset(file_format.member, default_format.member)
    if member in archive.class_roots:
        table = archive.read_class_directories(names, file_format.encoding)
    else:
        table = _concatenate_shards([read_source(archive.open_member(name), name) for name in names])
    return replace(table, format=table.format.model_copy(update={"member": member[:512]}))


def unpack_file(path: Path, filename: str) -> ByteSource:
    """Return the content of a compressed file or of a zip archive of one file, and `path` for any other file."""
    archive = _open_zip_archive(path, filename)
    if archive is None:
        return decompress_file(path, filename)
    if len(archive.member_names) != 1:
        raise InvalidInput(f"{filename} is a zip archive, which must contain exactly one file.")
    return archive.open_member(archive.member_names[0])


def open_table(
    path: Path, filename: str, file_format: FileFormat, known_names: set[str], default_format: FileFormat | None = None
) -> Table:
    """Detect a file's format, and return it as a table.

    Args:
        path: The file on disk.
        filename: The user's name for the file, which provides the extension and appears in error messages.
        file_format: The requested format. Fields that are None are detected.
        known_names: The normalized column names that identify a header row, including those of the request.
        default_format: The fallback for fields that the content leaves ambiguous.
    """
    table = _read_container(path, filename, file_format, default_format or FileFormat(), known_names)
    return add_nested_columns(apply_export_schema(table), known_names)
