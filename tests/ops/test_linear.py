"""Tests of each backend's fused linear operation, against separate projections."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.ops import (
    FP32_CONFIGS,
    build_frozen_linear,
    build_modules,
    compute_reference_linear,
    create_named_backend,
    sample_lora_tensors,
)

INPUT_SIZE = 70
pytestmark = [
    pytest.mark.parametrize("backend_name", FP32_CONFIGS),
    pytest.mark.parametrize("output_sizes", [(50, 50, 50), (128, 32, 32), (7, 150, 1, 21)], ids=str),
]


def test_output_and_gradients_match_separate_projections(backend_name, output_sizes):
    torch.manual_seed(0)
    backend = create_named_backend(backend_name)
    modules = build_modules(INPUT_SIZE, output_sizes)
    x = torch.randn(32, INPUT_SIZE, requires_grad=True)
    linear = build_frozen_linear(backend, modules, x)
    lora_tensors = sample_lora_tensors(modules, 5, requires_grad=True)
    adapter = backend.build_adapter([linear], lora_tensors, 1)
    output = linear(x, backend.build_uniform_lora_mapping(adapter, len(x)))
    expected = compute_reference_linear(modules, lora_tensors, x)
    assert_close(output, expected)
    inputs = [x, *lora_tensors.values()]
    grad_output = torch.randn(output.shape)
    assert_close(torch.autograd.grad(output, inputs, grad_output), torch.autograd.grad(expected, inputs, grad_output))


@torch.no_grad()
def test_each_sequence_uses_its_own_adapter(backend_name, output_sizes):
    torch.manual_seed(0)
    backend = create_named_backend(backend_name)
    modules = build_modules(INPUT_SIZE, output_sizes)
    lengths = [1, 39, 9]
    x = torch.randn(sum(lengths), INPUT_SIZE)
    linear = build_frozen_linear(backend, modules, x)
    lora_tensors = [sample_lora_tensors(modules, rank) for rank in (3, 0, 16)]
    adapters = [
        backend.build_adapter([linear], lora_tensors[0], 1),
        None,
        backend.build_adapter([linear], lora_tensors[2], 1),
    ]
    output = linear(backend.pad(x.numpy()), backend.build_lora_mapping(adapters, lengths))
    expected = [
        compute_reference_linear(modules, tensors, segment)
        for tensors, segment in zip(lora_tensors, x.split(lengths), strict=True)
    ]
    assert_close(output[: len(x)], torch.cat(expected))
