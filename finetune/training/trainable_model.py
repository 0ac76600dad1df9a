"""The trainable parameters of a job: a peft adapter or the whole backbone, and the head of an encoder task."""

from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor

from finetune.models.base import AdaptedModel, Encoder
from finetune.models.heads import Head, export_head, import_head
from finetune.models.loader import freeze_backbone, load_backbone
from finetune.models.lora import build_adapter, build_lora_config, set_base_reference, strip_peft_name
from finetune.ops.compute import ComputeConfig
from finetune.registry.artifact import Artifact
from finetune.schemas.jobs import BaseModelRef, TrainingConfig
from finetune.tasks.base import Task
from finetune.training.hyperparameters import LORA_LR_RATIO

_LORA_SCALING = 2  # lora_alpha / rank
_HEAD_INIT_STD = 0.02
_MIN_FULL_TUNING_HEAD_LR = 1e-3  # a new head needs a far higher learning rate than pretrained weights do


class TrainableModel:
    """Owns the trainable parameters, and saves them in the format of transformers or peft.

    Args:
        base_directory: The base model's checkpoint.
        compute: The device and the precision.
        task: Determines the head and the adapted layers.
        lora_rank: The adapter's rank, or None to train all weights.
        parent: A version that provides the initial values of all parameters.
        prior: The head's initial bias, if there is no `parent`.
    """

    def __init__(
        self,
        base_directory: Path,
        compute: ComputeConfig,
        task: Task,
        lora_rank: int | None,
        parent: Artifact | None = None,
        prior: Tensor | None = None,
    ) -> None:
        head_spec = task.head_spec
        backbone = load_backbone(parent.weights_directory if parent else base_directory, compute, head_spec)
        self._head_spec = head_spec
        self.backbone = backbone
        self.is_lora = lora_rank is not None
        self.hf_spec = backbone.get_hf_spec(head_spec)
        self._hf_model: Any = backbone.hf_model
        if lora_rank:
            lora_config = build_lora_config(backbone, head_spec, lora_rank, _LORA_SCALING * lora_rank)
            self._hf_model = peft.get_peft_model(backbone.hf_model, lora_config)
            freeze_backbone(backbone, task.tokenizer.backend)

        self._hf_parameters = {
            strip_peft_name(name): parameter
            for name, parameter in self._hf_model.named_parameters()
            if parameter.requires_grad
        }
        if parent and lora_rank:
            self._copy_to_hf_model(parent.load_adapter_tensors())
        self.weights = {
            name: parameter
            for name, parameter in self._hf_parameters.items()
            if not name.startswith(self.hf_spec.head_modules)
        }

        # A regression head is trained in units of standard deviations, and scaled to the target's unit for output.
        self.head_scale = task.spec.target_std
        self.head: Head | None = None
        if isinstance(backbone, Encoder) and head_spec:
            output_count = task.head_output_count
            weight = torch.randn(output_count, backbone.hf_model.config.hidden_size).to(backbone.device)
            weight = weight * _HEAD_INIT_STD * self.head_scale
            bias = weight.new_zeros(output_count) if prior is None else prior.to(weight)
            initial_head = import_head(backbone, self._hf_parameters, head_spec) if parent else Head(weight, bias)
            self.head = Head(*((tensor.detach() / self.head_scale).requires_grad_() for tensor in initial_head))

    @property
    def parameters(self) -> list[Tensor]:
        """All trainable tensors. Checkpoints store them by index, so their order is fixed."""
        return [*self.weights.values(), *(self.head or ())]

    def build_parameter_groups(self, config: TrainingConfig) -> list[dict[str, Any]]:
        """Group the parameters by learning rate and weight decay. Biases and norms have no weight decay."""
        base_lr = config.learning_rate
        lora_a_lr = base_lr / LORA_LR_RATIO**0.5
        lora_b_lr = base_lr * LORA_LR_RATIO**0.5
        head_lr = lora_b_lr if self.is_lora else max(base_lr, _MIN_FULL_TUNING_HEAD_LR)
        groups: dict[tuple[float, float], list[Tensor]] = {}

        def add_parameter(parameter: Tensor, lr: float) -> None:
            weight_decay = config.weight_decay if parameter.ndim > 1 else 0.0
            groups.setdefault((lr, weight_decay), []).append(parameter)

        for tensor in self.head or ():
            add_parameter(tensor, head_lr)
        for name, parameter in self.weights.items():
            if ".lora_A." in name:
                add_parameter(parameter, lora_a_lr)
            elif ".lora_B." in name:
                add_parameter(parameter, lora_b_lr)
            else:
                add_parameter(parameter, base_lr)
        return [
            {"params": parameters, "lr": lr, "weight_decay": weight_decay}
            for (lr, weight_decay), parameters in groups.items()
        ]

    def build_model(self) -> AdaptedModel:
        """Return a model with the current weights. Its autograd graph supports a single backward pass."""
        adapter = build_adapter(self.backbone, self.weights, _LORA_SCALING) if self.is_lora else None
        return AdaptedModel(self.backbone, adapter, self._build_scaled_head())

    def _build_scaled_head(self) -> Head | None:
        return Head(*(tensor * self.head_scale for tensor in self.head)) if self.head else None

    def take_snapshot(self) -> list[Tensor]:
        """Return a CPU copy of `parameters`."""
        return [parameter.detach().to("cpu", copy=True) for parameter in self.parameters]

    @torch.no_grad()
    def restore_snapshot(self, snapshot: list[Tensor]) -> None:
        for parameter, value in zip(self.parameters, snapshot, strict=True):
            parameter.copy_(value)

    @torch.no_grad()
    def _copy_to_hf_model(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self._hf_parameters[name].copy_(tensor)

    def save(self, output_directory: Path, base: BaseModelRef) -> None:
        """Write the adapter or the full model, including the head. An adapter's config refers to `base`."""
        if isinstance(self.backbone, Encoder) and self._head_spec and (head := self._build_scaled_head()):
            self._copy_to_hf_model(export_head(self.backbone, head, self._head_spec))
        if self.is_lora:
            set_base_reference(self._hf_model.peft_config["default"], base)
            # The default, save_embedding_layers="auto", sends a request to the Hub.
            self._hf_model.save_pretrained(output_directory, save_embedding_layers=False)
        else:
            self._hf_model.save_pretrained(output_directory)
