"""Parsing of a labelled evaluation file with the columns and format that each version was trained with."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from finetune.data.columns import to_column_list
from finetune.data.dataset import ExampleDataset, NamedFile
from finetune.data.examples import Example
from finetune.data.split import hash_input
from finetune.data.statistics import describe_excess_skips
from finetune.errors import Conflict, InvalidInput
from finetune.registry.input_hashes import load_input_hashes
from finetune.registry.versions import FileLayout, Registry
from finetune.schemas.inference import MAX_INPUT_BYTES
from finetune.schemas.jobs import Columns
from finetune.schemas.registry import EvaluationRequest
from finetune.schemas.task_spec import TaskSpec
from finetune.store.database import get_row
from finetune.store.model_references import format_version_id
from finetune.store.tables import File, Version
from finetune.tasks.detection import CandidateTasks

MAX_ROWS = 50_000
MAX_FILE_BYTES = 100 << 20


class _InputLayout(NamedTuple):
    """The settings that determine how a file is parsed for one version."""

    spec: TaskSpec
    file_layout: FileLayout

    @property
    def input_columns(self) -> Columns:
        if self.file_layout.columns:
            return self.file_layout.columns.model_copy(update={"target": None})
        if len(self.spec.input_names) == 1:
            return Columns()
        return Columns(text=[*self.spec.columns] or ["text"], text_pair=self.spec.pair_column)


@dataclass(frozen=True)
class EvaluationFile:
    """The rows to evaluate on, and the number excluded because a version was trained on them."""

    filename: str
    columns: list[Columns]  # one entry per version
    dataset: ExampleDataset  # parsed with the first version's columns
    rows: list[tuple[Example, ...]]  # each row has one example per version
    trained_row_count: int


def _has_positional_columns(columns: Columns) -> bool:
    return any(isinstance(column, int) for _, selection in columns for column in to_column_list(selection))


def _open_dataset(
    named_file: NamedFile, input_layout: _InputLayout, target_candidates: list[Columns], request: EvaluationRequest
) -> ExampleDataset:
    """Open the file with the requested columns, else the version's columns if present, else inferred columns."""
    spec = input_layout.spec
    training_format = input_layout.file_layout.format
    requested = request.columns.model_dump(exclude_none=True)

    def open_with_defaults(defaults: Columns) -> ExampleDataset:
        columns = Columns(**defaults.model_dump(exclude_none=True) | requested)
        return ExampleDataset(
            [named_file], None, request.format, columns, CandidateTasks([spec.task]), default_format=training_format
        )

    input_candidates = [input_layout.input_columns]
    # Column inference cannot map several named inputs to their roles, so it is not a fallback for those.
    if len(spec.input_names) == 1 or _has_positional_columns(input_candidates[0]) or "text" in requested:
        input_candidates.append(Columns())
    *candidates, fallback = (
        columns.model_copy(update={"target": target.target})
        for target in (*target_candidates, Columns())
        for columns in input_candidates
    )
    trained_without_header = training_format and training_format.header is False
    for defaults in candidates:
        try:
            dataset = open_with_defaults(defaults)
        except InvalidInput as error:
            if not (error.param or "").startswith("columns"):
                raise
            continue
        if not (trained_without_header and dataset.report.format.header and _has_positional_columns(defaults)):
            return dataset
    return open_with_defaults(fallback)


def _validate_dataset(dataset: ExampleDataset, spec: TaskSpec, filename: str) -> None:
    if error := describe_excess_skips(dataset.report):
        raise InvalidInput(error, "file")
    if dataset.report.rows.used > MAX_ROWS:
        raise InvalidInput(f"{filename} has over {MAX_ROWS:,} rows. Score a sample of it.", "file")
    has_pair = dataset.columns.text_pair is not None
    has_target = dataset.columns.target is not None or dataset.is_chat
    has_inputs = has_pair == (spec.pair_column is not None) and len(dataset.input_names) == max(len(spec.columns), 1)
    if not (has_inputs and has_target):
        raise InvalidInput(f"The model takes the inputs {spec.input_names} and needs a target. Set columns.", "columns")


def _index_examples(dataset: ExampleDataset) -> dict[tuple[int, int], Example]:
    """Key each example by (line, ordinal within the line), since one SQuAD-format line has several examples."""
    examples = {}
    line_counts: Counter[int] = Counter()
    total_bytes = 0
    for example in dataset.iter_examples():
        size_bytes = len(example.input.text.encode()) + len((example.input.pair or "").encode())
        if size_bytes > MAX_INPUT_BYTES:
            raise InvalidInput(f"{example.file} line {example.line} has over {MAX_INPUT_BYTES:,} bytes.", "file")
        total_bytes += size_bytes + len(str(example.target))
        if total_bytes > MAX_FILE_BYTES:
            raise InvalidInput(f"{example.file} has over {MAX_FILE_BYTES >> 20} MB of text. Score a sample.", "file")
        line_counts[example.line] += 1
        examples[example.line, line_counts[example.line]] = example
    return examples


def _load_trained_hashes(registry: Registry, version: Version) -> np.ndarray:
    if version.job_id is None:
        return np.empty(0)
    hashes = load_input_hashes(registry.get_directory(version))
    if hashes is None:
        message = f"{format_version_id(version)} has no record of the rows that it trained on."
        raise Conflict(f"{message} Score it with include_trained_rows.")
    return hashes


def read_evaluation_file(registry: Registry, versions: list[Version], request: EvaluationRequest) -> EvaluationFile:
    """Read the requested file for evaluating `versions`.

    Each version uses its own input columns. All share one target column: that of the newest version whose target is in
    the file.
    """
    with registry.storage.open_session() as session:
        file = get_row(session, File, request.file, "file")
    named_file = (registry.storage.files_directory / file.id, file.filename)
    file_layouts = registry.get_file_layouts(versions)
    version_layouts = list(zip(versions, file_layouts, strict=True))
    input_layouts = [_InputLayout(registry.get_manifest(version).spec, layout) for version, layout in version_layouts]
    oldest_first = sorted(version_layouts, key=lambda pair: (pair[0].created_at, pair[0].number))
    target_candidates = [layout.columns for _, layout in reversed(oldest_first) if layout.columns]

    datasets: list[ExampleDataset] = []
    indexes: list[dict[tuple[int, int], Example]] = []
    for input_layout in input_layouts:
        if datasets and input_layout.input_columns == input_layouts[0].input_columns:
            datasets.append(datasets[0])
            indexes.append(indexes[0])
            continue
        dataset = _open_dataset(named_file, input_layout, target_candidates, request)
        dataset.require_applied_format(request.format)
        _validate_dataset(dataset, input_layout.spec, file.filename)
        datasets.append(dataset)
        indexes.append(_index_examples(dataset))
        target_candidates = [dataset.columns]

    rows = [tuple(index[key] for index in indexes) for key in indexes[0] if all(key in index for index in indexes)]
    is_trained = np.zeros(len(rows), bool)
    if not request.include_trained_rows:
        for version_index, version in enumerate(versions):
            row_hashes = [hash_input(row[version_index].input) for row in rows]
            is_trained |= np.isin(row_hashes, _load_trained_hashes(registry, version))
    if is_trained.all():
        raise InvalidInput(f"Every row of {file.filename} was trained on, so none is left to score.", "file")
    unseen_rows = [row for row, trained in zip(rows, is_trained, strict=True) if not trained]
    # Sort by content, so that the bootstrap does not depend on the file's row order.
    unseen_rows.sort(key=lambda row: (hash_input(row[0].input), str(row[0].target)))
    columns = [dataset.columns for dataset in datasets]
    return EvaluationFile(file.filename, columns, datasets[0], unseen_rows, int(is_trained.sum()))
