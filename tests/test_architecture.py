"""Checks that only `finetune.tasks` branches on a task, and only `finetune.ops` on a device type."""

import ast
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from finetune.schemas import TaskName
from finetune.tasks import TASKS

REPOSITORY_ROOT = Path(__file__).parent.parent
TASK_CLASS_NAMES = {
    class_name
    for definition in TASKS.values()
    for class_name in (type(definition).__name__, definition.class_path.partition(":")[2])
}
# The TaskName literal, which defines the values of the API's `task` field.
TASK_NAME_DECLARATION = "finetune/schemas/__init__.py"


def list_source_files(excluded_package, pattern="*.py"):
    paths = [
        path for package in ("app", "finetune", "model_cards") for path in (REPOSITORY_ROOT / package).rglob(pattern)
    ]
    return [path for path in paths if not path.is_relative_to(REPOSITORY_ROOT / excluded_package)]


def get_last_name(node):
    """Return `b` for the expressions `b` and `a.b`, and None for any other node."""
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", None)


def is_task_reference(node):
    """Match a task's name or concrete class anywhere, which covers comparisons, lookup tables and `isinstance`."""
    if isinstance(node, ast.Constant):
        return node.value in TASKS
    return get_last_name(node) in TASK_CLASS_NAMES


def is_device_type(node):
    """Match `.type` of an expression that names a device, such as `tensor.device.type` or `get_device().type`."""
    return isinstance(node, ast.Attribute) and node.attr == "type" and "device" in ast.unparse(node.value).lower()


def is_device_branch(node):
    if isinstance(node, ast.Compare):
        return any(map(is_device_type, [node.left, *node.comparators]))
    if isinstance(node, ast.Match):
        return is_device_type(node.subject)
    return isinstance(node, ast.Attribute) and node.attr in ("is_cuda", "is_cpu")


def find_locations(paths, predicate):
    return [
        f"{path.relative_to(REPOSITORY_ROOT)}:{node.lineno}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if predicate(node)
    ]


def test_only_tasks_package_refers_to_a_specific_task():
    paths = [path for path in list_source_files("finetune/tasks") if path != REPOSITORY_ROOT / TASK_NAME_DECLARATION]
    assert find_locations(paths, is_task_reference) == []


def test_card_templates_do_not_name_a_task():
    for path in list_source_files("finetune/tasks", "*.jinja"):
        assert [name for name in TASKS if f'"{name}"' in path.read_text(encoding="utf-8")] == [], path


def test_only_ops_package_branches_on_device_type():
    assert find_locations(list_source_files("finetune/ops"), is_device_branch) == []


@pytest.mark.parametrize(
    ("predicate", "source", "expected"),
    [
        (is_task_reference, 'spec.task == "regression"', True),
        (is_task_reference, '{"multilabel": 600}', True),
        (is_task_reference, "isinstance(task, summarization.SummarizationTask)", True),
        (is_task_reference, "isinstance(task, EncoderTask)", False),
        (is_device_branch, 'hidden.device.type != "cpu"', True),
        (is_device_branch, 'get_default_device().type in ("cuda", "mps")', True),
        (is_device_branch, 'head_spec.type == "token"', False),
    ],
)
def test_predicates_match_only_violations(predicate, source, expected):
    assert any(map(predicate, ast.walk(ast.parse(source)))) == expected


def test_registry_has_every_task_name():
    assert tuple(TASKS) == get_args(TaskName)
    assert {definition.task_class.__name__ for definition in TASKS.values()} <= TASK_CLASS_NAMES


def test_registry_does_not_import_torch():
    code = "import sys, finetune.tasks.detection; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
