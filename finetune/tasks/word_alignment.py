"""Grouping of tokens into words, so that a predicted span never starts or ends inside a word."""

import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple


class Word(NamedTuple):
    """A word's token indexes, which are inclusive, and its character offsets, of which `end` is exclusive."""

    first_token: int
    last_token: int
    start: int
    end: int


@cache
def _is_word_character(character: str) -> bool:
    """Match cased letters, digits and marks. Caseless scripts may have no spaces, so each of their tokens is a word."""
    return unicodedata.category(character) in ("Lu", "Ll", "Lt", "Nd", "Mn", "Mc")


def find_words(text: str, offsets: Sequence[tuple[int, int]]) -> list[Word]:
    """Group the tokens of `text`, given by their character `offsets`, into words. Whitespace is excluded."""
    words: list[Word] = []
    for token_index, (start, end) in enumerate(offsets):
        while start < end and text[start].isspace():
            start += 1
        while start < end and text[end - 1].isspace():
            end -= 1
        if start == end:
            continue
        while end < len(text) and unicodedata.combining(text[end]):  # include accents that the tokenizer strips
            end += 1
        previous_end = words[-1].end if words else -1
        if start < previous_end or (
            start == previous_end and _is_word_character(text[start - 1]) and _is_word_character(text[start])
        ):
            words[-1] = words[-1]._replace(last_token=token_index, end=max(end, previous_end))
        else:
            words.append(Word(token_index, token_index, start, end))
    return words
