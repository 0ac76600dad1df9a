"""Hashes of a version's training inputs, so that evaluation can exclude those rows."""

from pathlib import Path

import numpy as np

from finetune.data.dataset import ExampleDataset
from finetune.data.split import hash_input

INPUT_HASHES_FILE = "trained.npy"


def load_input_hashes(directory: Path | None) -> np.ndarray | None:
    """Return the hashes stored in `directory`, or None if there is no hash file."""
    if directory is None or not (directory / INPUT_HASHES_FILE).exists():
        return None
    return np.load(directory / INPUT_HASHES_FILE)


def save_input_hashes(
    dataset: ExampleDataset, was_refitted: bool, parent_directory: Path | None, output_directory: Path
) -> None:
    """Save the union of the parent version's hashes and those of the rows trained on in `dataset`.

    Nothing is saved if the parent has no hash file, because a partial set would be mistaken for a complete one.
    """
    parent_hashes = load_input_hashes(parent_directory) if parent_directory else np.empty(0)
    if parent_hashes is None:
        return
    examples = (example for example in dataset.iter_examples() if was_refitted or not example.is_validation)
    hashes = np.fromiter((hash_input(example.input) for example in examples), float)
    np.save(output_directory / INPUT_HASHES_FILE, np.union1d(hashes, parent_hashes))
