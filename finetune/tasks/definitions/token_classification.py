"""The definition of entity recognition. A target is a list of labelled character spans."""

from collections.abc import Mapping
from typing import Any

from finetune.data import entities
from finetune.data.columns import ColumnMapping, parse_column_names
from finetune.data.examples import Example, Input, Span
from finetune.data.row_parser import RowParser
from finetune.data.serialized_cells import parse_structured_cell
from finetune.data.table import Cell, FileType, InvalidRowError
from finetune.errors import InvalidInput
from finetune.schemas import Json
from finetune.schemas.jobs import FileFormat
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks.definitions.base import EncoderDefinition


def _parse_entity_labels(tags: list[str]) -> list[str]:
    """Return the entity types of a BIO tag set, or raise `InvalidInput` for any other scheme."""
    labels = [tag[2:] for tag in tags if tag.startswith("B-")]
    invalid_tags = [tag for tag in tags if tag != "O" and not (tag[:2] in ("B-", "I-") and tag[2:] in labels)]
    if "O" not in tags or invalid_tags:
        reported_tags = invalid_tags if "O" in tags else tags
        message = f"The model's tags must be O, B-… and I-…, but it has {reported_tags[:5]}. Set labels."
        raise InvalidInput(message, "labels")
    return labels


class EntityRowParser(RowParser):
    @classmethod
    def read_input_cell(cls, cell: Cell, file_type: FileType) -> str:
        tokens = parse_structured_cell(cell)
        if isinstance(tokens, list) and all(isinstance(token, str) for token in tokens):
            return entities.join_tokens(tokens)
        return super().read_input_cell(tokens if isinstance(tokens, list) else cell, file_type)

    def _inspect_targets(self, job_mapping: ColumnMapping, file_format: FileFormat, default_format: FileFormat) -> None:
        """Choose the unit of this file's offsets, and check that they are at word boundaries."""
        text_index = self.mapping.text[0]
        target_index = self.mapping.target[0]
        rows = [(str(row[text_index]), row[target_index]) for row in self.table.profile.rows]
        counts = {is_utf16: entities.count_offset_errors(rows, is_utf16) for is_utf16 in (False, True)}
        default = self.table.schema.has_utf16_offsets
        self._is_utf16 = min((default, not default), key=lambda is_utf16: counts[is_utf16].misaligned)
        entity_count, cut_count, _ = counts[self._is_utf16]
        problem = f"In {self.table.name}, {cut_count} of {entity_count} sampled entities start or end inside a word"
        advice = "Offsets must count characters from 0, and the end must be exclusive."
        if cut_count > max(entity_count / 2, 5):
            raise InvalidInput(f"{problem}. {advice}", "training_file")
        if cut_count > entity_count / 50:
            self.warnings.append(f"{problem}. {advice}")

    def _parse_cells(self, cells: list[Cell]) -> tuple[Input, Any]:
        """Parse either tokens with one tag each, or a text with character spans."""
        text_index = self.mapping.text[0]
        annotations = parse_structured_cell(cells[self.mapping.target[0]])
        if isinstance(annotations, str) and annotations.strip():
            annotations = annotations.split()
        if annotations and isinstance(annotations, list) and isinstance(annotations[0], str):
            tokens = parse_structured_cell(cells[text_index])
            if isinstance(tokens, str):
                tokens = tokens.split()
            if not isinstance(tokens, list) or not all(isinstance(token, str) for token in tokens):
                raise InvalidRowError("the tokens are not a list of strings")
            return Input(self._require_text(entities.join_tokens(tokens), text_index)), entities.parse_tags(
                tokens, annotations
            )
        text = self._require_text(cells[text_index], text_index)
        return Input(text), entities.parse_entities(text, annotations, self._is_utf16)


class TokenClassificationDefinition(EncoderDefinition):
    name = "token_classification"
    class_path = "finetune.tasks.token_classification:TokenClassificationTask"
    route = "extract"
    pipeline_tag = "token-classification"
    row_parser_class = EntityRowParser
    target_names = parse_column_names("ner_tags tags entities spans labels label ner")
    predicts_spans = True
    min_label_count = 1
    main_metric = "f1"
    comparison_metric = "f1"
    head_type = "token"
    accepts_ignore_labels = True
    usage_template = "token_classification.py.jinja"
    label_unit = "Entities"

    def get_target_labels(self, target: list[Span]) -> list[str]:
        return [span.label for span in target]

    def format_target(self, example: Example, passage_is_first: bool) -> list[Json]:
        text = example.input.text
        return [span._asdict() | {"text": text[span.start : span.end]} for span in example.target[:100]]

    def get_output_names(self, spec: TaskSpec) -> list[str]:
        return ["O", *(f"{bio_prefix}-{label}" for label in spec.labels or () for bio_prefix in "BI")]

    def apply_output_names(self, spec: TaskSpec, names: list[str]) -> TaskSpec:
        return spec.replace(labels=_parse_entity_labels(names))

    def get_fixed_pipeline_values(self, spec: TaskSpec) -> Mapping[str, tuple[Any, ...]]:
        # `simple` is the hosted API's default. It equals `first` wherever a word's tokens agree.
        return {"aggregation_strategy": ("first", "simple")}

    def format_pipeline_output(self, spec: TaskSpec, prediction: Json, flags: Json, parameters: Json) -> Any:
        return [
            {
                "entity_group": entity["label"],
                "word": entity["text"],
                "score": entity["score"],
                "start": entity["start"],
                "end": entity["end"],
            }
            for entity in prediction["entities"]
            if entity["label"] not in parameters.get("ignore_labels", ())
        ]
