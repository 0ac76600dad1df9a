"""Tokenized rows, stored in a memory-mapped Arrow file so that memory use does not grow with the data."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any, Self

import numpy as np

from finetune.tasks.encoder import batch_by_size
from finetune.tasks.windowing import EncodedExample

_CHUNK_SIZE = 256
_STORED_FIELDS = ("source", "target", "window_layouts", "token_positions", "teacher_logits")


@dataclass(frozen=True)
class EncodedDataset:
    """A view of the rows of `arrow_dataset` at `indexes`."""

    arrow_dataset: Any
    indexes: np.ndarray

    def __len__(self) -> int:
        return len(self.indexes)

    def __iter__(self) -> Iterator[EncodedExample]:
        for start in range(0, len(self), _CHUNK_SIZE):
            yield from self.get_batch(np.arange(start, min(start + _CHUNK_SIZE, len(self))))

    def get_batch(self, positions: np.ndarray) -> list[EncodedExample]:
        """Return the rows at `positions` of this view."""
        dataset_indexes = self.indexes[positions].tolist()
        columns = self.arrow_dataset[dataset_indexes]
        return [
            EncodedExample(dataset_index=dataset_index, **{name: columns[name][row] for name in _STORED_FIELDS})
            for row, dataset_index in enumerate(dataset_indexes)
        ]

    def sample(self, max_rows: int) -> Self:
        """Return up to `max_rows` rows in a fixed random order, because files are often sorted by label."""
        return replace(self, indexes=np.random.default_rng(0).permutation(self.indexes)[:max_rows])

    def select(self, indexes: Sequence[int] | np.ndarray) -> Self:
        """Return the rows at `indexes` of `arrow_dataset`, which may repeat."""
        return replace(self, indexes=np.asarray(indexes, int))

    def concatenate(self, other: "EncodedDataset") -> Self:
        """Append another view of the same `arrow_dataset`."""
        return replace(self, indexes=np.concatenate([self.indexes, other.indexes]))


def write_dataset(
    encoded_rows: Iterator[tuple[EncodedExample, bool]], path: Path, target_dtype: str
) -> tuple[EncodedDataset, EncodedDataset]:
    """Write (row, is_validation) pairs to `path`, and return the training and validation views.

    Both are sorted by a hash of each row's tokens, so that the order of the input file has no effect.
    """
    from datasets import Dataset, Features, List, Value
    from datasets.arrow_writer import ArrowWriter

    int_list = List(Value("int32"))
    features = Features(
        source=int_list,
        target=List(Value(target_dtype)),
        window_layouts=List(int_list),
        token_positions=int_list,
        teacher_logits=List(Value("float32")),
    )
    validation_flags = bytearray()
    hashes = bytearray()
    with ArrowWriter(features=features, path=str(path)) as writer:
        for chunk in batched(encoded_rows, _CHUNK_SIZE):
            writer.write_batch({name: [list(getattr(row, name)) for row, _ in chunk] for name in _STORED_FIELDS})
            for row, is_validation in chunk:
                validation_flags.append(is_validation)
                content = repr((row.source, [*row.target, *row.teacher_logits]))
                hashes += hashlib.blake2b(content.encode(), digest_size=8).digest()
        writer.finalize()
    arrow_dataset = Dataset.from_file(str(path))
    order = np.argsort(np.frombuffer(hashes, "<u8"), kind="stable")
    validation_mask = np.array(validation_flags, bool)[order]
    return EncodedDataset(arrow_dataset, order[~validation_mask]), EncodedDataset(arrow_dataset, order[validation_mask])


def split_micro_batches(rows: Iterable[EncodedExample], max_tokens: int) -> Iterator[list[EncodedExample]]:
    """Split `rows` into micro-batches of up to `max_tokens`, which bounds the memory of a forward pass."""
    return batch_by_size(rows, max_tokens, lambda row: row.token_count)
