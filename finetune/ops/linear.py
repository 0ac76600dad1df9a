"""The linear operation: a base weight shared by all tokens, plus each token's own adapter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from finetune.ops.lora import LoraWeights

_tanh_gelu = partial(F.gelu, approximate="tanh")
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
}


def _get_weight(module: nn.Module) -> Tensor:
    weight = module.get_parameter("weight")
    return weight if isinstance(module, nn.Linear) else weight.T  # GPT-2's Conv1D is stored transposed


def concatenate(tensors: list[Tensor], dim: int = 0) -> Tensor:
    """Like `torch.cat`, but return a single tensor without copying it."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


class Linear(ABC):
    """One or more projections of the same input, such as query, key and value, fused into one matrix product.

    Args:
        modules: The checkpoint's modules, by name.
        layer_index: The index of this operation in `LoraAdapter.layers`, or None if it is never adapted.
        dtype: The type of the matrix product.
        activation: A key of `ACTIVATIONS`.
    """

    def __init__(
        self, modules: dict[str, nn.Module], layer_index: int | None, dtype: torch.dtype, activation: str | None = None
    ) -> None:
        self.modules = modules
        self.layer_index = layer_index
        self.dtype = dtype
        self.activation = activation
        self.input_size = _get_weight(next(iter(modules.values()))).shape[1]
        self.output_sizes = tuple(len(_get_weight(module)) for module in modules.values())
        self._frozen_weights: tuple[Tensor, Tensor | None] | None = None

    def get_weights(self) -> tuple[Tensor, Tensor | None]:
        """Return the [outputs, inputs] weight and the bias, in `dtype`."""
        if self._frozen_weights:
            return self._frozen_weights
        modules = self.modules.values()
        weight = concatenate([_get_weight(module).to(self.dtype) for module in modules])
        biases = [module.bias.to(self.dtype) for module in modules if isinstance(module.bias, Tensor)]
        return weight, concatenate(biases) if biases else None

    def get_lora_tensors(self, tensors: Mapping[str, Tensor]) -> list[LoraWeights]:
        """Select each module's [rank, inputs] and [outputs, rank] matrices from peft's `tensors`."""
        return [
            LoraWeights(tensors[f"{name}.lora_A.weight"], tensors[f"{name}.lora_B.weight"]) for name in self.modules
        ]

    def freeze(self) -> None:
        """Fuse and convert the weights once, for a base that will not change."""
        weight, bias = self.get_weights()
        self._frozen_weights = (weight.detach(), bias)

    def __call__(self, x: Tensor, lora_mapping: Any, residual: Tensor | None = None) -> Tensor:
        """Return activation(x @ weight.T + bias + adapter(x)) + residual, for x of shape [tokens, inputs].

        `lora_mapping` comes from this operation's backend. None applies no adapter.
        """
        output = self._project(x.to(self.dtype), lora_mapping)
        if self.activation:
            output = ACTIVATIONS[self.activation](output)
        return output if residual is None else output + residual

    @abstractmethod
    def _project(self, x: Tensor, lora_mapping: Any) -> Tensor:
        """Return x @ weight.T + bias + adapter(x)."""
