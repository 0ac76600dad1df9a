"""Tokenizer coverage: the fraction of a text's characters that map to the unknown token."""

from collections.abc import Sequence
from typing import NamedTuple

from finetune.models.tokenizer import TextTokenizer

# Serving flags an input whose fraction of unknown characters exceeds this.
_MAX_UNKNOWN_FRACTION = 1 / 3


class Coverage(NamedTuple):
    unknown_count: int
    character_count: int

    @property
    def unknown_fraction(self) -> float:
        return self.unknown_count / max(self.character_count, 1)

    @property
    def is_unreadable(self) -> bool:
        return self.unknown_fraction > _MAX_UNKNOWN_FRACTION


def count_characters(text: str) -> int:
    """Count letters and digits. Symbols count only in a text that has nothing else, so emoji do not outweigh words."""
    return sum(map(str.isalnum, text)) or len("".join(text.split()))


def measure_coverage(tokenizer: TextTokenizer, texts: Sequence[str]) -> list[Coverage]:
    """Measure each text in characters, not tokens, because one unknown token can replace a whole sentence."""
    coverages = []
    for text, (token_ids, offsets) in zip(texts, tokenizer.encode_with_offsets(texts), strict=True):
        # Deduplicate, because the tokens of one character share its offsets.
        spans = {span for token_id, span in zip(token_ids, offsets, strict=True) if token_id == tokenizer.unk_token_id}
        unknown_text = "".join(text[start:end] for start, end in spans)
        has_letters = any(map(str.isalnum, text))
        unknown_count = sum(map(str.isalnum, unknown_text)) if has_letters else count_characters(unknown_text)
        coverages.append(Coverage(unknown_count, count_characters(text)))
    return coverages


def sum_coverage(coverages: Sequence[Coverage]) -> Coverage:
    return Coverage(
        sum(coverage.unknown_count for coverage in coverages), sum(coverage.character_count for coverage in coverages)
    )
