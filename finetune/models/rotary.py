"""Rotary position embeddings."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # the others depend on the longest sequence of a batch


def build_rotary_function(embedding: Any, positions: Tensor, *layer_type: str) -> Callable[[Tensor], Tensor]:
    """Return a function that rotates [tokens, heads, head size] by the angles of transformers' `embedding` module."""
    dtype_template = positions.new_empty(0, dtype=torch.float32)
    cos, sin = (table[0, :, None] for table in embedding(dtype_template, positions[None], *layer_type))

    def apply_rotary(x: Tensor) -> Tensor:
        first_half, second_half = x.chunk(2, -1)
        return (x * cos + torch.cat([-second_half, first_half], -1) * sin).to(x.dtype)

    return apply_rotary
