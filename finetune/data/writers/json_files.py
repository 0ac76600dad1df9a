"""Writers for JSON Lines and JSON."""

from collections.abc import Iterator
from typing import Any, TextIO

from finetune.data.table import Record
from finetune.data.writers.annotations import Annotations, dump_json, load_json, load_source
from finetune.errors import InvalidInput


def _make_keys_unique(names: list[str]) -> list[str]:
    """Append its index to each name that duplicates an earlier one."""
    keys: dict[str, None] = {}
    for index, name in enumerate(names):
        while name in keys:
            name = f"{name}_{index}"
        keys[name] = None
    return list(keys)


def _build_objects(annotations: Annotations) -> Iterator[tuple[Record, dict[str, Any]]]:
    *keys, extra_key = _make_keys_unique([*annotations.table.columns, "extra_cells"])
    for record, added_values in annotations.rows:
        row = load_source(record)
        if not isinstance(row, dict):
            values = annotations.get_values(record, row)
            row = dict(zip(keys, values, strict=False))
            if extra_values := values[len(keys) :]:
                row[extra_key] = extra_values
        yield record, row | dict(zip(annotations.names, added_values, strict=True))


def write_json_lines(annotations: Annotations, output: TextIO, is_in_place: bool = False) -> None:
    """Write an object for each row. If `is_in_place`, a line that is not an object is copied as it is."""
    for record, row in _build_objects(annotations):
        is_copied = is_in_place and record.error and not isinstance(load_source(record), dict)
        output.write((record.source.rstrip("\r\n") if is_copied else dump_json(row)) + "\n")


def _load_document(annotations: Annotations) -> tuple[Any, Any]:
    """Return the input's document and its container of rows, or (None, None) if the input is not JSON."""
    if annotations.table.file_type != "json":
        return None, None
    with annotations.open_text().open() as stream:
        document = load_json(stream.read())
    key = annotations.table.format.key
    return document, document if key is None else document[key]


def write_json(annotations: Annotations, output: TextIO) -> None:
    """Write the input document with keys added to its rows, or a list of objects if the input is not JSON."""
    document, container = _load_document(annotations)
    if document is None:
        output.write("[\n" + ",\n".join(dump_json(row) for _, row in _build_objects(annotations)) + "\n]\n")
        return
    elements = list(container.values()) if isinstance(container, dict) else container
    annotated_rows = list(annotations.rows)
    if len(elements) != len(annotated_rows):
        raise InvalidInput(f"{annotations.table.name} has a duplicate key that contains rows. Write .jsonl instead.")
    for element, (_, added_values) in zip(elements, annotated_rows, strict=True):
        if isinstance(element, dict):
            element.update(zip(annotations.names, added_values, strict=True))
    output.write(dump_json(document) + "\n")
