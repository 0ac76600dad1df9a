"""Tests of the linear operation with int8 gradients, against PyTorch."""

import pytest
import torch
from torch.nn import functional as F

from finetune.ops.cpu import int8_gradients
from tests.support.ops import compute_relative_error, sample_inputs


@pytest.mark.parametrize("is_transposed", [False, True])
def test_int8_gradients_linear_has_exact_output_and_approximate_gradients(forced_matrix_class, is_transposed):
    torch.manual_seed(0)
    x = sample_inputs(131, 70).requires_grad_()
    weight = torch.randn(70, 50).T if is_transposed else torch.randn(50, 70)
    bias = torch.randn(50)
    grad_output = torch.randn(131, 50)
    inputs = (x, weight.requires_grad_(), bias.requires_grad_())
    output = int8_gradients.apply_linear(*inputs)
    expected = F.linear(*inputs)
    assert torch.equal(output, expected)
    gradients = torch.autograd.grad(output, inputs, grad_output)
    expected_gradients = torch.autograd.grad(expected, inputs, grad_output)
    assert max(map(compute_relative_error, gradients, expected_gradients)) < 0.02
    assert gradients[1].stride() == weight.stride()
    # The outlier channel must not reduce the precision of the weight gradient in the other channels.
    assert compute_relative_error(gradients[1][:, 6:], expected_gradients[1][:, 6:]) < 0.02
