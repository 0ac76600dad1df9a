"""Streaming readers for JSON Lines and JSON documents. Numbers keep their source text, so 7, 7.0 and "007" differ."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, zip_longest
from typing import Any

import ijson

from finetune.data.readers.text import TextFile
from finetune.data.serialized_cells import decode_json
from finetune.data.table import MAX_COLUMNS, MAX_NESTING_DEPTH, ExportSchema, FileType, Record, Table, build_record
from finetune.errors import InvalidInput
from finetune.schemas.jobs import FileFormat

# Reads a file from the start, and yields each row's 1-based number and its JSON value or `JsonLine`.
_RowReader = Callable[[], Iterator[tuple[int, Any]]]
_START_EVENTS = ("start_map", "start_array")
_END_EVENTS = ("end_map", "end_array")


class JsonLine(str):
    """The text of one line of JSON Lines, which may be malformed."""


def _parse_line(line: str) -> Any:
    """Return the JSON value in `line`, or None if it is malformed."""
    try:
        return decode_json(line)
    except (ValueError, RecursionError):
        return None


def _iter_json_lines(file: TextFile) -> Iterator[tuple[int, Any]]:
    return ((line_number, JsonLine(line)) for line_number, line in enumerate(file.iter_lines(), 1) if line.strip())


def _load_row(source: Any) -> Any:
    """Return a row's JSON value. spaCy's pair of a text and its annotations becomes one object."""
    row = _parse_line(source) if isinstance(source, JsonLine) else source
    if not _is_spacy_pair(row):
        return row
    return {"text": row[0]} | (row[1] if isinstance(row[1], dict) else {"entities": row[1]})


def _is_spacy_pair(row: Any) -> bool:
    match row:
        case [str(), dict()]:
            return True
        case [str(), list(entities)]:
            return all(isinstance(entity, list) and len(entity) == 3 for entity in entities)
    return False


def _is_column_oriented(document: dict[str, Any]) -> bool:
    return isinstance(document.get("text", document.get("prompt")), list | dict)


def _is_json_lines(file: TextFile) -> bool:
    lines = re.split(r"[\r\n]+", file.head.strip())
    if len(lines) == 1:  # Either a single row, or a document that contains the rows.
        row = _parse_line(lines[0])
        if not isinstance(row, dict):
            return file.name.lower().endswith((".jsonl", ".ndjson")) and lines[0].startswith("{")
        return bool({"messages", "tokens", "text", "prompt"} & set(row)) and not _is_column_oriented(row)
    if _is_spacy_pair(_parse_line(lines[0])):
        return True
    if lines[0].startswith("[") or lines[0].rstrip().endswith(("{", "[")):
        return False
    return any(line.startswith("{") and isinstance(_parse_line(line), dict) for line in lines)


def _iter_events(file: TextFile) -> Iterator[tuple[int, str, Any]]:
    """Yield (depth, event, value) for each ijson event, where depth is the number of enclosing lists and objects."""
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events)
    depth = 0
    try:
        with file.open() as stream:
            while True:
                block = stream.read(1 << 16)
                if block:
                    parser.send(block.encode())
                else:
                    parser.close()
                for event, value in events:
                    if event in _END_EVENTS:
                        depth -= 1
                    yield depth, event, value
                    if event in _START_EVENTS:
                        depth += 1
                        if depth > MAX_NESTING_DEPTH:
                            raise InvalidInput(f"{file.name} is nested over {MAX_NESTING_DEPTH} deep.", "training_file")
                del events[:]
                if not block:
                    return
    except (ijson.JSONError, ValueError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InvalidInput(f"{file.name} is neither JSON nor JSON Lines ({cause}).", "training_file") from error


def _iter_elements(file: TextFile, key: str | None) -> Iterator[tuple[int, Any]]:
    """Yield the numbered values of the list or object under `key`, or of the top-level list if `key` is None."""
    element_depth = 1 if key is None else 2
    is_in_container = key is None
    element_count = 0
    builder = ijson.ObjectBuilder()
    for depth, event, value in _iter_events(file):
        if depth < element_depth:
            if event == "map_key":
                is_in_container = value == key
        elif is_in_container and not (depth == element_depth and event == "map_key"):
            builder.event(event, value)
            if depth == element_depth and event not in _START_EVENTS:
                element_count += 1
                yield element_count, builder.value
                builder = ijson.ObjectBuilder()


def _find_containers(file: TextFile) -> dict[str, bool]:
    """Map each top-level key whose value is a non-empty list or object to whether its first element is an object."""
    containers: dict[str, bool] = {}
    key = ""
    for depth, event, value in _iter_events(file):
        if depth == 1 and event == "map_key":
            key = value
        elif depth == 2 and event != "map_key" and len(containers) <= MAX_COLUMNS:
            containers.setdefault(key, event == "start_map")
    return containers


def _transpose_columns(file: TextFile, names: list[str]) -> Iterator[tuple[int, Any]]:
    """Yield the rows of a document that has a list for each column, or an object as pandas writes."""
    for row_number, elements in enumerate(zip_longest(*(_iter_elements(file, name) for name in names)), 1):
        values = [element[1] for element in elements if element]
        yield row_number, dict(zip(names, values, strict=True)) if all(elements) else values


def _iter_split_rows(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Yield the rows of a document that pandas wrote with `orient="split"`."""
    names = [str(name) for _, name in islice(_iter_elements(file, "columns"), MAX_COLUMNS + 1)]
    for row_number, values in _iter_elements(file, "data"):
        is_complete = isinstance(values, list) and len(values) == len(names)
        yield row_number, dict(zip(names, values, strict=True)) if is_complete else [values]


def _open_document(file: TextFile, key: str | None, default_key: str | None) -> tuple[_RowReader, str | None, FileType]:
    """Return a document's row reader, the key that contains its rows, if any, and its file type."""
    if file.head.lstrip().startswith("["):
        return partial(_iter_elements, file, None), None, "json"
    containers = _find_containers(file)
    table_keys = [name for name, has_objects in containers.items() if has_objects]
    if containers.get("annotations") is False:  # NER Annotator has spaCy's pairs beside a list of the classes.
        table_keys += [
            "annotations" for _, row in islice(_iter_elements(file, "annotations"), 1) if _is_spacy_pair(row)
        ]
    if key is None and default_key in table_keys:
        key = default_key
    if key in table_keys or (key is None and len(table_keys) == 1):
        key = key or table_keys[0]
        return partial(_iter_elements, file, key), key, "json"
    if key is not None or table_keys:
        message = f"{file.name} has rows under {table_keys[:50]}. Set format.key to one of them."
        raise InvalidInput(message, "format.key")
    if containers.keys() - {"index"} == {"columns", "data"}:
        return partial(_iter_split_rows, file), None, "other"
    if not 0 < len(containers) <= 32:
        return partial(_iter_json_lines, file), None, "jsonl"
    return partial(_transpose_columns, file, list(containers)), None, "other"


def _split_paragraph(paragraph: Any) -> list[Any]:
    """Return a row for each of SQuAD's questions, or for each sentence or categorized paragraph of spaCy 2."""
    if "qas" in paragraph:
        return [question | {"context": paragraph["context"]} for question in paragraph["qas"]]
    sentences = [sentence["tokens"] for sentence in paragraph["sentences"]]
    if paragraph.get("cats"):
        text = paragraph.get("raw") or " ".join(token["orth"] for tokens in sentences for token in tokens)
        return [{"text": text, "cats": {category["label"]: category["value"] for category in paragraph["cats"]}}]
    return [
        {"tokens": [token["orth"] for token in tokens], "tags": [token["ner"] for token in tokens]}
        for tokens in sentences
    ]


def _flatten_articles(iter_articles: _RowReader) -> Iterator[tuple[int, Any]]:
    """Yield the rows in the paragraphs of each article."""
    for row_number, source in iter_articles():
        article = _load_row(source)
        try:
            yield from [(row_number, row) for paragraph in article["paragraphs"] for row in _split_paragraph(paragraph)]
        except (TypeError, KeyError):
            yield row_number, source if article is None else [article]


def _collect_keys(iter_rows: _RowReader) -> list[str]:
    """Return the keys of all rows, in their order in the rows with the most keys, independent of row order."""
    ranks: dict[str, tuple[int, int]] = {}
    previous_keys: list[str] = []
    for _, source in iter_rows():
        row = _load_row(source)
        if isinstance(row, dict) and (keys := list(row)) != previous_keys:
            previous_keys = keys
            for index, key in enumerate(keys):
                ranks[key] = min(ranks.get(key, (0, 0)), (-len(keys), index))
            if len(ranks) > MAX_COLUMNS:
                break
    return sorted(ranks, key=lambda key: (ranks[key], key))


def read_json(file: TextFile, key: str | None, default_key: str | None) -> Table:
    """Read JSON Lines or a JSON document. `key`, or else `default_key`, selects the rows in a top-level object."""
    iter_rows: _RowReader = partial(_iter_json_lines, file)
    file_type: FileType = "jsonl"
    if _is_json_lines(file):
        key = None
    else:
        iter_rows, key, file_type = _open_document(file, key, default_key)
    columns = _collect_keys(iter_rows)
    schema = ExportSchema()
    if "paragraphs" in columns and (flat_columns := _collect_keys(partial(_flatten_articles, iter_rows))):
        iter_rows = partial(_flatten_articles, iter_rows)
        columns = flat_columns
        file_type = "other"
        if "cats" not in columns:  # An adapter converts `cats`.
            schema = ExportSchema("SQuAD" if "context" in columns else "spaCy")
    elif any(
        _is_spacy_pair(_parse_line(row) if isinstance(row, JsonLine) else row) for _, row in islice(iter_rows(), 1)
    ):
        file_type = "other"
        schema = ExportSchema() if "cats" in columns else ExportSchema("spaCy")  # An adapter converts `cats`.
    if not columns:
        raise InvalidInput(f'{file.name} has no JSON objects such as {{"text": ..., "label": ...}}.', "training_file")

    def iter_records() -> Iterator[Record]:
        for row_number, source in iter_rows():
            row = _load_row(source)
            if isinstance(row, dict):
                yield build_record(row_number, map(row.get, columns), row if file_type == "other" else source)
            else:
                yield Record(row_number, [], "the row is not a JSON object", source)

    return Table(
        file.name, columns, FileFormat(encoding=file.encoding, key=key), iter_records, file_type, schema=schema
    )
