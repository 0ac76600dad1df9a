"""A job's files as one stream of examples, each assigned to the training or the validation split."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from pathlib import Path

from finetune.data.columns import ColumnMapping, to_column_list
from finetune.data.examples import Example
from finetune.data.merging import merge_tables, share_optional_columns
from finetune.data.readers import open_table
from finetune.data.split import is_validation_input
from finetune.data.statistics import DatasetStatistics, ExcludedRow
from finetune.data.table import ExcludedRowError, InvalidRowError, Record, Table, normalize_header
from finetune.data.task_protocols import TaskDetector
from finetune.errors import InvalidInput
from finetune.schemas.jobs import Columns, FileFormat, SkippedRow

NamedFile = tuple[Path, str]  # The path on disk, and the user's filename.


def _open_files(
    files: Sequence[NamedFile],
    file_format: FileFormat,
    default_format: FileFormat,
    columns: Columns,
    known_names: set[str],
) -> list[Table]:
    requested_names = [name for _, requested in columns for name in to_column_list(requested) if isinstance(name, str)]
    expected_names = known_names | set(map(normalize_header, requested_names))
    first_table = open_table(*files[0], file_format, expected_names, default_format)
    if next(first_table.iter_records(), None) is None:
        raise InvalidInput(f"{first_table.name} has a header and no rows.", "training_file")
    # Header detection is unreliable for a short file, so the other files default to the first file's result.
    default_format = default_format.model_copy(update={"header": first_table.format.header})
    if first_table.format.header is not False:
        expected_names = expected_names | set(map(normalize_header, first_table.columns))
    return [first_table, *(open_table(*file, file_format, expected_names, default_format) for file in files[1:])]


def _make_cancellable(table: Table, cancelled: threading.Event) -> Table:
    def iter_records() -> Iterator[Record]:
        for record in table.iter_records():
            if cancelled.is_set():
                raise CancelledError
            yield record

    return replace(table, iter_records=iter_records)


class ExampleDataset:
    """The examples in a job's files, which are streamed and never held in memory.

    The constructor reads the files to infer the format, columns and task and to compute `statistics` and `report`.
    Each call of `iter_examples` reads them again.

    Args:
        training_files: One or more files, which are concatenated.
        validation_file: If None, the validation split is drawn from `training_files`.
        file_format: The requested format. Fields that are None are inferred.
        columns: The requested columns. Fields that are None are inferred.
        detector: Infers the columns and the task.
        resolved_columns: The result of an earlier inference from `columns`, which is then not repeated.
        default_format: The format that a version was trained with. It applies where neither `file_format` nor the
            file's content determines a field.
        cancelled: Once this is set, any pass over the rows raises `CancelledError`.
    """

    def __init__(
        self,
        training_files: Sequence[NamedFile],
        validation_file: NamedFile | None,
        file_format: FileFormat,
        columns: Columns,
        detector: TaskDetector,
        resolved_columns: Columns | None = None,
        default_format: FileFormat | None = None,
        cancelled: threading.Event | None = None,
    ) -> None:
        default_format = default_format or FileFormat()
        files = [*training_files, validation_file] if validation_file else training_files
        tables = _open_files(files, file_format, default_format, columns, detector.known_column_names)
        first_table = tables[0]
        if cancelled:
            tables = [_make_cancellable(table, cancelled) for table in tables]
        tables = share_optional_columns(tables)
        merged_table = merge_tables(
            tables[: len(training_files)], tables[len(training_files) :], detector.known_column_names
        )

        if resolved_columns:
            mapping = ColumnMapping.from_columns(merged_table, resolved_columns)
            task = detector.infer_task(mapping, file_format.label_separator)
        else:
            mapping, task = detector.infer_columns_and_task(merged_table, columns, file_format.label_separator)
        self.task = task.name
        if mapping.pair and columns.text_pair is None and task.is_generative:
            mapping.text = mapping.text + mapping.pair
            mapping.pair = []
        self.columns = mapping.columns
        self.input_names = [str(name) for name in to_column_list(self.columns.text)]
        self._parsers = [
            task.row_parser_class(
                ColumnMapping.from_columns(table, self.columns), mapping, task, file_format, default_format
            )
            for table in tables
        ]
        self._validation_parser = self._parsers[-1] if validation_file else None
        self.is_chat = self._parsers[0].keeps_turns
        self.passage_is_first = self._parsers[0].passage_is_first

        self.statistics = DatasetStatistics(task, self.passage_is_first)
        for row in self._iter_rows():
            self.statistics.add(row)
        report = self.statistics.build_report(has_validation_file=bool(validation_file))
        if (
            columns.text is None
            and not (self.is_chat and merged_table.schema.inputs)
            and (unused_indexes := mapping.find_free_text())
        ):
            unused_names = [merged_table.columns[index] for index in unused_indexes[:10]]
            report = report.add_warnings(
                [f"The columns {unused_names} are not used. To use them as input, list them in columns.text."]
            )
        report = report.add_warnings(warning for parser in self._parsers for warning in parser.warnings)
        self.report = report.replace(
            format=self._parsers[0].format, columns=first_table.columns[:1000], schema_name=first_table.schema.name
        )
        optional_names = {name for parser in self._parsers for name in parser.optional_names}
        optional_names.update(merged_table.columns[index] for index in mapping.optional_input_indexes)
        self.optional_names = sorted(optional_names)

    def require_applied_format(self, requested: FileFormat) -> None:
        """Reject a field of `requested` that none of the files uses, such as `sheet` for a CSV file."""
        for name in requested.model_dump(exclude_none=True):
            if all(getattr(parser.format, name) is None for parser in self._parsers):
                problem = f"format.{name} does not apply to {self._parsers[0].table.name} with the task {self.task}."
                raise InvalidInput(f"{problem} Omit it.", f"format.{name}")

    def iter_examples(self) -> Iterator[Example]:
        return (row for row in self._iter_rows() if isinstance(row, Example))

    def _iter_rows(self) -> Iterator[Example | SkippedRow]:
        training_only_hashes = self.statistics.training_only_hashes
        for parser in self._parsers:
            filename = parser.table.name
            for line, cells, record_error, _, exclusion in parser.table.iter_records():
                try:
                    if record_error:
                        raise InvalidRowError(record_error)
                    if exclusion:
                        parser.check_exclusion(exclusion)
                    model_input, target = parser.parse(cells)
                except ExcludedRowError as error:
                    yield ExcludedRow(file=filename, line=line, reason=str(error))
                    continue
                except InvalidRowError as error:
                    yield SkippedRow(file=filename, line=line, reason=str(error))
                    continue
                if self._validation_parser:
                    is_validation = parser is self._validation_parser
                else:
                    is_validation = is_validation_input(model_input, training_only_hashes)
                yield Example(model_input, target, is_validation, filename, line)
