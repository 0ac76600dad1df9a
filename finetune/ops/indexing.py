"""Index arithmetic for sequences that are packed end to end."""

import numpy as np


def compute_offsets(lengths: np.ndarray) -> np.ndarray:
    """Return the index at which each sequence starts."""
    return lengths.cumsum() - lengths


def concatenate_ranges(starts: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of range(start, start + length) for each start and length."""
    shifts = (starts - compute_offsets(lengths)).repeat(lengths)
    return np.arange(len(shifts)) + shifts


def ceil_divide[Value: (int, np.ndarray)](value: Value, divisor: int) -> Value:
    return -(-value // divisor)


def round_up_to_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()
