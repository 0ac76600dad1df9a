"""peft's configuration and tensor names for a backbone's adapters."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from finetune.errors import DamagedModel
from finetune.models.base import Backbone
from finetune.ops.lora import LoraAdapter
from finetune.schemas.jobs import BaseModelRef
from finetune.schemas.task_spec import HeadSpec


def strip_peft_name(peft_name: str) -> str:
    """Remove peft's wrappers from a parameter's name, which is then the same in a live model and in a saved file."""
    return peft_name.removeprefix("base_model.model.").replace(".modules_to_save.default", "").replace(".default", "")


def build_lora_config(backbone: Backbone, head_spec: HeadSpec | None, rank: int, alpha: int) -> Any:
    from peft import LoraConfig

    modules = {name: module for linear in backbone.adaptable_linears for name, module in linear.modules.items()}
    hf_spec = backbone.get_hf_spec(head_spec)
    head_names = {"classifier" if name.startswith("classifier.") else name for name in hf_spec.head_modules}
    return LoraConfig(
        task_type=hf_spec.peft_task_type,
        r=rank,
        lora_alpha=alpha,
        target_modules=list(modules),
        fan_in_fan_out=not isinstance(next(iter(modules.values())), torch.nn.Linear),
        modules_to_save=sorted(head_names) or None,
    )


def set_base_reference(config: Any, base: BaseModelRef) -> Any:
    config.base_model_name_or_path = base.id
    config.revision = base.revision if base.on_hub else None
    return config


def build_adapter(backbone: Backbone, tensors: Mapping[str, Tensor], scaling: float) -> LoraAdapter:
    """Convert peft's tensors for the backbone's backend. Gradients flow back to `tensors`."""
    return backbone.backend.build_adapter(backbone.adaptable_linears, tensors, scaling)


def validate_adapter_tensors(
    backbone: Backbone, tensors: Mapping[str, Tensor], rank: int, head_spec: HeadSpec | None
) -> None:
    """Raise `DamagedModel` unless the tensors match the layers. An unmatched tensor would be ignored silently."""
    expected_shapes: dict[str, tuple[int, ...]] = {}
    for linear in backbone.adaptable_linears:
        for name, output_size in zip(linear.modules, linear.output_sizes, strict=True):
            expected_shapes[f"{name}.lora_A.weight"] = (rank, linear.input_size)
            expected_shapes[f"{name}.lora_B.weight"] = (output_size, rank)
    head_modules = backbone.get_hf_spec(head_spec).head_modules
    actual_shapes = {
        name: tuple(tensor.shape) if tensor.dtype == torch.float32 else ()
        for name, tensor in tensors.items()
        if not name.startswith(head_modules)
    }
    names = sorted(expected_shapes | actual_shapes)
    mismatched = [name for name in names if expected_shapes.get(name) != actual_shapes.get(name)]
    if mismatched:
        raise DamagedModel(
            f"The adapter does not fit its base: {len(mismatched)} tensors differ, such as {mismatched[0]}."
        )
