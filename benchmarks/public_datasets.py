"""Readers for the public datasets. Two of them derive question answering and chat data from other datasets."""

import csv
import json
import re
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

# (source, target). The source is a text, a tuple of two texts, or a list of chat messages.
Pair = tuple[Any, Any]
Reader = Callable[[Path], list[Pair]]

_SLOT_QUESTIONS = {
    "name": "What is the place called?",
    "food": "What kind of food does it serve?",
    "near": "What is it close to?",
    "area": "In which part of town is it?",
}
_SPEAKER_ROLES = {"Doctor": "user", "Patient": "assistant"}


def _read_records(path: Path) -> list[dict]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def create_column_reader(text_column: str, target_column: str, convert_target: Callable[[Any], Any] = str) -> Reader:
    """Return a reader of two columns of a CSV or JSONL file, which skips rows with a blank text."""

    def read_pairs(path: Path) -> list[Pair]:
        rows = _read_records(path)
        return [(row[text_column], convert_target(row[target_column])) for row in rows if row[text_column].strip()]

    return read_pairs


def read_summaries(path: Path) -> list[Pair]:
    """Read one pair for each reference summary of each text."""
    rows = _read_records(path)
    return [(row["text"], summary) for row in rows for summary in row.get("references") or [row["summary"]]]


def read_similarity_pairs(path: Path) -> list[Pair]:
    """Read a headerless CSV file of two sentences and a similarity score."""
    with path.open(encoding="utf-8", newline="") as file:
        return [((text, text_pair), float(score)) for text, text_pair, score in csv.reader(file)]


def read_conll(path: Path) -> list[Pair]:
    """Read BIO-tagged sentences as texts with [start, end, label] character spans."""
    pairs = []
    for sentence in re.split(r"\n\s*\n", path.read_text(encoding="utf-8").strip()):
        text = ""
        spans: list[list] = []
        for line in sentence.split("\n"):
            token, tag = line.split("\t")
            if tag.startswith("B-"):
                spans.append([len(text), 0, tag[2:]])
            if tag != "O":
                spans[-1][1] = len(text) + len(token)
            text += f"{token} "
        pairs.append((text[:-1], spans))
    return pairs


def read_restaurant_questions(path: Path) -> list[Pair]:
    """Derive one question per E2E description, rotating over the slots whose value appears verbatim in the text."""
    pairs = []
    for row_index, row in enumerate(_read_records(path)):
        slots = re.findall(r"(\w+)\[(.*?)\]", row["mr"])
        answerable_slots = [(slot, value) for slot, value in slots if slot in _SLOT_QUESTIONS and value in row["ref"]]
        if answerable_slots:
            slot, value = answerable_slots[row_index % len(answerable_slots)]
            pairs.append(((_SLOT_QUESTIONS[slot], row["ref"]), value))
    return pairs


def read_consultations(path: Path) -> list[Pair]:
    """Read up to the first six turns of each MTS-Dialog conversation, with the patient as the assistant."""
    pairs = []
    for row in _read_records(path):
        turns = re.findall(r"^\s*(Doctor|Patient): (.*\S)", row["dialogue"], re.M)[:6]
        turns = turns[: len(turns) // 2 * 2]
        speakers = [speaker for speaker, _ in turns]
        is_alternating = all(previous != current for previous, current in pairwise(speakers))
        if turns and speakers[0] == "Doctor" and is_alternating:
            messages = [{"role": _SPEAKER_ROLES[speaker], "content": text} for speaker, text in turns[:-1]]
            pairs.append((messages, turns[-1][1]))
    return pairs
