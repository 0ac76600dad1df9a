"""Conversion of a table's rows to inputs and targets."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from finetune.data.columns import ColumnMapping, is_list_column, to_column_list
from finetune.data.examples import (
    Input,
    Turn,
    clean_text,
    format_transcript,
    join_columns,
    parse_turns,
)
from finetune.data.serialized_cells import parse_structured_cell
from finetune.data.table import NOT_ANNOTATED, REJECTED, Cell, ExcludedRowError, FileType, InvalidRowError
from finetune.data.task_protocols import DataTask
from finetune.data.writers.annotations import format_value
from finetune.errors import InvalidInput
from finetune.schemas.jobs import FileFormat

_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")


def _has_surrogate(cell: Cell) -> bool:
    if isinstance(cell, str):
        return not cell.isascii() and bool(_SURROGATE_PATTERN.search(cell))
    return any(map(_has_surrogate, cell.values() if isinstance(cell, dict) else cell))


class RowParser:
    """The parser for the rows of one file, whose target is a string. A task subclasses it for any other target.

    Args:
        mapping: The columns of this file.
        job_mapping: The columns of the job's merged table. Decisions based on it are the same for all files.
        task: The task, which determines the columns that are allowed.
        file_format: The requested format.
        default_format: The fallback for fields that neither `file_format` nor the content determines.
    """

    def __init__(
        self,
        mapping: ColumnMapping,
        job_mapping: ColumnMapping,
        task: DataTask,
        file_format: FileFormat,
        default_format: FileFormat,
    ) -> None:
        self.mapping = mapping
        self.task = task
        self.table = mapping.table
        self.format = mapping.table.format.model_copy()
        self.is_chat = job_mapping.is_chat
        self.passage_is_first = False
        self.optional_names: set[str] = set()  # The input columns that are empty in at least one parsed row.
        self.warnings: list[str] = []
        self._input_names = [str(name) for name in to_column_list(job_mapping.columns.text)]
        self._used_indexes = mapping.assigned_indexes
        self._check_columns()
        self._inspect_targets(job_mapping, file_format, default_format)

    @property
    def keeps_turns(self) -> bool:
        """Whether the parsed inputs are conversations, with `Input.turns`."""
        return False

    @classmethod
    def read_input_cell(cls, cell: Cell, file_type: FileType) -> str:
        """Return the text that a prediction request sends for an input cell."""
        return " ".join(map(format_value, cell)) if isinstance(cell, list) else format_value(cell)

    def check_exclusion(self, reason: str) -> None:
        """Raise `ExcludedRowError`, unless the rejecting column is the target, or the row needs no annotation."""
        verdict = self.table.schema.verdict
        if reason == REJECTED and verdict and self.table.find_indexes(verdict) == self.mapping.target:
            return
        if reason != NOT_ANNOTATED or self.mapping.target or self.is_chat:
            raise ExcludedRowError(reason)

    def parse(self, cells: list[Cell]) -> tuple[Input, Any]:
        """Return a row's input and target. Raise `InvalidRowError` if the row must be skipped."""
        for index in self._used_indexes:
            cell = cells[index]
            if self.table.is_error(cell):
                raise InvalidRowError(f"{self.table.columns[index]!r} is the spreadsheet error {cell}")
            if not (isinstance(cell, str) and cell.isascii()) and _has_surrogate(cell):
                raise InvalidRowError(f"{self.table.columns[index]!r} is not valid Unicode")
        if self.is_chat:
            return self._parse_conversation(cells[self.mapping.text[0]])
        return self._parse_cells(cells)

    def _inspect_targets(self, job_mapping: ColumnMapping, file_format: FileFormat, default_format: FileFormat) -> None:
        """Resolve the settings that depend on the target column, before any row is parsed."""

    def _parse_cells(self, cells: list[Cell]) -> tuple[Input, Any]:
        mapping = self.mapping
        pair = self._require_text(cells[mapping.pair[0]], mapping.pair[0]) if mapping.pair else None
        model_input = Input(self._parse_input_text(cells), pair and clean_text(pair))
        return model_input, self._parse_target_columns(cells) if mapping.target else None

    def _check_columns(self) -> None:
        task = self.task
        if len(self.mapping.target) > 1 and not task.accepts_label_columns:
            message = f"{task.name} takes one target column. Only multilabel takes several."
            raise InvalidInput(message, "columns.target")
        if len(self.mapping.text) > 1 and task.predicts_spans:
            raise InvalidInput(
                f"{task.name} predicts spans of its input, so columns.text must be one column.", "columns.text"
            )
        if self.mapping.pair and not task.accepts_pair:
            raise InvalidInput(
                f"{task.name} takes no text_pair. List several columns in columns.text.", "columns.text_pair"
            )
        if self.is_chat and task.predicts_spans:
            raise InvalidInput(f"{task.name} cannot be trained on chat messages.", "task")

    def _scan_targets(self) -> Iterable[str]:
        return self.table.scan_texts(self.mapping.target[0]) if len(self.mapping.target) == 1 else ()

    def _require_text(self, cell: Cell, column_index: int, allow_empty: bool = False) -> str:
        if not isinstance(cell, str):
            raise InvalidRowError(f"{self.table.columns[column_index]!r} is a list or an object, not text")
        if not allow_empty and (not cell or cell.isspace()):
            raise InvalidRowError(f"{self.table.columns[column_index]!r} is empty")
        return cell

    def _normalize_input(self, text: str) -> str:
        return clean_text(text)

    def _parse_input_text(self, cells: list[Cell]) -> str:
        indexes = self.mapping.text
        texts = [
            self._normalize_input(self._require_text(cells[index], index, allow_empty=len(indexes) > 1))
            for index in indexes
        ]
        if len(texts) == 1:
            return texts[0]
        texts_by_name = dict(zip(self._input_names, texts, strict=True))
        joined = join_columns(texts_by_name, keep_whitespace=True)  # The texts are already normalized.
        if not joined:
            raise InvalidRowError("every input column is empty")
        self.optional_names.update(name for name, text in texts_by_name.items() if not text.strip())
        return joined

    def _parse_target_columns(self, cells: list[Cell]) -> Any:
        return self._parse_target(cells[self.mapping.target[0]], self.mapping.target[0])

    def _parse_target(self, cell: Cell, column_index: int) -> Any:
        return clean_text(self._require_single_target(cell, column_index))

    def _require_single_target(self, cell: Cell, column_index: int) -> str:
        """Return a target's text, which may be the only element of a list."""
        if isinstance(cell, str) and cell and not cell.isspace():
            return cell
        if not cell and self.table.schema.may_be_unlabelled:
            raise ExcludedRowError(NOT_ANNOTATED)
        if isinstance(cell, list) and len(cell) == 1 and self._has_list_targets:
            cell = cell[0]
        return self._require_text(cell, column_index)

    @cached_property
    def _has_list_targets(self) -> bool:
        return any(is_list_column(self.mapping.sampled_values[index]) for index in self.mapping.target)

    def _parse_conversation(self, cell: Cell) -> tuple[Input, Any]:
        """Return the last supervised turn as the target, and the preceding turns as the input."""
        turns = parse_turns(parse_structured_cell(cell))
        supervised_indexes = [index for index, turn in enumerate(turns) if turn.is_supervised]
        if not supervised_indexes:
            raise InvalidRowError("no message is from the assistant")
        return self._parse_reply(turns[: supervised_indexes[-1]], turns[supervised_indexes[-1]])

    def _parse_reply(self, history: tuple[Turn, ...], reply: Turn) -> tuple[Input, Any]:
        text = clean_text(format_transcript(tuple(turn for turn in history if turn.role != "system")))
        if not text:
            raise InvalidRowError("no message is from the user")
        return Input(text), self._parse_target(reply.content, self.mapping.text[0])
