"""The directory of one stored base model: its allowed files and their integrity checks."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from finetune.schemas.jobs import BaseModelRef
from finetune.store.storage import flush_to_disk

# Only these files are copied, which excludes pickles and code.
METADATA_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "tokenizer.model",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
]
WEIGHT_FILES = ["model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"]
# A marker file contains the `BaseModelRef`. It is written after the files that match its patterns.
METADATA_MARKER = "base.json"
WEIGHTS_MARKER = "complete"
PATTERNS_BY_MARKER = {METADATA_MARKER: METADATA_FILES, WEIGHTS_MARKER: WEIGHT_FILES}
_INVENTORY_FILE = "inventory.json"


def filter_names(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """Return the sorted `names` that match any of the glob `patterns`."""
    return sorted(name for name in names if any(fnmatch(name, pattern) for pattern in patterns))


def has_readable_weights(directory: Path) -> bool:
    """Return whether every shard exists and has the length that its header declares."""
    try:
        shards = {"model.safetensors"}
        if not (directory / "model.safetensors").exists():
            shards = set(json.loads((directory / "model.safetensors.index.json").read_bytes())["weight_map"].values())
        for shard in shards:
            with safe_open(directory / shard, "numpy"):
                pass
    except (OSError, ValueError, KeyError, SafetensorError):
        return False
    return True


class Inventory(BaseModel):
    """File sizes and aliases of a stored base model. It is empty if release 0.3.0 or earlier stored the model."""

    sizes: dict[str, int] = {}  # bytes, by filename
    aliases: set[str] = set()  # former Hub ids that resolved to this base


@dataclass(frozen=True)
class BaseModelDirectory:
    path: Path

    def get_lock(self, marker: str) -> FileLock:
        """Return the lock on a marker and its files.

        The lock of `METADATA_MARKER` also guards the inventory, and must be acquired last.
        """
        return FileLock(self.path.with_name(f"{self.path.name}.{marker}.lock"))

    def read_marker(self, marker: str) -> BaseModelRef | None:
        """Return the marker's content, or None if the file is missing or corrupt."""
        with suppress(OSError, ValueError):
            return BaseModelRef.model_validate_json((self.path / marker).read_bytes())
        return None

    def read_inventory(self) -> Inventory:
        with suppress(OSError, ValueError):
            return Inventory.model_validate_json((self.path / _INVENTORY_FILE).read_bytes())
        return Inventory()

    def get_size(self, filename: str) -> int | None:
        with suppress(FileNotFoundError):
            return (self.path / filename).stat().st_size
        return None

    def is_intact(self, marker: str) -> bool:
        """Return whether `marker` is readable and each of its files has the recorded size."""
        if self.read_marker(marker) is None:
            return False
        sizes = self.read_inventory().sizes
        if filenames := filter_names(sizes, PATTERNS_BY_MARKER[marker]):
            return all(self.get_size(filename) == sizes[filename] for filename in filenames)
        return has_readable_weights(self.path) if marker == WEIGHTS_MARKER else bool(self.get_size("config.json"))

    def write_json(self, filename: str, content: BaseModel) -> None:
        """Replace a file atomically. The caller holds the lock of `METADATA_MARKER`."""
        temp_path = self.path / "record.tmp"
        temp_path.write_text(content.model_dump_json(), encoding="utf-8")
        flush_to_disk(temp_path)
        temp_path.replace(self.path / filename)

    def record_sizes(self, sizes: dict[str, int], aliases: Iterable[str] = ()) -> None:
        """Add to the inventory. The caller holds the lock of `METADATA_MARKER`."""
        inventory = self.read_inventory()
        inventory.sizes |= sizes
        inventory.aliases.update(aliases)
        self.write_json(_INVENTORY_FILE, inventory)
