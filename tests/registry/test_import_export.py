"""Tests that models keep their predictions when exported to, or imported from, transformers, peft and ONNX."""

import json
import shutil
import zipfile

import numpy as np
import onnxruntime
import peft
import pytest
import torch
import transformers as hf
from huggingface_hub import InferenceClient

from finetune.errors import FinetuneError
from tests.support.model_card import run_readme
from tests.support.server import CLASSIFICATION_CSV, FAST_HYPERPARAMETERS

TEXTS = ["ten ten 4", "Ada went to the old market in New York to buy fruit and stripes"]


@pytest.fixture(scope="module")
def fp32_job(service):
    return service.train(
        CLASSIFICATION_CSV,
        model="tiny-bert",
        suffix="reference",
        precision="fp32",
        hyperparameters=FAST_HYPERPARAMETERS,
    )


def fetch_probabilities(service, model, labels):
    return np.array([[entry["scores"][label] for label in labels] for entry in service.classify(model, TEXTS)["data"]])


def save_peft_adapter(directory, base_directory, auto_class, task_type, model_options=None, **lora_options):
    """Save a random adapter with peft, and return the peft model and its tokenizer."""
    torch.manual_seed(0)
    base_model = auto_class.from_pretrained(base_directory, **model_options or {})
    model = peft.get_peft_model(base_model, peft.LoraConfig(task_type=task_type, **lora_options))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.normal_(std=0.1)
    model.save_pretrained(directory)
    return model.eval(), hf.AutoTokenizer.from_pretrained(base_directory)


@pytest.mark.parametrize("export_format", ["adapter", "merged", "onnx"])
def test_export_matches_served_scores_and_round_trips(
    service, fp32_job, checkpoints, tmp_path, monkeypatch, export_format
):
    archive_path = tmp_path / "model.zip"
    model_directory = tmp_path / "model"
    service.export("reference", archive_path, export_format)
    zipfile.ZipFile(archive_path).extractall(model_directory)
    inputs = hf.AutoTokenizer.from_pretrained(model_directory)(TEXTS, padding=True, return_tensors="pt")
    labels = list(fp32_job["report"]["labels"])
    expected = fetch_probabilities(service, "reference", labels)
    if export_format == "onnx":
        session = onnxruntime.InferenceSession(model_directory / "model.onnx")
        (logits,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    else:
        weights_directory = checkpoints / "tiny-bert" if export_format == "adapter" else model_directory
        model = hf.AutoModelForSequenceClassification.from_pretrained(weights_directory, num_labels=4)
        if export_format == "adapter":
            model = peft.PeftModel.from_pretrained(model, model_directory)
        logits = model(**inputs).logits.detach()
        imported_name = f"reimported-{export_format}"
        service.import_model(archive_path, imported_name)
        assert fetch_probabilities(service, imported_name, labels) == pytest.approx(expected, abs=1e-4)
    assert torch.as_tensor(logits).softmax(1).numpy() == pytest.approx(expected, abs=1e-4)

    (tmp_path / "tiny-bert").symlink_to(checkpoints / "tiny-bert")
    text = "stripes😡 " + "ten " * 130 + "fruit " * 200
    variables = run_readme(tmp_path, monkeypatch, text)
    (prediction,) = service.classify("reference", text)["data"]
    assert variables["answer"] == prediction["label"]
    readme_scores = dict(zip(variables["labels"], variables["scores"], strict=True))
    assert readme_scores == pytest.approx(prediction["scores"], abs=1e-4)


@pytest.mark.parametrize(
    ("base", "lora_options"),
    [
        ("tiny-bert", {"use_rslora": True, "rank_pattern": {"query": 3}, "alpha_pattern": {"value": 40}}),
        ("tiny-bert", {"target_modules": "all-linear"}),
        ("tiny-distilbert", {"target_modules": ["q_lin", "lin2"]}),
        ("tiny-roberta", {}),
    ],
)
def test_imported_classifier_adapter_matches_peft(service, checkpoints, tmp_path, base, lora_options):
    model, tokenizer = save_peft_adapter(
        tmp_path,
        checkpoints / base,
        hf.AutoModelForSequenceClassification,
        "SEQ_CLS",
        {"num_labels": 3},
        **lora_options,
    )
    imported = service.import_model(tmp_path, "external", base=base, labels=["z", "a", "m"])
    expected = model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.softmax(1).detach().numpy()
    assert fetch_probabilities(service, imported["id"], "zam") == pytest.approx(expected, abs=1e-4)
    assert "imported from" in service.request("GET", f"/v1/models/{imported['id']}/card")


@pytest.mark.parametrize("task", ["summarization", "translation"])
def test_imported_t5_adapter_matches_peft_through_inference_client(service, checkpoints, tmp_path, task):
    model, tokenizer = save_peft_adapter(tmp_path, checkpoints / "tiny-flan", hf.AutoModelForSeq2SeqLM, "SEQ_2_SEQ_LM")
    service.import_model(tmp_path, task, base="tiny-flan", task=task, prefix="")
    output_ids = model.generate(**tokenizer(TEXTS[1], return_tensors="pt"), max_new_tokens=6)[0]
    client_method = getattr(InferenceClient(f"{service.url}/hf/{task}", token="unused"), task)
    output = client_method(TEXTS[1], generate_parameters={"max_new_tokens": 6})
    output_key = "summary_text" if task == "summarization" else "translation_text"
    assert output[output_key] == tokenizer.decode(output_ids, skip_special_tokens=True)


def test_import_token_classifier_accepts_any_tag_order(service, checkpoints):
    tags = ["B-PER", "I-LOC", "O", "B-LOC"]
    model = hf.AutoModelForTokenClassification.from_pretrained(
        checkpoints / "tiny-bert", id2label=dict(enumerate(tags))
    )
    with torch.no_grad():
        model.classifier.bias[3] = 9
    model.save_pretrained(checkpoints / "tagger")
    hf.AutoTokenizer.from_pretrained(checkpoints / "tiny-bert").save_pretrained(checkpoints / "tagger")
    assert service.import_model("tagger", "tagger")["labels"] == ["PER", "LOC"]
    entities = InferenceClient(f"{service.url}/hf/tagger", token="unused").token_classification("New  Yorkers")
    assert [(entity.entity_group, entity.word, entity.start) for entity in entities] == [
        ("LOC", "New", 0),
        ("LOC", "Yorkers", 5),
    ]


@pytest.mark.parametrize(
    ("base", "lora_options", "cause"),
    [
        ("tiny-bert", {"use_dora": True}, "use_dora"),
        ("tiny-bert", {"bias": "all"}, "bias all"),
        ("tiny-bert", {"target_modules": ["word_embeddings"]}, "word_embeddings"),
        ("tiny-bert", {"modules_to_save": ["LayerNorm"]}, "LayerNorm"),
        ("half-bert-without-pooler", {}, "pooler"),
    ],
)
def test_import_rejects_unsupported_adapter_and_names_cause(service, checkpoints, tmp_path, base, lora_options, cause):
    save_peft_adapter(tmp_path, checkpoints / base, hf.AutoModelForSequenceClassification, "SEQ_CLS", **lora_options)
    with pytest.raises(FinetuneError, match=cause):
        service.import_model(tmp_path, "rejected", base=base)
    assert "rejected:1" not in service.list_model_ids()


def test_import_from_hub_serves_pretrained_classifiers(service):
    service.import_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "sst")
    predictions = service.classify("sst", ["A delight.", "A bore."])["data"]
    assert [prediction["label"] for prediction in predictions] == ["POSITIVE", "NEGATIVE"]
    service.import_model("dslim/bert-base-NER", "ner")
    entities = service.extract("ner", "Ada Lovelace lived in London.")["data"][0]["entities"]
    assert [(entity["label"], entity["text"]) for entity in entities] == [("PER", "Ada Lovelace"), ("LOC", "London")]


def test_import_rejects_tokenizer_config_that_references_a_file(service, checkpoints, tmp_path):
    save_peft_adapter(tmp_path, checkpoints / "tiny-bert", hf.AutoModelForSequenceClassification, "SEQ_CLS")
    shutil.copy(checkpoints / "tiny-bert/tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"vocab": str(tmp_path / "marker")}))
    with pytest.raises(FinetuneError, match="sets vocab"):
        service.import_model(tmp_path, "rejected", base="tiny-bert")
