"""Attention over packed sequences. Tensors are [tokens, heads, head size], and only their last axis is contiguous.

`spans` has one row for each sequence. `block_rows` has the row of `k` and `v` at which each block of 16 keys starts,
so the keys can be in a paged cache. `bias` is [heads, distances], with no columns if there is no bias.

Scores are stored as [keys, queries], with one query in each SIMD lane. That wastes lanes if a sequence has few queries,
as in decoding. Those queries are processed one at a time, so their results do not depend on the number of draft tokens.
"""

from typing import Annotated

import numpy as np
from numba import prange

from finetune.ops.cpu.kernels.jit import (
    Array,
    FloatMatrix,
    FloatTensor,
    IndexMatrix,
    IndexVector,
    StridedTensor,
    parallel,
    serial,
)
from finetune.ops.cpu.kernels.matmul import matmul
from finetune.ops.cpu.kernels.simd import (
    LANES,
    allocate_scratch,
    exp,
    greater,
    iota,
    load,
    maximum,
    prefetch,
    reduce_max,
    reduce_sum,
    splat,
    store,
)

# The columns of `spans`. BLOCK_OFFSET is the index of the sequence's first entry in `block_rows`.
QUERY_START, QUERY_COUNT, BLOCK_OFFSET, KEY_COUNT = range(4)
QUERY_BLOCK_SIZE = 4 * LANES
MAX_DECODE_QUERIES = 8
_MASKED_SCORE = -1e30
_KEYS, _VALUES, _QUERIES, _GRAD_OUTPUTS, _GRAD_KEYS, _GRAD_VALUES = range(6)  # the buffers that hold one head's rows
_Gradients = Annotated[tuple[Array, ...], "UniTuple(f4[:, :, ::1], 3)"]
_BackwardInputs = Annotated[tuple[Array, ...], "UniTuple(f4[:, :, :], 4)"]


@serial
def _compute_scores(queries: Array, keys: Array, scale: float, scratch: Array) -> Array:
    """Return keys @ queries.T * scale as a view of `scratch`, with its width padded to a multiple of 16."""
    query_count, head_size = queries.shape
    width = -(-query_count // LANES) * LANES
    transposed = scratch[: head_size * width].reshape(head_size, width)
    for channel in range(head_size):
        store(transposed, (channel, width - LANES), splat(0))
        for query in range(query_count):
            transposed[channel, query] = queries[query, channel] * np.float32(scale)
    scores = scratch[head_size * width : (head_size + len(keys)) * width].reshape(len(keys), width)
    matmul(scores, keys, transposed, False)
    return scores


@serial
def _apply_softmax(scores: Array, position: int, is_causal: bool, bias: Array) -> None:
    """Add the bias and the causal mask, and normalize over the keys, in place. `position` is the first query's."""
    key_count, width = scores.shape
    for query in range(0, width, LANES):
        max_score = splat(_MASKED_SCORE)
        for key in range(key_count):
            score = load(scores, (key, query))
            if len(bias):
                score = score + load(bias, len(bias) // 2 + position + query - key)
            if is_causal and key > position + query:
                score = score + greater(key, iota(position + query)) * _MASKED_SCORE
            store(scores, (key, query), score)
            max_score = maximum(max_score, score)
        exp_sum = splat(0)
        for key in range(key_count):
            exp_score = exp(load(scores, (key, query)) - max_score)
            store(scores, (key, query), exp_score)
            exp_sum = exp_sum + exp_score
        inverse_sum = 1 / exp_sum
        for key in range(key_count):
            store(scores, (key, query), load(scores, (key, query)) * inverse_sum)


@serial
def _backpropagate_softmax(probabilities: Array, grads: Array, position: int, scale: float, grad_bias: Array) -> None:
    """Convert `grads` in place from the gradient of `probabilities` to that of query . key. Add to `grad_bias`."""
    key_count, width = probabilities.shape
    for query in range(0, width, LANES):
        mean_grad = splat(0)
        for key in range(key_count):
            mean_grad = mean_grad + load(probabilities, (key, query)) * load(grads, (key, query))
        for key in range(key_count):
            grad_score = load(probabilities, (key, query)) * (load(grads, (key, query)) - mean_grad)
            store(grads, (key, query), grad_score * scale)
            if len(grad_bias):
                index = len(grad_bias) // 2 + position + query - key
                store(grad_bias, index, load(grad_bias, index) + grad_score)


@serial
def _locate_query_block(span: Array, start: int, is_causal: bool) -> tuple[slice, int, int]:
    """Return the rows of the block at query `start`, the number of keys that it attends to, and its first position."""
    stop = min(start + QUERY_BLOCK_SIZE, span[QUERY_COUNT])
    prefix_length = span[KEY_COUNT] - span[QUERY_COUNT] if is_causal else 0
    key_count = prefix_length + stop if is_causal else span[KEY_COUNT]
    return slice(span[QUERY_START] + start, span[QUERY_START] + stop), key_count, prefix_length + start


@serial
def _allocate_score_scratch(q: Array, spans: Array) -> Array:
    return allocate_scratch(((q.shape[2] + spans[:, KEY_COUNT].max()) * QUERY_BLOCK_SIZE,))


@serial
def _partition_tasks(spans: Array, head_count: int, max_skipped_queries: int, worker: int, worker_count: int) -> range:
    """Return the worker's range of (sequence, head) tasks, balanced by cost.

    The range is contiguous, so that a thread mostly reads rows that it wrote. A sequence with at most
    `max_skipped_queries` queries has no cost.
    """
    query_counts = spans[:, QUERY_COUNT]
    costs = (query_counts > max_skipped_queries) * (query_counts + LANES) * (spans[:, KEY_COUNT] + LANES)
    cumulative_costs = np.cumsum(np.repeat(costs, head_count)) * worker_count
    worker_cost = cumulative_costs[-1] // worker_count
    start = np.searchsorted(cumulative_costs, worker_cost * worker, side="right")
    return range(start, np.searchsorted(cumulative_costs, worker_cost * (worker + 1), side="right"))


@serial
def _gather_rows(source: Array, start: int, row_count: int, head: int, buffer: Array) -> Array:
    """Copy one head's rows to a contiguous `buffer`. Their stride in `source` would cause cache conflict misses."""
    for row in range(row_count):
        for column in range(0, source.shape[2], LANES):
            store(buffer, (row, column), load(source, (start + row, head, column)))
    return buffer[:row_count]


@serial
def _gather_blocks(source: Array, block_rows: Array, row_count: int, head: int, buffer: Array) -> Array:
    for start in range(0, row_count, LANES):
        _gather_rows(source, block_rows[start // LANES], min(LANES, row_count - start), head, buffer[start:])
    return buffer[:row_count]


@serial
def _attend_single_query(
    output: Array,
    query: Array,
    k: Array,
    v: Array,
    kv_heads: Array,
    block_rows: Array,
    key_count: int,
    scale: float,
    position: int,
    bias: Array,
) -> None:
    """Compute attention for one [heads, head size] query. Keys and values are read in memory order."""
    head_count, head_size = query.shape
    scores = allocate_scratch((head_count, key_count + -key_count % LANES))
    for key in range(0, key_count, 4):  # unrolled by 4, with the rows clamped to the last key
        row = block_rows[key // LANES] + key % LANES
        last_row = row + key_count - 1 - key
        row_1 = min(row + 1, last_row)
        row_2 = min(row + 2, last_row)
        row_3 = min(row + 3, last_row)
        next_key = min(key + 4, key_count - 1)
        next_row = block_rows[next_key // LANES] + next_key % LANES
        for head in range(head_count):
            kv_head = kv_heads[head]
            sum_0 = sum_1 = sum_2 = sum_3 = splat(0)
            for column in range(0, head_size, LANES):
                for offset in range(4):
                    prefetch(k, (next_row + offset, kv_head, column))
                    prefetch(v, (row + offset, kv_head, column))
                query_vector = load(query, (head, column))
                sum_0 = sum_0 + query_vector * load(k, (row, kv_head, column))
                sum_1 = sum_1 + query_vector * load(k, (row_1, kv_head, column))
                sum_2 = sum_2 + query_vector * load(k, (row_2, kv_head, column))
                sum_3 = sum_3 + query_vector * load(k, (row_3, kv_head, column))
            scores[head, key] = reduce_sum(sum_0)
            scores[head, key + 1] = reduce_sum(sum_1)
            scores[head, key + 2] = reduce_sum(sum_2)
            scores[head, key + 3] = reduce_sum(sum_3)
    for head in range(head_count):  # the softmax, in place
        for key in range(key_count):
            key_bias = bias[head, bias.shape[1] // 2 + position - key] if bias.shape[1] else np.float32(0)
            scores[head, key] = scores[head, key] * np.float32(scale) + key_bias
        scores[head, key_count:] = _MASKED_SCORE
        maxima = splat(_MASKED_SCORE)
        for key in range(0, key_count, LANES):
            maxima = maximum(maxima, load(scores, (head, key)))
        max_score = reduce_max(maxima)
        exp_sums = splat(0)
        for key in range(0, key_count, LANES):
            exp_scores = exp(load(scores, (head, key)) - max_score)
            store(scores, (head, key), exp_scores)
            exp_sums = exp_sums + exp_scores
        inverse_sum = 1 / reduce_sum(exp_sums)
        for key in range(0, key_count, LANES):
            store(scores, (head, key), load(scores, (head, key)) * inverse_sum)
    for start in range(0, key_count, LANES):
        for head in range(head_count):
            row = block_rows[start // LANES]
            row_count = min(LANES, key_count - start)
            values = v[row : row + row_count, kv_heads[head]]
            matmul(output[head : head + 1], scores[head : head + 1, start : start + row_count], values, start > 0)


@serial
def _run_decode_tasks(
    output: Array,
    q: Array,
    k: Array,
    v: Array,
    spans: Array,
    block_rows: Array,
    scale: float,
    is_causal: bool,
    bias: Array,
    tasks: range,
) -> None:
    """Process the sequences with at most MAX_DECODE_QUERIES queries. A task is half of one sequence's heads."""
    head_count = len(bias)
    kv_heads = np.arange(head_count) * k.shape[1] // head_count
    for task in tasks:
        span = spans[task // 2]
        if span[QUERY_COUNT] > MAX_DECODE_QUERIES:
            continue
        heads = slice(task % 2 * head_count // 2, (task % 2 + 1) * head_count // 2)
        for query in range(span[QUERY_COUNT]):
            row = span[QUERY_START] + query
            position = span[KEY_COUNT] - span[QUERY_COUNT] + query if is_causal else query
            key_count = position + 1 if is_causal else span[KEY_COUNT]
            _attend_single_query(
                output[row, heads],
                q[row, heads],
                k,
                v,
                kv_heads[heads],
                block_rows[span[BLOCK_OFFSET] :],
                key_count,
                scale,
                position,
                bias[heads],
            )


@serial
def _run_prefill_tasks(
    output: Array,
    q: Array,
    k: Array,
    v: Array,
    spans: Array,
    block_rows: Array,
    scale: float,
    is_causal: bool,
    bias: Array,
    tasks: range,
) -> None:
    """Process the sequences with more than MAX_DECODE_QUERIES queries. A task is one head of one sequence."""
    head_count = len(bias)
    scratch = _allocate_score_scratch(q, spans)
    buffers = allocate_scratch((2, spans[:, KEY_COUNT].max(), q.shape[2]))
    for task in tasks:
        span = spans[task // head_count]
        if span[QUERY_COUNT] <= MAX_DECODE_QUERIES:
            continue
        head = task % head_count
        kv_head = head * k.shape[1] // head_count
        keys = _gather_blocks(k, block_rows[span[BLOCK_OFFSET] :], span[KEY_COUNT], kv_head, buffers[_KEYS])
        values = _gather_blocks(v, block_rows[span[BLOCK_OFFSET] :], span[KEY_COUNT], kv_head, buffers[_VALUES])
        for start in range(0, span[QUERY_COUNT], QUERY_BLOCK_SIZE):
            rows, key_count, position = _locate_query_block(span, start, is_causal)
            probabilities = _compute_scores(q[rows, head], keys[:key_count], scale, scratch)
            _apply_softmax(probabilities, position, is_causal, bias[head])
            matmul(output[rows, head], probabilities[:, : rows.stop - rows.start].T, values[:key_count], False)


@serial
def _run_backward_tasks(
    gradients: _Gradients,
    inputs: _BackwardInputs,
    spans: Array,
    block_rows: Array,
    scale: float,
    is_causal: bool,
    bias: Array,
    grad_bias: Array,
    tasks: range,
) -> None:
    """Recompute the probabilities and backpropagate through them. A task is one head of one sequence."""
    grad_output, q, k, v = inputs
    grad_q, grad_k, grad_v = gradients
    head_count = len(bias)
    scratch = _allocate_score_scratch(q, spans)
    grad_scratch = _allocate_score_scratch(q, spans)
    buffers = allocate_scratch((6, max(spans[:, KEY_COUNT].max(), QUERY_BLOCK_SIZE), q.shape[2]))
    for task in tasks:
        span = spans[task // head_count]
        head = task % head_count
        kv_head = head * k.shape[1] // head_count
        keys = _gather_blocks(k, block_rows[span[BLOCK_OFFSET] :], span[KEY_COUNT], kv_head, buffers[_KEYS])
        values = _gather_blocks(v, block_rows[span[BLOCK_OFFSET] :], span[KEY_COUNT], kv_head, buffers[_VALUES])
        # The last query block attends to every key, so it runs first and initializes the key and value gradients.
        for start in range((span[QUERY_COUNT] - 1) // QUERY_BLOCK_SIZE * QUERY_BLOCK_SIZE, -1, -QUERY_BLOCK_SIZE):
            rows, key_count, position = _locate_query_block(span, start, is_causal)
            query_count = rows.stop - rows.start
            accumulate = start + QUERY_BLOCK_SIZE < span[QUERY_COUNT]
            queries = _gather_rows(q, rows.start, query_count, head, buffers[_QUERIES])
            grad_outputs = _gather_rows(grad_output, rows.start, query_count, head, buffers[_GRAD_OUTPUTS])
            probabilities = _compute_scores(queries, keys[:key_count], scale, scratch)
            _apply_softmax(probabilities, position, is_causal, bias[head])
            grad_scores = _compute_scores(grad_outputs, values[:key_count], 1.0, grad_scratch)
            _backpropagate_softmax(probabilities, grad_scores, position, scale, grad_bias[head])
            matmul(buffers[_GRAD_KEYS, :key_count], grad_scores[:, :query_count], queries, accumulate)
            matmul(buffers[_GRAD_VALUES, :key_count], probabilities[:, :query_count], grad_outputs, accumulate)
            matmul(grad_q[rows, head], grad_scores[:, :query_count].T, keys[:key_count], False)
        key_start = block_rows[span[BLOCK_OFFSET]]
        for key in range(span[KEY_COUNT]):
            for column in range(0, q.shape[2], LANES):
                store(grad_k, (key_start + key, head, column), load(buffers, (_GRAD_KEYS, key, column)))
                store(grad_v, (key_start + key, head, column), load(buffers, (_GRAD_VALUES, key, column)))


@parallel
def run_forward(
    output: FloatTensor,
    q: StridedTensor,
    k: StridedTensor,
    v: StridedTensor,
    spans: IndexMatrix,
    block_rows: IndexVector,
    scale: float,
    is_causal: bool,
    bias: FloatMatrix,
    worker_count: int,
) -> None:
    """Compute output = softmax(q . k * scale + bias) @ v for each sequence and head."""
    for worker in prange(worker_count):
        decode_tasks = range(np.int64(worker), 2 * len(spans), worker_count)
        _run_decode_tasks(output, q, k, v, spans, block_rows, scale, is_causal, bias, decode_tasks)
        prefill_tasks = _partition_tasks(spans, len(bias), MAX_DECODE_QUERIES, np.int64(worker), worker_count)
        _run_prefill_tasks(output, q, k, v, spans, block_rows, scale, is_causal, bias, prefill_tasks)


@parallel
def run_backward(
    gradients: _Gradients,
    inputs: _BackwardInputs,
    spans: IndexMatrix,
    block_rows: IndexVector,
    scale: float,
    is_causal: bool,
    bias: FloatMatrix,
    grad_bias: FloatTensor,
) -> None:
    """Fill `gradients`, which is (grad_q, grad_k, grad_v), from `inputs`, which is (grad_output, q, k, v).

    The keys of each sequence must be contiguous. `grad_k` and `grad_v` have one head for each query head.
    `grad_bias` is [workers, heads, distances] and must be zeroed.
    """
    for worker in prange(len(grad_bias)):
        tasks = _partition_tasks(spans, len(bias), 0, np.int64(worker), len(grad_bias))
        _run_backward_tasks(gradients, inputs, spans, block_rows, scale, is_causal, bias, grad_bias[worker], tasks)
