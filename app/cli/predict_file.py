"""`finetune predict --file`, which writes a prediction for each row of a file."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from app.cli.prediction_summary import PredictionSummary, summarize_entry
from app.cli.train import parse_column
from finetune.client import Client
from finetune.data.column_inference import infer_text_columns
from finetune.data.columns import ColumnMapping, find_column, is_conversation, to_column_list
from finetune.data.examples import parse_turns
from finetune.data.readers import open_table
from finetune.data.row_parser import RowParser
from finetune.data.serialized_cells import parse_structured_cell
from finetune.data.table import Cell, InvalidRowError, Record, Table, normalize_header
from finetune.data.writers import write_annotated
from finetune.data.writers.annotations import AnnotatedRow, Annotations
from finetune.errors import FinetuneError, InvalidInput, Unreachable
from finetune.pluralization import format_count
from finetune.response_types import Json
from finetune.schemas.jobs import FileFormat
from finetune.tasks import TASKS
from finetune.tasks.detection import get_known_column_names

_MAX_BATCH_ROWS = 256
_MAX_BATCH_CHARACTERS = 1_000_000


def _open_input(path: Path, model: Json, columns: list[str] | None, format_fields: Any) -> Table:
    names = (*model["inputs"], *(columns or ()))
    expected_headers = get_known_column_names() | {normalize_header(name) for name in names if not name.isdecimal()}
    try:
        requested_format = FileFormat(**format_fields)
    except (ValueError, TypeError) as error:
        raise InvalidInput(f"Invalid format: {' '.join(str(error).split())}") from None
    default_format = FileFormat(**(model.get("format") or {}))
    table = open_table(path, path.name, requested_format, expected_headers, default_format)
    # In a single-column file, the first line is an input unless it is a known header.
    is_header_inferred = table.format.header and requested_format.header is None
    if is_header_inferred and len(table.columns) == 1 and table.keys[0] not in expected_headers:
        headerless_format = requested_format.model_copy(update={"header": False})
        return open_table(path, path.name, headerless_format, expected_headers, default_format)
    return table


def _find_trained_columns(table: Table, model: Json) -> dict[str, int]:
    """Map the model's inputs to the columns that have the names, or the positions, that it was trained on."""
    names = model["inputs"]
    training_columns = model.get("columns") or {}
    columns = to_column_list(training_columns.get("text")) + to_column_list(training_columns.get("text_pair"))
    has_same_layout = (table.format.header is False) == ((model.get("format") or {}).get("header") is False)
    indexes = {}
    for name, trained_column in zip(names, columns if len(columns) == len(names) else names, strict=True):
        if isinstance(trained_column, int):
            is_usable = has_same_layout and trained_column in ColumnMapping(table, [], [], []).find_candidates()
            matches = [trained_column] if is_usable else []
        else:
            matches = table.find_indexes(trained_column)
        matches = matches or table.find_indexes(name)
        if matches:
            indexes[name] = matches[0]
    return indexes


def _find_input_columns(table: Table, model: Json, requested_columns: list[str] | None) -> dict[str, int]:
    """Map each model input to a column index, from `requested_columns`, the training columns or inference."""
    names = model["inputs"]
    if requested_columns:
        if len(requested_columns) != len(names):
            raise InvalidInput(f"{model['id']} has the inputs {names}. Pass --column once for each.")
        return {
            name: find_column(table, parse_column(column), "column")
            for name, column in zip(names, requested_columns, strict=True)
        }
    indexes = _find_trained_columns(table, model)
    missing = [name for name in names if name not in indexes and name not in model["optional_inputs"]]
    if indexes and not missing:
        return indexes
    if len(missing) == 1 and not indexes:
        targets = [name for name in to_column_list((model.get("columns") or {}).get("target")) if isinstance(name, str)]
        mapping = ColumnMapping(table, [], [], [index for name in targets for index in table.find_indexes(name)])
        try:
            infer_text_columns(mapping, has_target=False)
        except InvalidInput:
            mapping.text = []
        if len(mapping.text) == 1 and not mapping.pair:
            return {missing[0]: mapping.text[0]}
    raise InvalidInput(
        f"{model['id']} has the inputs {names}, and {table.name} has the columns {table.columns[:50]}. "
        "Choose with --column."
    )


def _batch_records(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    character_count = 0
    for record in records:
        batch.append(record)
        character_count += sum(len(str(cell)) for cell in record.cells)
        if character_count > _MAX_BATCH_CHARACTERS or len(batch) == _MAX_BATCH_ROWS:
            yield batch
            batch = []
            character_count = 0
    yield batch


def _build_chat_item(cell: Cell) -> Json:
    """Return a conversation up to its last reply, which the model is to predict."""
    turns = list(parse_turns(parse_structured_cell(cell)))
    if turns[-1].role == "assistant":
        turns.pop()
    if not turns:
        raise InvalidRowError("no message is from the user")
    return {"messages": [{"role": turn.role, "content": turn.content} for turn in turns]}


class _Predictor:
    """Runs a model on the rows of a table, in batches, and counts the rows that get no prediction."""

    def __init__(self, client: Client, model: Json, table: Table, indexes: dict[str, int], options: Json) -> None:
        self._client = client
        self._model = model
        self._table = table
        self._indexes = indexes
        self._options = {"top_k": 1} | options if model["route"] == "/v1/classify" else options
        self._is_chat = ColumnMapping(table, list(indexes.values()), [], []).is_chat
        definition = TASKS.get(model.get("task", ""))  # A base model has no task.
        self._parser_class = definition.row_parser_class if definition else RowParser
        self.withheld_count = 0

    def _read_text(self, cell: Cell) -> str:
        if self._table.is_error(cell):
            raise InvalidRowError(f"the input is the spreadsheet error {cell}")
        return self._parser_class.read_input_cell(cell, self._table.file_type)

    def _build_item(self, record: Record) -> Json:
        if record.error:
            raise InvalidRowError(record.error)
        cells = {name: record.cells[index] for name, index in self._indexes.items()}
        if self._is_chat:
            first_cell = next(iter(cells.values()))
            if is_conversation(first_cell):
                return _build_chat_item(first_cell)
        item = {name: self._read_text(cell) for name, cell in cells.items()}
        if not "".join(item.values()).strip():
            raise InvalidRowError("the text is empty")
        return item

    def _call_model(self, items: list[Json]) -> list[Json]:
        """Return an entry for each item. A rejected batch is bisected, so that only invalid items get an error."""
        try:
            return self._client.call(
                self._model["route"].removeprefix("/v1/"), self._model["id"], items, **self._options
            )["data"]
        except FinetuneError as error:
            if isinstance(error, Unreachable) or not (error.param or "").startswith("input"):
                raise
            if len(items) <= 1:
                return [{"error": str(error)}]
            middle = len(items) // 2
            return self._call_model(items[:middle]) + self._call_model(items[middle:])

    def _summarize_row(self, record: Record, entry: Json) -> PredictionSummary:
        if "error" in entry:
            return PredictionSummary("", None, [f"line {record.line}: {entry['error']}"], is_withheld=True)
        return summarize_entry(entry, self._options.get("min_score"))

    def _predict_batch(self, batch: list[Record]) -> list[tuple[Record, PredictionSummary]]:
        items = {}
        entries = {}
        for index, record in enumerate(batch):
            try:
                items[index] = self._build_item(record)
            except InvalidRowError as error:
                entries[index] = {"error": str(error)}
        if items:
            entries.update(zip(items, self._call_model(list(items.values())), strict=True))
        return [(record, self._summarize_row(record, entries[index])) for index, record in enumerate(batch)]

    def _predict_rows(self) -> Iterator[tuple[Record, PredictionSummary]]:
        """Keep two calls in flight, so that the model never waits for the file."""
        with ThreadPoolExecutor(2) as pool:
            futures: deque[Future] = deque()
            for batch in _batch_records(self._table.iter_records()):
                futures.append(pool.submit(self._predict_batch, batch))
                if len(futures) > 1:
                    yield from futures.popleft().result()
            yield from futures.popleft().result()

    def annotate_rows(self) -> Iterator[AnnotatedRow]:
        """Yield each row as it is in the file, without the columns that were derived from it."""
        original_records = self._table.original.iter_records() if self._table.original else None
        for converted_record, (text, score, notes, is_withheld) in self._predict_rows():
            record = next(original_records) if original_records else converted_record
            if is_withheld:
                self.withheld_count += 1
            yield record, [text, None if score is None else round(score, 4), "; ".join(notes)]


def predict_file(
    client: Client,
    model: Json,
    file: Path,
    output: Path | None,
    columns: list[str] | None,
    options: Json,
    as_json: bool,
) -> None:
    table = _open_input(file, model, columns, options.pop("format", {}))
    names = ["prediction", "prediction_score", "prediction_note"]
    while any(map(table.find_indexes, names)):
        names = [f"new_{name}" for name in names]
    predictor = _Predictor(client, model, table, _find_input_columns(table, model, columns), options)
    output_table = table.original or table
    if table.is_packed:  # The writers must not reopen the file as its content's type.
        output_table = replace(output_table, file_type="other")
    write_annotated(Annotations(file, output_table, names, predictor.annotate_rows()), output, as_json)
    if predictor.withheld_count:
        subject = format_count(predictor.withheld_count, "row has", "rows have")
        print(f"{subject} no prediction. See the column {names[-1]} for the reason.", file=sys.stderr)
