"""Request and response schemas of the inference endpoints."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from finetune.schemas import LongText, Precision, Schema

MAX_REQUEST_ITEMS = 10_000
MAX_REQUEST_TOKENS = 6_000_000
MAX_INPUT_BYTES = 1_000_000  # in UTF-8, which bounds the token count under any tokenizer
MAX_REQUEST_BYTES = 10_000_000
InputText = Annotated[str, Field(max_length=1_000_000)]
StopSequence = Annotated[str, Field(min_length=1, max_length=200)]
FinishReason = Literal["stop", "length"]


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant"]
    content: InputText


Messages = Annotated[list[Message], Field(min_length=1, max_length=1000)]
# The keys are "text" and "text_pair", the model's column names, or "messages".
InputFields = Annotated[
    dict[Annotated[str, Field(max_length=512)], InputText | bool | int | float | Messages | None], Field(max_length=200)
]
InputItem = InputText | InputFields


def count_text_bytes(value: object) -> int:
    """Return the total UTF-8 size of the strings in `value`, including nested ones."""
    if isinstance(value, str):
        return len(value.encode(errors="replace"))
    if isinstance(value, Message):
        return count_text_bytes(value.content)
    if isinstance(value, dict | list):
        return sum(map(count_text_bytes, value.values() if isinstance(value, dict) else value))
    return 0


class InferenceRequest(Schema):
    model: str = Field(min_length=1, max_length=512)
    input: InputItem | Annotated[list[InputItem], Field(min_length=1, max_length=MAX_REQUEST_ITEMS)]
    long_text: LongText | None = Field(None, description="Defaults to the setting that the model was trained with.")

    @field_validator("input")
    @classmethod
    def _validate_input_size(cls, value: InputItem | list[InputItem]) -> InputItem | list[InputItem]:
        sizes = list(map(count_text_bytes, value if isinstance(value, list) else [value]))
        if sum(sizes) > MAX_REQUEST_BYTES:
            raise ValueError(f"the inputs have over {MAX_REQUEST_BYTES:,} bytes of text in all. Send them in parts")
        if max(sizes) > MAX_INPUT_BYTES:
            raise ValueError(f"input {sizes.index(max(sizes))} has over {MAX_INPUT_BYTES:,} bytes of text")
        return value

    @property
    def items(self) -> list[InputItem]:
        return self.input if isinstance(self.input, list) else [self.input]


class PredictRequest(InferenceRequest):
    top_k: int | None = Field(None, ge=1, description="The number of `scores` to return. Defaults to all.")
    min_score: float = Field(
        0, ge=0, le=1, description="Labels, entities and answers that score below this are withheld."
    )


class SamplingParams(Schema):
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    temperature: float = Field(0, ge=0, le=100)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int | None = Field(None, ge=1)
    seed: int | None = Field(None, ge=0, lt=2**63)
    stop: StopSequence | Annotated[list[StopSequence], Field(max_length=16)] | None = None
    num_beams: int = Field(1, ge=1, le=16)
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    no_repeat_ngram_size: int = Field(0, ge=0, le=100)

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.num_beams > 1 and self.temperature > 0:
            raise ValueError("beam search does not sample: set temperature to 0 or num_beams to 1")
        if self.max_tokens and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}")
        return self


class GenerateRequest(InferenceRequest, SamplingParams):
    stream: bool = False


class _Result(Schema):
    truncated: bool
    unreadable: bool = Field(
        False, description="Present if over a third of the input's characters are outside the vocabulary."
    )


class ClassificationResult(_Result):
    label: str | None
    score: float
    scores: dict[str, float]


class MultilabelResult(_Result):
    labels: list[str]
    scores: dict[str, float]


class RegressionResult(_Result):
    value: float


class Entity(Schema):
    label: str
    text: str
    start: int
    end: int
    score: float


class TokenClassificationResult(_Result):
    entities: list[Entity]


class QuestionAnsweringResult(_Result):
    answer: str | None
    start: int | None
    end: int | None
    score: float


class GenerationResult(_Result):
    text: str
    finish_reason: FinishReason


class Usage(Schema):
    prompt_tokens: int
    completion_tokens: int


class InferenceResponse[Result](Schema):
    model: str
    precision: Precision
    data: list[Result]
    usage: Usage
