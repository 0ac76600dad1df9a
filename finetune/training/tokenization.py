"""Tokenization of a data set, and the statistics and warnings that it adds to the data report."""

import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from finetune.data.dataset import ExampleDataset
from finetune.data.examples import Example
from finetune.data.statistics import MAX_REPORTED_SKIPS, describe_excess_skips
from finetune.models.loader import read_config
from finetune.models.tokenizer import MAX_CHUNK_CHARACTERS, TextTokenizer
from finetune.pluralization import format_count
from finetune.schemas.jobs import DataReport, JobPlan, SkippedRow, TokenLengthStatistics
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks import TASKS
from finetune.tasks.base import Task
from finetune.tasks.coverage import count_characters, measure_coverage
from finetune.tasks.encoder import batch_by_size
from finetune.tasks.specs import build_base_spec
from finetune.tasks.windowing import EncodedExample

_MAX_CHUNK_EXAMPLES = 256
_UNKNOWN_FRACTION_WARNING_THRESHOLD = 0.02
_MAX_LISTED_CHARACTERS = 10

# Has the signature of `Task.encode_examples`.
type ExampleEncoder = Callable[[Sequence[Example]], list[list[EncodedExample] | str]]


def build_task(
    plan: JobPlan, dataset: ExampleDataset, base_directory: Path, hf_tokenizer: Any, tokenizer: TextTokenizer
) -> Task:
    """Create the plan's task, with a spec that records the prompt format and the columns of `dataset`."""
    family, model_config = read_config(base_directory)
    task_class = TASKS[plan.task].task_class
    base_spec = build_base_spec(plan.task, family, model_config, hf_tokenizer)
    return task_class(task_class.build_spec(base_spec, family, plan, dataset), tokenizer)


def _count_example_characters(example: Example) -> int:
    target = example.target if isinstance(example.target, str) else ""
    return example.input.character_count + len(target)


def batch_examples(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """Group examples into chunks for the tokenizer, whose memory use is proportional to their characters."""
    min_size = MAX_CHUNK_CHARACTERS // _MAX_CHUNK_EXAMPLES
    return batch_by_size(
        examples, MAX_CHUNK_CHARACTERS, lambda example: max(_count_example_characters(example), min_size)
    )


def _summarize_lengths(lengths: "array[int]") -> TokenLengthStatistics | None:
    if not lengths:
        return None
    median, p95, max_length = np.quantile(lengths, [0.5, 0.95, 1]).round().tolist()
    return TokenLengthStatistics(median=median, p95=p95, max=max_length, total=sum(lengths))


class TokenizationStatistics:
    """Accumulates token lengths, and counts the examples that tokenization truncates, alters or skips."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.source_lengths = array("i")
        self.target_lengths = array("i")
        self.truncated_count = 0
        self.windowed_count = 0
        self.unreadable_count = 0
        self.skipped_count = 0
        self.skipped_validation_count = 0
        self.skipped_rows: list[SkippedRow] = []
        self.oversized_locations: list[str] = []
        self.lost_newline_count = 0
        self.normalized_characters: list[str] = []
        self.character_count = 0
        self.unknown_character_count = 0

    def add_skipped_example(self, example: Example, reason: str) -> None:
        self.skipped_count += 1
        if example.is_validation:
            self.skipped_validation_count += 1
        if len(self.skipped_rows) < MAX_REPORTED_SKIPS:
            self.skipped_rows.append(SkippedRow(file=example.file, line=example.line, reason=reason))

    def add_example(self, example: Example, rows: list[EncodedExample]) -> None:
        task = self.task
        first_row = rows[0]
        if first_row.truncated:
            self.truncated_count += 1
        if len(first_row.window_layouts) > 1:
            self.windowed_count += 1

        text = f"{example.input.text} {example.input.pair or ''}"
        self.character_count += count_characters(text)
        if task.tokenizer.unk_token_id is not None and task.tokenizer.unk_token_id in first_row.source:
            (coverage,) = measure_coverage(task.tokenizer, [text])
            self.unknown_character_count += coverage.unknown_count
            if coverage.is_unreadable:
                self.unreadable_count += 1

        self.source_lengths.append(sum(len(row.source) for row in rows))
        self.target_lengths.extend(task.measure_target_lengths(rows))
        lost_characters = task.find_lost_characters(example, first_row)
        if "\n" in lost_characters:
            self.lost_newline_count += 1
        if lost_characters and len(self.normalized_characters) < _MAX_LISTED_CHARACTERS:
            self.normalized_characters += sorted(lost_characters - {"\n", *self.normalized_characters})

    def build_spec(self) -> TaskSpec:
        """Return the task's spec, with a `max_tokens` that covers nearly all targets."""
        if not self.target_lengths:
            return self.task.spec
        max_tokens = math.ceil(1.25 * np.quantile(self.target_lengths, 0.99)) + 8
        return self.task.spec.replace(max_tokens=min(max_tokens, self.task.max_tokens_limit))

    def build_report(self, dataset_report: DataReport) -> DataReport:
        """Return `dataset_report` with the results of tokenization."""
        used_count = dataset_report.rows.used - self.skipped_count
        validation_count = dataset_report.rows.validation - self.skipped_validation_count
        report = dataset_report.replace(
            rows=dataset_report.rows.replace(
                used=used_count,
                skipped=dataset_report.rows.skipped + self.skipped_count,
                training=used_count - validation_count,
                validation=validation_count,
                truncated=self.truncated_count,
                windowed=self.windowed_count,
            ),
            skipped=[*dataset_report.skipped, *self.skipped_rows][:MAX_REPORTED_SKIPS],
            input_tokens=_summarize_lengths(self.source_lengths),
            target_tokens=_summarize_lengths(self.target_lengths) if self.task.definition.is_generative else None,
        )
        return report.add_warnings(self._iter_warnings(report))

    def _iter_warnings(self, report: DataReport) -> Iterator[str]:
        for location in self.oversized_locations:
            yield f"{location} is too long to be counted in a preview."
        if self.skipped_count:
            subject = format_count(self.skipped_count, "row is", "rows are")
            yield describe_excess_skips(report) or f"{subject} skipped, such as where {report.skipped[-1].reason}."
        if self.truncated_count:
            subject = format_count(self.truncated_count, "row is", "rows are")
            yield f"{subject} longer than {self.task.spec.max_length} tokens (max_length), and truncated."
        max_unknown_count = _UNKNOWN_FRACTION_WARNING_THRESHOLD * self.character_count
        if self.unreadable_count or self.unknown_character_count > max_unknown_count:
            unknown_fraction = self.unknown_character_count / self.character_count
            yield (
                f"{unknown_fraction:.1%} of the input's characters are unknown to this base, which cannot read "
                f"{format_count(self.unreadable_count, 'row')}. Choose a base for the data's language."
            )
        if self.lost_newline_count:
            subject = format_count(self.lost_newline_count, "target has", "targets have")
            yield f"{subject} line breaks, which this base writes as spaces. bart-base keeps them."
        if self.normalized_characters:
            characters = "".join(self.normalized_characters)
            yield f"This base's tokenizer normalizes {characters!r}, for example ² to 2. bart-base keeps them."


def encode_dataset(
    dataset: ExampleDataset,
    encode_examples: ExampleEncoder,
    statistics: TokenizationStatistics,
    max_characters: float = math.inf,
) -> Iterator[tuple[EncodedExample, bool]]:
    """Yield (row, is_validation) pairs, and add each example to `statistics`.

    An example over `max_characters` is not tokenized, so it is missing from the rows and the token counts.
    """
    for chunk in batch_examples(dataset.iter_examples()):
        if _count_example_characters(chunk[0]) > max_characters:  # an example this large is alone in its chunk
            statistics.oversized_locations.append(f"{chunk[0].file} line {chunk[0].line}")
            continue
        for example, result in zip(chunk, encode_examples(chunk), strict=True):
            if isinstance(result, str):
                statistics.add_skipped_example(example, result)
            else:
                statistics.add_example(example, result)
                yield from ((row, example.is_validation) for row in result)
