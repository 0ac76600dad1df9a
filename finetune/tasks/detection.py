"""Inference of the task from a table's columns or a checkpoint's config.

The rules that weigh several tasks against each other are here. A rule for one task is its `matches_columns`.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from statistics import mean
from typing import Any, get_args

from finetune.data.column_inference import collect_column_names, infer_columns
from finetune.data.columns import ColumnMapping, is_categorical_column, is_list_column, is_numeric_column
from finetune.data.language import get_language_name
from finetune.data.numbers import is_number, strip_number_format
from finetune.data.serialized_cells import parse_structured_cell
from finetune.data.table import Table
from finetune.data.targets import has_label_lists
from finetune.errors import InvalidInput
from finetune.schemas import Architecture, Json, TaskName
from finetune.schemas.jobs import Columns
from finetune.tasks import TASKS, list_task_names
from finetune.tasks.definitions.base import TaskDefinition

_MAX_NUMERIC_CLASSES = 20
_MAX_MEAN_LABEL_LENGTH = 30
_MIN_QUANTITY_VALUES = 5
_QUANTITY_PATTERN = re.compile(r"\d,\d+\.\d|\d\.\d+,\d|,0\d|[$£¥€%]")
_TASK_BY_SUFFIX: dict[str, TaskName] = {
    **dict.fromkeys(("ForSequenceClassification", "SEQ_CLS"), "classification"),
    **dict.fromkeys(("ForTokenClassification", "TOKEN_CLS"), "token_classification"),
    **dict.fromkeys(("ForQuestionAnswering", "QUESTION_ANS"), "question_answering"),
    **dict.fromkeys(("LMHeadModel", "ForCausalLM", "CAUSAL_LM"), "generation"),
    **dict.fromkeys(("ForConditionalGeneration", "SEQ_2_SEQ_LM"), "summarization"),
}


def _build_ambiguity_error(column_name: str, problem: str, *tasks: TaskName) -> InvalidInput:
    return InvalidInput(f"{column_name!r} {problem}. Set task to {' or '.join(tasks)}.", "task")


def _infer_numeric_task(column_name: str, key: str, targets: list[str], distinct_targets: list[str]) -> TaskName:
    """Infer the task for a numeric target column. `key` is its normalized name, and `targets` a sample of it."""
    numbers = [strip_number_format(target) for target in distinct_targets if is_number(target)]
    has_label_name = key in TASKS["classification"].target_names
    if numbers_with_comma := [number for number in numbers if "," in number]:
        # Class indexes have no decimal point, unit or leading zero.
        has_quantity_format = any(map(_QUANTITY_PATTERN.search, distinct_targets))
        has_quantity_name = key in TASKS["regression"].target_names and len(numbers) >= _MIN_QUANTITY_VALUES
        if (has_quantity_format or has_quantity_name) and not has_label_name:
            return "regression"
        problem = f"contains values such as {numbers_with_comma[0]!r}, which could be two labels or a number"
        raise _build_ambiguity_error(column_name, problem, "multilabel", "regression", "classification")
    is_categorical = is_categorical_column(targets)
    has_few_classes = is_categorical and len(distinct_targets) <= _MAX_NUMERIC_CLASSES
    if all(number.lstrip("+-").removesuffix(".0").isdecimal() for number in numbers):
        if has_label_name or has_few_classes:
            return "classification"
        if key in TASKS["regression"].target_names:
            return "regression"
        # Class indexes have no more digits than the number of classes.
        if is_categorical and max(map(len, distinct_targets)) <= len(str(len(distinct_targets))):
            return "classification"
    elif not (has_label_name and has_few_classes) and key not in ("category", "class"):
        return "regression"
    problem = f"contains numbers such as {targets[0]!r}, which could be quantities or labels"
    raise _build_ambiguity_error(column_name, problem, "regression", "classification")


def _has_one_label_per_row(mapping: ColumnMapping) -> bool:
    """Return whether every target in the table has exactly one label, or none if that means it is not annotated."""
    table = mapping.table
    allowed_counts = (0, 1) if table.schema.may_be_unlabelled else (1,)
    for record in table.iter_records():
        if not record.error and not record.exclusion:
            labels = parse_structured_cell(record.cells[mapping.target[0]])
            label_count = len(labels) if isinstance(labels, list) else int(bool(labels))
            if label_count not in allowed_counts:
                return False
    return True


def _infer_list_task(mapping: ColumnMapping, texts: list[Any], targets: list[Any]) -> TaskName:
    """Infer the task for a target column of lists."""
    cells = [parse_structured_cell(target) for target in targets]
    elements = [element for cell in cells for element in (cell if isinstance(cell, list) else [cell])]
    if any(isinstance(element, list | dict) for element in elements) or is_list_column(texts):
        return "token_classification"
    if len(set(elements)) < 2 or not _has_one_label_per_row(mapping):
        return "multilabel"
    is_label = is_categorical_column(elements) or mean(map(len, elements)) <= _MAX_MEAN_LABEL_LENGTH
    return "classification" if is_label else "generation"


def _infer_string_task(
    mapping: ColumnMapping, tasks: tuple[TaskName, ...], texts: list[Any], targets: list[Any]
) -> TaskName:
    """Infer the task for a target column of strings."""
    target_key = mapping.get_key(mapping.target[0])
    text_key = mapping.get_key(mapping.text[0])
    has_language_names = get_language_name(target_key) and get_language_name(text_key)
    if "translation" in tasks and (target_key in TASKS["translation"].target_names or has_language_names):
        return "translation"
    if "classification" not in tasks:
        return tasks[0]
    if target_key in TASKS["classification"].target_names or "generation" not in tasks:
        return "classification"
    for task in ("generation", "summarization"):
        if target_key in TASKS[task].target_names:
            return task
    if text_key == "instruction":
        return "generation"
    if is_categorical_column(targets):
        return "classification"
    mean_target_length = mean(map(len, targets))
    if mean_target_length <= 20:
        column_name = mapping.table.columns[mapping.target[0]]
        raise _build_ambiguity_error(column_name, "could contain labels or free text", "classification", "generation")
    return "summarization" if mean_target_length < mean(map(len, texts)) / 2 else "generation"


def _infer_task(mapping: ColumnMapping, tasks: tuple[TaskName, ...], label_separator: str | None) -> TaskName:
    """Choose one of `tasks`, the candidates that the request and its base model allow."""
    if len(tasks) == 1:
        return tasks[0]
    if not mapping.target:
        return "generation" if "generation" in tasks else tasks[0]
    if len(mapping.target) > 1 and "multilabel" in tasks:
        return "multilabel"
    table = mapping.table
    target_index = mapping.target[0]
    target_name = table.columns[target_index]
    target_key = mapping.get_key(target_index)
    texts = [value for index in (*mapping.text, *mapping.pair) for value in mapping.sampled_values[index]]
    targets = mapping.sampled_values[target_index]
    if not texts or not targets:
        empty_name = target_name if texts else table.columns[mapping.text[0]]
        raise InvalidInput(f"{table.name} has no values in the column {empty_name!r}.", "columns")
    if table.schema.is_generative and target_name in table.schema.targets and "generation" in tasks:
        return "generation"
    if target_name == table.schema.verdict and "classification" in tasks:
        return "classification"
    for task in tasks:
        if TASKS[task].matches_columns(mapping):
            return task
    if "multilabel" in tasks:  # This implies that all encoder tasks are candidates.
        has_lists = any(isinstance(target, list) for target in targets)
        if is_list_column(targets) or (has_lists and table.schema.name):
            if has_lists or target_key in TASKS["multilabel"].target_names or table.schema.name:
                task = _infer_list_task(mapping, texts, targets)
                return task if task in tasks else "classification"
            if target_key in TASKS["token_classification"].target_names:
                return "token_classification"
        if target_key not in TASKS["generation"].target_names:
            distinct_targets = table.get_distinct_texts(target_index)
            if is_numeric_column(targets):
                string_targets = [target for target in targets if isinstance(target, str)]
                return _infer_numeric_task(target_name, target_key, string_targets, distinct_targets)
            if has_label_lists(distinct_targets, table.profile.row_count, label_separator):
                return "multilabel"
    return _infer_string_task(mapping, tasks, texts, targets)


def get_known_column_names() -> set[str]:
    """Return the normalized column names that identify a header row."""
    return collect_column_names(TASKS.values())


class CandidateTasks:
    """The `TaskDetector` that chooses one of `names`. If `names` is empty, the examples have no targets."""

    def __init__(self, names: Iterable[TaskName]) -> None:
        self._names = tuple(names)
        self.known_column_names = get_known_column_names()

    def infer_task(self, mapping: ColumnMapping, label_separator: str | None) -> TaskDefinition:
        return TASKS[_infer_task(mapping, self._names or ("classification",), label_separator)]

    def infer_columns_and_task(
        self, table: Table, requested: Columns, label_separator: str | None
    ) -> tuple[ColumnMapping, TaskDefinition]:
        """Infer the columns that `requested` omits, and choose one of the candidates.

        A request with no task has all tasks as candidates, or those of its base model's architecture. The result for
        such a superset takes precedence if its task is a candidate, so that specifying the inferred task does not
        change the columns.
        """
        for group in (tuple(TASKS), *map(list_task_names, get_args(Architecture))):
            if self._names and set(self._names) < set(group):
                with suppress(InvalidInput):  # The narrower candidates may resolve an ambiguity in this group.
                    mapping = infer_columns(table, requested, [TASKS[name] for name in group])
                    task = _infer_task(mapping, group, label_separator)
                    if task in self._names:
                        return mapping, TASKS[task]
        mapping = infer_columns(table, requested, [TASKS[name] for name in self._names])
        return mapping, self.infer_task(mapping, label_separator)


def infer_checkpoint_task(config: Json, adapter_config: Json, output_count: int | None) -> TaskName:
    """Infer the task from the adapter's `task_type` or the architecture's class name, and from `problem_type`."""
    base_model_class = (adapter_config.get("auto_mapping") or {}).get("base_model_class")
    type_name = str(adapter_config.get("task_type") or base_model_class or (config.get("architectures") or [""])[0])
    task = next((task for suffix, task in _TASK_BY_SUFFIX.items() if type_name.endswith(suffix)), None)
    if task is None:
        message = f"The source is a {type_name or 'model'} with no head for a task. Fine-tune it, or set task."
        raise InvalidInput(message, "source")
    if task == "classification" and config.get("problem_type") == "multi_label_classification":
        return "multilabel"
    is_regression = output_count == 1 or config.get("problem_type") == "regression"
    return "regression" if task == "classification" and is_regression else task
