"""Adapter for tables with one token in each row, as Simple Transformers and Kaggle's entity datasets have."""

from collections.abc import Iterator
from typing import Any

from finetune.data.readers.conll import SENTENCE_ID_PATTERN, TAG_PATTERN
from finetune.data.table import ExportSchema, FileType, Record, Table
from finetune.errors import InvalidInput

_TOKEN_KEYS = ("word", "words", "token", "tokens", "text", "form")
_MAX_SENTENCE_TOKENS = 100_000
_FILE_TYPES_WITH_BLANK_ROWS: tuple[FileType, ...] = ("delimited", "excel")


def _is_tag_column(table: Table, index: int) -> bool:
    values = [row[index] for row in table.preview_rows if row[index]]
    if "O" not in values:
        return False
    tags = [value for value in values if isinstance(value, str) and TAG_PATTERN.fullmatch(value)]
    return len(tags) >= 0.95 * len(values) and len(set(tags)) > 1


def _iter_sentences(table: Table, id_index: int | None) -> Iterator[list[Record]]:
    """Group the rows at each new sentence id, which may be only in a sentence's first row, or else at blank rows."""
    sentence: list[Record] = []
    sentence_id: Any = None
    for record in table.iter_records():
        if id_index is None:
            is_start = bool(sentence) and record.line > sentence[-1].line + 1
        else:
            row_id = "" if record.error else record.cells[id_index]
            is_start = row_id not in ("", sentence_id)
            sentence_id = row_id or sentence_id
        if sentence and (is_start or len(sentence) == _MAX_SENTENCE_TOKENS):
            yield sentence
            sentence = []
        sentence.append(record)
    if sentence:
        yield sentence


def _find_id_column(table: Table, indexes: list[int]) -> int | None:
    """Return the last of `indexes` that is named like a sentence id, and has one value for several rows."""
    for index in reversed(indexes):
        is_named = table.format.header is False or SENTENCE_ID_PATTERN.fullmatch(table.keys[index])
        if is_named and len({str(row[index]) for row in table.preview_rows}) <= len(table.preview_rows) / 2:
            return index
    return None


def adapt_token_rows(table: Table) -> Table | None:
    indexes = range(len(table.columns))
    token_indexes = [index for index in indexes if table.keys[index] in _TOKEN_KEYS]
    if table.format.header is False and len(indexes) in (2, 3):
        token_indexes = [len(indexes) - 2]
    tag_indexes = [index for index in indexes if token_indexes and _is_tag_column(table, index)]
    if not tag_indexes:
        return None
    token_index = min(token_indexes, key=lambda index: table.keys[index] == "text")
    tag_index = tag_indexes[-1]
    if sum(" " in row[token_index] for row in table.preview_rows) > len(table.preview_rows) / 2:
        return None
    id_index = _find_id_column(table, [index for index in indexes if index not in (token_index, tag_index)])
    has_blank_rows = table.file_type in _FILE_TYPES_WITH_BLANK_ROWS
    if id_index is None and not (
        has_blank_rows and next(_iter_sentences(table, None))[-1].line < _find_last_line(table)
    ):
        message = f"{table.name} has one token in each row, and nothing that separates the sentences."
        raise InvalidInput(f"{message} Add a column named sentence_id.", "training_file")

    def iter_records() -> Iterator[Record]:
        for records in _iter_sentences(table, id_index):
            if malformed := next((record for record in records if record.error), None):
                yield Record(malformed.line, [], malformed.error, str(malformed.source))
            else:
                rows = [record.cells for record in records]
                yield Record(records[0].line, [[row[token_index] for row in rows], [row[tag_index] for row in rows]])

    schema = ExportSchema("one token per row")
    return Table(table.name, ["tokens", "tags"], table.format, iter_records, schema=schema)


def _find_last_line(table: Table) -> int:
    return max(record.line for record in table.iter_records())
