"""Training checkpoints. One safetensors file holds all the state that an exact resume needs."""

import hashlib
import json
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from finetune.schemas import Json

_MIN_INTERVAL_SECONDS = 2
_MAX_INTERVAL_SECONDS = 300
_ESTIMATED_WRITE_BYTES_PER_SECOND = 300e6


class TrainingStopped(Exception):
    """Raised after a stop request, once the checkpoint has been written."""


class Checkpoint(NamedTuple):
    state: Json
    tensors: dict[str, Tensor]


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_checkpoint(path: Path, sha256: str | None) -> Checkpoint | None:
    """Read a checkpoint, or return None if it is missing or corrupt. Releases up to 0.3.0 recorded no `sha256`."""
    try:
        if sha256 and _hash_file(path) != sha256:
            return None
        with safe_open(path, "pt") as file:
            state = json.loads(file.metadata()["state"])
            names = file.keys()
            return Checkpoint(state, {name: file.get_tensor(name).clone() for name in names})
    except (FileNotFoundError, SafetensorError):
        return None


class CheckpointManager:
    """Decides when to save a checkpoint, and writes it.

    Args:
        resume_checkpoint: The checkpoint to resume from, if any.
        workspace: The directory in which checkpoint files are written.
        store_checkpoint: Takes ownership of each written file, along with its summary. None disables saving.
        stop_event: Requests a final checkpoint, after which `TrainingStopped` is raised.
    """

    def __init__(
        self,
        resume_checkpoint: Checkpoint | None,
        workspace: Path,
        store_checkpoint: Callable[[Path, Json], None] | None,
        stop_event: threading.Event,
    ) -> None:
        self.resume_checkpoint = resume_checkpoint
        self._path = workspace / "checkpoint"
        self._store_checkpoint = store_checkpoint
        self._stop_event = stop_event
        self._start_time = time.monotonic()
        self._last_save_time = self._start_time
        self._last_save_seconds = 0.0

    def save_if_due(self, estimated_bytes: int, build_checkpoint: Callable[[], Checkpoint]) -> None:
        """Save a checkpoint if the interval has elapsed or a stop was requested.

        The interval limits the work lost in a crash to 5% of the elapsed time, unless saving would then take more
        than 2% of it.
        """
        now = time.monotonic()
        save_seconds = self._last_save_seconds or estimated_bytes / _ESTIMATED_WRITE_BYTES_PER_SECOND
        max_lost_seconds = min((now - self._start_time) / 20, _MAX_INTERVAL_SECONDS)
        interval = max(max_lost_seconds, _MIN_INTERVAL_SECONDS, 50 * save_seconds)
        should_stop = self._stop_event.is_set()
        if self._store_checkpoint is None or not (should_stop or now - self._last_save_time > interval):
            return
        state, tensors = build_checkpoint()
        save_file(
            {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()},
            self._path,
            {"state": json.dumps(state)},
        )
        summary = {
            "step": state["progress"]["step"],
            "setup": state["setup"],
            "created_at": int(time.time()),
            "train_loss": float(tensors["losses"][-1]),
            "sha256": _hash_file(self._path),
        }
        self._store_checkpoint(self._path, summary)
        self._last_save_time = time.monotonic()
        self._last_save_seconds = self._last_save_time - now
        if should_stop:
            raise TrainingStopped
