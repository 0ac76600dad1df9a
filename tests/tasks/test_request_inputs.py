"""Tests of parsing the items of an inference request."""

import pytest

from finetune.schemas.inference import Message
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks.request_inputs import parse_request_item


@pytest.mark.parametrize(("keeps_whitespace", "expected"), [(True, "  x\n"), (False, "x")])
def test_parse_request_item_follows_keeps_whitespace(keeps_whitespace, expected):
    spec = TaskSpec(task="generation", max_length=64, keeps_whitespace=keeps_whitespace)
    assert parse_request_item(spec, {"messages": [Message(role="user", content="  x\r\n")]}).text == expected
    spec = spec.replace(columns=["code", "hint"])
    assert parse_request_item(spec, {"code": "  x\r\n", "hint": "y"}).text == f"code: {expected}\nhint: y"
