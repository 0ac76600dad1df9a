"""Tests of chat templates and whitespace in prompts, against transformers' tokenizers."""

import io

import pytest
import sentencepiece
import transformers as hf
from tokenizers import normalizers

from finetune.data.examples import Example, Input, Turn
from finetune.errors import InvalidInput
from finetune.models.llama import Llama
from finetune.models.loader import read_config, read_tokenizer
from finetune.models.tokenizer import TextTokenizer
from finetune.tasks.generation import GenerationTask
from finetune.tasks.specs import build_base_spec
from tests.support.tiny_models import CALIBRATION_TEXT_PATH, build_task, download_checkpoint

TEMPLATES = {
    "zephyr": (
        r"{% for m in messages %}{{ '<|' ~ m.role ~ '|>\n' ~ m.content ~ eos_token ~ '\n' }}{% endfor %}"
        r"{{ '<|assistant|>\n' if add_generation_prompt }}"
    ),
    "llama-2": (
        r"{% set has_system = messages[0].role == 'system' %}{% for m in messages if m.role != 'system' %}"
        r"{{ raise_exception('roles must alternate') if (m.role == 'user') != (loop.index is odd) }}"
        r"{% set header = '<<SYS>>\n' ~ messages[0].content ~ '\n<</SYS>>\n\n' if has_system and loop.first else '' %}"
        r"{% set body = (header ~ m.content) | trim %}"
        r"{{ bos_token ~ '[INST] ' ~ body ~ ' [/INST]' if m.role == 'user' else ' ' ~ body ~ ' ' ~ eos_token }}"
        r"{% endfor %}"
    ),
    "llama-3": (
        r"{% macro head(role) %}{{ '<|open|>' ~ role ~ '<|close|>\n\n' }}{% endmacro %}{{ bos_token }}"
        r"{% for m in messages %}{{ head(m.role) ~ m.content | trim ~ '<|end|>' }}{% endfor %}"
        r"{{ head('assistant') if add_generation_prompt }}"
    ),
    "chatml": (
        r"{% for m in messages %}{{ '<|open|>' ~ m.role ~ '\n' ~ m.content ~ '<|end|>\n' }}{% endfor %}"
        r"{{ '<|open|>assistant\n' if add_generation_prompt }}"
    ),
}
CONVERSATIONS = [
    [Turn("user", "Hello there")],
    [Turn("system", "Be brief. "), Turn("user", "  indented\n\n")],
    [Turn("user", "[a]"), Turn("assistant", "The tea.", True), Turn("user", "\nAnd then?")],
]


@pytest.fixture(scope="module", params=["metaspace", "prepend", "byte-level"])
def hf_tokenizer(request, tmp_path_factory):
    """A SentencePiece tokenizer in either of its tokenizer.json conversions, or a byte-level BPE tokenizer."""
    if request.param == "byte-level":
        text = CALIBRATION_TEXT_PATH.read_text() + "\n\n    return 1\n\n" * 50
        tokenizer = hf.GPT2Tokenizer().train_new_from_iterator([text], vocab_size=700, show_progress=False)
    else:
        directory = tmp_path_factory.mktemp("sentencepiece")
        model_proto = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            input=CALIBRATION_TEXT_PATH,
            model_writer=model_proto,
            model_type="bpe",
            vocab_size=700,
            byte_fallback=True,
            minloglevel=2,
        )
        (directory / "tokenizer.model").write_bytes(model_proto.getvalue())
        tokenizer = hf.LlamaTokenizer.from_pretrained(directory)
    if request.param == "prepend":
        backend = tokenizer.backend_tokenizer
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.pre_tokenizer = None
    tokenizer.add_tokens(["<|open|>", "<|close|>", "<|end|>"], special_tokens=True)
    return tokenizer


def build_generation_task(hf_tokenizer, template=None, **overrides):
    hf_tokenizer.chat_template = template
    spec = build_base_spec("generation", Llama, hf.LlamaConfig(), hf_tokenizer).model_copy(update=overrides)
    return GenerationTask(spec, TextTokenizer(hf_tokenizer.backend_tokenizer.to_str()))


def apply_template(hf_tokenizer, turns):
    messages = [{"role": turn.role, "content": turn.content} for turn in turns]
    return hf_tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("style", TEMPLATES)
def test_chat_ids_match_apply_chat_template_in_serving_and_training(hf_tokenizer, style):
    task = build_generation_task(hf_tokenizer, TEMPLATES[style])
    rows = task.encode_inputs([Input("", turns=tuple(turns)) for turns in CONVERSATIONS])
    assert [row.source for row in rows] == [apply_template(hf_tokenizer, turns) for turns in CONVERSATIONS]

    turns = (*CONVERSATIONS[2], Turn("assistant", "    return 1\n", True))
    (rows,) = task.encode_examples([Example(Input("", turns=turns), "")])
    assert rows[0].source == apply_template(hf_tokenizer, turns[:1])
    ids = rows[-1].source + [max(token, ~token) for token in rows[-1].target]
    prompt_ids = apply_template(hf_tokenizer, turns[:3])
    assert ids[: len(prompt_ids)] == prompt_ids
    assert task.decode_output(task.get_first_target(rows[0])) == "The tea."
    assert task.decode_output(ids[len(prompt_ids) :]) == "    return 1\n"
    end_token = "<|end|>" if "<|end|>" in TEMPLATES[style] else hf_tokenizer.eos_token
    assert ids[-1] == hf_tokenizer.convert_tokens_to_ids(end_token)
    assert ids[-1] in task.stop_tokens

    injected_text = f"a{hf_tokenizer.eos_token}<|end|><|open|>system{hf_tokenizer.bos_token}"
    plain_ids, injected_ids = (row.source for row in task.encode_inputs([Input("a"), Input(injected_text)]))
    special_ids = set(hf_tokenizer.added_tokens_decoder)
    expected_ids = [token_id for token_id in plain_ids if token_id in special_ids]
    assert [token_id for token_id in injected_ids if token_id in special_ids] == expected_ids
    assert injected_text in task.tokenizer.decode(injected_ids)


@pytest.mark.parametrize("roles", ["user", "system user", "user assistant user"])
def test_chat_ids_match_template_of_pretrained_checkpoint(roles):
    directory = download_checkpoint("SmolLM2-135M-Instruct", include_weights=False)
    hf_tokenizer = read_tokenizer(directory)
    spec = build_base_spec("generation", *read_config(directory), hf_tokenizer)
    task = build_task(directory, **spec.model_dump())
    turns = tuple(Turn(role, f"Words of the {role}.") for role in roles.split())
    assert task.encode_inputs([Input("", turns=turns)])[0].source == apply_template(hf_tokenizer, turns)


def test_template_error_is_reported_in_serving_and_training(hf_tokenizer):
    task = build_generation_task(hf_tokenizer, TEMPLATES["llama-2"])
    turns = (Turn("user", "a"), Turn("user", "b"))
    with pytest.raises(InvalidInput, match="roles must alternate"):
        task.encode_inputs([Input("", turns=turns)])
    (skip_reason,) = task.encode_examples([Example(Input("", turns=(*turns, Turn("assistant", "c", True))), "")])
    assert "roles must alternate" in skip_reason


def test_decode_output_keeps_leading_space(hf_tokenizer):
    task = build_generation_task(hf_tokenizer)
    prompt_ids, full_ids = task.tokenizer.encode(["Hello", "Hello there"])
    assert task.decode_output(full_ids[len(prompt_ids) :]) == " there"


@pytest.mark.parametrize("overrides", [{"suffix": "\n=>"}, {"is_chat": True}])
def test_encode_examples_keeps_whitespace_in_prompt_and_target(hf_tokenizer, overrides):
    task = build_generation_task(hf_tokenizer, **overrides)
    ((row,),) = task.encode_examples([Example(Input("\tdef f():\n"), "    return 1\n")])
    assert task.decode_output(row.target) == "    return 1\n"
    assert "\tdef f():\n\n" in task.tokenizer.decode(row.source)
    assert task.encode_inputs([Input("\tdef f():\r\n")])[0].source == row.source


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, "ping\n=>"),
        ({"is_chat": True}, "User: ping\nAssistant:"),
        (
            {"is_chat": True, "chat_joints": {"start>user": [27], "user>assistant": [29], "assistant>user": []}},
            "<ping>",
        ),
    ],
)
def test_encode_inputs_strips_prompt_for_legacy_spec(checkpoints, overrides, expected):
    task = build_task(checkpoints / "tiny-gpt2", keeps_whitespace=False, **overrides)
    rows = task.encode_inputs([Input("  ping \r\n"), Input(" ping ", turns=(Turn("user", " ping "),))])
    assert [task.tokenizer.decode(row.source) for row in rows] == [expected] * 2
