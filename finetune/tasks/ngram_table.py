"""A table of the most frequent next token for short contexts in the training targets, for speculative decoding."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

NgramTable = dict[tuple[int, ...], int]
MAX_CONTEXT_LENGTH = 3
NGRAM_TABLE_FILE = "phrases.json"
_MAX_SCANNED_TOKENS = 100_000
_MAX_TABLE_SIZE = 10_000
_MIN_NGRAM_COUNT = 3


def save_ngram_table(targets: Iterable[list[int]], directory: Path) -> None:
    """Count the n-grams of `targets`, and write the most frequent one for each context to `directory`."""
    ngram_counts: Counter[tuple[int, ...]] = Counter()
    token_count = 0
    for target in targets:
        for ngram_length in range(2, MAX_CONTEXT_LENGTH + 2):
            ngram_counts.update(zip(*(target[start:] for start in range(ngram_length)), strict=False))
        token_count += len(target)
        if token_count > _MAX_SCANNED_TOKENS:
            break
    table: NgramTable = {}
    for ngram, count in ngram_counts.most_common():
        if count < _MIN_NGRAM_COUNT or len(table) == _MAX_TABLE_SIZE:
            break
        table.setdefault(ngram[:-1], ngram[-1])
    ngrams = [[*context, token_id] for context, token_id in table.items()]
    (directory / NGRAM_TABLE_FILE).write_text(json.dumps(ngrams))


def load_ngram_table(directory: Path) -> NgramTable:
    ngrams = json.loads((directory / NGRAM_TABLE_FILE).read_bytes())
    return {tuple(ngram[:-1]): ngram[-1] for ngram in ngrams}
