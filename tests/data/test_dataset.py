"""Tests for `ExampleDataset`: inference is independent of row order, file boundaries and explicit options."""

import json
import random
import tracemalloc
from itertools import product

import pytest

from finetune.data.dataset import ExampleDataset
from finetune.data.language import is_english
from finetune.errors import InvalidInput
from finetune.schemas.jobs import Columns, FileFormat
from finetune.tasks import TASKS, list_task_names
from finetune.tasks.detection import CandidateTasks
from tests.support.data_files import (
    CHAT_MESSAGES,
    ORDER_TEXTS,
    PARCEL_TEXTS,
    TASK_CASES,
    build_csv,
    build_json_lines,
    build_workbook,
    get_text_target_pairs,
    label_texts,
    make_texts,
)

BASE_MODEL_TASKS = [list_task_names(architecture) for architecture in ("encoder", "decoder", "encoder_decoder")]


def describe_dataset(dataset):
    """Return everything that job planning reads, except line numbers and the first examples."""
    return {
        "task": dataset.task,
        "columns": dataset.columns.model_dump(),
        "optional": dataset.optional_names,
        "is_chat": dataset.is_chat,
        "passage_is_first": dataset.passage_is_first,
        "is_english": is_english(dataset.statistics.input_sample),
        "sample": dataset.statistics.input_sample,
        "split": sorted(repr(example[:3]) for example in dataset.iter_examples()),
        **dataset.report.model_dump(exclude={"examples", "skipped"}),
    }


def serialize_csv(*header, **options):
    return lambda rows: build_csv([header, *rows] if header else rows, **options)


def serialize_json_lines(rows):
    return build_json_lines(*rows)


# Each case is (serializer, rows whose deciding evidence comes last, a subset of the expected description).
ROW_ORDER_CASES = {
    "input key": (
        serialize_json_lines,
        [{"instruction": text, "output": "Sent."} for text in ORDER_TEXTS]
        + [{"instruction": "Greet", "input": "Ada", "output": "Hi"}],
        {"task": "generation", "optional": ["input"]},
    ),
    "label key": (
        serialize_json_lines,
        [{"text": text} for text in ORDER_TEXTS]
        + [{"label": label, "text": text} for text, label in label_texts(ORDER_TEXTS, "ab")],
        {"task": "classification", "labels": {"a": 600, "b": 600}},
    ),
    "joined labels": (
        serialize_csv("text", "label"),
        label_texts(ORDER_TEXTS, "abc") + label_texts(PARCEL_TEXTS[:1], ["a|b"]),
        {"task": "multilabel", "labels": {"a": 401, "b": 401, "c": 400}},
    ),
    "decimal comma": (
        serialize_csv("text", "score", delimiter=";"),
        label_texts(ORDER_TEXTS, ["1.250", "2.500"]) + label_texts(PARCEL_TEXTS[:1], ["1.000.000"]),
        {"task": "regression", "target_range": {"min": 1250, "max": 1e6, "mean": 3_250_000 / 1201}},
    ),
    "fractions": (
        serialize_csv("text", "rating"),
        label_texts(ORDER_TEXTS, "12345") + label_texts(PARCEL_TEXTS[:1], ["4.5"]),
        {"task": "regression"},
    ),
    "chinese": (
        serialize_csv("text", "label"),
        label_texts(make_texts(500) + make_texts(700, "房间很干净 {}"), "ab"),
        {"is_english": False},
    ),
    "indonesian": (
        serialize_csv("text", "label"),
        label_texts(make_texts(800) + make_texts(200, "paket {} saya belum sampai"), "ab"),
        {"is_english": False},
    ),
    "no header": (
        serialize_csv(),
        [("lost card", "rare"), *label_texts(ORDER_TEXTS, "ab"), ("stolen card", "rare")],
        {"labels": {"a": 600, "b": 600, "rare": 2}},
    ),
    "chat": (
        serialize_json_lines,
        [{"messages": []}] * 25 + [{"messages": CHAT_MESSAGES}] * 600,
        {"is_chat": True},
    ),
    "passage order": (
        serialize_json_lines,
        [{"question": f"Is {index} odd?", "context": "It is not known.", "answer": "odd"} for index in range(100)]
        + [
            {"question": f"Where is {index}?", "context": "It is in Leeds.", "answer": "Leeds"} for index in range(1100)
        ],
        {"task": "question_answering", "passage_is_first": False},
    ),
}


@pytest.mark.parametrize(("serialize", "rows", "expected"), ROW_ORDER_CASES.values(), ids=ROW_ORDER_CASES)
def test_dataset_is_independent_of_row_order(open_dataset, serialize, rows, expected):
    descriptions = []
    for ordered in (rows, rows[::-1], random.Random(0).sample(rows, len(rows))):
        description = describe_dataset(open_dataset(serialize(ordered)))
        description["warnings"] = [warning.split(" data.csv line ")[0] for warning in description["warnings"]]
        descriptions.append(description)
    assert descriptions[0] == descriptions[1] == descriptions[2]
    if value_range := descriptions[0]["target_range"]:
        del value_range["std"]
    assert {key: descriptions[0][key] for key in expected} == expected


def test_dataset_infers_from_all_files(open_dataset):
    single = build_csv(
        [("id", "note", "bucket"), *((index, *row) for index, row in enumerate(label_texts(ORDER_TEXTS[:30], "abc")))]
    )
    joined = build_csv([("id", "bucket", "note"), *((index, "a|b", text) for index, text in enumerate(PARCEL_TEXTS))])
    dataset = open_dataset(single, joined)
    assert (dataset.task, dataset.report.labels) == ("multilabel", {"a": 40, "b": 40, "c": 10})

    plain = build_json_lines({"instruction": "Wave", "output": "Bye"})
    with_input = build_json_lines({"instruction": "Greet", "input": "Ada", "output": "Hi"})
    expected = [("instruction: Greet\ninput: Ada", "Hi"), ("instruction: Wave", "Bye")]
    assert (
        sorted(get_text_target_pairs(open_dataset(plain, with_input)))
        == sorted(get_text_target_pairs(open_dataset(with_input, plain)))
        == expected
    )

    prices = open_dataset("text;price\na;1,250\n", "text;price\nb;3,5\n", tasks=("regression",))
    assert get_text_target_pairs(prices) == [("a", 1.25), ("b", 3.5)]
    with pytest.raises(InvalidInput, match="no column 'label'"):
        open_dataset("text\nunlabelled\n", "text,label\nx,a\ny,b\n")


TEXT_AND_JSON_CSV = build_csv(
    [("text", "json"), *((text, json.dumps({"intent": "track", "text": text})) for text in PARCEL_TEXTS)]
)
EXPLICIT_OPTION_CASES = {
    **{name: content for name, (content, *_) in TASK_CASES.items()},
    "text and json": TEXT_AND_JSON_CSV,
    "abstractive answers": build_json_lines(
        *({"question": text, "context": "It was sent on Monday.", "answer": f"No: {text}"} for text in PARCEL_TEXTS)
    ),
    "summary of a pair": build_json_lines(
        *({"premise": text * 3, "hypothesis": text, "summary": f"Late {text}"} for text in PARCEL_TEXTS)
    ),
    "workbook": build_workbook(Data=[("Customer note", "Bucket"), *label_texts(PARCEL_TEXTS, "ab")]),
}


@pytest.mark.parametrize("content", EXPLICIT_OPTION_CASES.values(), ids=EXPLICIT_OPTION_CASES)
def test_dataset_is_unchanged_by_specifying_inferred_options(open_dataset, content):
    inferred = open_dataset(content)
    expected = describe_dataset(inferred)
    task_choices = [TASKS, (inferred.task,), *(tasks for tasks in BASE_MODEL_TASKS if inferred.task in tasks)]
    inputs = inferred.columns.model_copy(update={"target": None})
    column_choices = [Columns(), inferred.columns, inputs, Columns(target=inferred.columns.target)]
    for tasks, columns, file_format in product(task_choices, column_choices, [FileFormat(), inferred.report.format]):
        actual = describe_dataset(open_dataset(content, tasks=tasks, columns=columns, file_format=file_format))
        assert actual == expected, (tasks, columns, file_format)


def test_dataset_keeps_generation_target_unless_plain_text_is_requested(open_dataset):
    summaries = "text,summary\nA long story.,Short.\n"
    generation = ("generation",)
    assert get_text_target_pairs(open_dataset(summaries, tasks=generation)) == [("A long story.", "Short.")]
    assert get_text_target_pairs(open_dataset(summaries, tasks=generation, columns=Columns(text="text"))) == [
        ("A long story.", None)
    ]
    plain = open_dataset(TEXT_AND_JSON_CSV, columns=Columns(target=[]))
    assert (plain.task, get_text_target_pairs(plain)[0]) == ("generation", (PARCEL_TEXTS[0], None))
    with pytest.raises(InvalidInput, match="needs a target"):
        open_dataset(summaries, tasks=("classification",), columns=Columns(target=[]))


REVIEWS = [("text", "label"), ("fine", "a"), ("poor", "b")]
# Each case is (file content, task, default format, first example).
DEFAULT_FORMAT_CASES = {
    "ambiguous comma": ("text;score\na;1,250\n", "regression", {"decimal": ","}, ("a", 1.25)),
    "ambiguous point": ("text;score\na;1.250\n", "regression", {"decimal": ","}, ("a", 1250)),
    "other decimal mark": ("text,score\na,1.250\nb,3.5\n", "regression", {"decimal": ","}, ("a", 1.25)),
    "typed number": (build_json_lines({"text": "a", "score": 1.125}), "regression", {"decimal": ","}, ("a", 1.125)),
    "separator": ("text,labels\nt,a/b\n", "multilabel", {"label_separator": "/"}, ("t", ["a", "b"])),
    "comma in a label": (
        'text,labels\nt,"Bills, late"\n',
        "multilabel",
        {"label_separator": "|"},
        ("t", ["Bills, late"]),
    ),
    "other separator": ("text,labels\nt,a;b\n", "multilabel", {"label_separator": "|"}, ("t", ["a", "b"])),
    "no header": (
        "lost card,cards\nwhere is it?,post\nlate again,post\n",
        "classification",
        {"header": False},
        ("lost card", "cards"),
    ),
    "known header": (build_csv(REVIEWS), "classification", {"header": False}, ("fine", "a")),
    "other header": (
        build_csv([("Note", "Bin"), *label_texts(ORDER_TEXTS[:10], "ab")]),
        "classification",
        {"header": False},
        (ORDER_TEXTS[0], "a"),
    ),
    "delimiter": ("text~label\nfine~a\n", "classification", {"delimiter": "~"}, ("fine", "a")),
    "other delimiter": (build_csv(REVIEWS, delimiter="\t"), "classification", {"delimiter": ";"}, ("fine", "a")),
    "sheet": (build_workbook(March=REVIEWS, April=REVIEWS[::2]), "classification", {"sheet": "April"}, ("poor", "b")),
    "other sheet": (
        build_workbook(April=[["Notes"]], Data=REVIEWS),
        "classification",
        {"sheet": "April"},
        ("fine", "a"),
    ),
    "key": (
        '{"x": [{"text": "a", "label": "b"}], "y": [{"text": "c", "label": "d"}]}',
        "classification",
        {"key": "y"},
        ("c", "d"),
    ),
    "other key": ('{"x": [{"text": "a", "label": "b"}]}', "classification", {"key": "y"}, ("a", "b")),
    "encoding": ("text,label\nMąka,a\n".encode("cp1250"), "classification", {"encoding": "cp1250"}, ("Mąka", "a")),
    "unicode": ("text,label\nMąka,a\n", "classification", {"encoding": "cp1250"}, ("Mąka", "a")),
    "other encoding": (
        "text,label\nГде мой заказ,a\n".encode("cp1251"),
        "classification",
        {"encoding": "cp1250"},
        ("Где мой заказ", "a"),
    ),
}


@pytest.mark.parametrize(
    ("content", "task", "default", "expected"), DEFAULT_FORMAT_CASES.values(), ids=DEFAULT_FORMAT_CASES
)
def test_dataset_applies_default_format_only_if_file_is_ambiguous(open_dataset, content, task, default, expected):
    assert (
        get_text_target_pairs(open_dataset(content, tasks=(task,), default_format=FileFormat(**default)))[0] == expected
    )


@pytest.mark.parametrize("file_type", ["csv", "json"])
def test_dataset_peak_memory_is_under_half_of_file_size(tmp_path, file_type):
    rows = [{"text": f"{index} " + "word " * 4000, "label": "ab"[index % 2]} for index in range(2000)]
    (tmp_path / "big").write_text(json.dumps(rows) if file_type == "json" else build_csv(row.values() for row in rows))
    tracemalloc.start()
    dataset = ExampleDataset([(tmp_path / "big", "big")], None, FileFormat(), Columns(), CandidateTasks(TASKS))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert dataset.report.rows.used == 2000
    assert peak < (tmp_path / "big").stat().st_size / 2
