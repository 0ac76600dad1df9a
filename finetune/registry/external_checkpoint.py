"""Inspection of an externally trained checkpoint, and conversion of its head and adapter to the registry's layout."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional as F

from finetune.errors import InvalidInput
from finetune.models.base import Backbone
from finetune.registry.artifact import ADAPTER_FILE
from finetune.schemas import Json

_UNSUPPORTED_ADAPTER_OPTIONS = (
    "use_dora lora_bias layer_replication trainable_token_indices target_parameters alora_invocation_tokens".split()
)
_REQUIRED_ADAPTER_OPTIONS = {"peft_type": "LORA", "bias": "none"}
_SUPPORTED_LORA_INITIALIZERS = (True, False, "gaussian", "eva", "orthogonal")  # the others modify the base weights
_MASKED_LOGIT = -1e4
_MERGE_HINT = "Merge it into its base model, and import the result."


def read_json_object(path: Path) -> Json:
    """Parse the JSON object in `path`, or return an empty dict if the file does not exist."""
    try:
        values = json.loads(path.read_bytes()) if path.exists() else {}
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise InvalidInput(f"{path.name} is not a JSON object.", "source")
    return values


def validate_adapter_config(config: Json) -> None:
    """Raise `InvalidInput` if the peft `config` uses anything other than plain LoRA."""
    unsupported = [name for name in _UNSUPPORTED_ADAPTER_OPTIONS if config.get(name)]
    for name, expected in _REQUIRED_ADAPTER_OPTIONS.items():
        if config.get(name, expected) != expected:
            unsupported.append(f"{name} {config[name]}")
    if config.get("init_lora_weights", True) not in _SUPPORTED_LORA_INITIALIZERS:
        unsupported.append(f"init_lora_weights {config['init_lora_weights']}")
    if unsupported:
        raise InvalidInput(f"The adapter uses {unsupported[0]}, which cannot be reproduced. {_MERGE_HINT}", "source")


def read_head_size(directory: Path) -> int | None:
    """Return the output count of the classification head saved with the adapter, or None if it has none."""
    with safe_open(directory / ADAPTER_FILE, "pt") as file:
        names = file.keys()
        biases = [name for name in names if name.endswith(("classifier.bias", "out_proj.bias")) and "pre_" not in name]
        return file.get_slice(biases[0]).get_shape()[0] if biases else None


def reorder_head_rows(tensor: Tensor, source_names: list[str], target_names: list[str]) -> Tensor:
    """Reorder the rows of a head's weight or bias from `source_names` to `target_names`.

    An output missing from `source_names` gets zero weights and a bias of `_MASKED_LOGIT`, so it is never predicted.
    """
    masked_row = torch.full_like(tensor[0], _MASKED_LOGIT if tensor.ndim == 1 else 0)
    rows = [tensor[source_names.index(name)] if name in source_names else masked_row for name in target_names]
    return torch.stack(rows)


def normalize_adapter(
    peft_model: Any, backbone: Backbone, head_modules: tuple[str, ...]
) -> tuple[dict[str, Tensor], int]:
    """Convert an adapter to one rank on every adaptable layer, with a scaling of 1.

    Each layer's scaling is folded into `lora_B`. Lower ranks and missing layers are zero-padded, so the outputs do not
    change. Return the tensors by name, and the rank.
    """
    shapes = {
        name: (output_size, linear.input_size)
        for linear in backbone.adaptable_linears
        for name, output_size in zip(linear.modules, linear.output_sizes, strict=True)
    }
    lora_weights = {}
    for name, module in peft_model.get_base_model().named_modules():
        is_modified = hasattr(module, "lora_A") or hasattr(module, "modules_to_save")
        if not is_modified or name.startswith(head_modules):
            continue
        if name in shapes and hasattr(module, "lora_A"):
            lora_a = module.lora_A["default"].weight
            lora_b = module.lora_B["default"].weight * module.scaling["default"]
            lora_weights[name] = (lora_a, lora_b)
        elif not any(head_module.startswith(name) for head_module in head_modules):
            raise InvalidInput(f"The adapter changes {name}, which cannot be reproduced. {_MERGE_HINT}", "source")

    rank = max((len(lora_a) for lora_a, _ in lora_weights.values()), default=1)
    tensors = {}
    for name, (out_features, in_features) in shapes.items():
        lora_a, lora_b = lora_weights.get(name, (torch.zeros(0, in_features), torch.zeros(out_features, 0)))
        padding = rank - len(lora_a)
        tensors[f"{name}.lora_A.weight"] = F.pad(lora_a, (0, 0, 0, padding))
        tensors[f"{name}.lora_B.weight"] = F.pad(lora_b, (0, padding))
    return tensors, rank
