"""Reader for CoNLL files, which have a token and its tag on each line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from finetune.data.readers.text import TextFile
from finetune.data.table import ExportSchema, Record, Table, normalize_header
from finetune.errors import InvalidInput
from finetune.schemas.jobs import FileFormat

TAG_PATTERN = re.compile(r"O|(?P<prefix>[BIMESLU])-(?P<label>\S+)")
SENTENCE_ID_PATTERN = re.compile(r"(sentence|sent|doc|document)( ?(id|idx|index|no|num|number|#))|sentence|sent|id")
_FIELD_SEPARATOR_PATTERN = re.compile(r"[ \t]+")
_MISC_TAG_PATTERN = re.compile(r"(?:^|\|)(?:NER?|name)=([^|]+)", re.IGNORECASE)
_NON_WORD_ID_PATTERN = re.compile(r"\d+[-.]\d+")  # CoNLL-U's multiword tokens and empty nodes.
_CONLLU_FIELD_COUNT = 10
_SAMPLE_SENTENCE_COUNT = 1000


class _Layout(NamedTuple):
    """The indexes of the token and the tag among a line's fields."""

    token_index: int = 0
    tag_index: int = -1
    has_tag_scheme: bool = False


def _split_line(line: str) -> list[str]:
    """Split at tabs if the line starts with a token number, since such a token can contain a space."""
    line = line.strip(" \t\r\n")
    return line.split("\t") if re.match(r"[\d.-]+\t[^\t]+\t", line) else _FIELD_SEPARATOR_PATTERN.split(line)


def _is_conllu_row(row: list[str]) -> bool:
    return len(row) == _CONLLU_FIELD_COUNT and row[0].isdecimal() and "_" in row[2:]


def _find_tag(row: list[str]) -> str | None:
    """Return the tag in any field in which one of the supported layouts has it."""
    if _is_conllu_row(row):
        return "O"
    fields = row[-1:] if 2 <= len(row) <= 5 else []
    if len(row) == 2:
        fields.append(row[0])
    elif row[0].isdecimal():
        fields += row[2:4]
    return next(filter(TAG_PATTERN.fullmatch, fields), None)


def is_conll(file: TextFile) -> bool:
    """Return whether at least 80% of the first lines have a tag, and no header names a column of sentence ids."""
    rows = [_split_line(line) for line in file.first_lines if not line.startswith("#")]
    if not rows:
        return False
    header = [] if _find_tag(rows[0]) or len(rows[0]) < 3 else rows[0]
    if any(SENTENCE_ID_PATTERN.fullmatch(normalize_header(name)) for name in header):
        return False
    tags = list(filter(None, map(_find_tag, rows)))
    return len(tags) >= 0.8 * len(rows) and any(_find_tag(_split_line(line)) == "O" for line in file.iter_lines())


def _iter_sentences(file: TextFile) -> Iterator[tuple[int, list[list[str]], list[str]]]:
    """Yield each sentence's line number, the fields of its tokens, and its lines."""
    for line_number, lines in file.iter_paragraphs():
        rows = [_split_line(line) for line in lines if not line.startswith("-DOCSTART-")]
        # Remove leading comment lines.
        while rows and rows[0][0].startswith("#") and not TAG_PATTERN.fullmatch(rows[0][-1]):
            del rows[0]
        if rows:
            yield line_number, rows, lines


def _detect_layout(sentences: list[list[list[str]]]) -> _Layout:
    rows = [row for sentence in sentences for row in sentence]
    width = Counter(map(len, rows)).most_common(1)[0][0] if rows else 0
    rows = [row for row in rows if len(row) == width]
    tag_indexes = [
        index
        for index in range(width)
        if sum(bool(TAG_PATTERN.fullmatch(row[index])) for row in rows) >= 0.8 * len(rows)
    ]
    if width > 2 and sum(row[0].isdecimal() for row in rows) >= 0.95 * len(rows):
        # Entities are followed by the entities nested in them, as in GermEval 2014, and preceded by phrase chunks.
        entity_indexes = [index for index in tag_indexes if all(row[index] != "B-NP" for row in rows)]
        return _Layout(1, next(iter(entity_indexes), -1), bool(tag_indexes))
    if tag_indexes == [0]:
        return _Layout(1, 0, True)
    return _Layout(0, tag_indexes[-1] - width if tag_indexes else -1, bool(tag_indexes))


def _read_conllu(file: TextFile) -> Table:
    """Read the entity tags in the MISC field of CoNLL-U."""
    if not any(_MISC_TAG_PATTERN.search(row[-1]) for _, rows, _ in _iter_sentences(file) for row in rows):
        message = f"{file.name} is CoNLL-U with no entity tags, such as NER=B-PER, in its MISC field."
        raise InvalidInput(f"{message} Save each token with its tag in two columns.", "training_file")

    def iter_records() -> Iterator[Record]:
        for line_number, rows, lines in _iter_sentences(file):
            words = [row for row in rows if not _NON_WORD_ID_PATTERN.fullmatch(row[0])]
            if any(len(row) != _CONLLU_FIELD_COUNT for row in words):
                yield Record(line_number, [], "a token does not have 10 fields", "".join(lines))
            else:
                tags = [match[1] if (match := _MISC_TAG_PATTERN.search(row[-1])) else "O" for row in words]
                yield Record(line_number, [[row[1] for row in words], tags])

    file_format = FileFormat(encoding=file.encoding)
    return Table(file.name, ["tokens", "tags"], file_format, iter_records, schema=ExportSchema("CoNLL-U"))


def read_conll(file: TextFile) -> Table:
    """Return a table with one row per sentence. The fields of the token and the tag are detected."""
    sentences = [rows for _, rows, _ in islice(_iter_sentences(file), _SAMPLE_SENTENCE_COUNT)]
    if sentences and any(map(_is_conllu_row, sentences[0])):
        return _read_conllu(file)
    token_index, tag_index, has_tag_scheme = _detect_layout(sentences)
    min_field_count = max(token_index + 1, tag_index + 1, -tag_index, 2)

    def iter_records() -> Iterator[Record]:
        for line_number, rows, lines in _iter_sentences(file):
            if any(len(row) < min_field_count for row in rows):
                yield Record(line_number, [], "a token has no tag", "".join(lines))
                continue
            has_header = line_number == 1 and has_tag_scheme and not TAG_PATTERN.fullmatch(rows[0][tag_index])
            if rows := rows[1:] if has_header else rows:
                yield Record(line_number, [[row[token_index] for row in rows], [row[tag_index] for row in rows]])

    file_format = FileFormat(encoding=file.encoding)
    return Table(file.name, ["tokens", "tags"], file_format, iter_records, schema=ExportSchema("CoNLL"))
