"""Where and how a backbone computes. `finetune.ops.device` selects the values."""

from dataclasses import dataclass

import torch

from finetune.ops.step_runner import Graph
from finetune.schemas import Precision

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class BatchLimits:
    """Batch sizes that keep a type of device busy while its latency and memory stay bounded."""

    max_batch_tokens: int  # in one serving step
    max_sequences: int  # in one decoding step, counting every beam
    max_speculative_tokens: int  # a decoding step of fewer tokens is filled up to this with draft tokens
    max_cached_contexts: int  # the KV cache holds at most this many sequences of the maximum length
    kv_cache_memory_fraction: float  # and takes at most this fraction of the free memory
    micro_batch_tokens: int
    large_micro_batch_tokens: int  # for micro-batches with a high fixed cost
    max_activation_tokens: int  # beyond this, an encoder recomputes its activations in the backward pass
    loss_chunk_tokens: int
    loss_read_interval: int  # training steps between two reads of the losses, each of which waits for the device


CPU_LIMITS = BatchLimits(
    max_batch_tokens=512,
    max_sequences=64,
    # Reading the weights takes as long as computing 8 tokens, so these are nearly free. With more, the attention
    # kernel would sum in another order, and the output would depend on the draft.
    max_speculative_tokens=8,
    max_cached_contexts=17,  # 16 beams and their source
    kv_cache_memory_fraction=0.25,
    micro_batch_tokens=768,
    large_micro_batch_tokens=3072,
    max_activation_tokens=2048,
    loss_chunk_tokens=256,
    loss_read_interval=1,
)
GPU_LIMITS = BatchLimits(
    max_batch_tokens=16384,
    max_sequences=256,
    max_speculative_tokens=0,
    max_cached_contexts=256,
    kv_cache_memory_fraction=0.1,  # so that three bases fit in the default memory budget
    micro_batch_tokens=8192,
    large_micro_batch_tokens=8192,
    max_activation_tokens=16384,
    loss_chunk_tokens=4096,
    loss_read_interval=8,
)


@dataclass(frozen=True)
class ComputeConfig:
    device: torch.device
    precision: Precision
    use_cpu_kernels: bool = False
    graph_type: type[Graph] | None = None  # captures and replays steps; None runs them eagerly
    limits: BatchLimits = CPU_LIMITS

    @property
    def dtype(self) -> torch.dtype:
        """The type of float matrix products. Trainable weights and the residual stream stay in fp32."""
        return _DTYPES.get(self.precision, torch.float32)
