"""Backends, layers and error measures for the tests of single operations."""

from copy import deepcopy

import torch

from finetune.ops.compute import ComputeConfig
from finetune.ops.device import create_backend
from tests.support.replay import ReplayGraph

CPU = torch.device("cpu")
FP32_CONFIGS = {
    "cpu": ComputeConfig(CPU, "fp32", use_cpu_kernels=True),
    "static": ComputeConfig(CPU, "fp32"),
    "static-graph": ComputeConfig(CPU, "fp32", graph_type=ReplayGraph),  # pads to coarser buckets
}
CONFIGS = FP32_CONFIGS | {"cpu-int8": ComputeConfig(CPU, "int8", use_cpu_kernels=True)}


def create_named_backend(name):
    return create_backend(CONFIGS[name])


def build_modules(input_size, output_sizes):
    """Return a frozen projection for each of `output_sizes`, by name."""
    return {
        str(index): torch.nn.Linear(input_size, size).requires_grad_(False) for index, size in enumerate(output_sizes)
    }


def build_frozen_linear(backend, modules, sample, activation=None, layer_index=0):
    """Return the backend's fused `modules`, frozen and calibrated on `sample`."""
    linear = backend.create_linear(deepcopy(modules), layer_index, activation)  # int8 discards the float weights
    with torch.no_grad():
        backend.freeze_linears([linear], lambda: linear(sample, None))
    return linear


def sample_inputs(row_count, input_size):
    """Return random inputs whose channel 5 is an outlier."""
    x = torch.randn(row_count, input_size)
    x[:, 5] *= 100
    return x


def sample_lora_tensors(modules, rank, requires_grad=False):
    """Return a random adapter for `modules`, with peft's keys."""
    tensors = {}
    for name, module in modules.items():
        tensors[f"{name}.lora_A.weight"] = torch.randn(rank, module.in_features)
        tensors[f"{name}.lora_B.weight"] = torch.randn(module.out_features, rank)
    return {key: tensor.mul(0.05).requires_grad_(requires_grad) for key, tensor in tensors.items()}


def compute_reference_linear(modules, lora_tensors, x):
    """Apply each of `modules` with its adapter separately, and concatenate the outputs."""
    outputs = [
        module(x) + x @ lora_tensors[f"{name}.lora_A.weight"].T @ lora_tensors[f"{name}.lora_B.weight"].T
        for name, module in modules.items()
    ]
    return torch.cat(outputs, 1)


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()
