"""Adapters for Argilla's records. Only submitted responses are learned, and never a model's suggestions."""

import re
from dataclasses import replace
from typing import Any

from finetune.data.export_schemas.conversion import Row, convert_rows, get_first_values, has_columns
from finetune.data.serialized_cells import parse_structured_cell
from finetune.data.table import NOT_ANNOTATED, REJECTED, ExportSchema, Table

_NAME = "Argilla"
_METADATA_PATTERN = re.compile(
    r"id|_server_id|external_id|status|(inserted|updated)_at|fields|metadata|vectors|responses|suggestions"
    r"|.+[.-](responses|suggestion)([.-].+)?"
)
_LEGACY_METADATA = (
    *("prediction", "prediction_agent", "annotation_agent", "multi_label", "explanation", "metadata", "status"),
    *("event_timestamp", "metrics", "vectors"),
)


def _read_responses(row: Row) -> dict[str, list[Row]]:
    """Return the responses to each question, from the nested, the flattened or version 1's layout."""
    responses = dict(row["responses"]) if isinstance(row.get("responses"), dict) else {}
    for name, cell in row.items():
        if name.endswith(".responses"):
            values = parse_structured_cell(cell)
            statuses = parse_structured_cell(row.get(f"{name}.status", "")) or [""] * len(values)
            responses[name.removesuffix(".responses")] = [
                {"value": value, "status": status} for value, status in zip(values, statuses, strict=True)
            ]
        elif f"{name}-suggestion" in row:
            responses[name] = list(cell)
    return responses


def _select_answer(responses: list[Row]) -> Any:
    """Return the most frequent submitted value, or None if there is none. The first value wins a tie."""
    values = [response["value"] for response in responses if response.get("status", "") in ("submitted", "")]
    return max(values, key=values.count, default=None)


def adapt_records(table: Table) -> Table | None:
    is_flat = any(name.endswith((".responses", "-suggestion-metadata")) for name in table.columns)
    if not is_flat and not has_columns(table, "fields", "responses"):
        return None
    question_names: set[str] = set()

    def convert(row: Row) -> tuple[Row, str | None]:
        answers = {name: _select_answer(responses) for name, responses in _read_responses(row).items()}
        question_names.update(answers)
        cells = dict(row.get("fields") or {}) | {name: "" if cell is None else cell for name, cell in answers.items()}
        return cells, NOT_ANNOTATED if all(answer is None for answer in answers.values()) else None

    converted = convert_rows(table, ExportSchema(_NAME), convert)
    metadata = tuple(filter(_METADATA_PATTERN.fullmatch, table.columns))
    schema = ExportSchema(_NAME, targets=tuple(sorted(question_names)), metadata=metadata, may_be_unlabelled=True)
    return replace(converted, schema=schema)


def adapt_legacy_records(table: Table) -> Table | None:
    """Read version 1's records for text classification, token classification and text-to-text."""
    if not has_columns(table, "text", "annotation", "annotation_agent"):
        return None

    def convert(row: Row) -> tuple[Row, str | None]:
        if row.get("status") == "Discarded":
            return {}, REJECTED
        return {}, NOT_ANNOTATED if row["annotation"] == "" else None

    # A record that was logged with `inputs` has no `text`.
    fields = [] if get_first_values(table, "text") else get_first_values(table, "inputs")
    inputs = tuple(f"inputs.{name}" for name in fields[0]) if fields else ("text",)
    schema = ExportSchema(_NAME, inputs=inputs, targets=("annotation",), metadata=_LEGACY_METADATA)
    return convert_rows(table, schema, convert)
