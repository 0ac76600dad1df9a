"""The return types of `Client`. They are `TypedDict`s, so importing them does not load pydantic."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

Json = dict[str, Any]


class ClassificationResult(TypedDict, total=False):
    """A `label` and `score` for classification, `labels` for multilabel, or a `value` for regression."""

    label: str | None
    score: float
    labels: list[str]
    scores: dict[str, float]
    value: float
    truncated: bool
    unreadable: NotRequired[bool]


class Entity(TypedDict):
    label: str
    text: str
    start: int
    end: int
    score: float


class ExtractionResult(TypedDict, total=False):
    """The `entities` for token classification, or an `answer` with its character offsets and score."""

    entities: list[Entity]
    answer: str | None
    start: int | None
    end: int | None
    score: float
    truncated: bool
    unreadable: NotRequired[bool]


class GenerationResult(TypedDict):
    text: str
    finish_reason: Literal["stop", "length"]
    truncated: bool
    unreadable: NotRequired[bool]


class InferenceResponse[Result](TypedDict):
    model: str
    precision: str
    data: list[Result]
    usage: dict[str, int]


class Event(TypedDict):
    id: str
    created_at: int
    level: Literal["info", "warn", "error"]
    message: str
    data: Json | None


class Job(TypedDict):
    """The main fields of a job. See docs/api.md for the full list."""

    id: str
    status: Literal["queued", "running", "paused", "succeeded", "failed", "cancelled"]
    created_at: int
    finished_at: int | None
    task: str
    model: str
    suffix: str
    columns: Json
    hyperparameters: Json
    progress: Json
    report: Json
    error: Json | None
    fine_tuned_model: str
    metrics: dict[str, float]
    intervals: dict[str, list[float]]
    evaluation_rows: int
    metric_rows: dict[str, int]
    unmeasured_labels: list[str]
    baseline: dict[str, float]
    trials: list[Json] | None
    quality_metric: str


def format_prediction(result: Mapping[str, Any]) -> str:
    """Format one result of any task as a string."""
    if "entities" in result:
        entities = [{key: entity[key] for key in ("label", "text", "start", "end")} for entity in result["entities"]]
        return json.dumps(entities, ensure_ascii=False)
    if "labels" in result:
        return "; ".join(result["labels"])
    if "value" in result:
        return f"{result['value']:.7g}"
    return next(result[key] for key in ("label", "answer", "text") if key in result) or ""
