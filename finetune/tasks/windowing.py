"""The tokenized form of an example, and the splitting of long inputs into overlapping windows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from finetune.models.tokenizer import TextTokenizer


class EncodedExample(NamedTuple):
    """One tokenized row of a data set or a request.

    Attributes:
        source: The token IDs of all windows, concatenated.
        target: Token IDs (see `loss_mask` for those excluded from the loss), label indexes or a regression value.
        truncated: Whether tokens were dropped to fit `max_length`.
        window_layouts: Each window's length, and the offset where its second token type starts (0 if none).
        token_positions: The positions in `source` whose outputs a span task uses.
        word_spans: The character offsets of the words that `token_positions` represent.
        dataset_index: The row's index in the Arrow data set.
        teacher_logits: The soft target, in distillation.
    """

    source: list[int]
    target: list[Any]
    truncated: bool = False
    window_layouts: Sequence[Sequence[int]] = ()
    token_positions: Sequence[int] = ()
    word_spans: Sequence[tuple[int, int]] = ()
    dataset_index: int = 0
    teacher_logits: Sequence[float] = ()

    @property
    def token_count(self) -> int:
        """The row's size for batching. A span task's target is not model input, so it does not count."""
        return len(self.source) + (0 if self.token_positions else len(self.target))

    def split_windows(self) -> list[tuple[list[int], int]]:
        """Return each window's token IDs, and the offset where its second token type starts."""
        windows = []
        start = 0
        for length, pair_start in self.window_layouts:
            windows.append((self.source[start : start + length], pair_start))
            start += length
        return windows


def compute_window_ranges(length: int, capacity: int, overlap: int) -> list[range]:
    """Cover `range(length)` with the fewest equal-sized ranges of at most `capacity` that overlap by `overlap`.

    The overlap is limited to a quarter of `capacity`.
    """
    if length <= capacity:
        return [range(length)]
    overlap = min(overlap, capacity // 4)
    window_count = math.ceil((length - overlap) / (capacity - overlap))
    window_size = math.ceil((length + (window_count - 1) * overlap) / window_count)
    starts = (index * (length - window_size) // (window_count - 1) for index in range(window_count))
    return [range(start, start + window_size) for start in starts]


def _divide_capacity(segments: Sequence[list[int]], capacity: int) -> list[int]:
    """Return each segment's token limit. Each of a pair is allotted half, plus whatever the other does not use."""
    if len(segments) == 1:
        return [capacity]
    first, second = segments
    first_capacity = max(min(len(first), max(capacity // 2, capacity - len(second))), 1)
    return [first_capacity, capacity - first_capacity]


def build_windows(
    tokenizer: TextTokenizer,
    segments: Sequence[list[int]],
    max_length: int,
    overlap: int | None,
    prefix: Sequence[int] = (),
    passage_index: int | None = None,
) -> EncodedExample:
    """Add special tokens to a text or a text pair, and split it into windows.

    Args:
        tokenizer: Provides the special tokens.
        segments: The token IDs of one text, or of both texts of a pair.
        max_length: The token limit of a window, including special tokens.
        overlap: The number of tokens that consecutive windows share. None truncates the input to one window.
        prefix: Token IDs that precede the first segment in every window.
        passage_index: The index of a segment whose tokens are listed in `token_positions`. A token that occurs in
            several windows is listed at the position where it has the most context.
    """
    leading_ids = [*tokenizer.prefix_ids, *prefix]
    overhead = len(leading_ids) + len(tokenizer.suffix_ids) + len(tokenizer.separator_ids) * (len(segments) - 1)
    capacities = _divide_capacity(segments, max(max_length - overhead, len(segments)))
    segment_ranges = []
    truncated = False
    for segment, capacity in zip(segments, capacities, strict=True):
        if overlap is None:
            segment_ranges.append([range(min(len(segment), capacity))])
            truncated |= len(segment) > capacity
        else:
            segment_ranges.append(compute_window_ranges(len(segment), capacity, overlap))

    window_count = max(map(len, segment_ranges))
    passage_length = 0 if passage_index is None else segment_ranges[passage_index][-1].stop
    token_positions = np.zeros(passage_length, int)
    best_context_sizes = np.full(passage_length, -1)
    source: list[int] = []
    window_layouts = []
    for window_index in range(window_count):
        window_start = len(source)
        pair_start = 0
        for segment_index, (segment, ranges) in enumerate(zip(segments, segment_ranges, strict=True)):
            if segment_index == 0:
                source += leading_ids
            else:
                source += tokenizer.separator_ids
                if tokenizer.has_token_types:
                    pair_start = len(source) - window_start
            # The segment with fewer ranges repeats them, so that both advance proportionally.
            token_range = ranges[window_index * len(ranges) // window_count]
            if segment_index == passage_index:
                offsets = np.arange(len(token_range))
                context_sizes = np.minimum(offsets, offsets[::-1])
                improved = offsets[context_sizes > best_context_sizes[token_range.start : token_range.stop]]
                token_positions[token_range.start + improved] = len(source) + improved
                best_context_sizes[token_range.start + improved] = context_sizes[improved]
            source += segment[token_range.start : token_range.stop]
        source += tokenizer.suffix_ids
        window_layouts.append((len(source) - window_start, pair_start))
    return EncodedExample(source, [], truncated, window_layouts, token_positions.tolist())
