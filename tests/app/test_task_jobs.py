"""End-to-end tests of each task on a live service: training, the inference route and the model card's example."""

import io
import random
import shutil
import zipfile

import pytest

from tests.support.data_files import build_csv, build_json_lines
from tests.support.model_card import run_readme
from tests.support.server import assert_error_response

HYPERPARAMETERS = {"max_steps": 120, "learning_rate": 3e-3, "batch_size": 8}
FILLER_WORDS = "the a of to in and it is was for on that with as at by".split()
TOWNS = ["Leeds", "York", "New Haven", "Bath"]
PEOPLE = ["Ada", "Grace", "Mary Ann"]


def generate_filler(seed, word_count=5):
    return " ".join(random.Random(seed).choices(FILLER_WORDS, k=word_count))


@pytest.fixture
def run_card_example(service, checkpoints, tmp_path, monkeypatch):
    """A function that exports `model`, and returns what its card's example computes for `text` and `text_pair`."""

    def run_example(model, text, text_pair=""):
        archive = service.http.get(f"/v1/models/{model}/export").content
        zipfile.ZipFile(io.BytesIO(archive)).extractall(tmp_path / "model")
        assert not (tmp_path / "model/evaluation.json").exists()
        for name in ("tiny-bert", "byte-gpt2", "tiny-llama"):
            shutil.copytree(checkpoints / name, tmp_path / name)
        return run_readme(tmp_path, monkeypatch, text, text_pair)["answer"]

    return run_example


def test_multilabel_job_uses_multiple_text_columns(service, run_card_example):
    rows = [("Subject", "Body", "Tags")]
    for index in range(200):
        tags = random.Random(index).sample(["bill", "card", "loan"], index % 3)
        rows.append((" ".join(tags[:1]), f"{generate_filler(index)} {' '.join(tags[1:])}", "|".join(tags)))
    hyperparameters = HYPERPARAMETERS | {"max_steps": 300}
    job = service.train(
        build_csv(rows), "topics.csv", precision="fp32", model="tiny-bert", hyperparameters=hyperparameters
    )
    assert (job["task"], job["columns"]["text"], job["beats_baseline"]) == ("multilabel", ["Subject", "Body"], True)

    inputs = [{"subject": "loan", "Body": f"{generate_filler(2)} bill"}, "it is for the a"]
    two_labels, no_labels = service.classify("topics", inputs)["data"]
    assert sorted(two_labels["labels"]) == ["bill", "loan"]
    assert (no_labels["labels"], len(no_labels["scores"])) == ([], 3)
    body = {"model": "topics", "input": {"sender": "x"}}
    assert "['Subject', 'Body']" in assert_error_response(service.http.post("/v1/classify", json=body), 422)

    (prediction,) = service.classify("topics", {"Subject": "card", "Body": "card"})["data"]
    assert prediction["labels"]
    assert run_card_example("topics", "card") == sorted(prediction["labels"])


def test_regression_job_on_text_pairs_predicts_in_target_scale(service, run_card_example):
    prices = {"hut": 100_000, "flat": 300_000, "castle": 900_000}
    rows = [
        (generate_filler(index), building, price + index) for index in range(60) for building, price in prices.items()
    ]
    content = build_csv([("sentence1", "sentence2", "price"), *rows])
    job = service.train(content, "homes.csv", model="tiny-bert", precision="fp32", hyperparameters=HYPERPARAMETERS)
    assert job["task"] == "regression"
    assert job["metrics"]["pearson"] > 0.95

    inputs = [{"text": "it is", "text_pair": "castle"}, {"sentence1": "it is", "sentence2": "castle"}]
    by_role, by_column = (prediction["value"] for prediction in service.classify("homes", inputs)["data"])
    assert pytest.approx(by_role) == by_column == pytest.approx(900_000, rel=0.15)
    assert run_card_example("homes", "it is", "castle") == pytest.approx(by_role, rel=1e-3)
    response = service.http.post("/v1/classify", json={"model": "homes", "input": "it is"})
    assert "bare text" in assert_error_response(response, 422)


def format_conll(text, entity_type=None):
    """Return one CoNLL line per word of `text`, tagged as one entity of `entity_type`, or else as O."""
    lines = []
    for index, word in enumerate(text.split()):
        prefix = "B" if index == 0 else "I"
        tag = f"{prefix}-{entity_type}" if entity_type else "O"
        lines.append(f"{word} {tag}\n")
    return "".join(lines)


def test_token_classification_job_on_conll_extracts_from_long_text(service, run_card_example):
    # The filler lengths vary so that entities occur at every position of a window, and position predicts nothing.
    sentences = [
        format_conll(generate_filler(index, index % 19))
        + format_conll(PEOPLE[index % 3], "PER")
        + format_conll(generate_filler(-index, 1 + index % 5))
        + format_conll(TOWNS[index % 4], "LOC")
        + format_conll(generate_filler(index, index % 7))
        for index in range(400)
    ]
    hyperparameters = HYPERPARAMETERS | {"max_length": 24, "max_steps": 400}
    job = service.train("\n".join(sentences), "places.txt", model="tiny-bert", hyperparameters=hyperparameters)
    assert job["task"] == "token_classification"
    assert job["metrics"]["f1"] > 0.9

    text = f" {generate_filler(1, 300)}\r\n Mary Ann was in New  Haven for a"
    (prediction,) = service.extract("places", text)["data"]
    assert [(entity["label"], text[entity["start"] : entity["end"]]) for entity in prediction["entities"]] == [
        ("PER", "Mary Ann"),
        ("LOC", "New  Haven"),
    ]
    assert service.extract("places", [text, ""], long_text="truncate")["data"] == [
        {"entities": [], "truncated": truncated} for truncated in (True, False)
    ]

    body = {"file": service.upload_text("Ada B-PER\nin O\nYork B-LOC\nof O\nLeeds O\n\nto O\nthe O\n", "few.conll")}
    result = service.request("POST", "/v1/models/places/evaluation", json=body)
    assert (result["metric"], result["models"][0]["value"]) == ("f1", pytest.approx(2 * 2 / (3 + 2)))
    assert ("LOC", "York") in run_card_example("places", "it is in York")


def test_question_answering_job_finds_answer_or_abstains(service, run_card_example):
    rows = []
    for index in range(200):
        answer = TOWNS[index % 4] if index % 5 else ""
        context = f"{generate_filler(index, index % 40)} {answer} {generate_filler(-index)}"
        rows.append({"question": "Where?", "context": context, "answers": [answer] if answer else []})
    hyperparameters = HYPERPARAMETERS | {"max_length": 32}
    job = service.train(build_json_lines(*rows), "where.jsonl", model="tiny-bert", hyperparameters=hyperparameters)
    assert job["task"] == "question_answering"
    assert job["report"]["rows"]["windowed"]
    assert job["metrics"]["f1"] > 0.9

    contexts = [f"{generate_filler(1, 100)} New Haven it is", generate_filler(2, 9)]
    inputs = [{"question": "Where?", "context": context} for context in contexts]
    answered, unanswered = service.extract("where", inputs)["data"]
    assert answered["answer"] == contexts[0][answered["start"] : answered["end"]] == "New Haven"
    assert unanswered["answer"] is None
    assert run_card_example("where", "Where?", "it is in Bath for a") == "Bath"


def test_classification_job_uses_last_word_of_long_text(service):
    rows = [
        (f"{generate_filler(index, 20 + index % 90)} {word}", word) for index in range(100) for word in ("yes", "no")
    ]
    content = build_csv([("text", "label"), *rows])
    hyperparameters = HYPERPARAMETERS | {"max_length": 32, "max_steps": 200}
    service.train(content, "verdicts.csv", model="tiny-bert", hyperparameters=hyperparameters)

    texts = [f"{generate_filler(0, 3000)} {word}" for word in ("yes", "no")]
    predictions = service.classify("verdicts", texts)["data"]
    assert [(prediction["label"], prediction["truncated"]) for prediction in predictions] == [
        ("yes", False),
        ("no", False),
    ]
    truncated_yes, truncated_no = service.classify("verdicts", texts, long_text="truncate")["data"]
    assert truncated_yes == truncated_no
    assert truncated_yes["truncated"]


def test_classification_evaluation_reports_confusion_and_mistakes(service):
    content = build_csv([(f"{word} {index}", word) for index in range(20) for word in ("yes", "no")])
    validation_rows = [("yes it is", "yes"), ("no", "no"), ("no 77", "no"), ("yes 99", "no")]
    file_id = service.upload_text(build_csv(validation_rows))
    service.train(content, "checked.csv", model="tiny-bert", validation_file=file_id, hyperparameters=HYPERPARAMETERS)

    evaluation = service.request("GET", "/v1/models/checked/evaluation")
    assert evaluation["confusion"] == {"no": {"no": 2, "yes": 1}, "yes": {"yes": 1}}
    assert evaluation["per_class"]["yes"] == {"precision": 0.5, "recall": 1, "f1": pytest.approx(2 / 3), "support": 1}
    assert evaluation["coverage"][0] == {"min_score": 0, "coverage": 1, "accuracy": 0.75}
    (mistake,) = evaluation["mistakes"]
    assert (mistake["text"], mistake["line"], mistake["label"], mistake["predicted"]) == ("yes 99", 4, "no", "yes")


def test_translation_job_translates_and_rejects_long_input(service):
    rows = "".join(f"Good day {index}.,Guten Tag.\nThank you {index}.,Danke.\n" for index in range(20))
    hyperparameters = {"max_steps": 80, "learning_rate": 1e-2}
    job = service.train(
        f"en,de\n{rows}", "german.csv", model="tiny-flan", tuning="full", hyperparameters=hyperparameters
    )
    assert job["task"] == "translation"
    assert "bleu" in job["metrics"]
    outputs = service.generate("german", ["Good day 3.", "Thank you 3."])["data"]
    assert [output["text"] for output in outputs] == ["Guten Tag.", "Danke."]
    response = service.http.post("/v1/generate", json={"model": "german", "input": "a " * 600})
    assert "in parts" in assert_error_response(response, 422)


@pytest.mark.parametrize("base", ["byte-gpt2", "tiny-llama"])
def test_chat_job_learns_every_assistant_turn(service, run_card_example, base):
    turns = [("system", "S"), ("user", "a"), ("assistant", "bb"), ("user", "c"), ("assistant", "dd")]
    messages = [{"role": role, "content": content} for role, content in turns]
    content = build_json_lines(*[{"messages": messages}] * 4)
    service.train(content, f"{base}-talk.jsonl", model=base, hyperparameters={"max_steps": 120, "learning_rate": 1e-2})
    outputs = service.generate(f"{base}-talk", ["a", {"messages": messages[:4]}])["data"]
    assert [(output["text"], output["finish_reason"]) for output in outputs] == [("bb", "stop"), ("dd", "stop")]
    assert run_card_example(f"{base}-talk", "a") == "bb"
