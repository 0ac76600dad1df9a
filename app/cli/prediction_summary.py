"""Conversion of an inference result to the text, score and notes that `finetune predict` displays."""

from typing import NamedTuple

from finetune.response_types import Json, format_prediction


class PredictionSummary(NamedTuple):
    text: str
    score: float | None
    notes: list[str]
    is_withheld: bool = False


def summarize_entry(entry: Json, min_score: float | None) -> PredictionSummary:
    """Summarize `entry`. A prediction that is withheld has an empty text, and a note that says why."""
    is_null = any(entry.get(key, "") is None for key in ("label", "labels", "value", "entities", "answer", "text"))
    notes = []
    if entry.get("unreadable"):
        notes.append("the base model cannot read most of the input")
    elif entry.get("label", "") is None or (min_score and (is_null or entry.get("labels") == [])):
        notes.append("no prediction reaches min_score")
    text = "" if is_null else format_prediction(entry)
    is_withheld = bool(notes) and not text
    if entry["truncated"]:
        notes.append("truncated")
    return PredictionSummary(text, entry.get("score"), notes, is_withheld)
