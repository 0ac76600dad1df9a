"""Tests for formatted numbers, entity offsets and the Unicode form of labels."""

import pytest

from finetune.data.entities import decode_tags, join_tokens
from finetune.errors import InvalidInput
from tests.support.data_files import build_csv, build_json_lines, get_text_target_pairs

TEXTS = [f"oak table number {index}" for index in range(12)]


@pytest.mark.parametrize(
    ("amount", "expected"),
    [
        ("$1,249.50", 1249.5),
        ("1.249,50 €", 1249.5),
        ("1\u202f249,50\xa0EUR", 1249.5),
        ("CHF 1'249.50", 1249.5),
        ("1249,50", 1249.5),
        ("(£1249.50)", -1249.5),
        ("\u22121249.50", -1249.5),
        ("1249.50%", 1249.5),
    ],
)
def test_dataset_reads_formatted_amounts_without_total_row_or_notes(read_dataset, amount, expected):
    rows = [
        (text, amount.replace("49", str(49 + index)), ("", "seen", "ok")[index % 3]) for index, text in enumerate(TEXTS)
    ]
    dataset = read_dataset(build_csv([("text", "price", "Notes"), *rows, ("Total", amount, "")]))
    assert (dataset.task, get_text_target_pairs(dataset)[0]) == ("regression", (TEXTS[0], expected))
    assert (dataset.report.rows.used, dataset.report.rows.excluded) == (12, 1)


def test_dataset_merges_unicode_forms_of_label(read_dataset):
    dataset = read_dataset("text,label\na b,caf\xe9\nc d,cafe\u0301\n")
    assert dataset.report.labels == {"caf\xe9": 2}


@pytest.mark.parametrize("start", [3, 5], ids=["code points", "UTF-16"])
def test_dataset_detects_unit_of_offsets(read_dataset, start):
    dataset = read_dataset(build_json_lines(*[{"text": "🎉🎉 Ada left us", "label": [[start, start + 3, "PER"]]}] * 2))
    assert next(dataset.iter_examples()).target == [(3, 6, "PER")]


def test_dataset_warns_of_or_rejects_entities_that_cut_words(read_dataset):
    aligned = {"text": "Ada left", "label": [[0, 3, "PER"]]}
    inclusive = {"text": "Ada left", "label": [[0, 2, "PER"]]}
    warnings = read_dataset(build_json_lines(inclusive, *[aligned] * 9)).report.warnings
    assert any("1 of 10 sampled entities start or end inside a word" in warning for warning in warnings)
    with pytest.raises(InvalidInput, match="the end must be exclusive"):
        read_dataset(build_json_lines(*[inclusive] * 10))


@pytest.mark.parametrize("tokens", ["我 在 杭 州", "我们 用 New York 的 2 个", "We saw 北京 today"])
def test_join_tokens_adds_spaces_only_where_script_has_them(tokens):
    expected = {"我 在 杭 州": "我在杭州", "我们 用 New York 的 2 个": "我们用New York的2个"}.get(tokens, tokens)
    assert join_tokens(tokens.split()) == expected


def test_decode_tags_reads_bmes():
    assert decode_tags(["B-PER", "M-PER", "E-PER", "S-PER"]) == [(0, 3, "PER"), (3, 4, "PER")]
