"""Tests of how the generative tasks encode prompts, completions and conversations."""

import pytest

from finetune.data.examples import Example, Input, Turn
from tests.support.tiny_models import build_task


@pytest.fixture(scope="module")
def gpt2_task(checkpoints):
    return build_task(checkpoints / "tiny-gpt2", max_length=32)


def encode_example(task, text, target=None):
    return task.encode_examples([Example(Input(text), target)])[0]


def test_encode_examples_appends_eos_and_uses_serving_prompt(gpt2_task):
    (row,) = encode_example(gpt2_task, "ping", "pong")
    assert row.target[-1] == 50256
    assert gpt2_task.decode_output(row.target) == "pong"
    assert row.source == gpt2_task.encode_inputs([Input("ping")])[0].source


def test_encode_examples_truncates_long_prompt_to_fit_completion(gpt2_task):
    (row,) = encode_example(gpt2_task, "la " * 200, "yes")
    assert (len(row.source), gpt2_task.decode_output(row.target), row.truncated) == (30, "yes", True)
    assert gpt2_task.tokenizer.decode(row.source).endswith("la \n=>")
    (row,) = encode_example(gpt2_task, "la " * 200, "no " * 200)
    assert len(row.source) == len(row.target) == 16


def test_encode_examples_supervises_every_token_of_long_plain_text(checkpoints):
    task = build_task(checkpoints / "tiny-gpt2", max_length=32, suffix="")
    text = " ".join(map(str, range(100)))
    rows = encode_example(task, text)
    assert task.tokenizer.decode(rows[0].source + [token for row in rows for token in row.target]) == text
    assert max(len(row.source + row.target) for row in rows) == 32


@pytest.mark.parametrize(("target", "characters"), [('{"n": 1}', "{}"), ("红茶", "红茶")])
def test_encode_examples_names_target_characters_missing_from_t5_vocabulary(checkpoints, target, characters):
    skip_reason = encode_example(build_task(checkpoints / "tiny-t5"), "text", target)
    assert repr(characters) in skip_reason
    assert "gpt2" in skip_reason


def test_encode_examples_supervises_only_assistant_turns(checkpoints):
    task = build_task(checkpoints / "tiny-gpt2", is_chat=True, max_length=32)
    turns = (
        Turn("user", "Hi"),
        Turn("assistant", "Hello", True),
        Turn("user", "Bye"),
        Turn("assistant", "So long", True),
    )
    ((row,),) = task.encode_examples([Example(Input("", turns=turns), "")])
    assert [token for token in row.target if token >= 0] == [18435, 50256, 1406, 890, 50256]
    assert row.source == task.encode_inputs([Input("Hi")])[0].source
    long_turns = (turns[0]._replace(content="la " * 40), *turns[1:])
    (rows,) = task.encode_examples([Example(Input("", turns=long_turns), "")])
    assert [task.decode_output(row.target) for row in rows] == ["Hello", "So long"]
