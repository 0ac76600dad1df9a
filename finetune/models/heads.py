"""The task head of an encoder, and its conversion to and from the layout of transformers' classes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from finetune.schemas.task_spec import HeadSpec

if TYPE_CHECKING:
    from finetune.models.base import Encoder


class Head(NamedTuple):
    """A linear layer over an encoder's final hidden states."""

    weight: Tensor
    bias: Tensor


def export_head(encoder: "Encoder", head: Head, head_spec: HeadSpec) -> dict[str, Tensor]:
    """Return the tensors with which transformers' class computes `head`.

    Its sequence classifiers end in out(activation(pooler(state))). A plain linear head trains far better, so the
    pooler is set to map every state into the range where the activation is linear.
    """
    *pooler_names, output_name = encoder.get_hf_spec(head_spec).head_modules
    if not pooler_names:
        return {f"{output_name}.weight": head.weight, f"{output_name}.bias": head.bias}
    scale, shift = encoder.get_linear_pooler()
    return {
        f"{pooler_names[0]}.weight": torch.eye(len(shift), device=encoder.device) * scale,
        f"{pooler_names[0]}.bias": shift,
        f"{output_name}.weight": head.weight / scale,
        f"{output_name}.bias": head.bias - head.weight @ shift / scale,
    }


def read_hf_head(encoder: "Encoder", tensors: Mapping[str, Tensor], head_spec: HeadSpec) -> tuple[Head, Head | None]:
    """Return the output layer and the pooler, if there is one, as transformers stores them."""
    *poolers, output = (
        Head(tensors[f"{name}.weight"].to(encoder.device), tensors[f"{name}.bias"].to(encoder.device))
        for name in encoder.get_hf_spec(head_spec).head_modules
    )
    return output, poolers[0] if poolers else None


def import_head(encoder: "Encoder", tensors: Mapping[str, Tensor], head_spec: HeadSpec) -> Head:
    """Invert `export_head`."""
    output, pooler = read_hf_head(encoder, tensors, head_spec)
    if pooler is None:
        return output
    return Head(output.weight * pooler.weight.diagonal(), output.bias + output.weight @ pooler.bias)
