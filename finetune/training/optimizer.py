"""AdamW with gradient clipping and, in fp16, dynamic loss scaling. An update never waits for the device."""

import warnings
from typing import Any

import torch
from torch import Tensor

from finetune.ops.backend import Backend
from finetune.ops.step_runner import StepOutputs, StepRunner

_MAX_GRAD_NORM = 1.0
_LOSS_SCALE_KEY = "loss_scale"
_INITIAL_LOSS_SCALE = 2.0**14
_MAX_LOSS_SCALE = 2.0**24
_LOSS_SCALE_GROWTH_INTERVAL = 200

# The first steps of each shape run eagerly by design.
warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")


class _LossScaler:
    """Multiplies the loss so that small fp16 gradients do not underflow. Unlike `GradScaler`, it has no host state."""

    def __init__(self, device: torch.device) -> None:
        self.state = torch.tensor([_INITIAL_LOSS_SCALE, 0], device=device)
        self.scale, self._steps_since_change = self.state

    def update_scale(self, has_overflow: Tensor) -> None:
        """Halve the scale after an overflow, and double it after `_LOSS_SCALE_GROWTH_INTERVAL` steps with none."""
        step_count = self._steps_since_change + 1
        should_grow = step_count >= _LOSS_SCALE_GROWTH_INTERVAL
        scale = torch.where(has_overflow, self.scale / 2, torch.where(should_grow, self.scale * 2, self.scale))
        self.scale.copy_(scale.clamp(1, _MAX_LOSS_SCALE))
        self._steps_since_change.copy_(step_count.masked_fill(has_overflow | should_grow, 0))


class Optimizer:
    """`parameters` are those of `parameter_groups`, in the order in which their gradient norms are summed."""

    def __init__(
        self,
        backend: Backend,
        step_runner: StepRunner,
        parameters: list[Tensor],
        parameter_groups: list[dict[str, Any]],
    ) -> None:
        self._backend = backend
        self._step_runner = step_runner
        self._parameters = parameters
        self._base_lrs = [group["lr"] for group in parameter_groups]
        self._adamw = torch.optim.AdamW(parameter_groups, fused=True, capturable=backend.compute.graph_type is not None)
        self._scaler = _LossScaler(backend.device) if backend.compute.precision == "fp16" else None

    def list_gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._parameters if parameter.grad is not None]

    def accumulate_gradients(self, loss: Tensor) -> None:
        self._backend.accumulate_gradients(loss * self._scaler.scale if self._scaler else loss, self._parameters)

    def clear_gradients(self) -> None:
        self._backend.clear_gradients(self._adamw)

    def step(self, lr_multiplier: float) -> Tensor:
        """Update the parameters and clear the gradients. Return the gradient norm, on the device."""
        lrs = torch.tensor([lr * lr_multiplier for lr in self._base_lrs], dtype=self._backend.learning_rate_dtype)
        # A graph is valid only for the parameters that had a gradient when it was captured.
        inputs = {"lrs": lrs, "gradient_count": len(self.list_gradients())}
        (grad_norm,) = self._step_runner.run(self._update_parameters, inputs, self._list_state)
        return grad_norm

    def _update_parameters(self, inputs: dict[str, Any]) -> StepOutputs:
        if self._scaler:
            torch._foreach_div_(self.list_gradients(), self._scaler.scale)
        grad_norm = torch.nn.utils.clip_grad_norm_(self._parameters, _MAX_GRAD_NORM, foreach=True)
        if self._scaler:
            has_overflow = ~grad_norm.isfinite()
            self._adamw.found_inf = has_overflow.float()  # type: ignore[attr-defined]  # makes the fused step a no-op
            # An overflow is an error only if the scale cannot be lowered.
            grad_norm = grad_norm.masked_fill(has_overflow & (self._scaler.scale > 1), 0)
            self._scaler.update_scale(has_overflow)
        for group, lr in zip(self._adamw.param_groups, inputs["lrs"], strict=True):
            group["lr"] = lr
        self._adamw.step()
        self.clear_gradients()
        return (grad_norm,)

    def _list_state(self) -> list[Tensor]:
        return [*self._parameters, *self.list_gradients(), *self.get_state_tensors().values()]

    def get_state_tensors(self) -> dict[str, Tensor]:
        """Return the state by the names that checkpoints store it under."""
        tensors = {_LOSS_SCALE_KEY: self._scaler.state} if self._scaler else {}
        for index, parameter_state in self._adamw.state_dict()["state"].items():
            for key, tensor in parameter_state.items():
                tensors[f"optimizer.{index}.{key}"] = tensor
        return tensors

    def load_state_tensors(self, tensors: dict[str, Tensor]) -> None:
        self._step_runner.clear_graphs()  # the state moves to new memory
        if self._scaler and _LOSS_SCALE_KEY in tensors:
            self._scaler.state.copy_(tensors[_LOSS_SCALE_KEY])
        state_dict = self._adamw.state_dict()
        parameters = [parameter for group in self._adamw.param_groups for parameter in group["params"]]
        for name, tensor in tensors.items():
            if name.startswith("optimizer."):
                _, index, key = name.split(".")
                # The fused optimizer reads memory sequentially, so a moment needs the strides of its parameter.
                value = torch.empty_like(parameters[int(index)]).copy_(tensor) if tensor.ndim else tensor
                state_dict["state"].setdefault(int(index), {})[key] = value
        self._adamw.load_state_dict(state_dict)
