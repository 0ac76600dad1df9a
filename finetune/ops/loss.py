"""Cross-entropy over the vocabulary, in chunks of tokens, so that the logits are never materialized whole."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional as F

from finetune.ops.linear import Linear, concatenate

if TYPE_CHECKING:
    from finetune.ops.backend import Backend

_MIN_LOG_PROBABILITY = -60  # keeps out denormal numbers, which are many times slower to multiply


def compute_chunk_losses(
    weights: tuple[Tensor, Tensor | None],
    hidden: Tensor,
    targets: Tensor,
    grad_hidden: Tensor | None,
    on_grad_logits: Callable[[Tensor], None] | None,
) -> Tensor:
    """Return each target's cross-entropy under the output layer's `weights`, without autograd.

    If `grad_hidden` is given, the gradient of each loss is added to it, and `on_grad_logits` gets that of the logits.
    """
    weight, bias = weights
    log_probabilities = F.log_softmax(F.linear(hidden.to(weight.dtype), weight, bias), 1, dtype=torch.float32)
    losses = -log_probabilities.gather(1, targets[:, None])
    if grad_hidden is not None:
        probabilities = log_probabilities.clamp_(min=_MIN_LOG_PROBABILITY).exp_()
        grad_logits = probabilities.scatter_add_(1, targets[:, None], torch.full_like(losses, -1)).to(weight.dtype)
        grad_hidden += grad_logits @ weight
        if on_grad_logits:
            on_grad_logits(grad_logits)
    return losses[:, 0]


def _split_chunks(backend: "Backend", token_count: int) -> list[slice]:
    size = backend.limits.loss_chunk_tokens
    return [slice(start, start + size) for start in range(0, token_count, size)]


def compute_token_losses(backend: "Backend", lm_head: Linear, hidden: Tensor, targets: Tensor) -> Tensor:
    """Return each target's cross-entropy, without autograd."""
    weights = lm_head.get_weights()
    chunks = _split_chunks(backend, len(hidden))
    return concatenate(
        [backend.compute_chunk_losses(lm_head, weights, hidden[rows], targets[rows], None, None) for rows in chunks]
    )


def _add_weight_gradient(grad_weight: Tensor, hidden: Tensor, token_weights: Tensor, grad_logits: Tensor) -> None:
    grad_weight.addmm_(grad_logits.T, (hidden * token_weights[:, None]).to(grad_weight.dtype))


class _WeightedLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, while each chunk's logits exist."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        token_weights: Tensor,
        lm_head: Linear,
        backend: "Backend",
    ) -> Tensor:
        grad_hidden = torch.zeros_like(hidden)
        grad_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        losses = []
        for rows in _split_chunks(backend, len(hidden)):
            on_grad_logits = None
            if grad_weight is not None:
                on_grad_logits = partial(_add_weight_gradient, grad_weight, hidden[rows], token_weights[rows])
            losses.append(
                backend.compute_chunk_losses(
                    lm_head, (weight, bias), hidden[rows], targets[rows], grad_hidden[rows], on_grad_logits
                )
            )
        ctx.gradients = (grad_hidden.mul_(token_weights[:, None]), grad_weight)
        return (concatenate(losses) * token_weights).sum()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if gradient is None else gradient.mul_(grad_loss) for gradient in ctx.gradients]
        ctx.gradients = None
        return *gradients, None, None, None, None, None


def compute_weighted_loss(
    backend: "Backend", lm_head: Linear, hidden: Tensor, targets: Tensor, token_weights: Tensor
) -> Tensor:
    """Return sum(token_weights * cross-entropy), as part of the autograd graph.

    Padding has the weight 0. An objective that is a function of whole sequences' log-probabilities gets its exact
    gradient by passing that function's derivatives as the weights.
    """
    return _WeightedLoss.apply(hidden, *lm_head.get_weights(), targets, token_weights, lm_head, backend)
