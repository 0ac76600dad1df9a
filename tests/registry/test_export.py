"""Tests that the usage example in each export's README gives the same predictions as serving."""

import json
import shutil

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer

from finetune.data.examples import Input
from finetune.engine.core import DecoderCore, create_sequence_group
from finetune.engine.request import EngineRequest
from finetune.models.loader import read_config, read_tokenizer
from finetune.schemas.inference import PredictRequest, SamplingParams
from finetune.tasks import list_task_names
from finetune.tasks.specs import build_base_spec
from tests.support.model_card import run_readme
from tests.support.tiny_models import TrainedModelFixture, export_version

TEXT = " Ada wants her refund😡 in Porto, [SEP] unquestionably. "
LEGACY_SPEC = {"keeps_whitespace": False}


@torch.inference_mode()
def serve_item(fixture, item):
    task = fixture.task
    model = fixture.trainable_model.build_model()
    (row,) = task.encode_inputs([item])
    if not task.definition.is_generative:
        return task.build_prediction(
            item, row, task.compute_outputs(model, [row])[0].numpy(), PredictRequest(model="m", input="")
        )
    group = create_sequence_group(task, model.backbone, row.source, SamplingParams())
    return DecoderCore(model.backbone).run_to_completion(EngineRequest(model, [group]))[0].text


def test_classifier_export_matches_serving_on_long_text_with_emoji(checkpoints, tmp_path, monkeypatch):
    fixture = TrainedModelFixture.create(checkpoints / "tiny-bert", pair_column="second")
    export_version(fixture, tmp_path, "merged")
    text = TEXT * 12
    expected = serve_item(fixture, Input(text, "late🎉"))
    variables = run_readme(tmp_path, monkeypatch, text, "late🎉")
    assert len(variables["encoding"].ids) > 177
    assert variables["answer"] == expected["label"]
    assert dict(zip(variables["labels"], variables["scores"], strict=True)) == pytest.approx(expected["scores"], 1e-3)
    tokenizer = Tokenizer.from_file(str(tmp_path / "model/tokenizer.json"))
    assert (tokenizer.truncation, tokenizer.padding) == (None, None)
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "model").tokenize("Porto🎉") == ["porto", "[UNK]"]


def test_token_classification_export_matches_serving(checkpoints, tmp_path, monkeypatch):
    fixture = TrainedModelFixture.create(checkpoints / "tiny-distilbert", task="token_classification")
    export_version(fixture, tmp_path, "merged")
    expected = [(entity["label"], entity["text"]) for entity in serve_item(fixture, Input(TEXT))["entities"]]
    assert run_readme(tmp_path, monkeypatch, TEXT)["answer"] == expected != []


def test_question_answering_export_matches_serving(checkpoints, tmp_path, monkeypatch):
    fixture = TrainedModelFixture.create(
        checkpoints / "tiny-bert", task="question_answering", pair_column="context", max_tokens=3
    )
    export_version(fixture, tmp_path, "adapter")
    for question in ("Who?", "Where is it?", "What does she want?"):
        expected = serve_item(fixture, Input(question, TEXT))["answer"]
        assert run_readme(tmp_path, monkeypatch, question, TEXT)["answer"] == expected


@pytest.mark.parametrize(("export_format", "rank"), [("adapter", 4), (None, None)])
def test_bart_export_overrides_generation_config_of_base_model(checkpoints, tmp_path, monkeypatch, export_format, rank):
    base_directory = shutil.copytree(checkpoints / "tiny-bart", tmp_path / "base")
    config = json.loads((base_directory / "generation_config.json").read_text()) | {"_from_model_config": False}
    config |= {"no_repeat_ngram_size": 1, "num_beams": 4, "forced_eos_token_id": 2, "min_length": 30}
    (base_directory / "generation_config.json").write_text(json.dumps(config))
    fixture = TrainedModelFixture.create(base_directory, rank=rank, prefix="", max_tokens=12)
    export_version(fixture, tmp_path, export_format)
    assert run_readme(tmp_path, monkeypatch, TEXT)["answer"] == serve_item(fixture, Input(TEXT)) != ""


@pytest.mark.parametrize(
    ("base", "overrides"),
    [
        ("tiny-flan", {}),
        ("tiny-llama", {"system_prompt": "Answer `now`."}),
        ("byte-gpt2", {"is_chat": True}),
        ("byte-gpt2", {"suffix": "\n=>"}),
        ("byte-gpt2", {}),
        ("byte-gpt2", LEGACY_SPEC | {"suffix": "\n=>"}),
        ("byte-gpt2", LEGACY_SPEC | {"is_chat": True, "chat": None, "system_prompt": "S"}),
        (
            "tiny-llama",
            LEGACY_SPEC
            | {"chat": None, "chat_joints": {"start>user": [5], "user>assistant": [6], "assistant>user": [7]}},
        ),
    ],
)
def test_generative_export_matches_serving(checkpoints, tmp_path, monkeypatch, base, overrides):
    family, config = read_config(checkpoints / base)
    spec = build_base_spec(list_task_names(family.architecture)[0], family, config, read_tokenizer(checkpoints / base))
    fixture = TrainedModelFixture.create(checkpoints / base, **spec.model_dump() | {"max_tokens": 12} | overrides)
    export_version(fixture, tmp_path, "merged")
    assert run_readme(tmp_path, monkeypatch, TEXT)["answer"] == serve_item(fixture, Input(TEXT)) != ""
