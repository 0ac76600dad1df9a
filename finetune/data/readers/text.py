"""Encoding detection, line-by-line access to text files, and the reader for plain text."""

import codecs
import io
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import groupby, islice
from statistics import fmean
from typing import TextIO

import chardet

from finetune.data.readers.compression import ByteSource
from finetune.data.table import MAX_CELL_CHARACTERS, Record, Table, build_record
from finetune.errors import InvalidInput
from finetune.schemas.jobs import FileFormat

MAX_LINE_CHARACTERS = 3 * MAX_CELL_CHARACTERS
BLOCK_SIZE = 1 << 20
_MAX_PARAGRAPH_LINES = 100_000
_MIN_CONFIDENCE = 0.1  # Below this, chardet mistakes a few cp1252 characters for other code pages.


def _read_binary_lines(source: ByteSource) -> Iterator[bytes]:
    with source.open("rb") as stream:
        yield from iter(partial(stream.readline, 4096), b"")


def _filter_non_ascii_lines(lines: Iterator[bytes]) -> Iterator[bytes]:
    """Yield the lines that distinguish encodings: those with non-ASCII bytes, or the zero bytes of UTF-16 and 32."""
    return (line for line in lines if not line.isascii() or line.count(0) > 1)


def detect_encoding(iter_lines: Callable[[], Iterator[bytes]], filename: str, default: str | None) -> str:
    sample = b"".join(islice(_filter_non_ascii_lines(iter_lines()), 1000))
    results = chardet.detect_all(sample, ignore_threshold=True, prefer_superset=True, compat_names=False)
    scores = {codecs.lookup(result["encoding"]).name: result["confidence"] for result in results if result["encoding"]}
    best_encoding, confidence = next(iter(scores.items()), ("not a text file", 0))
    if best_encoding.startswith("utf"):
        return best_encoding
    # One invalid byte makes chardet rule out UTF-8. Reading a mixed file as UTF-8 reports that byte's line.
    is_utf8_by_line = (line.decode(errors="ignore").encode() == line for line in _filter_non_ascii_lines(iter_lines()))
    if scores and fmean(is_utf8_by_line) > 0.2:
        return "utf-8"
    default = default and codecs.lookup(default).name
    for preferred in (default, "cp1252"):
        if preferred in scores and scores[preferred] >= max(confidence - 0.05, confidence / 2):
            return preferred
    if confidence < _MIN_CONFIDENCE and default not in scores:
        message = f"{filename} is not UTF-8, and is probably {best_encoding}. Set format.encoding."
        raise InvalidInput(message, "format.encoding")
    return default if default and confidence < _MIN_CONFIDENCE else best_encoding


class TextFile:
    """A text file. The constructor detects the encoding if it is None, and checks that the whole file decodes.

    Attributes:
        head: The first `BLOCK_SIZE` characters, for format detection.
    """

    def __init__(
        self, source: ByteSource, name: str, encoding: str | None, default_encoding: str | None = None
    ) -> None:
        self._source = source
        self.name = name
        self.encoding = encoding or detect_encoding(partial(_read_binary_lines, source), name, default_encoding)
        line_count = 0
        try:
            with self.open() as stream:
                for chunk in iter(partial(stream.readline, BLOCK_SIZE), ""):
                    if chunk[-1] in "\r\n":
                        line_count += 1
                stream.seek(0)
                self.head = stream.read(BLOCK_SIZE)
        except UnicodeDecodeError as error:
            line_number = line_count + len(error.object[: error.start + 1].splitlines())
            problem = f"line {line_number} has the byte 0x{error.object[error.start]:02X}"
            message = f"{name} cannot be read as {self.encoding}: {problem}. Correct that line, or set format.encoding."
            raise InvalidInput(message, "format.encoding") from error
        except (ValueError, LookupError) as error:
            message = f"{name} cannot be read as {self.encoding} ({error}). Set format.encoding."
            raise InvalidInput(message, "format.encoding") from error
        if not self.head.strip():
            raise InvalidInput(f"{name} is empty.", "training_file")

    @cached_property
    def first_lines(self) -> list[str]:
        """The first 1,000 lines of `head` that are not blank, for format detection."""
        return list(islice(filter(str.strip, io.StringIO(self.head, newline="")), 1000))

    def open(self) -> TextIO:
        # utf-8-sig also reads files that have no byte-order mark.
        is_utf8 = self.encoding.lower().replace("_", "-") in ("utf-8", "utf8")
        return io.TextIOWrapper(self._source.open("rb"), "utf-8-sig" if is_utf8 else self.encoding, newline="")

    def iter_lines(self) -> Iterator[str]:
        """Yield each line with its original terminator."""
        with self.open() as stream:
            for line_number, line in enumerate(iter(partial(stream.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    message = f"{self.name} line {line_number} exceeds the limit of {MAX_LINE_CHARACTERS:,} characters."
                    raise InvalidInput(message, "training_file")
                yield line

    def iter_paragraphs(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the first line number and the lines of each run of non-blank lines."""
        for has_text, group in groupby(enumerate(self.iter_lines(), 1), key=lambda item: bool(item[1].strip())):
            while has_text and (numbered_lines := list(islice(group, _MAX_PARAGRAPH_LINES))):
                yield numbered_lines[0][0], [line for _, line in numbered_lines]


def read_plain_text(file: TextFile) -> Table:
    """Return a table with one row per paragraph, or one row per line if the file is a single paragraph."""
    groups = groupby(bool(line.strip()) for line in file.iter_lines())
    paragraphs = (group for has_text, group in groups if has_text)
    has_several_paragraphs = len(list(islice(paragraphs, 2))) > 1

    def iter_records() -> Iterator[Record]:
        for first_line_number, lines in file.iter_paragraphs():
            texts = ["".join(lines)] if has_several_paragraphs else lines
            for line_number, text in enumerate(texts, first_line_number):
                yield build_record(line_number, [text.rstrip("\r\n")])

    return Table(file.name, ["text"], FileFormat(encoding=file.encoding), iter_records)
