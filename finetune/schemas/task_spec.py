"""The preprocessing and postprocessing settings stored with a version."""

import math
import unicodedata
from typing import Literal, NamedTuple

from pydantic import Field

from finetune.schemas import FrozenSchema, LongText, TaskName

# What an encoder's head predicts: outputs for the whole sequence, a class for each token, or a span's start and end.
HeadType = Literal["sequence", "token", "span"]


class HeadSpec(NamedTuple):
    """The linear layer that a task adds to an encoder."""

    type: HeadType
    output_names: list[str]
    problem_type: str | None = None  # the field of transformers' config that selects the loss


class ChatFormat(FrozenSchema):
    """A chat template, and the text that it renders around an assistant message."""

    template: str
    special_tokens: dict[str, str]  # the template's variables, such as eos_token
    reply_prefix: str = ""  # between the generation prompt and the content
    reply_suffix: str = ""  # between the content and end_token
    end_token: int | None


class GenerationSettings(FrozenSchema):
    """The fields of transformers' `GenerationConfig` that decoding implements. The defaults are greedy decoding."""

    max_new_tokens: int | None = Field(None, ge=1)
    max_length: int | None = Field(None, ge=1)  # includes the decoder's prompt
    min_new_tokens: int | None = Field(None, ge=0)
    min_length: int | None = Field(None, ge=0)
    do_sample: bool = False
    temperature: float = Field(1, ge=0, le=100)
    top_k: int = Field(0, ge=0)
    top_p: float = Field(1, ge=0, le=1)
    num_beams: int = Field(1, ge=1, le=16)
    length_penalty: float = Field(1, ge=-10, le=10)
    early_stopping: bool | Literal["never"] = False
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    no_repeat_ngram_size: int = Field(0, ge=0, le=100)
    decoder_start_token_id: int | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | list[int] | None = None
    suppress_tokens: list[int] | None = None
    bad_words_ids: list[list[int]] | None = None


class TaskSpec(FrozenSchema):
    """The settings that map text to tokens and model outputs to predictions, shared by training and serving."""

    task: TaskName
    max_length: int
    labels: list[str] | None = None
    prefix: str = ""
    suffix: str = ""
    end_token: int | None = None
    extra_end_tokens: list[int] = []  # these also stop generation
    max_tokens: int = 64
    generation: GenerationSettings | None = None  # an import's defaults, which a request overrides
    keeps_whitespace: bool = False  # up to 0.3.0, prompts and messages were stripped
    long_text: LongText = "window"
    columns: list[str] = []  # the input columns that are concatenated into the text
    optional_columns: list[str] = []
    pair_column: str | None = None
    passage_is_first: bool = False
    may_have_no_answer: bool = False
    is_chat: bool = False
    chat: ChatFormat | None = None  # used if is_chat
    # Up to 0.3.0: the token ids of the template's turn delimiters, keyed by "previous role>next role".
    chat_joints: dict[str, list[int]] | None = None
    system_prompt: str | None = None  # set if all training conversations shared it
    target_std: float = 1
    value_label: str = "value"  # the label of a regression output in transformers' pipeline
    value_function: Literal["none", "sigmoid"] = "none"  # the activation that the pipeline applies to that output
    thresholds: list[float] | None = None
    has_stock_head: bool = False  # whether an import keeps its transformers head and pooler
    temperature: float = 1  # already folded into the head

    def apply_value_function(self, value: float, function: str | None = None) -> float:
        """Convert a regression output to a pipeline score. `function` overrides `value_function`."""
        return (1 + math.tanh(value / 2)) / 2 if (function or self.value_function) == "sigmoid" else value

    @property
    def normalized_labels(self) -> set[str]:
        """The labels in Unicode's NFC, in which files are read. A stored version may have another form."""
        return {unicodedata.normalize("NFC", label) for label in self.labels or ()}

    @property
    def stop_tokens(self) -> list[int]:
        """The ids of all tokens that end generation."""
        turn_end_token = self.chat.end_token if self.chat and self.is_chat else None
        return sorted(
            {token for token in (self.end_token, turn_end_token, *self.extra_end_tokens) if token is not None}
        )

    @property
    def input_names(self) -> list[str]:
        names = list(self.columns) or ["text"]
        if self.pair_column is not None:
            names.append(self.pair_column)
        return names
