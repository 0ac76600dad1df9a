"""Streaming readers for Parquet and Arrow files."""

import json
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from finetune.data.readers.compression import ByteSource, check_expansion, get_size, open_seekable
from finetune.data.table import FileType, Record, Table, build_record, check_uncompressed_size
from finetune.errors import InvalidInput
from finetune.schemas.jobs import FileFormat

_BATCH_ROWS = 64
_MAX_ROWS = 100_000_000  # Run-length encoding can store any number of equal rows in a few bytes.


@contextmanager
def _open_parquet(source: ByteSource, filename: str) -> Iterator[Any]:
    try:
        with open_seekable(source) as stream, pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InvalidInput(f"{filename} is a corrupt Parquet file ({error}).", "training_file") from error


def _read_class_features(schema: Any) -> dict[str, Any]:
    """Return the Hugging Face `datasets` features that contain a `ClassLabel`, by column name."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {column: feature for column, feature in features.items() if '"ClassLabel"' in json.dumps(feature)}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}


def _decode_classes(value: Any, feature: Any) -> Any:
    """Replace class indexes by their names, at any depth of lists and structs."""
    match feature, value:
        case ([element_feature], _) | ({"_type": str(), "feature": element_feature}, _):
            return _decode_classes(value, element_feature)
        case dict(), list():
            return [_decode_classes(item, feature) for item in value]
        case {"_type": "ClassLabel", "names": list(names)}, int():
            return names[value] if 0 <= value < len(names) else None  # -1 means unlabelled.
        case dict(), dict():
            return {key: _decode_classes(item, feature.get(key)) for key, item in value.items()}
    return value


def _build_table(filename: str, schema: Any, iter_batches: Callable[[], Iterator[Any]], file_type: FileType) -> Table:
    columns = schema.names
    class_features = _read_class_features(schema)

    def iter_rows() -> Iterator[tuple]:
        decoded_size = 0  # Dictionary encoding stores a repeated value once, so a declared size can be far too small.
        for batch in iter_batches():
            decoded_size += batch.nbytes
            check_uncompressed_size(filename, decoded_size)
            column_values = [
                _decode_classes(array.to_pylist(), class_features.get(name))
                for name, array in zip(columns, batch.columns, strict=True)
            ]
            yield from zip(*column_values, strict=True)

    def iter_records() -> Iterator[Record]:
        return (build_record(row_number, values, values) for row_number, values in enumerate(iter_rows(), 1))

    return Table(filename, list(columns), FileFormat(), iter_records, file_type)


def _check_row_count(filename: str, row_count: int) -> None:
    if row_count > _MAX_ROWS:
        raise InvalidInput(f"{filename} exceeds the limit of {_MAX_ROWS:,} rows.", "training_file")


def read_parquet(source: ByteSource, filename: str) -> Table:
    with _open_parquet(source, filename) as file:
        metadata = file.metadata
        schema = file.schema_arrow
        declared_size = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    check_uncompressed_size(filename, declared_size)
    _check_row_count(filename, metadata.num_rows)

    def iter_batches() -> Iterator[Any]:
        with _open_parquet(source, filename) as file:
            yield from file.iter_batches(_BATCH_ROWS, use_threads=False)

    return _build_table(filename, schema, iter_batches, "parquet")


@contextmanager
def _open_arrow(source: ByteSource, filename: str, open_reader: Any = pa.ipc.open_stream) -> Iterator[Any]:
    """Open the IPC stream format, which `datasets` saves, or the file format, which is that stream after 8 bytes."""
    try:
        with open_seekable(source) as stream:
            stream.seek(8 if stream.read(6) == b"ARROW1" else 0)
            yield open_reader(stream)
    except (pa.ArrowException, OSError, ValueError, OverflowError, struct.error) as error:
        raise InvalidInput(f"{filename} is a corrupt Arrow file ({error}).", "training_file") from error


def _follow_offset(metadata: bytes, position: int) -> int:
    return position + struct.unpack_from("<I", metadata, position)[0]


def _find_child(metadata: bytes, table_position: int, field_index: int) -> int:
    """Return the position of the table or vector in a field of a FlatBuffers table, or 0 if the field is absent."""
    vtable_position = table_position - struct.unpack_from("<i", metadata, table_position)[0]
    slot = 4 + 2 * field_index
    if slot >= struct.unpack_from("<H", metadata, vtable_position)[0]:
        return 0
    offset = struct.unpack_from("<H", metadata, vtable_position + slot)[0]
    return _follow_offset(metadata, table_position + offset) if offset else 0


def _read_uncompressed_size(message: Any) -> int:
    """Return the size that the compressed buffers of an IPC message declare. pyarrow has no API for it.

    The field indexes are those of Arrow's Message.fbs.
    """
    if message.type not in ("record batch", "dictionary"):
        return 0
    metadata = message.metadata.to_pybytes()
    batch = _find_child(metadata, _follow_offset(metadata, 0), 2)  # Message.header
    if message.type == "dictionary":
        batch = _find_child(metadata, batch, 1)  # DictionaryBatch.data
    vector = _find_child(metadata, batch, 2)  # RecordBatch.buffers
    if not vector or not _find_child(metadata, batch, 3):  # RecordBatch.compression
        return 0
    buffer_count = struct.unpack_from("<I", metadata, vector)[0]
    buffers = struct.iter_unpack("<qq", metadata[vector + 4 : vector + 4 + 16 * buffer_count])
    body = message.body or b""
    # A buffer starts with its uncompressed size, or with -1 if it is stored uncompressed.
    return sum(max(struct.unpack_from("<q", body, offset)[0], 0) for offset, length in buffers if length)


def read_arrow(source: ByteSource, filename: str) -> Table:
    file_size = get_size(source)
    with _open_arrow(source, filename, pa.ipc.MessageReader.open_stream) as messages:
        check_expansion(filename, file_size, sum(map(_read_uncompressed_size, messages)))
    decoded_size = 0
    row_count = 0
    with _open_arrow(source, filename) as reader:
        schema = reader.schema
        for batch in reader:
            batch.validate(full=True)
            decoded_size += batch.nbytes
            row_count += batch.num_rows
            check_expansion(filename, file_size, decoded_size)
            _check_row_count(filename, row_count)

    def iter_batches() -> Iterator[Any]:
        with _open_arrow(source, filename) as reader:
            for batch in reader:
                for start in range(0, batch.num_rows, _BATCH_ROWS):
                    yield batch.slice(start, _BATCH_ROWS)

    return _build_table(filename, schema, iter_batches, "other")
