"""Packed attention with static shapes, on `scaled_dot_product_attention`.

Sequences are bin-packed into tiles of equal size, and a mask separates those that share a tile. The number of tiles
is proportional to the number of tokens, so one long sequence does not pad the others to its length.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from finetune.ops.backend import BLOCK_SIZE
from finetune.ops.indexing import ceil_divide, compute_offsets, concatenate_ranges, round_up_to_power_of_two

_MAX_SINGLE_TILE_SIZE = 1024  # a batch up to this size is one tile, which saves gathering and scattering
_MIN_TILE_KEYS = 256
_MIN_TILE_QUERIES = 16
# cuDNN is left out, because it builds an execution plan for every new shape.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class TilePermutation:
    tokens: Tensor  # the token for each slot of the tiles
    slots: Tensor  # the slot for each token. Padding tokens have an empty slot, whose gradient is zero


class _GatherTiles(torch.autograd.Function):
    """Like `index_select`, but its gradient is the inverse gather, which needs no atomic additions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, permutation: TilePermutation) -> Tensor:
        ctx.slots = permutation.slots
        return x.index_select(0, permutation.tokens)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output.index_select(0, ctx.slots), None


@dataclass(frozen=True)
class TiledAttentionMetadata:
    """Each permutation is None where it would be the identity."""

    # [3, tiles, queries of a tile]: each query's first key, the end of its keys, and the key at its own position.
    key_ranges: Tensor
    tile_key_count: int
    query_permutation: TilePermutation | None
    key_permutation: TilePermutation | None
    key_blocks: Tensor | None  # with a KV cache, the cache block for each block of the tiles' keys

    @cached_property
    def masks(self) -> dict[tuple, Tensor]:
        """The additive masks, which all layers of a forward pass share."""
        return {}


def _assign_tiles(
    query_counts: np.ndarray, key_counts: np.ndarray, tile_query_count: int, tile_key_count: int
) -> np.ndarray:
    """Return each sequence's tile, and its query and key offsets in that tile, by next-fit bin packing."""
    placements: list[int] = []
    tile = 0
    query_offset = 0
    key_offset = 0
    for query_count, key_count in zip(query_counts.tolist(), key_counts.tolist(), strict=True):
        if query_offset + query_count > tile_query_count or key_offset + key_count > tile_key_count:
            tile += 1
            query_offset = 0
            key_offset = 0
        placements += (tile, query_offset, key_offset)
        query_offset += query_count
        key_offset += key_count
    return np.array(placements).reshape(-1, 3).T


def _scatter(size: int, indices: np.ndarray, values: np.ndarray) -> Tensor:
    array = np.zeros(size, np.int64)
    array[indices] = values
    return torch.from_numpy(array)


def _build_permutation(slots: np.ndarray, slot_count: int, token_count: int) -> TilePermutation:
    """The tiles hold half as many slots again as there are tokens, so there is always an empty one."""
    is_occupied = np.zeros(slot_count, bool)
    is_occupied[slots] = True
    padded_slots = np.full(token_count, is_occupied.argmin())
    padded_slots[: len(slots)] = slots
    return TilePermutation(_scatter(slot_count, slots, np.arange(len(slots))), torch.from_numpy(padded_slots))


def build_tiled_metadata(
    query_counts: np.ndarray,
    key_counts: np.ndarray,
    block_ids: np.ndarray | None,
    get_padded_size: Callable[[int], int],
) -> TiledAttentionMetadata:
    """Plan the tiles. Their shape depends only on rounded sizes, so that many batches share it."""
    block_size = 1 if block_ids is None else BLOCK_SIZE
    block_counts = ceil_divide(key_counts, block_size)
    key_sizes = block_counts * block_size
    query_total = get_padded_size(int(query_counts.sum()))
    key_total = get_padded_size(int(key_sizes.sum()))
    is_single_tile = max(query_total, key_total) <= _MAX_SINGLE_TILE_SIZE
    if is_single_tile:
        tile_count = 1
        tile_query_count = query_total
        tile_key_count = key_total
        tiles = np.zeros_like(query_counts)
        query_offsets = compute_offsets(query_counts)
        key_offsets = compute_offsets(key_sizes)
    else:
        tile_key_count = round_up_to_power_of_two(max(int(key_sizes.max()), _MIN_TILE_KEYS))
        min_tile_count = ceil_divide(key_total, tile_key_count)
        mean_query_count = ceil_divide(query_total, min_tile_count)
        tile_query_count = round_up_to_power_of_two(max(int(query_counts.max()), mean_query_count, _MIN_TILE_QUERIES))
        tiles, query_offsets, key_offsets = _assign_tiles(query_counts, key_sizes, tile_query_count, tile_key_count)
        # Half as many tiles again as a perfect packing nearly always suffices, which keeps the shape stable.
        usual_tile_count = ceil_divide(3 * min_tile_count, 2)
        tile_count = ceil_divide(int(tiles[-1]) + 1, usual_tile_count) * usual_tile_count

    query_slots = concatenate_ranges(tiles * tile_query_count + query_offsets, query_counts)
    key_ranges = np.zeros((3, tile_count * tile_query_count), np.int64)
    key_ranges[1] = 1  # padding attends to one key, since a softmax over none is NaN
    key_ranges[0, query_slots] = key_offsets.repeat(query_counts)
    key_ranges[1, query_slots] = (key_offsets + key_counts).repeat(query_counts)
    key_ranges[2, query_slots] = concatenate_ranges(key_offsets + key_counts - query_counts, query_counts)

    query_permutation = None
    key_permutation = None
    key_blocks = None
    if not is_single_tile:
        query_permutation = _build_permutation(query_slots, tile_count * tile_query_count, query_total)
    key_slots = concatenate_ranges((tiles * tile_key_count + key_offsets) // block_size, block_counts)
    if block_ids is not None:
        key_blocks = _scatter(tile_count * tile_key_count // block_size, key_slots, block_ids)
    elif not is_single_tile:
        key_permutation = _build_permutation(key_slots, tile_count * tile_key_count, key_total)
    key_range_tensor = torch.from_numpy(key_ranges.reshape(3, tile_count, tile_query_count))
    return TiledAttentionMetadata(key_range_tensor, tile_key_count, query_permutation, key_permutation, key_blocks)


def _build_mask(
    metadata: TiledAttentionMetadata, dtype: torch.dtype, is_causal: bool, bias: Tensor | None, window_size: int | None
) -> Tensor:
    """Return the additive mask, [tiles, 1 or heads, queries, keys]."""
    starts, ends, positions = metadata.key_ranges[:, :, None, :, None]
    if is_causal:
        ends = positions + 1
    if window_size is not None:
        starts = torch.maximum(starts, positions - window_size)
        ends = torch.minimum(ends, positions + window_size + 1)
    keys = torch.arange(metadata.tile_key_count, device=starts.device)
    is_masked = (keys < starts) | (keys >= ends)
    if bias is None:
        return torch.zeros_like(is_masked, dtype=dtype).masked_fill_(is_masked, -torch.inf)
    columns = (positions + bias.shape[1] // 2 - keys).clamp_(0, bias.shape[1] - 1)
    # Gathered in fp32, so that the gradient of each distance is not summed in a 16-bit type.
    offsets = bias.index_select(1, columns.flatten()).view(len(bias), *columns[:, 0].shape).transpose(0, 1)
    return offsets.to(dtype).masked_fill(is_masked, -torch.inf)


def _gather_keys(keys: Tensor, metadata: TiledAttentionMetadata) -> Tensor:
    """Return keys or values as [tiles, KV heads, keys, head size]."""
    head_shape = keys.shape[1:]
    if metadata.key_blocks is not None:
        keys = keys.unflatten(0, (-1, BLOCK_SIZE)).index_select(0, metadata.key_blocks)
    elif metadata.key_permutation:
        keys = _GatherTiles.apply(keys, metadata.key_permutation)
    return keys.view(-1, metadata.tile_key_count, *head_shape).transpose(1, 2)


def compute_tiled_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    metadata: TiledAttentionMetadata,
    scale: float,
    is_causal: bool,
    bias: Tensor | None,
    window_size: int | None,
) -> Tensor:
    """Implement `Backend.compute_attention`."""
    _, tile_count, tile_query_count = metadata.key_ranges.shape
    _, kv_head_count, head_size = key.shape
    group_size = query.shape[1] // kv_head_count
    # The fused kernel that takes a mask lacks grouped queries, so the heads of a group become additional queries.
    grouped_shape = (tile_count, -1, group_size * tile_query_count)
    mask_key = (is_causal, bias, window_size)
    if mask_key not in metadata.masks:
        mask = _build_mask(metadata, query.dtype, is_causal, bias, window_size)
        if bias is None:
            mask = mask.expand(-1, group_size, -1, -1)
        metadata.masks[mask_key] = mask.reshape(*grouped_shape, metadata.tile_key_count).contiguous()

    if metadata.query_permutation:
        query = _GatherTiles.apply(query, metadata.query_permutation)
    query = query.unflatten(0, (tile_count, -1)).transpose(1, 2).reshape(*grouped_shape, head_size)
    with sdpa_kernel(_SDPA_BACKENDS):
        output = F.scaled_dot_product_attention(
            query, _gather_keys(key, metadata), _gather_keys(value, metadata), metadata.masks[mask_key], scale=scale
        )
    output = output.unflatten(2, (group_size, -1)).permute(0, 3, 1, 2, 4).reshape(tile_count * tile_query_count, -1)
    return output.index_select(0, metadata.query_permutation.slots) if metadata.query_permutation else output
