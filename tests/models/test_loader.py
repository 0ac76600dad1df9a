"""Tests of loading checkpoints and stored versions that are unusual, unsupported or damaged."""

import io
import json
import shutil

import pytest
import sentencepiece

from finetune.errors import DamagedModel, InvalidInput
from finetune.models.loader import read_config, read_tokenizer
from finetune.registry.artifact import ADAPTER_FILE
from finetune.training.verification import reload_model
from tests.support.tiny_models import CALIBRATION_TEXT_PATH, TrainedModelFixture, build_task


def copy_without_weights(checkpoints, name, directory, **config):
    shutil.copytree(checkpoints / name, directory, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return directory


def test_read_tokenizer_converts_spiece_model(checkpoints, tmp_path):
    shutil.copy(checkpoints / "tiny-t5/config.json", tmp_path)
    model_proto = io.BytesIO()
    token_ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        input=CALIBRATION_TEXT_PATH, model_writer=model_proto, vocab_size=200, minloglevel=2, **token_ids
    )
    (tmp_path / "spiece.model").write_bytes(model_proto.getvalue())
    expected = sentencepiece.SentencePieceProcessor(model_proto=model_proto.getvalue()).encode("The tea is cold.")
    assert build_task(tmp_path).tokenizer.encode(["The tea is cold."]) == [expected]


@pytest.mark.parametrize(
    ("file_name", "content", "cause"),
    [
        ("tokenizer_config.json", '{"tokenizer_class": "ByT5Tokenizer"}', "Python-only"),
        ("tokenizer_config.json", "{", "cannot be loaded"),
        ("tokenizer.json", "{}", "cannot be loaded"),
    ],
)
def test_read_tokenizer_rejects_unloadable_files(checkpoints, tmp_path, file_name, content, cause):
    (copy_without_weights(checkpoints, "tiny-t5", tmp_path) / file_name).write_text(content)
    with pytest.raises(InvalidInput, match=cause):
        read_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("name", "config", "cause"),
    [
        ("tiny-llama", {"is_causal": False}, "is_causal"),
        ("tiny-bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("tiny-bert", {"hidden_size": "wide"}, "hidden_size"),
        ("tiny-bert", {"num_attention_heads": 5}, "attention heads"),
        ("tiny-bert", {"model_type": ["bert"]}, "not supported"),
        ("tiny-t5", {"feed_forward_proj": "a-b-c"}, "rejects"),
    ],
)
def test_read_config_rejects_unsupported_settings(checkpoints, tmp_path, name, config, cause):
    with pytest.raises(InvalidInput, match=cause):
        read_config(copy_without_weights(checkpoints, name, tmp_path, **config))


def test_read_config_ignores_position_embedding_type_for_modernbert(checkpoints, tmp_path):
    copy_without_weights(checkpoints, "tiny-modernbert", tmp_path, position_embedding_type="sans_pos")
    assert read_config(tmp_path)[0].__name__ == "ModernBert"


@pytest.mark.parametrize("content", [b'{"trunc', None])
@pytest.mark.parametrize(
    "file_name",
    ["tokenizer.json", "phrases.json", "adapter_config.json", "adapter_model.safetensors", "model.safetensors"],
)
def test_reload_model_names_damaged_or_missing_file(checkpoints, tmp_path, file_name, content):
    rank = None if file_name == "model.safetensors" else 4
    fixture = TrainedModelFixture.create(checkpoints / "byte-gpt2", use_cpu_kernels=False, rank=rank)
    artifact = fixture.save_artifact(tmp_path)
    path = tmp_path / file_name
    path.unlink()
    if content:
        path.write_bytes(content)
    with pytest.raises(DamagedModel, match=f"file {file_name} of m:1"):
        reload_model(artifact, fixture.compute)


def test_reload_model_rejects_adapter_with_misnamed_tensor(checkpoints, tmp_path):
    fixture = TrainedModelFixture.create(checkpoints / "tiny-bert")
    artifact = fixture.save_artifact(tmp_path)
    adapter_path = tmp_path / ADAPTER_FILE
    adapter_path.write_bytes(adapter_path.read_bytes().replace(b"self.query", b"self.qeury", 1))
    with pytest.raises(DamagedModel, match="qeury"):
        reload_model(artifact, fixture.compute)
