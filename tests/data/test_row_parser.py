"""Tests for the conversion of rows to inputs and targets."""

import json

import pytest

from tests.support.data_files import build_csv, build_workbook, get_text_target_pairs

CODE = ("def add(a, b):\r\n", "    return a + b\r\n")
EXPECTED_CODE = ("def add(a, b):\n", "    return a + b\n")
CODE_TURNS = [{"role": "user", "content": CODE[0]}, {"role": "assistant", "content": CODE[1]}]
WHITESPACE_CASES = {
    "json lines": (json.dumps({"prompt": CODE[0], "completion": CODE[1]}), EXPECTED_CODE),
    "csv": (build_csv([("prompt", "completion"), CODE]), EXPECTED_CODE),
    "chat": (json.dumps({"messages": CODE_TURNS}), EXPECTED_CODE),
    "several columns": (
        json.dumps({"instruction": "Fix", "input": "\tx = 1", "output": "\tx = 2"}),
        ("instruction: Fix\ninput: \tx = 1", "\tx = 2"),
    ),
    "indented by one space": (json.dumps({"prompt": " a", "completion": " b\n c"}), (" a", " b\n c")),
    "space after a comma": ("id, prompt, completion\n1, ping, pong\n", ("ping", "pong")),
    "openai completion": (json.dumps({"prompt": "ping", "completion": " pong"}), ("ping", "pong")),
    "classification": (json.dumps({"text": "  a b\n", "label": "  c "}), ("a b", "c")),
}


@pytest.mark.parametrize(("content", "expected"), WHITESPACE_CASES.values(), ids=WHITESPACE_CASES)
def test_row_parser_keeps_whitespace_only_for_generation(read_dataset, content, expected):
    assert get_text_target_pairs(read_dataset(content)) == [expected]


def test_row_parser_skips_spreadsheet_errors_only_in_used_columns(read_dataset):
    rows = [("text", "label", "ratio"), ("a b", "x", "#DIV/0!"), ("c d", "#N/A", 1), ("#REF!", "y", 2)]
    for content in (build_workbook(Data=rows), build_csv(rows)):
        dataset = read_dataset(content)
        assert get_text_target_pairs(dataset) == [("a b", "x")]
        assert [(row.line, row.reason) for row in dataset.report.skipped] == [
            (3, "'label' is the spreadsheet error #N/A"),
            (4, "'text' is the spreadsheet error #REF!"),
        ]


@pytest.mark.parametrize("cells", [["3,5", "1.234,5", "2"], ["3.5", "1,234.5", "2"], ["3,5", "1234.5", "2,0"]])
def test_row_parser_detects_decimal_mark(read_dataset, cells):
    content = build_csv([("text", "score"), *(("a b", cell) for cell in [*cells, "n/a"])], delimiter=";")
    dataset = read_dataset(content, task="regression")
    assert ([value for _, value in get_text_target_pairs(dataset)], dataset.report.skipped[0].line) == (
        [3.5, 1234.5, 2],
        5,
    )
