"""Streamed access to compressed files, within the limits on their uncompressed size."""

import bz2
import gzip
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from finetune.data.table import check_uncompressed_size
from finetune.errors import InvalidInput

_MAX_COMPRESSION_RATIO = 200
_MIN_RATIO_CHECK_BYTES = 64 << 20
_OPENERS: dict[bytes, Callable[[Path], Any]] = {  # By a pattern of the file's first bytes.
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}


@dataclass(frozen=True)
class CompressedFile:
    """The content of a compressed file or of an archive member, which is decompressed each time it is opened."""

    open_stream: Callable[[], IO[bytes]]
    size: int

    def open(self, mode: str) -> IO[bytes]:
        """Return a binary stream, as `Path.open("rb")` does."""
        return self.open_stream()


ByteSource = Path | CompressedFile


def get_size(source: ByteSource) -> int:
    return source.stat().st_size if isinstance(source, Path) else source.size


def read_signature(source: ByteSource) -> bytes:
    with source.open("rb") as stream:
        return stream.read(512)


@contextmanager
def open_seekable(source: ByteSource) -> Iterator[IO[bytes]]:
    """Open `source` for random access. Compressed content is copied to a temporary file that has no name."""
    with source.open("rb") as stream:
        if isinstance(source, Path):
            yield stream
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield copy


def check_expansion(filename: str, compressed_size: int, uncompressed_size: int) -> None:
    """Raise `InvalidInput` if `uncompressed_size` exceeds the absolute limit or that on the compression ratio."""
    check_uncompressed_size(filename, uncompressed_size)
    if uncompressed_size > max(_MAX_COMPRESSION_RATIO * compressed_size, _MIN_RATIO_CHECK_BYTES):
        message = f"The compression ratio of {filename} exceeds the limit of {_MAX_COMPRESSION_RATIO}."
        raise InvalidInput(message, "training_file")


@contextmanager
def convert_archive_errors(filename: str) -> Iterator[None]:
    """Convert the errors of the decompression libraries to `InvalidInput`."""
    try:
        yield
    # zipfile raises RuntimeError for an encrypted member or an unknown compression method.
    except (OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        problem = f"{filename} is a corrupt or encrypted archive ({type(error).__name__})"
        raise InvalidInput(f"{problem}. Upload the extracted file.", "training_file") from error


def verify_stream(path: Path, filename: str, open_stream: Callable[[], IO[bytes]]) -> CompressedFile:
    """Decompress a stream of the file at `path` once, to check its checksum and its size, and return it."""
    compressed_size = path.stat().st_size
    size = 0
    with convert_archive_errors(filename), open_stream() as stream:
        while block := stream.read(1 << 20):
            size += len(block)
            check_expansion(filename, compressed_size, size)
    return CompressedFile(open_stream, size)


def decompress_file(path: Path, filename: str) -> ByteSource:
    """Return the content of a gzip, bzip2 or xz file, and `path` for any other file."""
    signature = read_signature(path)
    for pattern, open_file in _OPENERS.items():
        if re.match(pattern, signature):
            return verify_stream(path, filename, partial(open_file, path))
    return path
