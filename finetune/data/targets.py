"""Parsers for label lists and answer spans."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from finetune.data.examples import Span, normalize_label
from finetune.data.serialized_cells import parse_structured_cell
from finetune.data.table import Cell, InvalidRowError

_LABEL_SEPARATORS = "|;\n,"  # Ordered from least to most likely to occur inside a label.
_BRACKETED_PATTERN = re.compile(r"\s*[\[{]([^][]*)[]}]\s*")


def _strip_brackets(text: str) -> str:
    """Remove the brackets of a list that has no quotes, such as `[a, b]` or PostgreSQL's `{a,b}`."""
    match = _BRACKETED_PATTERN.fullmatch(text)
    return match[1] if match else text


def _has_hash_separator(texts: Sequence[str]) -> bool:
    """Return whether `#` joins labels, as in doccano's CSV. A label such as `C#` or `FOOD#PRICE` is not a list."""
    joined_labels = {label for text in texts if "#" in text for label in text.split("#")}
    return "" not in joined_labels and len(joined_labels.intersection(texts)) > len(joined_labels) / 2


def _has_recurring_labels(texts: Iterable[str], separator: str) -> bool:
    """Return whether at least 80% of the labels that `separator` joins also occur in another combination."""
    combinations = {frozenset(map(str.strip, _strip_brackets(text).split(separator))) - {""} for text in texts}
    combination_counts = Counter(label for labels in combinations for label in labels)
    joined_labels = {label for labels in combinations if len(labels) > 1 for label in labels}
    recurring_count = sum(combination_counts[label] > 1 for label in joined_labels)
    return len(joined_labels) > 1 and recurring_count >= 0.8 * len(joined_labels)


def choose_label_separator(
    texts: Iterable[str], reference_texts: Sequence[str], default: str | None = None
) -> str | None:
    """Return the first separator in `texts` whose labels recur in `reference_texts`, or else the first in `texts`.

    Labels that `default` separates may contain commas, so a comma overrides it only if its labels recur.
    """
    separators = [separator for separator in (default, *_LABEL_SEPARATORS) if separator]
    if _has_hash_separator(reference_texts):
        separators.insert(1 if default else 0, "#")
    unstructured_texts = (text for text in texts if isinstance(parse_structured_cell(text), str))
    present = {separator for text in unstructured_texts for separator in separators if separator in text}
    candidates = [separator for separator in separators if separator in present]
    fallback = next((separator for separator in candidates if separator != "," or not default), default)
    return next((separator for separator in candidates if _has_recurring_labels(reference_texts, separator)), fallback)


def parse_labels(cell: Cell, separator: str | None) -> list[str]:
    """Return the sorted, distinct labels in a list or in a string that `separator` delimits."""
    parts = parse_structured_cell(cell)
    if isinstance(parts, str):
        parts = _strip_brackets(parts).split(separator) if separator else [parts]
    if isinstance(parts, dict) or not all(isinstance(part, str) for part in parts):
        raise InvalidRowError("the labels are not a list of strings")
    return sorted({normalize_label(label) for part in parts if (label := part.strip())})


def has_label_lists(texts: list[str], row_count: int, separator: str | None) -> bool:
    """Return whether a column's distinct `texts` combine labels that also occur in other combinations."""
    separator = separator or choose_label_separator(texts, texts)
    if separator is None:
        return False
    labels = {label.strip() for text in texts for label in _strip_brackets(text).split(separator)} - {""}
    is_categorical = max(map(len, labels), default=0) <= 60 and len(labels) <= row_count / 2
    return is_categorical and _has_recurring_labels(texts, separator)


def _unwrap_list(value: Any) -> Any:
    """Return the first element of a non-empty list, and any other value as is."""
    return value[0] if isinstance(value, list) and value else value


def parse_answer(cell: Cell) -> tuple[str | None, int]:
    """Parse a string or SQuAD's `answers`, and return the answer and its start offset, which defaults to 0.

    The answer is None for an empty list, which marks an unanswerable question.
    """
    is_plain_text = isinstance(cell, str) and not re.match(r"\s*(\[\s*)?[{\]]", cell)
    answer = cell if is_plain_text else _unwrap_list(parse_structured_cell(cell))
    start = None
    if isinstance(answer, dict):
        start = _unwrap_list(answer.get("answer_start", answer.get("start")))
        answer = answer.get("text")
    answer = _unwrap_list(answer)
    if answer == []:
        return None, 0
    if not isinstance(answer, str) or not answer.strip():
        raise InvalidRowError("the answer is empty, or is not text")
    offset = int(start) if isinstance(start, str) and re.fullmatch("[0-9]{1,9}", start) else 0
    return answer.strip(), offset


def find_answer_span(passage: str, cell: Cell) -> Span | None:
    """Return the occurrence of the answer in `passage` that is nearest its start offset, or None if unanswerable."""
    answer, offset = parse_answer(cell)
    if answer is None:
        return None
    literal = r"\s+".join(map(re.escape, answer.split()))
    # Match whole words first, so that "one" does not match inside "money".
    for pattern in (rf"(?<!\w){literal}(?!\w)", rf"(?i)(?<!\w){literal}(?!\w)", literal):
        if matches := list(re.finditer(pattern, passage)):
            return Span(*min(matches, key=lambda match: abs(match.start() - offset)).span())
    raise InvalidRowError("the answer is not in the passage")
