"""A file that reserves disk space for the database, so that deleting and cancelling work on a full disk."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

RESERVE_FILE = "disk-reserve"
RESERVE_BYTES = 16 << 20
_TRANSACTION_BYTES = 2 << 20  # free space that a write transaction starts with


def get_free_bytes(root: Path) -> int:
    return shutil.disk_usage(root).free


def is_nearly_full(root: Path) -> bool:
    """Return whether the only free space is what `release_reserve` provides."""
    return get_free_bytes(root) < 2 * _TRANSACTION_BYTES


def release_reserve(root: Path) -> None:
    """Shrink the reserve until one transaction has enough free space.

    If the whole reserve were released, another writer would consume it.
    """
    if (missing_bytes := _TRANSACTION_BYTES - get_free_bytes(root)) > 0:
        with suppress(FileNotFoundError):
            path = root / RESERVE_FILE
            os.truncate(path, max(path.stat().st_size - missing_bytes, 0))


def refill_reserve(root: Path) -> None:
    """Grow the reserve towards `RESERVE_BYTES`, leaving at least that much free."""
    # A quota can fail the write even if the file system has space. The next call retries.
    with suppress(OSError), (root / RESERVE_FILE).open("ab") as reserve:
        byte_count = min(RESERVE_BYTES - reserve.tell(), get_free_bytes(root) - RESERVE_BYTES)
        reserve.write(os.urandom(max(byte_count, 0)))  # a compressing file system allocates nothing for zeros
