"""Dataset statistics and the data report, computed in one pass over the rows."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from finetune.data.examples import Example
from finetune.data.numbers import NUMBER_PATTERN
from finetune.data.sampling import HashSample
from finetune.data.split import RARE_LABEL_THRESHOLD, check_explicit_split, find_training_only_hashes, hash_input
from finetune.data.table import normalize_header
from finetune.data.task_protocols import DataTask
from finetune.errors import InvalidInput, TrainingFailed
from finetune.pluralization import format_count
from finetune.schemas.jobs import DataReport, RowCounts, SkippedRow, TargetRange

MAX_LABELS = 10_000
MAX_LABEL_CHARACTERS = 1000
MAX_SKIPPED_FRACTION = 0.05
MAX_REPORTED_SKIPS = 1000
_INPUT_SAMPLE_SIZE = 500
_MAX_PREVIEW_CHARACTERS = 20_000
_WINDOW_CHARACTERS = 2000


class ExcludedRow(SkippedRow):
    """A row that the file marks as rejected, or that is not an example."""


def describe_excess_skips(report: DataReport) -> str | None:
    """Return an error message if more than `MAX_SKIPPED_FRACTION` of the rows were skipped, and None otherwise."""
    row_count = report.rows.read - report.rows.excluded
    if report.rows.unusable <= MAX_SKIPPED_FRACTION * row_count:
        return None
    locations_by_reason = defaultdict(list)
    for row in report.skipped:
        locations_by_reason[row.reason].append(f"{row.file} line {row.line}")
    most_common = sorted(locations_by_reason.items(), key=lambda item: (-len(item[1]), item[0]))[:5]
    reasons = "; ".join(f"{reason} (first at {locations[0]})" for reason, locations in most_common)
    subject = f"{report.rows.unusable} of {format_count(row_count, 'row')}"
    suffix = "" if report.rows.used else " No supervised token is left to learn from."
    return f"{subject} cannot be used, which is over 5%: {reasons}.{suffix}"


def find_report_error(report: DataReport) -> TrainingFailed | None:
    """Return the error that a job with this report fails with, or None if the data is trainable."""
    message = describe_excess_skips(report)
    if message is None and not report.rows.training:
        message = "No supervised token is left to learn from: no training row is usable."
    return TrainingFailed(message, "training_file") if message else None


def _normalize_label(label: str) -> str | float:
    """Return a key that is equal for labels that differ only in case, spacing, or leading and trailing zeros."""
    if NUMBER_PATTERN.fullmatch(label) and label.replace(".", "", 1).isdecimal():
        return float(label)
    return normalize_header(label)


def _iter_row_warnings(report: DataReport) -> Iterator[str]:
    if report.duplicates:
        subject = format_count(report.duplicates, "row is a duplicate of another", "rows are duplicates of others")
        yield f"{subject}. Duplicates count more than once."
    if report.conflicts:
        subject = format_count(report.conflicts, "input occurs", "inputs occur")
        yield f"{subject} with conflicting targets, so the model cannot predict all of them correctly."
    if report.overlap:
        subject = format_count(report.overlap, "validation row overlaps", "validation rows overlap")
        yield f"{subject} with training rows, which inflates the metrics."
    if report.skipped:
        row = min(report.skipped, key=lambda skipped_row: skipped_row.reason)
        subject = format_count(report.rows.unusable, "row is skipped:", "rows are skipped, such as")
        yield describe_excess_skips(report) or f"{subject} {row.file} line {row.line}: {row.reason}."


class DatasetStatistics:
    """An accumulator that stores a few numbers for each row, and text only for a bounded sample.

    Call `add` for every row, and then `build_report` once.

    Attributes:
        character_count: The number of characters in one epoch, including the targets of generative tasks.
        truncated_character_count: `character_count` with each input truncated to about one window.
        system_prompts: At most two distinct system prompts, which suffices to tell whether they vary.
        has_unanswerable: Whether any target is None.
        input_sample: Excerpts of the inputs, independent of row order. Set by `build_report`.
        training_only_hashes: The input hashes that are excluded from validation. Set by `build_report`.
    """

    def __init__(self, task: DataTask, passage_is_first: bool) -> None:
        self.character_count = 0
        self.truncated_character_count = 0
        self.system_prompts: set[str | None] = set()
        self.has_unanswerable = False
        self.input_sample: list[str] = []
        self.training_only_hashes: set[float] = set()
        self._task = task
        self._passage_is_first = passage_is_first
        self._skipped_count = 0
        self._skipped_rows: list[SkippedRow] = []
        self._excluded_counts: Counter[str] = Counter()
        self._first_excluded_rows: dict[str, SkippedRow] = {}  # By reason.
        self._previews: list[dict[str, Any]] = []
        self._input_sampler = HashSample[str](_INPUT_SAMPLE_SIZE)
        self._label_counts: Counter[str] = Counter()
        self._validation_hashes_by_label: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self._input_hashes = array("d")
        self._target_hashes = array("q")
        self._is_validation = bytearray()
        self._numeric_targets = array("d")

    def add(self, row: Example | SkippedRow) -> None:
        if isinstance(row, SkippedRow):
            self._skipped_count += 1
            if isinstance(row, ExcludedRow):
                self._excluded_counts[row.reason] += 1
                self._first_excluded_rows.setdefault(row.reason, row)
            elif len(self._skipped_rows) < MAX_REPORTED_SKIPS:
                self._skipped_rows.append(row)
            return
        model_input = row.input
        target = row.target
        input_length = len(model_input.text) + len(model_input.pair or "")
        target_length = len(target or "") if self._task.is_generative else 0
        self.character_count += input_length + target_length
        self.truncated_character_count += min(input_length, _WINDOW_CHARACTERS) + target_length
        if len(self._previews) < 5:
            self._previews.append(self._build_preview(row))
        excerpt = f"{model_input.text[:500]} {(model_input.pair or '')[:500]}"
        self._input_sampler.add(excerpt, excerpt)
        if model_input.turns and len(self.system_prompts) < 2:
            first_turn = model_input.turns[0]
            self.system_prompts.add(first_turn.content if first_turn.role == "system" else None)
        self.has_unanswerable |= target is None
        if isinstance(target, float):
            self._numeric_targets.append(target)
        input_hash = hash_input(model_input)
        self._input_hashes.append(input_hash)
        self._target_hashes.append(hash(str(target)))
        self._is_validation.append(row.is_validation)
        for label in self._task.get_target_labels(target):
            self._label_counts[label] += 1
            if row.is_validation:
                self._validation_hashes_by_label[label].append(input_hash)
            if len(self._label_counts) > MAX_LABELS or len(label) > MAX_LABEL_CHARACTERS:
                limits = f"{MAX_LABELS:,} distinct labels, or a label of over {MAX_LABEL_CHARACTERS:,} characters"
                raise InvalidInput(f"The target column has over {limits}. Check columns.target.", "columns.target")

    def build_report(self, has_validation_file: bool) -> DataReport:
        """Finalize the split, return the report, and free the per-row arrays."""
        input_hashes = np.array(self._input_hashes)
        is_validation = np.array(self._is_validation, bool)
        if has_validation_file:
            check_explicit_split(is_validation, self._label_counts, self._validation_hashes_by_label)
        else:
            self.training_only_hashes = find_training_only_hashes(
                input_hashes, is_validation, self._label_counts, self._validation_hashes_by_label
            )
            is_validation &= ~np.isin(input_hashes, list(self.training_only_hashes))
        self.input_sample = self._input_sampler.get_items()
        duplicate_count, conflict_count = self._count_duplicates_and_conflicts(input_hashes)
        report = DataReport(
            rows=RowCounts(
                read=len(input_hashes) + self._skipped_count,
                used=len(input_hashes),
                skipped=self._skipped_count,
                excluded=self._excluded_counts.total(),
                training=int((~is_validation).sum()),
                validation=int(is_validation.sum()),
            ),
            labels=dict(sorted(self._label_counts.items())),
            target_range=self._compute_target_range(),
            examples=self._previews,
            duplicates=duplicate_count,
            conflicts=conflict_count,
            overlap=int(np.isin(input_hashes[is_validation], input_hashes[~is_validation]).sum()),
            skipped=self._skipped_rows,
        )
        del self._input_hashes, self._target_hashes, self._is_validation
        del self._numeric_targets, self._validation_hashes_by_label
        return report.add_warnings(
            [*self._iter_label_warnings(), *_iter_row_warnings(report), *self._iter_exclusion_warnings()]
        )

    def _compute_target_range(self) -> TargetRange | None:
        if not self._numeric_targets:
            return None
        values = np.sort(self._numeric_targets)  # Sorting makes rounding errors independent of row order.
        return TargetRange(min=values.min(), max=values.max(), mean=values.mean(), std=values.std())

    def _build_preview(self, example: Example) -> dict[str, Any]:
        """Return `example` as an element of the report's `examples`."""
        text, pair, _ = example.input
        preview: dict[str, Any] = {"text": text}
        if pair is not None:
            preview["text_pair"] = pair
        preview["target"] = self._task.format_target(example, self._passage_is_first)
        return {
            key: value[:_MAX_PREVIEW_CHARACTERS] if isinstance(value, str) else value for key, value in preview.items()
        }

    def _count_duplicates_and_conflicts(self, input_hashes: np.ndarray) -> tuple[int, int]:
        target_hashes = np.array(self._target_hashes)
        order = np.lexsort((target_hashes, input_hashes))
        input_hashes = input_hashes[order]
        target_hashes = target_hashes[order]
        is_same_input = input_hashes[1:] == input_hashes[:-1]
        is_same_target = target_hashes[1:] == target_hashes[:-1]
        duplicate_count = int((is_same_input & is_same_target).sum())
        if self._task.is_generative:  # One input can have several valid targets.
            return duplicate_count, 0
        return duplicate_count, len(np.unique(input_hashes[1:][is_same_input & ~is_same_target]))

    def _iter_exclusion_warnings(self) -> Iterator[str]:
        for reason, row in sorted(self._first_excluded_rows.items()):
            subject = format_count(self._excluded_counts[reason], "row is excluded:", "rows are excluded, such as")
            yield f"{subject} {row.file} line {row.line}: {reason}."

    def _iter_label_warnings(self) -> Iterator[str]:
        label_counts = self._label_counts
        if rare_labels := sorted(label for label, count in label_counts.items() if count < RARE_LABEL_THRESHOLD):
            subject = format_count(len(rare_labels), "label has", "labels have")
            yield f"{subject} under {RARE_LABEL_THRESHOLD} rows, which may be too few to learn: {rare_labels[:10]}."
        variant_counts = Counter(map(_normalize_label, label_counts))
        if similar := sorted(label for label in label_counts if variant_counts[_normalize_label(label)] > 1):
            yield f"These labels differ only in case, spacing or zeros, and count as different classes: {similar[:10]}."
        if label_counts:
            yield from self._task.iter_label_warnings(label_counts)
