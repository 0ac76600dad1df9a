"""Tests of key scopes, webhooks, logs, metrics and API fuzzing, which share one service that requires an API key."""

import json
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import (
    CLASSIFICATION_CSV,
    FAST_HYPERPARAMETERS,
    JOBS_PATH,
    Service,
    assert_error_response,
    wait_until,
)

ADMIN_KEY = "operator-key"
WEBHOOK_SECRET = "whsec_c2lnbmVkIGZvciB0aGUgdGVzdHM="


@pytest.fixture(scope="module")
def webhook_receiver():
    """A server that redirects the first delivery and accepts the rest. `deliveries` holds (path, headers, body)."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            server.deliveries.append((self.path, dict(self.headers), body))
            self.send_response(307 if len(server.deliveries) == 1 else 204)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.deliveries = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def secured_service(tmp_path_factory, checkpoints, webhook_receiver):
    """An offline service with an API key, a base model allowlist, a webhook, and one succeeded job in `first_job`."""
    service = Service(
        tmp_path_factory.mktemp("secured"),
        model_dir=checkpoints,
        api_key=ADMIN_KEY,
        allowed_bases="gpt2",
        webhook_urls=f"http://127.0.0.1:{webhook_receiver.server_port}/hook?token=hidden",
        webhook_secret=WEBHOOK_SECRET,
    )
    service.environment["HF_HUB_OFFLINE"] = "1"
    with service:
        service.first_job = service.train(
            CLASSIFICATION_CSV, model="tiny-bert", suffix="pets", hyperparameters=FAST_HYPERPARAMETERS
        )
        yield service


def test_webhook_is_signed_and_retried_without_following_redirects(secured_service, webhook_receiver):
    deliveries = webhook_receiver.deliveries
    wait_until(lambda: len(deliveries) > 1)
    client = openai.OpenAI(api_key="unused", base_url=secured_service.url, webhook_secret=WEBHOOK_SECRET)
    event, retried_event = (client.webhooks.unwrap(body, headers) for _, headers, body in deliveries[:2])
    assert event == retried_event
    assert (event.type, event.data.id) == ("fine_tuning.job.succeeded", secured_service.first_job["id"])
    assert {path for path, _, _ in deliveries} == {"/hook?token=hidden"}


def test_inference_key_allows_only_inference_until_revoked(secured_service):
    key = secured_service.request("POST", "/v1/keys", json={"name": "shop", "scope": "inference"})
    body = {"model": "pets", "input": "ten"}
    with httpx.Client(base_url=secured_service.url, headers={"Authorization": f"Bearer {key['key']}"}) as client:
        assert client.post(f"/v1/classify?key={key['key']}", json=body).is_success
        assert client.get("/v1/models/pets").is_success
        model_paths = [f"models/pets/{resource}" for resource in ("card", "export", "evaluation")]
        for path in ("files", "keys", "fine_tuning/jobs", *model_paths):
            assert "only call models" in assert_error_response(client.get(f"/v1/{path}"), 403)
        assert client.delete("/v1/models/pets/aliases/production").status_code == 403
        assert secured_service.request("GET", "/v1/keys")["data"][0] == key | {"key": None}
        secured_service.request("DELETE", f"/v1/keys/{key['id']}")
        assert "API key" in assert_error_response(client.post("/v1/classify", json=body), 401)

    home = secured_service.home
    for path in (secured_service.log_path, *home.glob("finetune.db*"), *(home / "logs").iterdir()):
        for secret in (key["key"], ADMIN_KEY, "token="):
            assert secret.encode() not in path.read_bytes(), path


def test_inference_key_reaches_only_declared_routes_and_cannot_download_bases(secured_service):
    key = secured_service.request("POST", "/v1/keys", json={"scope": "inference"})["key"]
    allowed_routes = set()
    with httpx.Client(base_url=secured_service.url, headers={"Authorization": f"Bearer {key}"}) as client:
        for path, operations in secured_service.request("GET", "/openapi.json")["paths"].items():
            for method in operations:
                if client.request(method, re.sub(r"{\w+}", "nothing", path)).status_code != 403:
                    allowed_routes.add(f"{method} {path}")
        for route, base, status, message in (
            ("classify", "roberta-base", 422, "Fine-tune it"),
            ("generate", "gpt2", 404, "inference key"),
        ):
            response = client.post(f"/v1/{route}", json={"model": base, "input": "a"})
            assert message in assert_error_response(response, status)
    post_routes = ("classify", "extract", "generate", "summarize", "completions", "chat/completions")
    get_routes = ("health", "ready", "metrics", "v1/models", "v1/models/{model_id}")
    assert allowed_routes == {
        "post /hf/{model}",
        *(f"post /v1/{route}" for route in post_routes),
        *(f"get /{route}" for route in get_routes),
    }


def test_request_produces_id_log_record_and_metrics(secured_service):
    response = secured_service.http.post("/v1/classify", json={"model": "pets", "input": ["a", "b"]})
    request_id = response.headers["x-request-id"]
    wait_until(lambda: request_id in secured_service.log_path.read_text())
    records = map(json.loads, secured_service.log_path.read_text().splitlines())
    (record,) = [record for record in records if record.get("request_id") == request_id]
    assert (record["route"], record["status"]) == ("/v1/classify", 200)

    families = text_string_to_metric_families(secured_service.http.get("/metrics").text)
    samples = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert samples["finetune_jobs", "succeeded"] == 1
    assert samples["finetune_queue_requests",] == 0
    assert samples["finetune_batch_size_sum",] > 0
    assert samples["finetune_queue_seconds_count",] > 0
    assert samples["finetune_tokens_total", "prompt"] > 0
    assert samples["finetune_request_seconds_count", "/v1/classify", "200"] > 0
    wait_until(lambda: httpx.get(f"{secured_service.url}/ready").is_success)


def test_docs_page_loads_only_local_assets(secured_service):
    links = re.findall(r'(?:src|href)="([^"]+)"', httpx.get(f"{secured_service.url}/docs").text)
    assert len(links) == 3
    for link in links:
        assert link.startswith("static/")
        assert httpx.get(f"{secured_service.url}/{link}").is_success


def test_create_job_downloads_only_allowed_bases(secured_service):
    for model, message in (
        ("distilgpt2", "FINETUNE_ALLOWED_BASES"),
        ("a/b", "FINETUNE_ALLOWED_BASES"),
        ("gpt2", "finetune pull"),
    ):
        body = {"training_file": secured_service.first_job["training_file"], "model": model}
        assert message in assert_error_response(secured_service.http.post(JOBS_PATH, json=body), 422)


def test_create_job_with_same_idempotency_key_returns_same_job(secured_service):
    file_id = secured_service.upload_text("text,label\na,\nb,\n")
    body = {"training_file": file_id, "model": "tiny-bert", "task": "classification"}
    headers = {"Idempotency-Key": "once"}
    job = secured_service.request("POST", JOBS_PATH, json=body, headers=headers)
    assert secured_service.request("POST", JOBS_PATH, json=body, headers=headers)["id"] == job["id"]


def build_schemathesis_config(job):
    """Return a configuration that makes the fuzzer use the ids of `job`, its file and its version 70% of the time."""
    known_ids = {"job_id": job["id"], "file_id": job["training_file"], "model_id": "pets:1", "name": "pets"}
    dictionaries = "".join(f'[dictionaries.{name}]\nvalues = ["{value}"]\n' for name, value in known_ids.items())
    dictionary_by_parameter = {f"path.{name}": name for name in known_ids}
    dictionary_by_parameter |= {"body.model": "model_id", "body.training_file": "file_id"}
    parameters = "".join(
        f'"{parameter}" = {{ dictionary = "{name}", probability = 0.7 }}\n'
        for parameter, name in dictionary_by_parameter.items()
    )
    # The adapter format is the fastest to export.
    export = '[[operations]]\ninclude-path = "/v1/models/{model_id}/export"\nparameters = { format = "adapter" }\n'
    return f"{dictionaries}[parameters]\n{parameters}{export}"


def test_api_fuzzing_finds_no_server_error(secured_service, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(build_schemathesis_config(secured_service.first_job))
    command = [secured_service.executable.with_name("schemathesis"), "run", f"{secured_service.url}/openapi.json"]
    command += "--checks not_a_server_error --phases fuzzing --max-examples 12 --seed 0".split()
    command += ["--suppress-health-check", "all", "-H", f"Authorization: Bearer {ADMIN_KEY}"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:]
