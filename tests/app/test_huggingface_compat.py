"""Tests of the `/hf` route, with huggingface_hub's unmodified `InferenceClient` and with plain HTTP.

Every parameter must be either applied or rejected by name.
"""

import pytest
import transformers
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError, ValidationError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def post_hf(service, model, inputs, **parameters):
    return service.http.post(f"/hf/{model}", json={"inputs": inputs, "parameters": parameters})


def test_inference_client_classifies_and_generates(service, classification_job, generation_job):
    classifier = InferenceClient(f"{service.url}/hf/pets", token="unused")
    best, _ = classifier.text_classification("ten ten", top_k=2)
    assert (best.label, best.score) == ("10", service.classify("pets", "ten ten")["data"][0]["score"])

    generator = InferenceClient(f"{service.url}/hf/echoes:1", token="unused")
    assert generator.text_generation("ping", do_sample=False, return_full_text=True) == "pingpong"
    assert generator.text_generation("tick", max_new_tokens=2, details=True).details.finish_reason == "length"
    assert "".join(generator.text_generation("tick", stream=True)) == "tock 茶🙂 tock"
    with pytest.raises((ValidationError, HfHubHTTPError), match="typical_p"):
        generator.text_generation("tick", typical_p=0.5)


def test_hf_route_applies_classifier_parameters(service, classification_job):
    (scores,) = post_hf(service, "pets", "fruit fruit 1", function_to_apply="softmax").json()
    assert len(scores) == 4
    assert post_hf(service, "pets", "fruit fruit 1", min_score=scores[1]["score"]).json() == [scores[:2]]
    assert post_hf(service, "pets", "fruit fruit 1", min_score=1).json() == [[]]
    long_text = "ten " * 600 + "fruit " * 2000
    ((best,),) = post_hf(service, "pets", long_text, truncation=True, top_k=1).json()
    assert best["score"] == service.classify("pets", long_text, long_text="truncate")["data"][0]["score"]


def test_hf_route_zero_temperature_is_greedy_despite_top_p(service, generation_job):
    response = post_hf(service, "echoes", "ping", temperature=0, top_p=0.9, num_beams=2)
    assert response.raise_for_status().json()[0]["generated_text"] == "pong"


def test_hf_route_do_sample_false_overrides_temperature(service, generation_job):
    (greedy,) = post_hf(service, "echoes", "ping", do_sample=False, temperature=90, seed=1).json()
    (sampled,) = post_hf(service, "echoes", "ping", do_sample=True, temperature=90, seed=1).json()
    assert greedy["generated_text"] == "pong"
    assert sampled["generated_text"] != "pong"


def test_hf_route_max_length_includes_prompt(service, generation_job):
    prompt_token_count = service.generate("echoes", "tick")["usage"]["prompt_tokens"]
    (result,) = post_hf(service, "echoes", "tick", max_length=prompt_token_count + 2, details=True).json()
    assert result["details"]["generated_tokens"] == 2


@pytest.fixture(scope="module")
def extraction_models(service, checkpoints):
    """Imports an untrained question answering model and an untrained token classification model."""
    base_directory = checkpoints / "tiny-bert"
    for name, model_class, config in (
        ("hf-qa", transformers.AutoModelForQuestionAnswering, {}),
        ("hf-ner", transformers.AutoModelForTokenClassification, {"id2label": {0: "O", 1: "B-X"}}),
    ):
        model_class.from_pretrained(base_directory, **config).save_pretrained(checkpoints / name)
        transformers.AutoTokenizer.from_pretrained(base_directory).save_pretrained(checkpoints / name)
        service.import_model(name, name)


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        ("pets", {"function_to_apply": "sigmoid"}),
        ("pets", {"temperature": 0.5}),
        ("hf-qa", {"top_k": 3}),
        ("hf-qa", {"max_answer_len": 2}),
        ("hf-qa", {"handle_impossible_answer": True}),
        ("hf-ner", {"aggregation_strategy": "max"}),
        ("hf-ner", {"ignore_labels": []}),
        ("hf-ner", {"stride": 8}),
        ("echoes", {"min_score": 0.5}),
        ("echoes", {"max_new_tokens": 0}),
        ("echoes", {"tgt_lang": "fr"}),
    ],
    ids=str,
)
def test_hf_route_rejects_unsupported_parameter_by_name(
    service, classification_job, generation_job, extraction_models, model, parameters
):
    inputs = {"question": "Who?", "context": "Ada did."} if model == "hf-qa" else "ping"
    assert post_hf(service, model, inputs).status_code == 200
    response = post_hf(service, model, inputs, **parameters)
    assert response.status_code == 422
    (name,) = parameters
    assert name in response.json()["error"]
