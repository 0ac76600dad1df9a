"""The definition of causal language modeling. A target is a completion, or None for plain text."""

from typing import Any

from finetune.data.columns import parse_column_names
from finetune.data.examples import Input, Turn, format_transcript, normalize_newlines, remove_separator_space
from finetune.data.row_parser import RowParser
from finetune.data.table import Cell, FileType
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks.definitions.base import GenerativeDefinition


class GenerationRowParser(RowParser):
    """Preserves whitespace, and the turns of a conversation."""

    @property
    def keeps_turns(self) -> bool:
        return self.is_chat

    @classmethod
    def read_input_cell(cls, cell: Cell, file_type: FileType) -> str:
        text = super().read_input_cell(cell, file_type)
        return remove_separator_space(text) if file_type == "delimited" else text

    def _normalize_input(self, text: str) -> str:
        return normalize_newlines(self.read_input_cell(text, self.table.file_type))

    def _parse_target(self, cell: Cell, column_index: int) -> str:
        return remove_separator_space(normalize_newlines(self._require_single_target(cell, column_index)))

    def _parse_reply(self, history: tuple[Turn, ...], reply: Turn) -> tuple[Input, str]:
        return Input(format_transcript(history), turns=(*history, reply)), reply.content


class GenerationDefinition(GenerativeDefinition):
    name = "generation"
    class_path = "finetune.tasks.generation:GenerationTask"
    architecture = "decoder"
    pipeline_tag = "text-generation"
    row_parser_class = GenerationRowParser
    target_names = parse_column_names("completion response answer reply ref")
    accepts_plain_text = True
    default_max_length = 1024

    def is_valid_target(self, values: list[Any]) -> bool:
        return True

    def describe_length_limit(self, spec: TaskSpec) -> str:
        training_limit = f"It was trained on up to {spec.max_length} tokens."
        if spec.long_text == "truncate":
            return f"{training_limit} A longer prompt is truncated on the left."
        return f"{training_limit} A prompt that exceeds the base model's context length is rejected."
