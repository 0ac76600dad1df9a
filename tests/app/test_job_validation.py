"""Tests of job previews and of the validation at submission, on a live service."""

import random
import shutil

import pytest
import safetensors.torch

from tests.support.server import CLASSIFICATION_CSV, GENERATION_JSONL, JOBS_PATH, assert_error_response

EMPTY_SAFETENSORS = safetensors.torch.save({}).decode()
PREVIEW_PATH = f"{JOBS_PATH}/preview"


def post_job(service, content, **fields):
    """Upload `content`, submit a job on it, and return the HTTP response."""
    return service.http.post(JOBS_PATH, json={"training_file": service.upload_text(content)} | fields)


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"training_file": "file-none"}, 404, "file-none"),
        ({"training_file": 5}, 422, "training_file"),
        ({"epochs": 3}, 422, "epochs: There is no such field"),
        ({"hyperparameters": {"n_epochs": 0}}, 422, "hyperparameters.n_epochs"),
        ({"hyperparameters": {"max_length": 513}}, 422, "limit of 512 tokens"),
        ({"precision": "fp8"}, 422, "precision"),
        ({"suffix": "../up"}, 422, "suffix"),
        ({"suffix": "gpt2"}, 422, "name of a base"),
        ({"columns": {"target": "tag"}}, 422, "no column 'tag'"),
        ({"task": "summarization"}, 422, "tiny-bert is for classification"),
        ({"model": "../tiny-bert"}, 422, "or a directory under FINETUNE_MODEL_DIR"),
        ({"model": "pets:99"}, 404, "pets:99"),
    ],
)
def test_create_job_rejects_invalid_field(service, fields, status, message):
    response = post_job(service, CLASSIFICATION_CSV, **{"model": "tiny-bert"} | fields)
    assert message in assert_error_response(response, status)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": '{"model_type": "bert"}', "pytorch_model.bin": ""}, "safetensors"),
        (
            {"config.json": '{"model_type": "custom", "auto_map": {}}', "model.safetensors": EMPTY_SAFETENSORS},
            "Supported: bert",
        ),
        ({"config.json": '{"model_type": "bert"}', "model.safetensors": EMPTY_SAFETENSORS}, "no tokenizer"),
        ({"config.json": "{", "model.safetensors": EMPTY_SAFETENSORS}, "config.json"),
    ],
)
def test_create_job_rejects_unsupported_checkpoint(service, checkpoints, tmp_path, files, message):
    directory = checkpoints / tmp_path.name
    directory.mkdir()
    for name, content in files.items():
        (directory / name).write_text(content)
    assert message in assert_error_response(post_job(service, CLASSIFICATION_CSV, model=directory.name), 422)


def test_create_job_rejects_symlink_out_of_model_directory(service, checkpoints, tmp_path):
    (checkpoints / "a link").symlink_to(shutil.copytree(checkpoints / "tiny-bert", tmp_path / "outside"))
    assert "or a directory" in assert_error_response(post_job(service, CLASSIFICATION_CSV, model="a link"), 422)


def test_chinese_text_selects_multilingual_base_and_rejects_english_base(service):
    content = "text,label\n" + "房间很干净，早餐丰富。,好\n隔音太差，睡不着觉。,差\n" * 5
    assert "multilingual" in service.preview(service.upload_text(content))["model"]
    assert "cannot read" in assert_error_response(post_job(service, content, model="tiny-bert"), 422)


def test_create_job_rejects_target_with_out_of_vocabulary_characters(service):
    response = post_job(service, '{"text": "a", "summary": "{1}"}', model="tiny-t5")
    assert "no token for '{}'" in assert_error_response(response, 422)


def test_create_job_and_preview_reject_out_of_vocabulary_language(service):
    rng = random.Random(0)
    sentences = ["".join(rng.choices("我想退款订单还没到请帮忙查询", k=12)) for _ in range(40)]
    zh_en_rows = [f"{sentence},Where is order {index}?\n" for index, sentence in enumerate(sentences)]
    en_zh_rows = [f"Where is order {index}?,{sentence}\n" for index, sentence in enumerate(sentences)]
    for header, rows, message in (
        ("zh,en", zh_en_rows, "cannot read 100%"),
        ("en,zh", en_zh_rows, "write 40 of the 40"),
    ):
        body = {"training_file": service.upload_text(f"{header}\n{''.join(rows)}"), "model": "tiny-t5"}
        for path in (JOBS_PATH, PREVIEW_PATH):
            assert message in assert_error_response(service.http.post(path, json=body), 422)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"revision": "main"}, "revision applies"),
        ({"format": {"sheet": "March"}}, "format.sheet does not apply"),
        ({"search": {"models": ["tiny-roberta"]}}, "must be one of search.models"),
    ],
)
def test_preview_rejects_inapplicable_field(service, classification_job, fields, message):
    body = {"training_file": classification_job["training_file"], "model": "tiny-bert"} | fields
    assert message in assert_error_response(service.http.post(PREVIEW_PATH, json=body), 422)


def test_preview_resolves_defaults_without_creating_job(service):
    job_count = len(service.request("GET", JOBS_PATH)["data"])
    preview = service.preview(service.upload_text(GENERATION_JSONL, "echoes.jsonl"))
    assert (preview["task"], preview["model"], preview["suffix"]) == ("generation", "openai-community/gpt2", "echoes")
    assert preview["report"]["examples"][0] == {"text": "ping", "target": "pong"}
    assert len(service.request("GET", JOBS_PATH)["data"]) == job_count


def test_preview_reports_token_counts_and_duration_estimate(service):
    file_id = service.upload_text(f"text,label\n{'word ' * 600},a\nshort,b\n")

    def get_report(**fields):
        return service.preview(file_id, model="tiny-bert", **fields)["report"]

    report = get_report()
    assert (report["rows"]["windowed"], report["rows"]["truncated"]) == (1, 0)
    assert report["input_tokens"]["max"] == 600 + 32 + 2 * 2  # two overlapping windows, each with [CLS] and [SEP]
    short_run_seconds = get_report(hyperparameters={"max_steps": 1000})["estimated_seconds"]
    long_run_seconds = get_report(hyperparameters={"max_steps": 10_000})["estimated_seconds"]
    assert long_run_seconds == pytest.approx(10 * short_run_seconds, rel=0.05)
    assert short_run_seconds >= 30
    assert get_report(long_text="truncate")["rows"]["truncated"] == 1
