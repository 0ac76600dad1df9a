"""Reader for zip archives, which contain a data file, its shards, or a directory of text files for each class."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from finetune.data.readers.compression import CompressedFile, check_expansion, convert_archive_errors, verify_stream
from finetune.data.readers.text import MAX_LINE_CHARACTERS, detect_encoding
from finetune.data.table import ExportSchema, Record, Table, build_record
from finetune.errors import InvalidInput
from finetune.schemas.jobs import FileFormat

# Files that archivers, dataset authors and `datasets.save_to_disk` add beside the data.
_AUXILIARY_PATTERN = re.compile(
    r"(^|/)(\.[^/.]|__MACOSX/|(readme|licen[cs]e)(\.\w+)?$|(dataset_info|dataset_dict|state)\.json$"
    r"|thumbs\.db$|desktop\.ini$)",
    re.IGNORECASE,
)
_SHARD_PATTERN = re.compile(r"-\d{5}-of-\d{5}")
_DOCUMENT_SUFFIX_PATTERN = re.compile(r"(\.txt|\.text|\.md|\.eml|\.\d+)?", re.IGNORECASE)
_SPLIT_NAMES = {"train", "test", "dev", "val", "valid", "validation"}


def _get_member_name(member: zipfile.ZipInfo) -> str:
    """Return a member's path. macOS and Linux write UTF-8 without its flag, and Windows may write backslashes."""
    name = member.filename
    if not member.flag_bits & 0x800:
        try:
            name = name.encode("cp437").decode()
        except UnicodeError:
            name = member.filename
    return name.replace("\\", "/")


def _open_member(path: Path, member: zipfile.ZipInfo) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:  # The file stays open until the member is closed.
        return archive.open(member)


class ZipArchive:
    """The data files of a zip archive, by path. The constructor checks their total uncompressed size."""

    def __init__(self, path: Path, filename: str) -> None:
        self._path = path
        self._filename = filename
        with convert_archive_errors(filename), zipfile.ZipFile(path) as archive:
            members = {_get_member_name(member): member for member in archive.infolist()}
        check_expansion(filename, path.stat().st_size, sum(member.file_size for member in members.values()))
        self.is_office_document = not members.keys().isdisjoint({"[Content_Types].xml", "xl/workbook.xml", "mimetype"})
        self._members = {
            name: members[name] for name in sorted(members) if name[-1:] != "/" and not _AUXILIARY_PATTERN.search(name)
        }
        self.member_names = list(self._members)
        self.class_roots = self._find_class_roots()

    def _find_class_roots(self) -> dict[str, list[str]]:
        """Map each directory that has several class directories to the documents in those."""
        documents = defaultdict(list)
        for path in map(PurePosixPath, self._members):
            is_document = _DOCUMENT_SUFFIX_PATTERN.fullmatch(path.suffix)
            if is_document and path.parent.name and path.parent.name.lower() not in _SPLIT_NAMES:
                documents[str(path.parent.parent)].append(path)
        return {
            root: [str(path) for path in paths if str(path) in self._members]
            for root, paths in documents.items()
            if len({path.parent for path in paths}) > 1
        }

    def select_dataset(self, requested: str | None, default: str | None) -> tuple[str, list[str]]:
        """Return the name and the members of the `requested` dataset, or else of the only one, or of `default`."""
        datasets = defaultdict(list, self.class_roots)
        documents = {name for names in self.class_roots.values() for name in names}
        for name in self._members:
            if name not in documents:
                datasets[_SHARD_PATTERN.sub("", name)].append(name)
        candidates = list(self.class_roots or datasets)
        selected = requested or (candidates[0] if len(candidates) == 1 else default)
        if selected and selected in datasets:
            return selected, datasets[selected]
        if not candidates:
            raise InvalidInput(f"{self._filename} is a zip archive with no data file.", "training_file")
        problem = f"{self._filename} is a zip archive of {candidates[:50]}"
        raise InvalidInput(f"{problem}. Set format.member to a data file or to class directories.", "format.member")

    def open_member(self, name: str) -> CompressedFile:
        return verify_stream(self._path, self._filename, partial(_open_member, self._path, self._members[name]))

    def _iter_documents(self, names: list[str]) -> Iterator[bytes]:
        with convert_archive_errors(self._filename), zipfile.ZipFile(self._path) as archive:
            for name in names:
                with archive.open(self._members[name]) as stream:
                    yield stream.read(4 * MAX_LINE_CHARACTERS)  # A longer document exceeds the limit on a cell.

    def read_class_directories(self, names: list[str], encoding: str | None) -> Table:
        """Return a table with one row for each document, whose label is the name of its directory."""

        def iter_lines() -> Iterator[bytes]:
            return (line[:4096] for content in self._iter_documents(names) for line in content.splitlines(True))

        encoding = encoding or detect_encoding(iter_lines, self._filename, None)

        def iter_records() -> Iterator[Record]:
            for row_number, (name, content) in enumerate(zip(names, self._iter_documents(names), strict=True), 1):
                try:
                    text = content.decode(encoding).removeprefix("\ufeff")
                except (ValueError, LookupError):
                    yield Record(row_number, [], "the document cannot be decoded with format.encoding", name)
                else:
                    yield build_record(row_number, [text, PurePosixPath(name).parent.name, name])

        schema = ExportSchema("class directories", metadata=("file",))
        columns = ["text", "label", "file"]
        return Table(self._filename, columns, FileFormat(encoding=encoding), iter_records, schema=schema)
