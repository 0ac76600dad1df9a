"""Tests for task inference."""

import pytest

from tests.support.data_files import TASK_CASES, get_text_target_pairs


@pytest.mark.parametrize(("content", "task", "text", "target"), TASK_CASES.values(), ids=TASK_CASES)
def test_infer_task_recognizes_each_target_type(read_dataset, content, task, text, target):
    dataset = read_dataset(content)
    assert (dataset.task, get_text_target_pairs(dataset)[0], dataset.report.rows.skipped) == (task, (text, target), 0)


@pytest.mark.parametrize(
    ("content", "name", "task", "expected"),
    [
        ('{"prompt": "ping", "completion": "pong"}', "a.jsonl", "generation", ("ping", "pong")),
        ("id,summary,article\n1,Short.,A long story.\n", "a.csv", "summarization", ("A long story.", "Short.")),
        ("One line, with a comma.\nAnother.\n", "a.txt", "generation", ("One line, with a comma.", None)),
        ("Wrapped\nprose.\n\nMore.\n", "a.txt", "generation", ("Wrapped\nprose.", None)),
        ('{"text": "Plain."}', "a.jsonl", "generation", ("Plain.", None)),
    ],
)
def test_infer_columns_and_task_detects_generative_tasks(read_dataset, content, name, task, expected):
    dataset = read_dataset(content, name)
    assert (dataset.task, get_text_target_pairs(dataset)[0]) == (task, expected)
