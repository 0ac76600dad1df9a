"""The mapping of a table's columns to roles, and the column names and value tests that it uses."""

import re
from dataclasses import dataclass
from functools import cached_property
from statistics import mean
from typing import Any

from finetune.data.numbers import is_number
from finetune.data.serialized_cells import parse_structured_cell
from finetune.data.table import TIMESTAMP_PATTERN, Cell, Table, normalize_header
from finetune.errors import InvalidInput
from finetune.schemas.jobs import Column, Columns


def parse_column_names(names: str) -> set[str]:
    return {normalize_header(name) for name in names.split()}


TEXT_NAMES = parse_column_names(
    "text prompt input source sentence message review comment utterance query question document article dialogue "
    "content body instruction tokens words"
)
CHAT_NAMES = parse_column_names("messages conversations conversation")
PASSAGE_NAMES = parse_column_names("context passage paragraph")
# Maps a main text column to the additional input columns that a request may omit.
OPTIONAL_INPUTS = {
    "instruction": parse_column_names("input context"),
    "body": parse_column_names("subject title"),
    "message": parse_column_names("subject"),
}
OPTIONAL_INPUT_NAMES = set().union(*OPTIONAL_INPUTS.values())
# These are also common names for metadata columns in a file that has a separate label column.
AMBIGUOUS_TARGET_NAMES = parse_column_names("score value price rating tags categories topics entities")
_ID_PATTERN = re.compile(r"(?P<key>[A-Za-z]+[-_]?\d+)|[\w-]{6,}", re.ASCII)
# A date, an email address or a URL.
_RECORD_DETAIL_PATTERN = re.compile(r"\d{1,4}([-/.])(\d\d?|[A-Za-z]{3})\1\d{1,4}|[^\s@]+@[^\s@.]+\.\S+|https?://\S+")
_MAX_COLUMN_NAME_LENGTH = 512


def find_column(table: Table, column: Column, param: str) -> int:
    """Return the index of `column`, which is a name or an index. `param` is the request field to report in errors."""
    if isinstance(column, int):
        matches = [column] if column < len(table.columns) else []
    else:
        matches = table.find_indexes(column)
    if len(matches) > 1:
        message = f"{table.name} has {len(matches)} columns named {column!r}. Specify the column by index instead."
        raise InvalidInput(message, param)
    if not matches:
        raise InvalidInput(f"{table.name} has no column {column!r}. Its columns are {table.columns[:50]}.", param)
    return matches[0]


def to_column_list(column: Column | list[Column] | None) -> list[Column]:
    if column is None:
        return []
    return column if isinstance(column, list) else [column]


def is_categorical_column(values: list[Any]) -> bool:
    """Return whether `values` are short, often repeated strings. Shorter values need fewer repeats."""
    if not values or not all(isinstance(value, str) for value in values):
        return False
    distinct_count = len(set(values))
    mean_length = mean(map(len, values))
    if distinct_count <= max(len(values) / 2, 2) and mean_length <= 60:
        return True
    return distinct_count <= 0.8 * len(values) and mean_length <= 20


def is_numeric_column(values: list[Any]) -> bool:
    """Return whether at least 80% of `values` are numbers, which tolerates cells such as "n/a"."""
    number_count = sum(isinstance(value, str) and is_number(value) for value in values)
    return number_count >= max(0.8 * len(values), 1)


def is_list_column(values: list[Any]) -> bool:
    """Return whether most of the first 100 `values` are lists."""
    sample = values[:100]
    return sum(isinstance(parse_structured_cell(value), list) for value in sample) > len(sample) / 2


def is_conversation(cell: Cell) -> bool:
    messages = parse_structured_cell(cell)
    return isinstance(messages, list) and bool(messages) and isinstance(messages[0], dict)


def _is_row_number_column(values: list[Any]) -> bool:
    return all(str(value).isdigit() for value in values) and len(set(values)) == len(values) > 2


def is_id_column(values: list[Any]) -> bool:
    """Return whether `values` are distinct keys such as BUG-12, or codes of one length that mix letters and digits."""
    matches = [match for value in values if isinstance(value, str) and (match := _ID_PATTERN.fullmatch(value))]
    if len(values) < 10 or len(matches) < len(values) or len(set(values)) < len(values) or is_numeric_column(values):
        return False
    has_digits = sum(bool(re.search(r"\d", value)) for value in values) > len(values) / 5
    return all(match["key"] for match in matches) or (has_digits and len(set(map(len, values))) == 1)


@dataclass
class ColumnMapping:
    """The indexes of the columns of `table` that have each role: text, text pair and target."""

    table: Table
    text: list[int]
    pair: list[int]
    target: list[int]

    @classmethod
    def from_columns(cls, table: Table, columns: Columns) -> "ColumnMapping":
        """Resolve the names and indexes in `columns` against `table`."""

        def find_indexes(role: str, requested: Column | list[Column] | None) -> list[int]:
            return [find_column(table, column, f"columns.{role}") for column in to_column_list(requested)]

        mapping = cls(
            table,
            text=find_indexes("text", columns.text),
            pair=find_indexes("text_pair", columns.text_pair),
            target=find_indexes("target", columns.target),
        )
        if len(set(mapping.assigned_indexes)) < len(mapping.assigned_indexes):
            raise InvalidInput("The same column is specified more than once in `columns`.", "columns")
        return mapping

    @property
    def assigned_indexes(self) -> list[int]:
        return [*self.text, *self.pair, *self.target]

    @property
    def columns(self) -> Columns:
        """The mapping in the form of the request's `columns` field."""
        return Columns(
            text=self._serialize_role(self.text),
            text_pair=self._serialize_role(self.pair),
            target=self._serialize_role(self.target),
        )

    @cached_property
    def sampled_values(self) -> list[list[Any]]:
        """A sample of each column's values, by column index."""
        return [self.table.sample_values(index) for index in range(len(self.table.columns))]

    @property
    def optional_input_indexes(self) -> list[int]:
        names = {name for index in self.text for name in OPTIONAL_INPUTS.get(self.get_key(index), ())}
        return [index for index in self.text if self.get_key(index) in names]

    @property
    def is_chat(self) -> bool:
        if self.target or len(self.text) != 1:
            return False
        values = self.sampled_values[self.text[0]][:100]
        threshold = 0 if self.get_key(self.text[0]) in CHAT_NAMES else len(values) / 10
        return sum(map(is_conversation, values)) > threshold

    def get_key(self, index: int) -> str:
        """Return the normalized name of the column at `index`, or of the last field in a nested column's path."""
        key = self.table.keys[index]
        return key.rpartition(".")[2] if index in self.table.parent_indexes else key

    @cached_property
    def _metadata_indexes(self) -> set[int]:
        table = self.table
        indexes = {index for name in table.schema.metadata for index in table.find_indexes(name)}
        nested_indexes = {index for index, parent in table.parent_indexes.items() if parent in indexes}
        return indexes if len(indexes | nested_indexes) == len(table.columns) else indexes | nested_indexes

    @cached_property
    def _has_top_level_text(self) -> bool:
        parent_indexes = self.table.parent_indexes
        return any(
            index not in parent_indexes and self._is_data_column(index) and self._is_free_text(index)
            for index in range(len(self.table.columns))
        )

    def _find_unassigned(self) -> list[int]:
        """Return the columns that are neither metadata nor assigned, nor a field of an assigned column."""
        assigned = set(self.assigned_indexes)
        parent_indexes = self.table.parent_indexes
        return [
            index
            for index in range(len(self.table.columns))
            if index not in assigned
            and index not in self._metadata_indexes
            and parent_indexes.get(index) not in assigned
        ]

    def _prefer_top_level(self, indexes: list[int]) -> list[int]:
        """Remove nested fields, which are usually metadata if the text is at the top level."""
        if self.table.parent_indexes and self._has_top_level_text:
            return [index for index in indexes if index not in self.table.parent_indexes]
        return indexes

    def has_several_values(self, index: int) -> bool:
        return len(set(map(str, self.sampled_values[index]))) > 1

    def find_by_name(self, names: set[str]) -> list[int]:
        """Return the unassigned columns whose normalized name is in `names`."""
        return self._prefer_top_level([index for index in self._find_unassigned() if self.get_key(index) in names])

    def find_schema_columns(self, names: tuple[str, ...]) -> list[int]:
        """Return the unassigned columns of `names` that have any value."""
        indexes = [index for name in names for index in self.table.find_indexes(name)]
        return [
            index
            for index in dict.fromkeys(indexes)
            if index not in self.assigned_indexes and any(self.sampled_values[index])
        ]

    def find_candidates(self) -> list[int]:
        """Return the unassigned columns that could be an input or a target."""
        indexes = list(filter(self._is_data_column, self._find_unassigned()))
        return self._prefer_top_level(indexes) or ([] if self.target else indexes)

    def find_free_text(self) -> list[int]:
        """Return the candidate columns that are neither categorical nor numeric."""
        return list(filter(self._is_free_text, self.find_candidates()))

    def _is_free_text(self, index: int) -> bool:
        values = self.sampled_values[index]
        return not is_categorical_column(values) and not is_numeric_column(values)

    def remove_record_details(self, indexes: list[int]) -> list[int]:
        """Remove the columns of dates, email addresses or URLs, unless no other is left."""
        is_detail = _RECORD_DETAIL_PATTERN.fullmatch
        return [
            index for index in indexes if not all(is_detail(str(value)) for value in self.sampled_values[index])
        ] or indexes

    def require_single(self, candidates: list[int], role: str) -> list[int]:
        """Return `candidates` if it has exactly one element, and raise `InvalidInput` otherwise."""
        if len(candidates) == 1:
            return candidates
        names = [self._serialize_column(index) for index in candidates[:50]] or list[Column](self.table.columns[:50])
        subject = "Several columns" if candidates else "No column"
        message = f"{subject} of {self.table.name} could be the {role}: {names}. Set columns.{role}."
        raise InvalidInput(message, f"columns.{role}")

    def _is_data_column(self, index: int) -> bool:
        """Return False for a column that is empty or contains ids, timestamps, row numbers or nested objects."""
        values = self.sampled_values[index]
        if not any(values) or self.get_key(index).split(" ")[-1] == "id":
            return False
        if index in self._metadata_indexes or index in self.table.parent_indexes.values():
            return False
        if len(self.table.columns) > 2 and is_id_column(values):
            return False
        if all(TIMESTAMP_PATTERN.fullmatch(str(value)) for value in values):
            return False
        first_file = self.table.first_file or self.table  # Row numbers restart in each file.
        if all(str(value).isdigit() for value in values) and _is_row_number_column(first_file.sample_values(index)):
            # Distinct integers may be a target if they are in the last column or have a name such as `price`.
            return 0 < index == len(self.table.columns) - 1 or self.get_key(index) in AMBIGUOUS_TARGET_NAMES
        return True

    def _serialize_column(self, index: int) -> Column:
        """Return the column's name if that identifies it in a request, and `index` otherwise."""
        name = self.table.columns[index]
        has_header = self.table.format.header is not False
        if has_header and self.table.find_indexes(name) == [index] and len(name) <= _MAX_COLUMN_NAME_LENGTH:
            return name
        return index

    def _serialize_role(self, indexes: list[int]) -> Any:
        columns = [self._serialize_column(index) for index in indexes]
        if len(columns) == 1:
            return columns[0]
        return columns or None
