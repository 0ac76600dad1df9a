"""The interface between the model families and a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from finetune.ops.compute import ComputeConfig
from finetune.ops.linear import Linear
from finetune.ops.lora import LoraAdapter
from finetune.ops.loss import compute_chunk_losses
from finetune.ops.step_runner import StepRunner

# Each backend defines its own form of these two. A batch carries them to the backend's operations unopened.
type AttentionMetadata = Any
type LoraMapping = Any

BLOCK_SIZE = 16  # tokens in one block of the KV cache


class Backend(ABC):
    """Implements every operation whose code depends on the device. Each backbone has its own instance."""

    kv_cache_dtype: torch.dtype
    learning_rate_dtype: torch.dtype
    max_batch_lora_rank: float  # the maximum sum of the ranks of the distinct adapters in one batch
    mixes_prefill_and_decode: bool  # whether one batch may hold both whole prompts and single tokens

    def __init__(self, compute: ComputeConfig) -> None:
        self.compute = compute
        self.device = compute.device
        self.limits = compute.limits

    # Building batches, on the host

    @abstractmethod
    def get_padded_size(self, size: int) -> int:
        """Return the length to which a batch dimension of `size` elements is padded."""

    def pad(self, values: np.ndarray, fill_value: float = 0) -> Tensor:
        """Return `values` as a host tensor, with its first dimension padded to `get_padded_size`."""
        size = self.get_padded_size(len(values))
        if size == len(values):
            return torch.from_numpy(values)
        padded = np.full((size, *values.shape[1:]), fill_value, values.dtype)
        padded[: len(values)] = values
        return torch.from_numpy(padded)

    @abstractmethod
    def build_attention_metadata(
        self, query_counts: np.ndarray, key_counts: np.ndarray, block_ids: np.ndarray | None = None
    ) -> AttentionMetadata:
        """Describe which keys each sequence's queries attend to. Causal queries are the last of their keys.

        The keys are packed end to end, unless `block_ids` has the sequences' concatenated KV cache block tables.
        """

    @abstractmethod
    def build_lora_mapping(self, adapters: Sequence[LoraAdapter | None], token_counts: Sequence[int]) -> LoraMapping:
        """Assign a frozen adapter to each sequence's tokens. None stands for the bare base."""

    @abstractmethod
    def build_uniform_lora_mapping(self, adapter: LoraAdapter | None, token_count: int) -> LoraMapping:
        """Assign one adapter, which may be trainable, to all tokens. This may be called inside a step."""

    # Running steps

    @abstractmethod
    def transfer[Inputs](self, inputs: Inputs) -> Inputs:
        """Return `inputs`, a structure as in `StepRunner.run`, with its host tensors on the device."""

    @abstractmethod
    def create_step_runner(self) -> StepRunner: ...

    @abstractmethod
    def accumulate_gradients(self, loss: Tensor, parameters: Sequence[Tensor]) -> None:
        """Add the gradient of `loss` to each parameter's `grad`."""

    @abstractmethod
    def clear_gradients(self, optimizer: torch.optim.Optimizer) -> None: ...

    # Weights and memory

    @abstractmethod
    def create_linear(self, modules: dict[str, nn.Module], layer_index: int | None, activation: str | None) -> Linear:
        """See `Linear` for the arguments."""

    @abstractmethod
    def freeze_linears(self, linears: Sequence[Linear], run_calibration: Callable[[], None]) -> None:
        """Convert the weights for the precision. `run_calibration` calls every linear on typical inputs."""

    @abstractmethod
    def build_adapter(self, linears: Sequence[Linear], tensors: Mapping[str, Tensor], scaling: float) -> LoraAdapter:
        """Convert peft's LoRA `tensors` to this backend's layout. Gradients flow back to `tensors`."""

    @abstractmethod
    def allocate_kv_cache(self, shape: Sequence[int]) -> tuple[Tensor, int]:
        """Return a tensor of `kv_cache_dtype`, and how many bytes it takes before any of it is written."""

    # Operations, on the device

    @abstractmethod
    def compute_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        metadata: AttentionMetadata,
        scale: float,
        is_causal: bool = False,
        bias: Tensor | None = None,
        window_size: int | None = None,
    ) -> Tensor:
        """Return softmax(query . key * scale + bias) @ value, as [queries, heads * head size].

        Args:
            query: [queries, heads, head size].
            key: [keys, KV heads, head size]. Consecutive query heads share a KV head if there are fewer of those.
            value: Of the same shape as `key`.
            bias: [heads, 2 * maximum distance + 1], indexed by maximum distance + query position - key position.
            window_size: The maximum distance between a query and the keys that it attends to.
        """

    @abstractmethod
    def compute_rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor: ...

    def compute_chunk_losses(
        self,
        lm_head: Linear,
        weights: tuple[Tensor, Tensor | None],
        hidden: Tensor,
        targets: Tensor,
        grad_hidden: Tensor | None,
        on_grad_logits: Callable[[Tensor], None] | None,
    ) -> Tensor:
        """Return the cross-entropy of each target. See `finetune.ops.loss.compute_chunk_losses`."""
        return compute_chunk_losses(weights, hidden, targets, grad_hidden, on_grad_logits)

    @abstractmethod
    def apply_heads(self, inputs: Sequence[Tensor], heads: Sequence[tuple[Tensor, Tensor]]) -> list[np.ndarray]:
        """Return inputs[i] @ weight[i].T + bias[i] on the host, for each (weight, bias) of `heads`."""

    @abstractmethod
    def find_argmax(self, scores: Tensor) -> Tensor:
        """Return the index of each row's maximum."""

    @abstractmethod
    def sort_rows(self, scores: Tensor) -> Tensor:
        """Return each row's values in ascending order."""
