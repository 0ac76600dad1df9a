"""Tests for other versions and layouts of the exports, and for the extra rows and columns of spreadsheets."""

import json

import pytest

from tests.support.data_files import build_csv, build_json_lines, get_text_target_pairs

LABELS = ("refund", "post", "login")
ROWS = [(f"ticket {index} is about my order", LABELS[index % 3]) for index in range(12)]
SENTENCES = [f"Ada Byron left on day {index}" for index in range(12)]
ENTITIES = [(0, 9, "PER")]


def build_annotation(label):
    return {"result": [{"from_name": "team", "value": {"choices": [label]}}]}


def build_paragraph(text, label):
    categories = [{"label": name, "value": float(name == label)} for name in LABELS]
    return {"raw": text, "sentences": [{"tokens": [{"orth": "a", "ner": "O"}]}], "cats": categories}


def build_sheet(header, build_cell):
    return build_csv([header, *((build_cell(index), *row) for index, row in enumerate(ROWS, 1))])


CLASSIFICATION_CASES = {
    "Label Studio majority": json.dumps(
        [
            {"data": {"text": text}, "annotations": list(map(build_annotation, (label, label, "wrong")))}
            for text, label in ROWS
        ]
    ),
    "doccano data": build_json_lines(
        [{"id": 1, "data": text, "label": [label]} for text, label in ROWS] + [{"id": 2, "data": "a", "label": []}]
    ),
    "doccano annotations": build_json_lines(
        [
            {"id": 1, "text": text, "annotations": [{"label": label, "user": 1}] * 2, "annotation_approver": None}
            for text, label in ROWS
        ]
    ),
    "Argilla inputs": build_json_lines(
        [{"text": None, "inputs": {"body": text}, "annotation": label, "annotation_agent": "a"} for text, label in ROWS]
    ),
    "spaCy 2 categories": json.dumps([{"id": 0, "paragraphs": [build_paragraph(*row) for row in ROWS]}]),
    "pandas split": json.dumps({"columns": ["text", "label"], "index": list(range(12)), "data": ROWS}),
    "column of empty lists": build_json_lines(
        [{"row": {"text": text, "label": label}, "truncated_cells": []} for text, label in ROWS]
    ),
    "date column": build_sheet(("day", "description", "team"), lambda index: f"1/{index}/2024"),
    "email column": build_sheet(("sender", "description", "team"), lambda index: f"user{index}@example.org"),
    "source column": build_sheet(("source", "text", "label"), lambda index: ("web", "mail")[index % 2]),
}


@pytest.mark.parametrize("content", CLASSIFICATION_CASES.values(), ids=CLASSIFICATION_CASES)
def test_dataset_reads_classification_variant(read_dataset, content):
    dataset = read_dataset(content)
    assert (dataset.task, get_text_target_pairs(dataset)) == ("classification", ROWS)


ENTITY_CASES = {
    "NER Annotator": json.dumps(
        {"classes": ["PER"], "annotations": [[text, {"entities": ENTITIES}] for text in SENTENCES]}
    ),
    "pairs with a list": json.dumps([[text, ENTITIES] for text in SENTENCES]),
    "data frame": build_csv([("text", "annotations"), *((text, str({"entities": ENTITIES})) for text in SENTENCES)]),
    "span groups": build_json_lines(
        [{"text": text, "tokens": [], "spans": {"sc": [{"start": 0, "end": 9, "label": "PER"}]}} for text in SENTENCES]
    ),
}


@pytest.mark.parametrize("content", ENTITY_CASES.values(), ids=ENTITY_CASES)
def test_dataset_reads_entity_variant(read_dataset, content):
    assert get_text_target_pairs(read_dataset(content, "data")) == [(text, ENTITIES) for text in SENTENCES]


@pytest.mark.parametrize(
    "format_labels",
    [
        lambda labels: str(tuple(labels)),
        lambda labels: str(set(labels)),
        lambda labels: "{" + ",".join(labels) + "}",
        lambda labels: json.dumps({"choices": labels}) if len(labels) > 1 else labels[0],
    ],
    ids=["tuple", "set", "PostgreSQL array", "Label Studio choices"],
)
def test_dataset_reads_serialized_labels(read_dataset, format_labels):
    rows = [(text, sorted({label, "post"})) for text, label in ROWS] + [("a", ["login", "refund"])]
    dataset = read_dataset(build_csv([("text", "labels"), *((text, format_labels(labels)) for text, labels in rows)]))
    assert [(text, list(labels)) for text, labels in get_text_target_pairs(dataset)] == rows


def test_prodigy_binary_question_learns_answer(read_dataset):
    rows = [(text, "accept" if label == "post" else "reject") for text, label in ROWS]
    dataset = read_dataset(
        build_json_lines([{"text": text, "label": "POST", "answer": answer} for text, answer in rows])
    )
    assert (dataset.task, get_text_target_pairs(dataset)) == ("classification", rows)


def test_preference_transcript_learns_chosen_reply(read_dataset):
    prefixes = [f"\n\nHuman: {text}\n\nAssistant: " for text, _ in ROWS]
    content = build_json_lines([{"chosen": f"{prefix}Sorry.", "rejected": f"{prefix}No."} for prefix in prefixes])
    assert get_text_target_pairs(read_dataset(content)) == [(text, "Sorry.") for text, _ in ROWS]


def test_serialized_object_is_expanded_only_if_a_field_is_requested(read_dataset):
    rows = [(text, json.dumps({"team": label})) for text, label in ROWS]
    content = build_csv([("text", "output"), *rows])
    assert get_text_target_pairs(read_dataset(content)) == rows
    assert get_text_target_pairs(read_dataset(content, target="output.team")) == ROWS


def test_dataset_reads_serialized_translations(read_dataset):
    dataset = read_dataset(build_csv([("translation",), *((str({"en": text, "de": "Hund"}),) for text, _ in ROWS)]))
    assert (dataset.task, dataset.columns.text) == ("translation", "translation.en")


@pytest.mark.parametrize(
    ("last_rows", "row_count"),
    [
        ([("Total", "99", "EUR")], 12),
        ([("Total (12 items)", "99", "")], 12),
        ([("Total", "99", ""), ("Average", "8.25", "")], 12),
        ([("Average", "8.25", "EUR")], 13),
        ([("Total Recall", "8.25", "EUR")], 13),
    ],
)
def test_dataset_excludes_only_total_rows(read_dataset, last_rows, row_count):
    rows = [(text, f"{index}.5", "EUR") for index, (text, _) in enumerate(ROWS)]
    dataset = read_dataset(build_csv([("item", "price", "currency"), *rows, *last_rows]), text="item", target="price")
    assert dataset.report.rows.used == row_count
