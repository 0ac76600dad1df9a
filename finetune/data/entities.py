"""Parsers for entities, given as a tag for each token or as character offsets."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from finetune.data.examples import Span, normalize_label
from finetune.data.readers.conll import TAG_PATTERN
from finetune.data.serialized_cells import parse_structured_cell
from finetune.data.table import Cell, InvalidRowError

# Thai, Lao, kana, Han and their punctuation, which are written without spaces.
_UNSPACED_SCRIPT_PATTERN = re.compile("[\u0e00-\u0eff\u3001-\u30ff\u3400-\u9fff\uff01-\uff9f\U00020000-\U0003ffff]")
_STRUCTURE_ERRORS = (ValueError, TypeError, LookupError, AttributeError)


class OffsetCounts(NamedTuple):
    total: int
    cut: int  # The entities that start or end inside a word.
    misaligned: int  # Those, and the entities that include outer whitespace, exceed the text or differ from it.


def decode_tags(tags: Sequence[str]) -> list[Span]:
    """Return the token spans that `tags` encode in IOB, IOB2, BIOES or BMES, or as unprefixed labels and "O"."""
    spans: list[Span] = []
    is_span_open = False
    for index, tag in enumerate(tags):
        match = TAG_PATTERN.fullmatch(tag)
        prefix, label = match.group("prefix", "label") if match else ("I", tag)
        if label and is_span_open and prefix in "IMEL" and spans[-1].label == label:
            spans[-1] = spans[-1]._replace(end=index + 1)
        elif label:
            spans.append(Span(index, index + 1, label))
        is_span_open = bool(label) and prefix in "BIM"
    return spans


def _add_separators(tokens: list[str]) -> list[str]:
    """Append a space to each token but the last. In a script without spaces, only adjacent foreign words get one."""
    is_unspaced = [not token.isascii() and bool(_UNSPACED_SCRIPT_PATTERN.search(token)) for token in tokens]
    is_word = [len(token) > 1 and not unspaced for token, unspaced in zip(tokens, is_unspaced, strict=True)]
    if sum(is_unspaced) <= sum(is_word):
        return [f"{token} " for token in tokens[:-1]] + tokens[-1:]
    return [
        f"{token} " if is_word[index] and is_word[index + 1] else token for index, token in enumerate(tokens[:-1])
    ] + tokens[-1:]


def join_tokens(tokens: list[str]) -> str:
    return "".join(_add_separators(tokens))


def parse_tags(tokens: list[str], tags: Any) -> list[Span]:
    """Return the entities that `tags` encode, as character spans of `join_tokens(tokens)`."""
    if not isinstance(tags, list) or len(tags) != len(tokens) or not all(isinstance(tag, str) for tag in tags):
        raise InvalidRowError("the tags are not a list with one string per token")
    if any(tag.isdigit() for tag in tags):
        raise InvalidRowError("the tags are numbers instead of names such as B-PER and O")
    offsets = [0, *accumulate(map(len, _add_separators(tokens)))]
    return [
        Span(offsets[start], offsets[end - 1] + len(tokens[end - 1]), normalize_label(label))
        for start, end, label in decode_tags(tags)
    ]


def _trim_span(text: str, span: Span) -> Span:
    """Return `span` without its leading and trailing whitespace."""
    span_text = text[span.start : span.end]
    if not 0 <= span.start < span.end <= len(text) or not span_text.strip():
        raise InvalidRowError("an entity's offsets are outside its text")
    start = span.start + len(span_text) - len(span_text.lstrip())
    return Span(start, start + len(span_text.strip()), span.label)


def _read_entity(entity: Any) -> tuple[Span, str | None]:
    """Return an entity's span, and its text if the file has it."""
    if isinstance(entity, dict):
        label = entity.get("label") or entity.get("type") or entity["labels"][0]
        start = entity["start"] if "start" in entity else entity["start_offset"]
        end = entity["end"] if "end" in entity else entity["end_offset"]
        return Span(int(start), int(end), normalize_label(label.strip())), entity.get("text")
    start, end, label = entity
    if not start.isdecimal():  # Argilla has the label first.
        label, start, end = entity
    return Span(int(start), int(end), normalize_label(label.strip())), None


def _read_entities(text: str, cell: Cell, is_utf16: bool) -> list[tuple[Span, str | None]]:
    """Return each entity's span in code points, and its text. Entities that Prodigy marks as rejected are omitted."""
    entities: Any = parse_structured_cell(cell) if str(cell).strip() else ()
    parsed = [
        _read_entity(entity)
        for entity in entities
        if not (isinstance(entity, dict) and entity.get("answer") == "reject")
    ]
    if not is_utf16 or text.isascii():
        return parsed
    offsets = [0, *accumulate(2 if character > "\uffff" else 1 for character in text)]
    return [
        (Span(bisect_left(offsets, start), bisect_left(offsets, end), label), entity_text)
        for (start, end, label), entity_text in parsed
    ]


def _cuts_word(text: str, offset: int) -> bool:
    pair = text[max(offset - 1, 0) : offset + 1]
    # Only cased scripts count, because the others may have no spaces, or may attach particles to a name.
    return len(pair) == 2 and all(character.islower() or character.isupper() for character in pair)


def count_offset_errors(rows: list[tuple[str, Cell]], is_utf16: bool) -> OffsetCounts:
    """Compare the entities in `rows`, each a text and a cell of entities, with the words of their text."""
    entity_count = 0
    cut_count = 0
    misaligned_count = 0
    for text, cell in rows:
        try:
            entities = _read_entities(text, cell, is_utf16)
        except _STRUCTURE_ERRORS:
            continue
        for (start, end, _), expected_text in entities:
            span_text = text[start:end]
            is_cut = _cuts_word(text, start) or _cuts_word(text, end)
            entity_count += 1
            cut_count += is_cut
            misaligned_count += is_cut or end > len(text) or span_text != (expected_text or span_text.strip())
    return OffsetCounts(entity_count, cut_count, misaligned_count)


def parse_entities(text: str, cell: Cell, is_utf16: bool = False) -> list[Span]:
    """Parse a list of entities in `text`, each an object with start, end and label, or a list [start, end, label].

    If `is_utf16`, the offsets count UTF-16 code units, as JavaScript does.
    """
    spans = []
    try:
        for untrimmed_span, expected_text in _read_entities(text, cell, is_utf16):
            span = _trim_span(text, untrimmed_span)
            if not span.label or (expected_text and expected_text.strip() != text[span.start : span.end]):
                raise InvalidRowError("an entity has no label, or its text is not at its offsets")
            spans.append(span)
    except _STRUCTURE_ERRORS:
        raise InvalidRowError("the entities are not a list of start, end and label") from None
    spans = sorted(set(spans))
    if any(current.start < previous.end for previous, current in pairwise(spans)):
        raise InvalidRowError("two entities overlap")
    return spans
