"""The definition of extractive question answering. A target is a character span, or None if there is no answer."""

from collections.abc import Mapping
from statistics import mean
from typing import Any

from finetune.data.columns import (
    PASSAGE_NAMES,
    ColumnMapping,
    parse_column_names,
)
from finetune.data.examples import Example, Input, Span
from finetune.data.row_parser import RowParser
from finetune.data.table import Cell, InvalidRowError
from finetune.data.targets import find_answer_span
from finetune.schemas import Json
from finetune.schemas.jobs import FileFormat
from finetune.schemas.registry import ImportRequest
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks.definitions.base import EncoderDefinition

_MIN_DETECTION_MATCH_RATE = 0.8


def _compute_answer_match_rate(mapping: ColumnMapping, column_index: int) -> float:
    """Return the fraction of sampled rows whose target is a valid answer span of the column at `column_index`."""

    def contains_answer(row: list[Any]) -> bool:
        try:
            find_answer_span(str(row[column_index]), row[mapping.target[0]])
        except InvalidRowError:
            return False
        return True

    return mean([contains_answer(row) for row in mapping.table.profile.rows[:100]] or [0])


class AnswerRowParser(RowParser):
    def _inspect_targets(self, job_mapping: ColumnMapping, file_format: FileFormat, default_format: FileFormat) -> None:
        text_match_rate = _compute_answer_match_rate(job_mapping, job_mapping.text[0])
        pair_match_rate = _compute_answer_match_rate(job_mapping, job_mapping.pair[0])
        self.passage_is_first = text_match_rate > pair_match_rate

    def _parse_cells(self, cells: list[Cell]) -> tuple[Input, Span | None]:
        mapping = self.mapping
        pair = self._require_text(cells[mapping.pair[0]], mapping.pair[0])
        text = self._require_text(cells[mapping.text[0]], mapping.text[0])
        passage = text if self.passage_is_first else pair
        return Input(text, pair), find_answer_span(passage, cells[mapping.target[0]])


class QuestionAnsweringDefinition(EncoderDefinition):
    name = "question_answering"
    class_path = "finetune.tasks.question_answering:QuestionAnsweringTask"
    route = "extract"
    pipeline_tag = "question-answering"
    row_parser_class = AnswerRowParser
    target_names = parse_column_names("answer answers")
    pair_names = tuple(("question", passage_name) for passage_name in (*sorted(PASSAGE_NAMES), "text"))
    predicts_spans = True
    accepts_pair = True
    requires_pair = True
    main_metric = "f1"
    comparison_metric = "exact_match"
    head_type = "span"
    onnx_output_names = ("start_logits", "end_logits")
    has_named_outputs = False
    usage_template = "question_answering.py.jinja"

    def matches_columns(self, mapping: ColumnMapping) -> bool:
        if not mapping.pair or mapping.get_key(mapping.target[0]) not in self.target_names:
            return False
        match_rates = [_compute_answer_match_rate(mapping, index) for index in (mapping.text[0], *mapping.pair)]
        return max(match_rates) > _MIN_DETECTION_MATCH_RATE

    def format_target(self, example: Example, passage_is_first: bool) -> str | None:
        passage = example.input.text if passage_is_first else example.input.pair or ""
        span = example.target
        return passage[span.start : span.end] if span else None

    def get_output_names(self, spec: TaskSpec) -> list[str]:
        return ["start", "end"]

    def build_import_spec(self, spec: TaskSpec, request: ImportRequest, source_config: Json) -> TaskSpec:
        return spec.replace(columns=["question"], pair_column="context")

    def get_fixed_pipeline_values(self, spec: TaskSpec) -> Mapping[str, tuple[Any, ...]]:
        return {"top_k": (1,), "align_to_words": (True,), "handle_impossible_answer": (spec.may_have_no_answer,)}

    def format_pipeline_output(self, spec: TaskSpec, prediction: Json, flags: Json, parameters: Json) -> Any:
        return {
            "answer": prediction["answer"] or "",
            "score": prediction["score"],
            "start": prediction["start"] or 0,
            "end": prediction["end"] or 0,
            **flags,
        }
