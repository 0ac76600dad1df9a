"""The validation split, which is determined by a hash of each input.

Equal inputs are always in the same split, and the hash does not depend on the order or the number of rows.
"""

import hashlib
import unicodedata
from collections.abc import Container, Mapping, Sequence
from functools import lru_cache

import numpy as np

from finetune.data.examples import Input
from finetune.errors import InvalidInput

VALIDATION_FRACTION = 0.1
RARE_LABEL_THRESHOLD = 5  # A label with fewer occurrences is rare.


@lru_cache(maxsize=1)  # The split and the statistics hash each row consecutively.
def _collapse_whitespace(text: str) -> str:
    if text.isprintable() and "  " not in text:  # The space is the only printable whitespace.
        return text.strip()
    return " ".join(text.split())


def hash_input(model_input: Input) -> float:
    """Return a hash in [0, 1) that ignores case, whitespace and Unicode normalization form.

    The result must not change: it determines the split, and versions store it in `trained.npy`.
    """
    text = model_input.text if model_input.pair is None else f"{model_input.text}\0{model_input.pair}"
    normalized = _collapse_whitespace(unicodedata.normalize("NFKC", text).casefold())
    return int.from_bytes(hashlib.blake2b(normalized.encode(), digest_size=6).digest()) / 2**48


def is_validation_input(model_input: Input, training_only_hashes: Container[float]) -> bool:
    input_hash = hash_input(model_input)
    return input_hash < VALIDATION_FRACTION and input_hash not in training_only_hashes


def find_training_only_hashes(
    input_hashes: np.ndarray,
    is_validation: np.ndarray,
    label_counts: Mapping[str, int],
    validation_hashes_by_label: Mapping[str, Sequence[float]],
) -> set[float]:
    """Return the hashes below `VALIDATION_FRACTION` whose rows must be moved to the training split.

    These are the rows of labels that are rare or occur only in validation, or all rows if training would be empty.

    Args:
        input_hashes: The hash of each row.
        is_validation: Whether each row's hash is below `VALIDATION_FRACTION`.
        label_counts: The number of occurrences of each label in all rows.
        validation_hashes_by_label: The row's hash for each occurrence of a label in a validation row.
    """
    if is_validation.all():
        return set(input_hashes.tolist())
    training_only_hashes: set[float] = set()
    for label, hashes in validation_hashes_by_label.items():
        if label_counts[label] < RARE_LABEL_THRESHOLD or len(hashes) == label_counts[label]:
            training_only_hashes.update(hashes)
    return training_only_hashes


def check_explicit_split(
    is_validation: np.ndarray,
    label_counts: Mapping[str, int],
    validation_hashes_by_label: Mapping[str, Sequence[float]],
) -> None:
    """Raise `InvalidInput` if a label, or every usable row, is only in the validation file."""
    labels = sorted(label for label, hashes in validation_hashes_by_label.items() if len(hashes) == label_counts[label])
    if labels or (is_validation.any() and is_validation.all()):
        subject = f"The labels {labels[:20]} are" if labels else "Usable rows are"
        raise InvalidInput(f"{subject} only in the validation file, so cannot be learned.", "validation_file")
