"""Tests of the linear operation on a frozen int8 weight."""

import pytest
import torch

from finetune.ops.cpu.int8_linear import Int8Weight
from finetune.ops.linear import ACTIVATIONS
from tests.support.ops import (
    build_frozen_linear,
    build_modules,
    compute_reference_linear,
    compute_relative_error,
    create_named_backend,
    sample_inputs,
    sample_lora_tensors,
)

INPUT_SIZE = 70


@pytest.fixture
def backend():
    torch.manual_seed(0)
    return create_named_backend("cpu-int8")


@pytest.mark.parametrize(
    ("output_sizes", "activation"),
    [
        ((50,), None),
        ((50, 50, 50), None),
        ((50,), "gelu"),
        ((128, 32, 32), None),
        ((7, 150, 1, 21), None),
        ((7, 150, 21), "gelu"),
    ],
    ids=str,
)
# With few rows the threads split the columns. Many rows are processed in cache-sized blocks.
@pytest.mark.parametrize("row_count", [61, 6001])
def test_output_and_gradients_approximate_fp32(forced_matrix_class, backend, output_sizes, activation, row_count):
    modules = build_modules(INPUT_SIZE, output_sizes)
    x = sample_inputs(row_count, INPUT_SIZE).requires_grad_()
    linear = build_frozen_linear(backend, modules, x, activation)
    lora_tensors = sample_lora_tensors(modules, 5, requires_grad=True)
    residual = torch.randn(row_count, sum(output_sizes), requires_grad=True)
    adapter = backend.build_adapter([linear], lora_tensors, 1)
    output = linear(x, backend.build_uniform_lora_mapping(adapter, row_count), residual)
    expected = compute_reference_linear(modules, lora_tensors, x)
    if activation:
        expected = ACTIVATIONS[activation](expected)
    expected = expected + residual
    assert 0 < compute_relative_error(output, expected) < 0.003
    inputs = [x, residual, *lora_tensors.values()]
    grad_output = torch.randn(output.shape)
    gradients = torch.autograd.grad(output, inputs, grad_output)
    expected_gradients = torch.autograd.grad(expected, inputs, grad_output)
    assert max(map(compute_relative_error, gradients, expected_gradients)) < 0.02


@pytest.mark.parametrize("output_sizes", [(50,), (7, 150, 21)], ids=str)
@torch.no_grad()
def test_output_is_bitwise_batch_invariant(forced_matrix_class, backend, output_sizes):
    modules = build_modules(INPUT_SIZE, output_sizes)
    x = sample_inputs(461, INPUT_SIZE)
    linear = build_frozen_linear(backend, modules, x)
    adapters = [backend.build_adapter([linear], sample_lora_tensors(modules, rank), 1) for rank in (3, 16)] + [None]
    x[40:] *= 1000
    lengths = [1, 39, 421]
    unbatched_outputs = [
        linear(segment, backend.build_lora_mapping([adapter], [len(segment)]))
        for adapter, segment in zip(adapters, x.split(lengths), strict=True)
    ]
    assert torch.equal(linear(x, backend.build_lora_mapping(adapters, lengths)), torch.cat(unbatched_outputs))


@torch.no_grad()
def test_non_finite_inputs_propagate_to_their_own_rows(backend):
    x = sample_inputs(61, INPUT_SIZE)
    linear = build_frozen_linear(backend, build_modules(INPUT_SIZE, [50]), x)
    x[3, 9] = torch.nan
    x[4, 9] = torch.inf
    assert linear(x, None).isfinite().any(1).tolist() == [row not in (3, 4) for row in range(61)]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@torch.no_grad()
def test_every_activation_approximates_fp32(backend, activation):
    modules = build_modules(INPUT_SIZE, [50])
    x = sample_inputs(61, INPUT_SIZE)
    linear = build_frozen_linear(backend, modules, x, activation)
    assert compute_relative_error(linear(x, None), ACTIVATIONS[activation](modules["0"](x))) < 0.003


def test_unknown_activation_is_rejected(backend):
    linear = backend.create_linear(build_modules(INPUT_SIZE, [50]), 0, "softplus")
    with pytest.raises(ValueError, match="activation='softplus' has no int8 kernel"):
        Int8Weight(linear, sample_inputs(8, INPUT_SIZE))
