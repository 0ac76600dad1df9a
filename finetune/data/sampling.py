"""Fixed-size summaries of a stream that are independent of the order of its items."""

import hashlib
import heapq
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

MAX_SAMPLE_ROWS = 1000
MAX_SAMPLE_CHARACTERS = 4_000_000
_MAX_DISTINCT_BYTES_PER_COLUMN = 2_000_000
_MAX_DISTINCT_BYTES_PER_TABLE = 32_000_000
_STRING_OVERHEAD_BYTES = 64


class HashSample[Item]:
    """A bottom-k sample: the distinct items with the lowest hashes, up to `max_count` or about `max_characters`."""

    def __init__(self, max_count: int, max_characters: int = MAX_SAMPLE_CHARACTERS) -> None:
        self._max_count = max_count
        self._max_characters = max_characters
        self._heap: list[tuple[int, int, Item]] = []  # A max-heap of (negated hash, length, item).
        self._counts: Counter[int] = Counter()
        self._character_count = 0
        self._hash_limit = math.inf  # The lowest hash that has been evicted.

    def add(self, content: str, item: Item) -> None:
        """Add `item` if the hash of `content`, which identifies it, is among the lowest."""
        digest = int.from_bytes(hashlib.blake2b(content.encode(errors="surrogatepass"), digest_size=8).digest())
        if digest >= self._hash_limit:
            return
        self._counts[digest] += 1
        if self._counts[digest] > 1:
            return
        heapq.heappush(self._heap, (-digest, len(content), item))
        self._character_count += len(content)
        while len(self._heap) > self._max_count or self._character_count - self._heap[0][1] > self._max_characters:
            negated_hash, length, _ = heapq.heappop(self._heap)
            self._character_count -= length
            self._hash_limit = -negated_hash
            del self._counts[-negated_hash]

    def get_items(self) -> list[Item]:
        """Return the items in hash order, each repeated in proportion to its count: under 2 * `max_count` in all."""
        scale = self._max_count / max(self._counts.total(), self._max_count)
        entries = sorted(self._heap, reverse=True)
        return [
            item for negated_hash, _, item in entries for _ in range(math.ceil(self._counts[-negated_hash] * scale))
        ]


class TableProfile:
    """A sample of a table's rows, and the distinct strings of each column whose strings fit in a memory budget."""

    def __init__(self, rows: Iterable[list[Any]], column_count: int) -> None:
        sample = HashSample[list[Any]](MAX_SAMPLE_ROWS)
        budget = min(_MAX_DISTINCT_BYTES_PER_COLUMN, _MAX_DISTINCT_BYTES_PER_TABLE // max(column_count, 1))
        byte_counts = [0] * column_count
        self.distinct_texts = {index: set[str]() for index in range(column_count)}
        self.row_count = 0
        for cells in rows:
            self.row_count += 1
            sample.add("\0".join(map(str, cells)), cells)
            overflowed_indexes = []
            for index, texts in self.distinct_texts.items():
                if isinstance(cell := cells[index], str) and cell not in texts:
                    texts.add(cell)
                    byte_counts[index] += len(cell) + _STRING_OVERHEAD_BYTES
                    if byte_counts[index] > budget:
                        overflowed_indexes.append(index)
            for index in overflowed_indexes:
                del self.distinct_texts[index]
        self.rows = sample.get_items()
