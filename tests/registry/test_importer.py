"""Tests that an imported checkpoint matches transformers' `generate` and `pipeline`, or is rejected with the cause."""

import json
import shutil

import pytest
import torch
import transformers as hf

from finetune.errors import FinetuneError
from finetune.registry.artifact import Artifact
from tests.support.generation import seed_hf_sampling
from tests.support.model_card import run_readme

PROMPTS = ["Hi", "The tea is cold and nobody came to the counter.", "one two three one two"]
BEAM_SEARCH_CONFIG = {"num_beams": 3, "min_length": 5, "max_length": 14, "no_repeat_ngram_size": 2}


def copy_checkpoint(checkpoints, base, name, **generation_config):
    directory = shutil.copytree(checkpoints / base, checkpoints / name)
    path = directory / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | generation_config | {"_from_model_config": False}))
    return directory


def generate_hf_texts(directory, **options):
    is_seq2seq = hf.AutoConfig.from_pretrained(directory).is_encoder_decoder
    model = (hf.AutoModelForSeq2SeqLM if is_seq2seq else hf.AutoModelForCausalLM).from_pretrained(directory)
    tokenizer = hf.AutoTokenizer.from_pretrained(directory)
    texts = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        with seed_hf_sampling(7):
            output_ids = model.generate(**inputs, **options)[0]
        prompt_length = 0 if is_seq2seq else inputs.input_ids.shape[1]
        texts.append(tokenizer.decode(output_ids[prompt_length:], skip_special_tokens=True))
    return texts


def post_hf_inference(service, model, inputs, **parameters):
    return service.request("POST", f"/hf/{model}", json={"inputs": inputs, "parameters": parameters})


def generate_served_texts(service, imported, **options):
    body = {"model": imported["id"], "input": PROMPTS, **options}
    return [entry["text"] for entry in service.request("POST", imported["route"], json=body)["data"]]


def save_classifier(checkpoints, name, **config):
    torch.manual_seed(0)
    model = hf.AutoModelForSequenceClassification.from_pretrained(checkpoints / "tiny-bert", **config)
    model.save_pretrained(checkpoints / name)
    hf.AutoTokenizer.from_pretrained(checkpoints / "tiny-bert").save_pretrained(checkpoints / name)
    return hf.pipeline("text-classification", checkpoints / name)


@pytest.mark.parametrize(
    ("base", "config"),
    [
        ("tiny-bart", BEAM_SEARCH_CONFIG | {"forced_bos_token_id": 0, "forced_eos_token_id": 2, "length_penalty": 2.0}),
        ("tiny-bart", {"max_new_tokens": 70}),
        ("tiny-flan", {"max_length": 9, "repetition_penalty": 1.5}),
        ("byte-gpt2", {"max_new_tokens": 30, "eos_token_id": list(range(0, 257, 9))}),
        ("byte-gpt2", {"max_new_tokens": 9, "do_sample": True, "temperature": 1.5, "suppress_tokens": [*range(99)]}),
        *(
            (
                "byte-gpt2",
                {"max_new_tokens": 20, "num_beams": 3, "eos_token_id": list(range(0, 257, 9))}
                | {"early_stopping": early_stopping, "length_penalty": 2.0},
            )
            for early_stopping in (True, False, "never")
        ),
    ],
)
def test_import_applies_generation_config(service, checkpoints, tmp_path, base, config):
    directory = copy_checkpoint(checkpoints, base, tmp_path.name, **config)
    imported = service.import_model(directory.name, "configured")
    expected = generate_hf_texts(directory)
    assert any(expected)
    assert generate_served_texts(service, imported, seed=7) == expected


def test_request_options_override_generation_config(service, checkpoints):
    directory = copy_checkpoint(checkpoints, "tiny-bart", "beam-bart", **BEAM_SEARCH_CONFIG, forced_eos_token_id=2)
    imported = service.import_model(directory.name, "overridden")
    expected = generate_hf_texts(directory, num_beams=1, no_repeat_ngram_size=0, max_new_tokens=20)
    assert generate_served_texts(service, imported, num_beams=1, no_repeat_ngram_size=0, max_tokens=20) == expected
    expected = generate_hf_texts(directory, num_beams=1, do_sample=True, temperature=0.7)
    assert generate_served_texts(service, imported, temperature=0.7, seed=7) == expected
    for options in (
        {"max_length": 7, "length_penalty": 0.5},
        {"do_sample": False, "temperature": 2.0, "max_new_tokens": 5},
        {"do_sample": True, "num_beams": 1},
    ):
        results = post_hf_inference(service, imported["id"], PROMPTS, generate_parameters=options, seed=7)
        assert [result["summary_text"] for result in results] == generate_hf_texts(directory, **options)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"encoder_no_repeat_ngram_size": 3}, "encoder_no_repeat_ngram_size"),
        ({"num_beams": 50}, "num_beams"),
        ({"num_beams": 2, "do_sample": True}, "do_sample"),
    ],
)
def test_import_rejects_unsupported_generation_config(service, checkpoints, tmp_path, config, cause):
    directory = copy_checkpoint(checkpoints, "byte-gpt2", tmp_path.name, **config)
    with pytest.raises(FinetuneError, match=cause):
        service.import_model(directory.name, "rejected")


def test_export_of_imported_model_matches_serving(service, checkpoints, tmp_path, monkeypatch):
    config = {"max_length": 30, "num_beams": 2, "eos_token_id": list(range(0, 257, 9)), "no_repeat_ngram_size": 2}
    imported = service.import_model(copy_checkpoint(checkpoints, "byte-gpt2", "exported", **config).name, "exported")
    service.export(imported["id"], tmp_path / "model.zip")
    shutil.unpack_archive(tmp_path / "model.zip", tmp_path / "model")
    expected = service.generate(imported["id"], PROMPTS[0])["data"]
    assert run_readme(tmp_path, monkeypatch, PROMPTS[0])["answer"] == expected[0]["text"]
    assert service.generate(service.import_model(tmp_path / "model.zip", "again")["id"], PROMPTS[0])["data"] == expected


def test_chat_base_model_stops_at_every_special_eos_token(checkpoints, tmp_path):
    directory = shutil.copytree(checkpoints / "tiny-llama", tmp_path / "base")
    tokenizer = hf.AutoTokenizer.from_pretrained(directory)
    tokenizer.add_tokens(["<|turn|>"], special_tokens=True)
    tokenizer.save_pretrained(directory)
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 257]}))
    assert Artifact("base", directory, None, None, "fp32").load_task().stop_tokens == [0, 257]


def test_import_applies_prefix_to_t5(service, checkpoints):
    prefixed_model = service.import_model("tiny-flan", "prefixed", prefix="one two ")
    plain_model = service.import_model("tiny-flan", "unprefixed")
    response = service.summarize(prefixed_model["id"], "Hi", max_tokens=6)
    expected = service.summarize(plain_model["id"], "one two Hi", max_tokens=6)
    assert (response["data"], response["usage"]) == (expected["data"], expected["usage"])


@pytest.mark.parametrize("problem_type", [None, "regression"])
def test_imported_single_output_model_matches_pipeline(service, checkpoints, tmp_path, problem_type):
    pipeline = save_classifier(checkpoints, tmp_path.name, id2label={0: "relevance"}, problem_type=problem_type)
    imported = service.import_model(tmp_path.name, "ranker")
    for options in ({}, {"function_to_apply": "sigmoid"}, {"function_to_apply": "none"}):
        (expected,) = pipeline(PROMPTS[1], **options)
        assert post_hf_inference(service, imported["id"], PROMPTS[1], **options) == [
            [pytest.approx(expected, abs=1e-5)]
        ]


def test_import_rejects_multi_output_regression(service, checkpoints):
    save_classifier(checkpoints, "three-values", num_labels=3, problem_type="regression")
    with pytest.raises(FinetuneError, match="Regression with 3 outputs"):
        service.import_model("three-values", "rejected")


@pytest.mark.parametrize(
    "fields", [{"labels": ["a", "b"]}, {"pairs": True}, {"prefix": "x: "}, {"base": "tiny-gpt2"}, {"revision": "main"}]
)
def test_import_rejects_inapplicable_request_field(service, fields):
    response = service.http.post("/v1/models/import", json={"name": "rejected", "source": "byte-gpt2", **fields})
    assert (response.status_code, response.json()["error"]["param"]) == (422, *fields)


def test_import_of_export_accepts_new_labels_but_not_new_task(service, classification_job, tmp_path):
    service.export("pets", tmp_path / "pets.zip")
    assert service.import_model(tmp_path / "pets.zip", "renamed", labels=list("abcd"))["labels"] == list("abcd")
    with pytest.raises(FinetuneError, match="task cannot be changed"):
        service.import_model(tmp_path / "pets.zip", "rejected", task="multilabel")
