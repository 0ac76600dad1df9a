"""Tests of the inference routes, on a live service."""

import json
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from tests.support.server import CLASSIFICATION_CSV, FAST_HYPERPARAMETERS, Service, assert_error_response, wait_until

JSON_HEADERS = {"content-type": "application/json"}
THAI_TEXT = "ฉันต้องการขอเงินคืนสำหรับคำสั่งซื้อนี้"


def collect_stream_events(service, **body):
    with service.http.stream("POST", "/v1/generate", json=body | {"stream": True}) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        *events, terminator = [line.removeprefix("data: ") for line in response.iter_lines() if line]
    assert terminator == "[DONE]"
    return [json.loads(event) for event in events]


def test_generate_stream_deltas_concatenate_to_full_text(service, generation_job):
    *delta_events, final_event = collect_stream_events(service, model="echoes", input=["tick", "ping"])
    deltas = [event["data"][0] for event in delta_events]
    expected = service.generate("echoes", ["tick", "ping"])
    for index, output in enumerate(expected["data"]):
        assert "".join(delta["text"] for delta in deltas if delta["index"] == index) == output["text"]
    assert len(deltas) > 3
    assert final_event["usage"] == expected["usage"]
    assert [output["finish_reason"] for output in final_event["data"]] == ["stop", "stop"]


def test_generate_serves_base_model_under_canonical_id(service, generation_job):
    response = service.generate("distilgpt2", "ping", max_tokens=5)
    assert (response["model"], response["usage"]["completion_tokens"]) == ("distilbert/distilgpt2", 5)
    assert response["data"][0]["finish_reason"] == "length"
    assert service.request("GET", "/v1/models/distilbert%2Fdistilgpt2")["revision"] == generation_job["revision"]


def test_classify_applies_top_k_min_score_and_long_text(service, classification_job):
    body = {"model": "pets", "input": ["ten ten", {"text": "ten ten"}, "word " * 600, ""], "top_k": 2, "min_score": 1}
    from_string, from_object, from_long_text, _ = service.request("POST", "/v1/classify", json=body)["data"]
    assert from_string == from_object
    assert from_string["label"] is None
    assert len(from_string["scores"]) == 2
    assert not from_string["truncated"]
    assert not from_long_text["truncated"]
    assert service.classify("pets", "word " * 600, long_text="truncate")["data"][0]["truncated"]


def test_classify_flags_out_of_vocabulary_input_and_omits_label(service, classification_job):
    thai, emoji, mixed = service.classify("pets", [THAI_TEXT, "😡😡", "ten ten 3 😡😡😡😡😡😡😡😡😡"])["data"]
    for prediction in (thai, emoji):
        assert (prediction["unreadable"], prediction["label"]) == (True, None)
        assert set(prediction["scores"].values()) == {0.25}
    assert mixed["label"] == "10"
    assert "unreadable" not in mixed


def test_classify_preserves_input_order_across_chunks(service, classification_job):
    texts = [f"{word} " * 30_000 for word in ("stripes", "fruit")] + ["ten ten 3"]
    predictions = service.classify("pets", texts)["data"]
    assert [prediction["label"] for prediction in predictions] == ["zebra", "apple", "10"]


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("classify", {"model": "nothing"}, 404, "no model 'nothing'"),
        ("classify", {"model": "pets@canary"}, 404, "pets@canary"),
        ("classify", {"model": "tiny-bert"}, 422, "Fine-tune it first"),
        ("classify", {"model": "echoes"}, 422, "/v1/generate"),
        ("classify", {"model": "pets", "input": []}, 422, "at least 1 item"),
        ("classify", {"model": "pets", "input": ["a", 5]}, 422, "input.1"),
        ("classify", {"model": "pets", "input": "\ud800"}, 422, "unicode"),
        ("classify", {"model": "pets", "input": ["a"] * 10_001}, 422, "at most 10000"),
        ("classify", {"model": "pets", "input": "a" * 2**20}, 413, "FINETUNE_MAX_REQUEST_MB"),
        ("generate", {"model": "echoes", "custom_generate": "x"}, 422, "custom_generate"),
        ("generate", {"model": "echoes", "num_beams": 2, "temperature": 1}, 422, "does not sample"),
        ("generate", {"model": "echoes", "input": "la " * 1100}, 422, "limit of 1024"),
        ("generate", {"model": "echoes", "max_tokens": 1024, "stream": True}, 422, "limit of 1024"),
    ],
)
def test_inference_rejects_invalid_request(service, classification_job, generation_job, route, body, status, message):
    response = service.http.post(f"/v1/{route}", content=json.dumps({"input": "hi"} | body), headers=JSON_HEADERS)
    assert message in assert_error_response(response, status)


def test_inference_rejects_non_json_body(service):
    assert "Content-Type" in assert_error_response(service.http.post("/v1/classify", data={"model": "pets"}), 422)
    response = service.http.post("/v1/classify", content="{", headers=JSON_HEADERS)
    assert "not valid JSON" in assert_error_response(response, 422)


def pull_base_model(service, name):
    subprocess.run([service.executable, "pull", name], env=service.environment, check=True)


@pytest.fixture(scope="module")
def low_memory_service(tmp_path_factory, checkpoints):
    """A service with no model cache budget, a limit of four requests, and two versions of `m` with different labels."""
    home = tmp_path_factory.mktemp("low-memory")
    with Service(home, model_dir=checkpoints, memory_budget_mb=0, max_requests=4) as service:
        service.train(CLASSIFICATION_CSV, model="tiny-bert", suffix="m", hyperparameters=FAST_HYPERPARAMETERS)
        relabelled_csv = CLASSIFICATION_CSV.replace(",10", ",new")
        hyperparameters = FAST_HYPERPARAMETERS | {"lora_rank": 4}
        service.train(relabelled_csv, model="tiny-bert", suffix="m", hyperparameters=hyperparameters)
        pull_base_model(service, "tiny-gpt2")
        yield service


def test_generate_rejects_token_without_embedding(low_memory_service, checkpoints):
    directory = shutil.copytree(checkpoints / "byte-gpt2", checkpoints / "extra-token")
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.add_tokens(["teapot"])
    tokenizer.save(str(directory / "tokenizer.json"))
    pull_base_model(low_memory_service, "extra-token")
    response = low_memory_service.http.post("/v1/generate", json={"model": "extra-token", "input": "teapot"})
    assert "no weights" in assert_error_response(response, 422)
    assert low_memory_service.generate("extra-token", "tea", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_alias_update_under_load_serves_every_request_from_reported_version(low_memory_service):
    def send_request(index):
        if index % 10 == 0:
            low_memory_service.request("PUT", "/v1/models/m/aliases/production", json={"version": 1 + index // 10 % 2})
        response = low_memory_service.classify("m", "ten ten 3")
        return response["model"], response["data"][0]["label"]

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(send_request, range(200))) == {("m:1", "10"), ("m:2", "new")}


@pytest.mark.parametrize("stream", [False, True])
def test_full_queue_returns_429_until_clients_disconnect(low_memory_service, stream):
    http = low_memory_service.http
    request = {"model": "tiny-gpt2", "input": ["Hi"] * 5000, "max_tokens": 900, "min_tokens": 900, "stream": stream}
    body = json.dumps(request)
    header = "POST /v1/generate HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: "

    def post_classify():
        return http.post("/v1/classify", json={"model": "nothing", "input": "ten"})

    wait_until(lambda: "finetune_queue_requests 0" in http.get("/metrics").text)
    connections = [socket.create_connection(("127.0.0.1", http.base_url.port)) for _ in range(4)]
    for connection in connections:
        connection.sendall(f"{header}{len(body)}\r\n\r\n{body}".encode())
    wait_until(lambda: "finetune_queue_requests 4" in http.get("/metrics").text)
    assert post_classify().status_code == 429
    assert post_classify().headers["Retry-After"] == "1"
    assert http.get("/health").is_success

    for connection in connections:
        connection.close()
    wait_until(lambda: post_classify().status_code == 404, 30)
    assert low_memory_service.generate("tiny-gpt2", "Hi", max_tokens=2)["usage"]["completion_tokens"] == 2
