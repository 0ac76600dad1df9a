"""Tests of each backend's chunked cross-entropy, against PyTorch."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from finetune.ops.loss import compute_token_losses, compute_weighted_loss
from tests.support.ops import CONFIGS, FP32_CONFIGS, build_frozen_linear, compute_relative_error, create_named_backend

HIDDEN_SIZE = 40
VOCABULARY_SIZE = 3001


def sample_batch(backend):
    """Return the hidden states, targets and non-uniform weights of more than two chunks of tokens."""
    token_count = 2 * backend.limits.loss_chunk_tokens + 88
    hidden = torch.randn(token_count, HIDDEN_SIZE).mul(4).requires_grad_()
    token_weights = torch.rand(token_count) * 3 - 1
    token_weights[::7] = 0
    return hidden, torch.randint(VOCABULARY_SIZE, (token_count,)), token_weights


@pytest.mark.parametrize("backend_name", CONFIGS)
@pytest.mark.parametrize("is_uniform", [True, False], ids=["uniform", "non-uniform"])
def test_weighted_loss_and_gradient_match_cross_entropy(backend_name, is_uniform):
    torch.manual_seed(0)
    backend = create_named_backend(backend_name)
    is_int8 = backend.compute.precision == "int8"
    module = torch.nn.Linear(HIDDEN_SIZE, VOCABULARY_SIZE, bias=False).requires_grad_(False)
    hidden, targets, token_weights = sample_batch(backend)
    if is_uniform:
        token_weights.fill_(1)
    lm_head = build_frozen_linear(backend, {"head": module}, hidden, layer_index=None)
    expected_losses = F.cross_entropy(module(hidden), targets, reduction="none")
    with torch.no_grad():
        losses = compute_token_losses(backend, lm_head, hidden, targets)
    assert compute_relative_error(losses, expected_losses) < (0.01 if is_int8 else 1e-5)
    loss = compute_weighted_loss(backend, lm_head, hidden, targets, token_weights)
    expected_loss = expected_losses @ token_weights
    assert_close(loss, expected_loss, rtol=1e-3 if is_int8 else 1e-5, atol=0)
    (gradient,) = torch.autograd.grad(loss / 2, hidden)
    (expected_gradient,) = torch.autograd.grad(expected_loss / 2, hidden)
    assert compute_relative_error(gradient, expected_gradient) < (0.05 if is_int8 else 1e-5)
    assert not gradient[token_weights == 0].any()


@pytest.mark.parametrize("backend_name", FP32_CONFIGS)
def test_weighted_loss_has_exact_gradient_for_trainable_output_layer(backend_name):
    torch.manual_seed(0)
    backend = create_named_backend(backend_name)
    module = torch.nn.Linear(HIDDEN_SIZE, VOCABULARY_SIZE, bias=False)
    hidden, targets, token_weights = sample_batch(backend)
    lm_head = backend.create_linear({"head": module}, None, None)
    loss = compute_weighted_loss(backend, lm_head, hidden, targets, token_weights)
    expected_loss = F.cross_entropy(module(hidden), targets, reduction="none") @ token_weights
    gradients = torch.autograd.grad(loss / 2, [hidden, module.weight])
    expected_gradients = torch.autograd.grad(expected_loss / 2, [hidden, module.weight])
    assert max(map(compute_relative_error, gradients, expected_gradients)) < 1e-5
