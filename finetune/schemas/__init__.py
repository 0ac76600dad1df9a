"""Pydantic schemas for requests, responses and stored model metadata. This package does not import torch."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from finetune import response_types

TaskName = Literal[
    "classification",
    "multilabel",
    "regression",
    "token_classification",
    "question_answering",
    "generation",
    "summarization",
    "translation",
]
Architecture = Literal["encoder", "decoder", "encoder_decoder"]
LongText = Literal["window", "truncate"]
Json = response_types.Json
Tuning = Literal["lora", "full"]
Precision = Literal["fp32", "bf16", "fp16", "int8"]
Metrics = dict[str, float]
Interval = tuple[float, float]
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"
MAX_INT32 = 2**31 - 1


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class FrozenSchema(Schema):
    model_config = ConfigDict(frozen=True)

    def replace(self, **fields: Any) -> Self:
        """Return a validated copy in which `fields` have new values."""
        return type(self)(**dict(self) | fields)
