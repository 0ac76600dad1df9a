"""Tests for the schemas that labelling tools and other trainers export. The inputs follow each tool's documentation."""

import json

import pytest

from finetune.errors import InvalidInput
from finetune.schemas.jobs import FileFormat
from tests.support.data_files import build_csv, build_json_lines, get_text_target_pairs

TEXTS = [f"ticket {index} is about my order" for index in range(12)]
ROWS = [(text, ("refund", "post")[index % 2]) for index, text in enumerate(TEXTS)]
SENTENCE = "Ada Byron left London"
ENTITIES = [(0, 9, "PER"), (15, 21, "LOC")]
USER_MESSAGE = {"role": "user", "content": "Hi"}
REPLY_MESSAGE = {"role": "assistant", "content": "Hello"}


def build_task(text, *results, **annotation):
    results = [{"from_name": name, "to_name": "doc", "value": value} for name, value in results]
    return {"id": 1, "data": {"doc": text}, "annotations": [{"result": results, **annotation}], "meta": {}}


def build_argilla_record(text, *labels):
    responses = {"team": [{"value": label, "user_id": "u"} for label in labels]} if labels else {}
    suggestions = {"team": {"value": "wrong", "score": 0.5}}
    return {
        "id": "a",
        "fields": {"body": text},
        "responses": responses,
        "suggestions": suggestions,
        "status": "pending",
    }


# Each case is (content, schema name, excluded row count). Each has `ROWS` as its examples.
CLASSIFICATION_CASES = {
    "Label Studio JSON": (
        json.dumps(
            [build_task(text, ("team", {"choices": [label]})) for text, label in ROWS]
            + [
                build_task("skipped", was_cancelled=True),
                build_task("empty"),
                {"data": {"doc": "a"}, "annotations": []},
            ]
        ),
        "Label Studio",
        3,
    ),
    "Label Studio JSON-MIN": (
        json.dumps(
            [
                {"doc": text, "id": 1, "team": [{"taxonomy": [[label]]}], "annotator": 1, "annotation_id": 2}
                for text, label in ROWS
            ]
        ),
        "Label Studio",
        0,
    ),
    "Label Studio CSV": (
        build_csv(
            [("annotation_id", "annotator", "doc", "lead_time", "team"), ("", "", "new", "", "")]
            + [(7, f"user{len(text) % 2}", text, 1.5, label) for text, label in ROWS]
        ),
        "Label Studio",
        1,
    ),
    "doccano": (
        build_json_lines(
            *({"id": 1, "text": text, "label": [label], "Comments": []} for text, label in ROWS),
            {"id": 2, "text": "new", "label": [], "Comments": []},
        ),
        "doccano",
        1,
    ),
    "Prodigy choice": (
        build_json_lines(
            *({"text": text, "options": [{"id": "a"}], "accept": [label], "answer": "accept"} for text, label in ROWS),
            {"text": "bad", "accept": ["refund", "post"], "answer": "reject"},
            {"text": "unsure", "accept": [], "answer": "ignore"},
        ),
        "Prodigy",
        2,
    ),
    "spaCy pairs": (
        json.dumps([[text, {"cats": {"refund": label == "refund", "post": label == "post"}}] for text, label in ROWS]),
        "spaCy",
        0,
    ),
    "Argilla nested": (
        json.dumps(
            [build_argilla_record(text, "x", label, label) for text, label in ROWS] + [build_argilla_record("a")]
        ),
        "Argilla",
        1,
    ),
    "Argilla flattened": (
        build_csv(
            [("id", "status", "text", "team.responses", "team.responses.status", "team.suggestion")]
            + [("a", "completed", text, f"['x' '{label}']", "['draft' 'submitted']", "x") for text, label in ROWS]
            + [("b", "pending", "bad", "['post']", "['discarded']", "y")]
        ),
        "Argilla",
        1,
    ),
    "Argilla 1": (
        build_json_lines(
            *(
                {"text": text, "annotation": label, "annotation_agent": "a", "status": "Validated"}
                for text, label in ROWS
            ),
            {"text": "bad", "annotation": "post", "annotation_agent": "a", "status": "Discarded"},
        ),
        "Argilla",
        1,
    ),
    "Jira CSV": (
        build_csv(
            [("Summary", "Issue key", "Issue Type", "Status"), *((text, "A-1", kind, "Open") for text, kind in ROWS)]
        ),
        "Jira",
        0,
    ),
    "Jira search": (
        json.dumps(
            {
                "total": 12,
                "issues": [
                    {"self": "u", "key": "A-1", "fields": {"summary": text, "issuetype": {"name": label}}}
                    for text, label in ROWS
                ],
            }
        ),
        "Jira",
        0,
    ),
    "Google Forms": (
        build_csv(
            [("Timestamp", "Username", "Tell us what went wrong this time.", "Pick the team that should help you")]
            + [("2026/03/01 9:15:02 AM GMT+1", f"{len(text)}@example.com", text, label) for text, label in ROWS]
        ),
        "Google Forms",
        0,
    ),
    "fastText": ("".join(f"{text} __label__{label}\n" for text, label in ROWS), "fastText", 0),
    "nested fields": (build_json_lines(*({"id": 1, "row": {"text": t, "label": label}} for t, label in ROWS)), None, 0),
    "nested target": (build_json_lines(*({"text": t, "gold": {"team": label}} for t, label in ROWS)), None, 0),
    "nested metadata": (
        build_json_lines(*({"text": t, "team": label, "meta": {"topic": t[7], "source": "a"}} for t, label in ROWS)),
        None,
        0,
    ),
    "text file with a header": (build_csv([("text", "label"), *ROWS]), None, 0),
    "text file with labels": (build_csv(ROWS, delimiter=";"), None, 0),
    "wrapped rows": (build_csv([['"text",label'], *([f'"{text}",{label}'] for text, label in ROWS)]), None, 0),
}


@pytest.mark.parametrize(
    ("content", "schema_name", "excluded"), CLASSIFICATION_CASES.values(), ids=CLASSIFICATION_CASES
)
def test_dataset_reads_exported_labels(open_dataset, content, schema_name, excluded):
    name = "data.txt" if schema_name in (None, "fastText") else "data"
    dataset = open_dataset(content, name=name)
    report = dataset.report
    assert (dataset.task, report.schema_name, get_text_target_pairs(dataset)) == ("classification", schema_name, ROWS)
    assert (report.rows.skipped, report.rows.excluded) == (excluded, excluded)
    assert not any("over 5%" in warning or "not used" in warning for warning in report.warnings)
    resolved = open_dataset(
        content, name=name, tasks=[dataset.task], columns=dataset.columns, file_format=report.format
    )
    assert get_text_target_pairs(resolved) == ROWS


TOKEN_ROWS = list(zip(SENTENCE.split(), ["B-PER", "I-PER", "O", "B-LOC"], strict=True))
SPAN_OBJECTS = [{"start": start, "end": end, "label": label} for start, end, label in ENTITIES]


def build_conll(line_format):
    return "".join(line_format.format(index, *row) + "\n" for index, row in enumerate(TOKEN_ROWS, 1)) + "\n"


ENTITY_CASES = {
    "Label Studio": json.dumps(
        [
            build_task(
                SENTENCE, *(("ner", {"start": start, "end": end, "labels": [label]}) for start, end, label in ENTITIES)
            )
        ]
    ),
    "doccano": build_json_lines(
        {
            "id": 1,
            "text": SENTENCE,
            "entities": [{"label": label, "start_offset": start, "end_offset": end} for start, end, label in ENTITIES],
            "relations": [],
        }
    ),
    "Prodigy": build_json_lines(
        {"text": SENTENCE, "tokens": [{"text": "Ada"}], "spans": SPAN_OBJECTS, "answer": "accept"},
        {"text": "Nobody", "answer": "accept"},
    ),
    "spaCy Doc": build_json_lines(*[{"text": SENTENCE, "ents": SPAN_OBJECTS, "cats": {}, "tokens": [{"id": 0}]}] * 2),
    "spaCy pairs": build_json_lines(*[[SENTENCE, {"entities": ENTITIES}]] * 2),
    "spaCy 2": json.dumps(
        [{"paragraphs": [{"sentences": [{"tokens": [{"orth": token, "ner": tag} for token, tag in TOKEN_ROWS]}]}]}]
    ),
    "Argilla": json.dumps([build_argilla_record(SENTENCE, SPAN_OBJECTS)]),
    "CoNLL-2003": "-DOCSTART- -X- -X- O\n\n" + build_conll("{1} NNP B-NP {2}"),
    "Universal NER": "# text = Ada\n" + build_conll("{0}\t{1}\t{2}\t-\t-"),
    "GermEval": "#\tsource\t[2026]\n" + build_conll("{0}\t{1}\t{2}\tO"),
    "tag first": build_conll("{2}\t{1}"),
    "CoNLL with a header": "word\ttag\n" + build_conll("{1}\t{2}"),
    "CoNLL-U": "1-2\tAda's" + "\t_" * 8 + "\n" + build_conll("{0}\t{1}\t_\tX\t_\t_\t0\tdep\t_\tSpaceAfter=No|name={2}"),
    "sentence ids": "sentence_id\twords\tlabels\n" + build_conll("7\t{1}\t{2}") + build_conll("8\t{1}\t{2}"),
    "first-row ids": "Sentence #,Word,POS,Tag\n" + "".join(f"S{id_}" + build_conll(",{1},NN,{2}") for id_ in "12"),
    "blank rows": "token,tag\n" + build_conll("{1},{2}") * 2,
}


@pytest.mark.parametrize("content", ENTITY_CASES.values(), ids=ENTITY_CASES)
def test_dataset_reads_exported_entities(read_dataset, content):
    dataset = read_dataset(content, "data.json" if content.startswith("[") else "data")
    example = next(dataset.iter_examples())
    assert (example.input.text, example.target, dataset.report.rows.skipped) == (SENTENCE, ENTITIES, 0)


# Each case is (a row, the content of its turns).
CONVERSATION_CASES = {
    "Alpaca": (
        {"instruction": "Add", "input": "1 2", "output": "3", "system": "Be brief", "history": [["Hi", "Hello"]]},
        ["Be brief", "Hi", "Hello", "Add\n1 2", "3"],
    ),
    "prompt and completion": ({"prompt": [USER_MESSAGE], "completion": [REPLY_MESSAGE]}, ["Hi", "Hello"]),
    "preference": ({"prompt": "Hi", "chosen": [USER_MESSAGE, REPLY_MESSAGE], "rejected": []}, ["Hi", "Hello"]),
    "ShareGPT": (
        {"conversations": [{"from": "Human", "value": "Hi"}, {"from": "GPT", "value": "Hello"}], "system": "Be brief"},
        ["Be brief", "Hi", "Hello"],
    ),
    "Gemini": (
        {
            "systemInstruction": {"parts": [{"text": "Be brief"}]},
            "contents": [{"role": "user", "parts": [{"text": "Hi"}]}, {"role": "model", "parts": [{"text": "Hello"}]}],
        },
        ["Be brief", "Hi", "Hello"],
    ),
}


@pytest.mark.parametrize(("row", "expected"), CONVERSATION_CASES.values(), ids=CONVERSATION_CASES)
def test_dataset_joins_conversation_columns(read_dataset, row, expected):
    example = next(read_dataset(build_json_lines(row, row)).iter_examples())
    assert [turn.content for turn in example.input.turns] == expected


def test_dataset_learns_rejected_rows_only_if_verdict_is_target(read_dataset):
    content = build_json_lines(
        *({"prompt": text, "completion": label, "label": label == "post"} for text, label in ROWS)
    )
    assert get_text_target_pairs(read_dataset(content)) == ROWS[1::2]
    assert read_dataset(content, task="classification").report.labels == {"false": 6, "true": 6}
    binary = build_json_lines(*({"text": "a b", "label": "SPAM", "answer": answer} for answer in ("accept", "reject")))
    assert read_dataset(binary, task="classification", target="answer").report.labels == {"accept": 1, "reject": 1}


@pytest.mark.parametrize("verdict_column", ["label", "kto_tag"])
def test_dataset_excludes_replies_with_zero_verdict(read_dataset, verdict_column):
    rows = [{"prompt": text, "completion": label, verdict_column: int(label == "post")} for text, label in ROWS]
    content = build_json_lines(*rows)
    assert get_text_target_pairs(read_dataset(content)) == ROWS[1::2]
    assert get_text_target_pairs(read_dataset(content, target="completion")) == ROWS[1::2]
    assert read_dataset(content, task="classification", target=verdict_column).report.labels == {"0": 6, "1": 6}


def test_dataset_generates_chosen_reply_of_preference_pairs(read_dataset):
    dataset = read_dataset(build_json_lines(*({"prompt": t, "chosen": label, "rejected": "No"} for t, label in ROWS)))
    assert (dataset.task, get_text_target_pairs(dataset)) == ("generation", ROWS)


def test_dataset_without_target_uses_rows_that_are_not_annotated(open_dataset):
    content = json.dumps([{"data": {"text": text}, "annotations": []} for text in TEXTS])
    assert open_dataset(content, tasks=()).report.rows.used == len(TEXTS)


def test_dataset_names_nested_fields_with_dots(read_dataset):
    content = build_json_lines(*[{"id": 1, "translation": {"de": "Hund", "en": "dog"}}] * 2)
    dataset = read_dataset(content, text="translation.en")
    assert (dataset.task, dataset.columns.target) == ("translation", "translation.de")


LABEL_LIST_CASES = {
    "NumPy": ["['a' 'b']", "['a']", "['b']"],
    "brackets": ["[a, b]", "[a]", "[b]"],
    "hash": ["a#b", "a", "b"],
    "flags": ['{"a": 1, "b": 1}', '{"a": 1, "b": 0}', '{"a": 0, "b": 1}'],
}


@pytest.mark.parametrize("cells", LABEL_LIST_CASES.values(), ids=LABEL_LIST_CASES)
def test_dataset_reads_serialized_label_lists(read_dataset, cells):
    dataset = read_dataset(build_csv([("text", "labels"), *zip(TEXTS, cells * 4, strict=True)]))
    assert (dataset.task, dataset.report.labels) == ("multilabel", {"a": 8, "b": 8})


@pytest.mark.parametrize("labels", [["[a]", "[b]", "[c]", "[d]"], ["A#X", "A#Y", "B#X", "B#Y"], ["C", "C#", "F", "F#"]])
def test_dataset_keeps_labels_that_resemble_lists(read_dataset, labels):
    dataset = read_dataset(build_csv([("text", "label"), *zip(TEXTS, labels * 3, strict=True)]))
    assert (dataset.task, list(dataset.report.labels)) == ("classification", labels)


@pytest.mark.parametrize(
    ("lists", "expected"), [([[0, 0, 1], [1, 0, 1]], {"0": 6, "2": 12}), ([[0, 1], [1]], {"0": 6, "1": 12})]
)
def test_dataset_distinguishes_multi_hot_vectors_from_class_indexes(read_dataset, lists, expected):
    content = build_json_lines(*({"text": text, "labels": item} for text, item in zip(TEXTS, lists * 6, strict=True)))
    assert read_dataset(content).report.labels == expected


def test_dataset_splits_labels_of_doccano_csv(read_dataset):
    content = "id,text,label,Comments\n1,one text,a#b,\n2,two texts,C#,\n3,three texts,C#,\n"
    assert read_dataset(content).report.labels == {"C#": 2, "a": 1, "b": 1}


def test_dataset_merges_repeated_jira_columns(read_dataset):
    rows = [("A-1", text, label, "urgent" * (label == "post")) for text, label in ROWS]
    dataset = read_dataset(build_csv([("Issue key", "Summary", "Labels", "Labels"), *rows]))
    assert (dataset.columns.target, dataset.report.labels) == ("Labels", {"post": 6, "refund": 6, "urgent": 6})


AMBIGUOUS_CASES = {
    "Label Studio": (
        json.dumps([build_task(t, ("team", {"choices": [label]}), ("stars", {"rating": len(t)})) for t, label in ROWS]),
        ["stars", "team"],
    ),
    "Jira": (
        build_csv([("Summary", "Issue key", "Issue Type", "Priority"), *((t, "A-1", kind, kind) for t, kind in ROWS)]),
        ["Issue Type", "Priority"],
    ),
    "quantity": (
        build_csv([("text", "weight", "team"), *((t, index + 0.5, label) for index, (t, label) in enumerate(ROWS))]),
        ["weight", "team"],
    ),
    "no header": (build_csv((text, label, label.upper()) for text, label in ROWS), [1, 2]),
}


@pytest.mark.parametrize(("content", "candidates"), AMBIGUOUS_CASES.values(), ids=AMBIGUOUS_CASES)
def test_dataset_error_lists_targets_that_can_be_set(read_dataset, content, candidates):
    with pytest.raises(InvalidInput) as error:
        read_dataset(content)
    assert f"{candidates}. Set columns.target." in str(error.value)
    for candidate in candidates:
        assert read_dataset(content, target=candidate).report.rows.used == len(ROWS)


def test_dataset_rejects_inferred_input_of_ids(read_dataset):
    content = build_csv([("input", "label"), *((index, label) for index, (_, label) in enumerate(ROWS))])
    with pytest.raises(InvalidInput, match=r"only ids or numbers.*Set columns\.text"):
        read_dataset(content)
    assert read_dataset(content, text="input").report.rows.used == len(ROWS)


def test_dataset_rejects_unknown_delimiter_instead_of_reading_plain_text(read_dataset):
    content = build_csv([("text", "label"), *ROWS], delimiter="~")
    with pytest.raises(InvalidInput, match=r"Set format\.delimiter"):
        read_dataset(content)
    assert get_text_target_pairs(read_dataset(content, file_format=FileFormat(delimiter="~"))) == ROWS
