"""Tests for the data report."""

from tests.support.data_files import build_csv


def test_report_warnings_use_singular_for_count_of_one(read_dataset):
    rows = [("same", "a"), ("same", "a"), ("same", "b"), *((f"row {number}", "a") for number in range(20)), ("x", "")]
    warnings = read_dataset(build_csv([("text", "label"), *rows]), validation="text,label\nrow 1,a\n").report.warnings
    prefixes = ["1 label has", "1 input occurs", "1 validation row overlaps", "1 row is skipped"]
    assert [prefix for prefix in prefixes if not any(warning.startswith(prefix) for warning in warnings)] == []


def test_report_finds_duplicates_conflicts_overlap_and_similar_labels(read_dataset):
    content = "text,label\nsame,a\nSame,a\nsplit,a\nsplit,A\nzero,7\nother,007\n"
    report = read_dataset(content, validation="text,label\nSAME ,a\nnew,a\n").report
    assert (report.duplicates, report.conflicts, report.overlap) == (2, 1, 1)
    assert any("['007', '7', 'A', 'a']" in warning for warning in report.warnings)
