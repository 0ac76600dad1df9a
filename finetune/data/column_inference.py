"""Inference of a table's input and target columns from their names and values."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from finetune.data.columns import (
    AMBIGUOUS_TARGET_NAMES,
    CHAT_NAMES,
    OPTIONAL_INPUTS,
    PASSAGE_NAMES,
    TEXT_NAMES,
    ColumnMapping,
    is_categorical_column,
    is_id_column,
    is_list_column,
    is_numeric_column,
    parse_column_names,
)
from finetune.data.language import get_language_name
from finetune.data.serialized_cells import BOOLEAN_VALUES
from finetune.data.table import Table
from finetune.data.task_protocols import DataTask
from finetune.errors import InvalidInput
from finetune.schemas.jobs import MAX_TARGET_COLUMNS, Columns

_PAIR_NAMES = [
    ("text", "text pair"),
    ("premise", "hypothesis"),
    *((f"{stem}{space}1", f"{stem}{space}2") for stem in ("sentence", "question", "text") for space in ("", " ")),
    *((f"{stem} a", f"{stem} b") for stem in ("sentence", "text")),
]
_GENERIC_TARGET_NAMES = parse_column_names("target output")
_NOTE_NAMES = parse_column_names("note notes remark remarks comments")


def collect_column_names(tasks: Iterable[DataTask]) -> set[str]:
    """Return the normalized column names that identify a header row, for the input columns and all `tasks`."""
    names = TEXT_NAMES.union(_GENERIC_TARGET_NAMES, CHAT_NAMES, PASSAGE_NAMES, *_PAIR_NAMES)
    return names.union(*(task.target_names for task in tasks)) - {"value", "ner"}


def _is_quantity_column(values: list[Any]) -> bool:
    return is_numeric_column(values) and not all(str(value).isdecimal() for value in values)


def _apply_export_schema(mapping: ColumnMapping, tasks: Sequence[DataTask]) -> None:
    """Assign the columns that the request omits and the table's schema determines."""
    schema = mapping.table.schema
    if schema.is_generative and (mapping.target or not any(task.is_generative for task in tasks)):
        return
    if not mapping.text:
        mapping.text = mapping.find_schema_columns(schema.inputs)
    if not mapping.target and (candidates := mapping.find_schema_columns(schema.targets)):
        varying = [index for index in candidates if mapping.has_several_values(index)]
        mapping.target = mapping.require_single(varying or candidates, "target")


def _infer_target_by_name(mapping: ColumnMapping, tasks: Sequence[DataTask]) -> list[int]:
    names = _GENERIC_TARGET_NAMES.union(*(task.target_names for task in tasks))
    candidates = mapping.find_by_name(names - AMBIGUOUS_TARGET_NAMES if len(tasks) > 1 else names)
    return mapping.require_single(candidates, "target") if candidates else []


def _infer_text_by_name(mapping: ColumnMapping, tasks: Sequence[DataTask]) -> None:
    """Set `mapping.text`, and `mapping.pair` if there is one, where the column names identify them."""
    if not mapping.pair:
        pair_names = [names for task in tasks for names in task.pair_names] + _PAIR_NAMES
        for first_name, second_name in pair_names:
            indexes = mapping.find_by_name({first_name}) + mapping.find_by_name({second_name})
            if len(indexes) == 2:
                mapping.text = indexes[:1]
                mapping.pair = indexes[1:]
                return
    # A column that most rows lack, such as a field of a few imported rows, yields to one that they have.
    value_counts = {index: len(mapping.sampled_values[index]) for index in mapping.find_by_name(TEXT_NAMES)}
    text_indexes = [index for index, count in value_counts.items() if 2 * count >= max(value_counts.values())]
    if not (tasks and tasks[0].predicts_spans):
        for main_name, optional_names in OPTIONAL_INPUTS.items():
            main_indexes = [index for index in mapping.find_by_name({main_name}) if index in text_indexes]
            if len(main_indexes) == 1 and (optional_indexes := mapping.find_by_name(optional_names)):
                mapping.text = sorted(main_indexes + optional_indexes)
                return
    # `source` is also a common name for a row's origin.
    origin_indexes = [
        index for index in mapping.find_by_name({"source"}) if is_categorical_column(mapping.sampled_values[index])
    ]
    text_indexes = [index for index in text_indexes if index not in origin_indexes] or text_indexes
    chat_indexes = [] if mapping.target else mapping.find_by_name(CHAT_NAMES)
    if candidates := chat_indexes or text_indexes:
        mapping.text = mapping.require_single(candidates, "text")


def _infer_text_by_content(mapping: ColumnMapping, has_target: bool) -> None:
    free_text = mapping.find_free_text()
    candidates = mapping.find_candidates()
    has_language_names = all(get_language_name(mapping.get_key(index)) for index in candidates)
    is_headerless = mapping.table.format.header is False
    if has_target and not mapping.target and len(candidates) == 2 and (free_text == candidates or has_language_names):
        mapping.text = candidates[:1]  # The second column is the target.
    elif len(free_text) == 2 and not mapping.pair and is_headerless and len(mapping.table.columns) == 3:
        mapping.text = free_text[:1]
        mapping.pair = free_text[1:]
    else:
        preferred = free_text or [index for index in candidates if not is_numeric_column(mapping.sampled_values[index])]
        mapping.text = mapping.require_single(mapping.remove_record_details(preferred or candidates), "text")


def infer_text_columns(mapping: ColumnMapping, tasks: Sequence[DataTask] = (), has_target: bool = True) -> None:
    """Set `mapping.text`, which must be empty, and possibly `mapping.pair`, by column name or else by content."""
    _infer_text_by_name(mapping, tasks)
    if not mapping.text:
        _infer_text_by_content(mapping, has_target)


def _remove_notes(mapping: ColumnMapping, indexes: list[int]) -> list[int]:
    """Remove the columns that are named as notes or have a single value, unless no other is left."""
    notes = mapping.find_by_name(_NOTE_NAMES)
    return [index for index in indexes if index not in notes and mapping.has_several_values(index)] or indexes


def _infer_target_by_content(mapping: ColumnMapping, tasks: Sequence[DataTask]) -> list[int]:
    candidates = mapping.find_candidates()
    boolean_indexes = [
        index
        for index in candidates
        if all(str(value).lower() in BOOLEAN_VALUES for value in mapping.sampled_values[index])
    ]
    accepts_label_columns = any(task.accepts_label_columns for task in tasks)
    if accepts_label_columns and len(boolean_indexes) > 1 and (boolean_indexes == candidates or len(tasks) == 1):
        if len(boolean_indexes) > MAX_TARGET_COLUMNS:
            problem = f"{mapping.table.name} has over {MAX_TARGET_COLUMNS:,} label columns"
            raise InvalidInput(f"{problem}. List each row's labels in one column.", "columns.target")
        return boolean_indexes
    matches = {index for index in candidates if tasks[0].is_valid_target(mapping.sampled_values[index])}
    if len(tasks) > 1:
        matches |= set(mapping.find_by_name(AMBIGUOUS_TARGET_NAMES)).intersection(candidates)
        if matches:  # A quantity is as plausible as a category.
            matches.update(index for index in candidates if _is_quantity_column(mapping.sampled_values[index]))
    indexes = mapping.remove_record_details(_remove_notes(mapping, sorted(matches) or candidates))
    return mapping.require_single(indexes, "target")


def _has_chat_column(mapping: ColumnMapping) -> bool:
    indexes = mapping.find_by_name(CHAT_NAMES)
    return bool(indexes) and is_list_column(mapping.sampled_values[indexes[0]])


def _check_inferred_inputs(mapping: ColumnMapping) -> None:
    """Reject an input column that has only ids or running numbers, or that is several columns with no delimiter."""
    if len(mapping.text) != 1 or mapping.pair:
        return
    table = mapping.table
    name = table.columns[mapping.text[0]]
    if (
        len(table.columns) == 1
        and len(TEXT_NAMES.union(["label"]).intersection(re.split(r"[^\w ]+", name.lower()))) > 1
    ):
        message = f"{table.name} has several names in its only column: {name!r}. Set format.delimiter."
        raise InvalidInput(message, "format.delimiter")
    values = mapping.sampled_values[mapping.text[0]]
    numbers = [int(value) for value in values if isinstance(value, str) and value.isdecimal() and len(value) < 19]
    is_running = len(set(numbers)) == len(values) >= 10 and max(numbers) - min(numbers) < 2 * table.profile.row_count
    if is_running or is_id_column(values) or (not mapping.target and len(values) >= 10 and is_numeric_column(values)):
        problem = f"The input of {table.name} would be only ids or numbers: {name!r}"
        raise InvalidInput(f"{problem}. Set columns.text to one of {table.columns[:50]}.", "columns.text")


def infer_columns(table: Table, requested: Columns, tasks: Sequence[DataTask]) -> ColumnMapping:
    """Infer the columns that `requested` omits, for one of `tasks`. Raise `InvalidInput` if they are ambiguous."""
    mapping = _assign_columns(table, requested, tasks)
    if requested.text is None:
        _check_inferred_inputs(mapping)
    return mapping


def _assign_columns(table: Table, requested: Columns, tasks: Sequence[DataTask]) -> ColumnMapping:
    mapping = ColumnMapping.from_columns(table, requested)
    accepts_plain_text = any(task.accepts_plain_text for task in tasks)
    if requested.target == [] and tasks and not accepts_plain_text:
        task_names = " or ".join(task.name for task in tasks)
        raise InvalidInput(f"{task_names} needs a target, and columns.target is empty.", "columns.target")
    is_unlabeled = not tasks or requested.target == []
    if not is_unlabeled:
        _apply_export_schema(mapping, tasks)
    if is_unlabeled and not mapping.text:
        infer_text_columns(mapping, has_target=False)
    if is_unlabeled or (mapping.text and mapping.is_chat):
        return mapping
    if not mapping.target and not _has_chat_column(mapping):
        mapping.target = _infer_target_by_name(mapping, tasks)
    if not mapping.text:
        infer_text_columns(mapping, tasks)
    if all(task.requires_pair for task in tasks) and not mapping.pair:
        candidates = mapping.find_by_name(PASSAGE_NAMES | TEXT_NAMES) or mapping.find_free_text()
        mapping.pair = mapping.require_single(candidates, "text_pair")
    is_plain_text = len(tasks) == 1 and accepts_plain_text and requested.text is not None
    if mapping.target or is_plain_text or mapping.is_chat:
        return mapping
    if mapping.find_candidates() or not accepts_plain_text or (len(tasks) > 1 and len(table.columns) > 1):
        mapping.target = _infer_target_by_content(mapping, tasks)
    return mapping
