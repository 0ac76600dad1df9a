"""Data-parallel training, with one process for each device. With a single process, the collectives are no-ops."""

import datetime
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object, reduce
from torch import Tensor

from finetune.ops.device import list_visible_gpus

# Other ranks block while rank 0 evaluates, so the timeout is long. The worker detects a hang.
_COLLECTIVE_TIMEOUT = datetime.timedelta(days=7)


@dataclass(frozen=True)
class ProcessGroup:
    """This process's rank in a job, and the collective operations between the ranks."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    def initialize(cls, rendezvous_directory: Path) -> "ProcessGroup":
        """Join the group that `RANK` and `WORLD_SIZE` describe.

        All ranks are on one host, so they rendezvous through a file and communicate over loopback.
        """
        if "WORLD_SIZE" not in os.environ:
            return cls()
        rank = int(os.environ["RANK"])
        world_size = int(os.environ["WORLD_SIZE"])
        has_gpu = bool(list_visible_gpus())
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        torch.distributed.init_process_group(
            backend="nccl" if has_gpu else "gloo",
            init_method=f"file://{rendezvous_directory / 'rendezvous'}",
            timeout=_COLLECTIVE_TIMEOUT,
            world_size=world_size,
            rank=rank,
        )
        PartialState(cpu=not has_gpu)
        return cls(rank, world_size)

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def get_shard_slice(self, row_count: int) -> slice:
        """Return this rank's contiguous shard of `row_count` rows."""
        return slice(row_count * self.rank // self.world_size, row_count * (self.rank + 1) // self.world_size)

    def broadcast_object[T](self, value: T) -> T:
        """Return the main process's `value` on every rank."""
        return value if self.world_size == 1 else broadcast_object_list([value])[0]

    def gather_objects[T](self, values: list[T]) -> list[T]:
        """Return the `values` of all ranks, concatenated in rank order."""
        return values if self.world_size == 1 else gather_object(values)

    def all_reduce_gradients(self, parameters: Sequence[Tensor], loss: Tensor) -> Tensor:
        """Sum the gradients over all ranks in place, and return the summed loss.

        Each rank has already divided by the whole batch's target count. A parameter that has no gradient on any rank
        keeps None.
        """
        if self.world_size == 1:
            return loss
        gradients = [
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters
        ]
        has_gradient = loss.new_tensor([parameter.grad is not None for parameter in parameters])
        tensors = [loss[None], has_gradient, *(gradient.flatten() for gradient in gradients)]
        reduced = reduce(torch.cat(tensors), "sum")
        total_loss, rank_counts, *gradient_sums = reduced.split([len(tensor) for tensor in tensors])
        for parameter, gradient, rank_count in zip(parameters, gradient_sums, rank_counts.tolist(), strict=True):
            if rank_count:
                # An existing buffer is reused, because a captured graph refers to its address.
                buffer = torch.empty_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = buffer.copy_(gradient.view(parameter.shape))
        return total_loss[0]
