"""Adapters for the schemas whose rows need little or no conversion."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from finetune.data.export_schemas.conversion import Row, convert_rows, get_first_values, has_columns
from finetune.data.language import get_language_name
from finetune.data.serialized_cells import BOOLEAN_VALUES, parse_structured_cell
from finetune.data.table import NOT_ANNOTATED, REJECTED, ExportSchema, Record, Table, normalize_header

_PRODIGY_EXCLUSIONS = {"accept": None, "reject": REJECTED, "ignore": NOT_ANNOTATED}
_JOINED_LABELS_PATTERN = re.compile(r"[^#]{0,59}[^#\s](#[^#\s][^#]{0,59})+")  # As in doccano's CSV.
_JIRA_TARGETS = (
    *("Issue Type", "Work Type", "Priority", "Status", "Resolution", "Labels", "Components", "Component/s"),
    *("fields.issuetype.name", "fields.priority.name", "fields.status.name", "fields.labels"),
)
_LABEL_COLUMN_PATTERN = re.compile(
    r"(\w+ )?(label|target)s?( \w+)?|cats|categories|classes|emotions|tags|topics|intents|(one|multi) ?hot|y"
)


def _has_one_label(table: Table) -> bool:
    """Return whether all rows have the same `label`, and no span has one."""
    spans = get_first_values(table, "spans")
    if any(isinstance(span, dict) and "label" in span for cell in spans for span in parse_structured_cell(cell)):
        return False
    return len(table.get_distinct_texts(table.columns.index("label"))) == 1


def adapt_prodigy(table: Table) -> Table | None:
    """Read the accepted answers: the selected options, the spans, or the label that a binary question showed."""
    targets: tuple[str, ...] = tuple(name for name in ("accept", "spans", "label") if name in table.columns)
    answers = get_first_values(table, "answer") if targets or "_input_hash" in table.columns else []
    if not answers or not all(str(answer) in _PRODIGY_EXCLUSIONS for answer in answers):
        return None
    if "label" in targets and "accept" not in targets and _has_one_label(table):
        targets = ("answer",)  # Every row has the same binary question.
    metadata = (*(name for name in table.columns if name.startswith("_")), "tokens", "options", "config", "meta")
    schema = ExportSchema("Prodigy", targets=targets, metadata=metadata, verdict="answer", may_be_unlabelled=True)
    return convert_rows(table, schema, lambda row: ({}, _PRODIGY_EXCLUSIONS.get(row["answer"], NOT_ANNOTATED)))


def _is_class_annotation(value: Any) -> bool:
    return isinstance(value, dict) and "label" in value and "start_offset" not in value


def _convert_class_annotations(row: Row) -> tuple[Row, str | None]:
    """Return the label ids in the `annotations` of doccano 1.2 and earlier, which has one for each user and label."""
    return {"annotations": sorted({annotation["label"] for annotation in row["annotations"]})}, None


def adapt_doccano(table: Table) -> Table | None:
    targets = tuple(name for name in ("label", "labels", "cats", "entities", "annotations") if name in table.columns)
    has_marker = (
        not {"Comments", "annotation_approver"}.isdisjoint(table.columns)
        or has_columns(table, "entities", "relations")
        or table.columns[:3] == ["id", "data", "label"]
    )
    if not (has_marker and targets and "id" in table.columns and {"text", "data"} & set(table.columns)):
        return None
    metadata = ("Comments", "relations", "annotation_approver", "meta", "user")
    schema = ExportSchema("doccano", targets=targets, metadata=metadata, may_be_unlabelled=True, has_utf16_offsets=True)
    if any(
        isinstance(value, list) and _is_class_annotation(value[0]) for value in get_first_values(table, "annotations")
    ):
        return convert_rows(table, schema, _convert_class_annotations)
    if table.file_type != "delimited" or not has_columns(table, "label", "Comments"):
        return replace(table, schema=schema)

    def convert(row: Row) -> tuple[Row, str | None]:
        is_joined = _JOINED_LABELS_PATTERN.fullmatch(row["label"])
        return {"label": row["label"].split("#")} if is_joined else {}, None

    return convert_rows(table, schema, convert)


def adapt_spacy(table: Table) -> Table | None:
    """Read `Doc.to_json()`, or training examples with a score for each category in `cats`."""
    has_categories = any(isinstance(value, dict) for value in get_first_values(table, "cats"))
    has_span_groups = any(isinstance(value, dict) and "sc" in value for value in get_first_values(table, "spans"))
    wrapper_name = next((name for name in ("annotations", "annotation") if _has_spacy_objects(table, name)), "")
    if "text" not in table.columns or not (
        has_categories or has_span_groups or wrapper_name or "ents" in table.columns
    ):
        return None

    def convert(row: Row) -> tuple[Row, str | None]:
        annotations: Any = parse_structured_cell(row[wrapper_name]) if wrapper_name else {"cats": row["cats"]}
        cells = dict(annotations)
        if cells.get("cats"):
            cells["cats"] = [label for label, score in cells["cats"].items() if _parse_score(score) >= 0.5]
        elif "cats" in cells:
            cells["cats"] = ""
        return cells, None

    targets = ("cats", "ents", "entities", "spans.sc")
    schema = ExportSchema("spaCy", targets=targets, metadata=("tokens", "sents", "spans", "annotations", "annotation"))
    return convert_rows(table, schema, convert) if has_categories or wrapper_name else replace(table, schema=schema)


def _has_spacy_objects(table: Table, name: str) -> bool:
    """Return whether a column has the second element of spaCy's pairs, as a data frame of those has."""
    values = map(parse_structured_cell, get_first_values(table, name)[:10])
    return any(isinstance(value, dict) and value and value.keys() <= {"entities", "cats"} for value in values)


def _parse_score(score: str) -> float:
    return float(BOOLEAN_VALUES.get(score, score))


def adapt_jira(table: Table) -> Table | None:
    """Read a CSV export or a search response. A field with several values has one CSV column for each value."""
    if has_columns(table, "key", "fields", "self"):
        schema = ExportSchema("Jira", ("fields.summary", "fields.description"), _JIRA_TARGETS, may_be_unlabelled=True)
        return replace(table, schema=schema)
    if not {"issue key", "work item key"} & set(table.keys) or not {"summary", "description"} & set(table.keys):
        return None
    columns = []
    counts: Counter[str] = Counter()
    for name in table.columns:
        counts[name] += 1
        columns.append(name if counts[name] == 1 else f"{name} ({counts[name]})")
    repeated_indexes = [table.find_indexes(name) for name, count in counts.items() if count > 1]

    def iter_records() -> Iterator[Record]:
        for record in table.iter_records():
            cells = list(record.cells)
            for indexes in () if record.error else repeated_indexes:
                cells[indexes[0]] = [cells[index] for index in indexes if cells[index]]
            yield record._replace(cells=cells)

    metadata = ("Issue key", "Work item key", *(name for name in columns if name not in counts))
    # A label column that the user added to the export is a candidate too.
    targets = (*_JIRA_TARGETS, "label", "category", "class")
    schema = ExportSchema("Jira", ("Summary", "Description"), targets, metadata)
    return replace(table, columns=columns, iter_records=iter_records, schema=schema, original=table)


def adapt_google_forms(table: Table) -> Table | None:
    """Recognize a response sheet, whose columns are a timestamp and the questions."""
    if table.columns[:1] != ["Timestamp"] or not any(
        name.endswith("?") or name.count(" ") > 2 for name in table.columns
    ):
        return None
    metadata = ("Timestamp", "Email Address", "Username")
    return replace(table, schema=ExportSchema("Google Forms", metadata=metadata, may_be_unlabelled=True))


def adapt_translations(table: Table) -> Table | None:
    """Recognize the `Translation` feature of `datasets`, which is an object with a text for each language."""
    names = [name for name in table.columns if name != "id"]
    values = get_first_values(table, names[0]) if len(names) == 1 else []
    first = parse_structured_cell(values[0]) if values else ""
    if not (isinstance(first, dict) and any(map(get_language_name, first.keys() - {"id"}))):
        return None
    schema = ExportSchema("datasets translation", metadata=tuple(table.columns))
    if isinstance(values[0], dict):
        return replace(table, schema=schema)
    return convert_rows(table, schema, lambda row: ({names[0]: parse_structured_cell(row[names[0]])}, None))


def _get_flags(cell: Any) -> dict[str, bool] | None:
    """Return a vector's booleans by index, or an object's by key. Return None for any other cell."""
    value = parse_structured_cell(cell)
    if isinstance(value, str):
        return None
    items = list(value.items() if isinstance(value, dict) else enumerate(value))
    if len(items) < 2 or not all(str(flag) in BOOLEAN_VALUES for _, flag in items):
        return None
    return {str(key): BOOLEAN_VALUES[flag] for key, flag in items}


def _is_multi_hot(values: list[Any]) -> bool:
    """Return whether `values` are boolean vectors of one length. Lists of class indexes vary in length."""
    if not values or _get_flags(values[0]) is None:
        return False
    return len({len(_get_flags(value) or ()) for value in values}) == 1


def adapt_multi_hot(table: Table) -> Table | None:
    """Convert vectors such as [0, 1, 1] to the indexes of their ones, and objects of booleans to their true keys."""
    label_names = [name for name in table.columns if _LABEL_COLUMN_PATTERN.fullmatch(normalize_header(name))]
    names = [name for name in label_names if _is_multi_hot(get_first_values(table, name))]
    if not names or {"tokens", "words"} & set(table.keys):
        return None

    def list_labels(cell: Any) -> Any:
        flags = _get_flags(cell)
        if flags is None and cell != "":
            raise ValueError("The cell is not a boolean vector.")
        return "" if flags is None else [label for label, is_set in flags.items() if is_set]

    schema = ExportSchema("multi-hot labels", targets=tuple(names))
    return convert_rows(table, schema, lambda row: ({name: list_labels(row[name]) for name in names}, None))
