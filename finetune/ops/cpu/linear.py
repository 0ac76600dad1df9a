"""The CPU backend's linear operation, in fp32, bf16 or int8."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from finetune.ops.cpu import int8_gradients
from finetune.ops.cpu.int8_linear import Int8Weight
from finetune.ops.cpu.lora import SegmentedLoraMapping
from finetune.ops.linear import Linear, concatenate
from finetune.ops.lora import LoraWeights
from finetune.system_resources import discard_pages


class FloatLinear(Linear):
    def _multiply_base(self, x: Tensor) -> Tensor:
        return F.linear(x, *self.get_weights())

    def _project(self, x: Tensor, lora_mapping: SegmentedLoraMapping | None) -> Tensor:
        output = self._multiply_base(x)
        if lora_mapping and self.layer_index is not None:
            for start, stop, adapter in lora_mapping.segments:
                if adapter:
                    output[start:stop] += self._compute_lora_update(x[start:stop], adapter.layers[self.layer_index])
        return output

    def _compute_lora_update(self, x: Tensor, weights: LoraWeights) -> Tensor:
        activations = (x @ weights.lora_a.to(self.dtype)).chunk(len(self.output_sizes), 1)
        up_weights = weights.lora_b.to(self.dtype).split(self.output_sizes, 1)
        return concatenate([a @ b for a, b in zip(activations, up_weights, strict=True)], 1)


class Int8Linear(FloatLinear):
    """While trainable, it has an fp32 forward pass and int8 gradients. Once frozen, it has int8 weights.

    The first call after `freeze` still runs in fp32, and its input calibrates the quantization.
    """

    def __init__(self, modules: dict[str, nn.Module], layer_index: int | None, activation: str | None) -> None:
        super().__init__(modules, layer_index, torch.float32, activation)
        self.quantized_weight: Int8Weight | None = None
        self._is_frozen = False

    def freeze(self) -> None:
        self._is_frozen = True

    def __call__(self, x: Tensor, lora_mapping: SegmentedLoraMapping | None, residual: Tensor | None = None) -> Tensor:
        if self.quantized_weight:
            return self.quantized_weight(x, lora_mapping or SegmentedLoraMapping([None], [len(x)]), residual)
        output = super().__call__(x, lora_mapping, residual)
        if self._is_frozen:
            self._quantize_weight(x)
        return output

    def _multiply_base(self, x: Tensor) -> Tensor:
        if self._is_frozen or self.layer_index is None:
            return super()._multiply_base(x)
        return int8_gradients.apply_linear(x, *self.get_weights())

    def _quantize_weight(self, sample: Tensor) -> None:
        self.quantized_weight = Int8Weight(self, sample)
        if self.layer_index is not None:  # an output layer keeps its float weight, for the gradient of the loss
            for module in self.modules.values():
                weight = module.get_parameter("weight")
                discard_pages(weight.data_ptr(), weight.nbytes)
