"""Cross-entropy over a vocabulary, with a gradient of the hidden states that reads few rows of the weight.

The gradient is sum(p[token] * weight[token]) - weight[target]. Nearly all probabilities p are so small that int8
would round them to 0. Instead, tokens above a threshold are summed exactly, and the others are estimated by systematic
sampling: one token is drawn each time their cumulative probability grows by the threshold.
"""

import numpy as np
from numba import prange

from finetune.ops.cpu.kernels.jit import Array, FloatMatrix, FloatVector, IndexVector, parallel, serial
from finetune.ops.cpu.kernels.simd import LANES, exp, greater, iota, load, maximum, reduce_max, reduce_sum, splat, store

_SAMPLE_COUNT = 512


@serial
def _add_weight_row(grad_hidden: Array, row: int, weight: Array, token: int, coefficient: float) -> None:
    for column in range(0, grad_hidden.shape[1], LANES):
        update = load(weight, (token, column)) * coefficient
        store(grad_hidden, (row, column), load(grad_hidden, (row, column)) + update)


@serial
def _compute_row_loss(logits: Array, row: int, target: int, weight: Array, grad_hidden: Array) -> float:
    """Return the row's loss. Its logits are replaced by their masses exp(logit - maximum), with 0 for the target."""
    vocabulary_size = logits.shape[1]
    maxima = splat(logits[row, target])
    for column in range(0, vocabulary_size, LANES):
        is_padding = greater(iota(column + 1), vocabulary_size)
        maxima = maximum(maxima, load(logits, (row, column)) - is_padding * 1e30)
    max_logit = reduce_max(maxima)
    target_logit = logits[row, target] - max_logit
    logits[row, target] = -np.inf
    mass_sums = splat(0)
    for column in range(0, vocabulary_size, LANES):
        masses = exp(load(logits, (row, column)) - max_logit) * greater(vocabulary_size, iota(column))
        store(logits, (row, column), masses)
        mass_sums = mass_sums + masses
    non_target_mass = np.float64(reduce_sum(mass_sums))
    total_mass = non_target_mass + np.exp(target_logit)
    if len(grad_hidden) and non_target_mass > 0:
        _add_weight_row(grad_hidden, row, weight, target, -non_target_mass / total_mass)
        threshold = non_target_mass / _SAMPLE_COUNT
        cumulative_mass = threshold / 2
        for column in range(0, vocabulary_size, LANES):
            vector_mass = reduce_sum(load(logits, (row, column)))
            if cumulative_mass + vector_mass < threshold:
                cumulative_mass += vector_mass
                continue
            for token in range(column, min(column + LANES, vocabulary_size)):
                if logits[row, token] >= threshold:
                    _add_weight_row(grad_hidden, row, weight, token, logits[row, token] / total_mass)
                    continue
                cumulative_mass += logits[row, token]
                if cumulative_mass >= threshold:
                    _add_weight_row(grad_hidden, row, weight, token, threshold / total_mass)
                    cumulative_mass -= threshold
    return np.log(total_mass) - target_logit


@parallel
def compute_cross_entropy(
    losses: FloatVector, logits: FloatMatrix, targets: IndexVector, weight: FloatMatrix, grad_hidden: FloatMatrix
) -> None:
    """Fill `losses`, and add their gradients to `grad_hidden` unless it has no rows. `logits` is overwritten."""
    for row in prange(len(logits)):
        losses[row] = _compute_row_loss(logits, np.int64(row), targets[row], weight, grad_hidden)
