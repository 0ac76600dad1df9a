"""The loss mask of generative targets.

A masked token is input to the decoder but excluded from the loss, like a user turn between two replies. It is stored
as `~token_id`, which is negative, so one list holds both the token IDs and the mask.
"""

from collections.abc import Iterable
from itertools import takewhile

import numpy as np


def mask_tokens(token_ids: Iterable[int]) -> list[int]:
    """Return `token_ids` as target values that are excluded from the loss."""
    return [~token_id for token_id in token_ids]


def unmask_tokens(target: Iterable[int]) -> list[int]:
    """Return the token IDs of all values in `target`, masked or not."""
    return [~value if value < 0 else value for value in target]


def get_loss_mask(target: np.ndarray) -> np.ndarray:
    """Return a boolean array that is true for the tokens that the loss includes."""
    return target >= 0


def count_supervised_tokens(target: Iterable[int]) -> int:
    """Return the number of tokens that the loss includes."""
    return sum(value >= 0 for value in target)


def get_supervised_prefix(target: Iterable[int]) -> list[int]:
    """Return the token IDs before the first masked token."""
    return list(takewhile(lambda value: value >= 0, target))
