"""Tests for column inference."""

import sys

import pytest

from finetune.errors import InvalidInput
from tests.support.data_files import build_csv


def count_calls(function):
    call_count = 0

    def record_call(*_):
        nonlocal call_count
        call_count += 1

    sys.setprofile(record_call)
    try:
        function()
    finally:
        sys.setprofile(None)
    return call_count


def test_infer_columns_is_linear_in_column_count(open_dataset):
    def count_inference_calls(column_count):
        names = [f"label {index}" for index in range(column_count)]
        content = build_csv(
            [("text", *names), ("a b", *"01" * (column_count // 2)), ("c d", *"10" * (column_count // 2))]
        )
        return count_calls(lambda: open_dataset(content))

    assert count_inference_calls(400) < 11 * count_inference_calls(40)


def test_infer_columns_rejects_too_many_label_columns(open_dataset):
    content = build_csv([("text", *(f"label {index}" for index in range(1002))), ("a b", *"01" * 501)])
    with pytest.raises(InvalidInput, match="over 1,000 label columns"):
        open_dataset(content)
