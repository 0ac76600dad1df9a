"""A LoRA adapter's weights, in the layout of the backend that built it."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class LoraWeights(NamedTuple):
    """The update of one `Linear`, with alpha / rank folded into `lora_a`."""

    lora_a: Tensor
    lora_b: Tensor


class LoraAdapter:
    """Holds `LoraWeights` for each adaptable `Linear` of a backbone, in the backbone's order."""

    def __init__(self, layers: Sequence[LoraWeights], rank: int) -> None:
        self.layers = layers
        self.rank = rank

    @property
    def size_bytes(self) -> int:
        return sum(tensor.nbytes for layer in self.layers for tensor in layer)
