"""Tests of the OpenAI-compatible routes, with the unmodified `openai` SDK and with plain HTTP.

Every completion option must be either applied or rejected by name.
"""

import json

import openai
import pytest

from tests.support.server import (
    CLASSIFICATION_CSV,
    FAST_HYPERPARAMETERS,
    LABEL_KEYWORDS,
    Service,
    assert_error_response,
    wait_until,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

MESSAGES = [{"role": "user", "content": "fruit fruit 1"}]


def create_openai_client(service):
    return openai.OpenAI(base_url=f"{service.url}/v1", api_key="unused", _strict_response_validation=True)


@pytest.fixture(scope="module")
def client(service):
    return create_openai_client(service)


def test_sdk_manages_files_jobs_and_models(service, client):
    file = client.files.create(file=("pets.csv", CLASSIFICATION_CSV.encode()), purpose="fine-tune")
    assert client.files.wait_for_processing(file.id).status == "processed"
    assert client.files.content(file.id).text == CLASSIFICATION_CSV
    assert file.id in [listed_file.id for listed_file in client.files.list(purpose="fine-tune", limit=1)]
    assert not client.files.list(purpose="vision").data

    hyperparameters = {"n_epochs": 3, "batch_size": "auto", "learning_rate_multiplier": 5}
    method = {"type": "supervised", "supervised": {"hyperparameters": hyperparameters}}
    fields = {"model": "tiny-bert", "training_file": file.id, "suffix": "ported", "seed": None, "validation_file": None}
    job = client.fine_tuning.jobs.create(**fields, method=method, metadata={"team": "a"})
    assert job.hyperparameters.learning_rate == pytest.approx(3e-3)
    assert job.method.type == "supervised"
    assert job.method.supervised.hyperparameters.n_epochs == 3

    service.wait(job.id)
    (job,) = client.fine_tuning.jobs.list(metadata={"team": "a"})
    event_ids = [event.id for event in client.fine_tuning.jobs.list_events(job.id, limit=7)]
    assert event_ids == [event["id"] for event in reversed(service.list_events({"id": job.id}))]
    (checkpoint,) = client.fine_tuning.jobs.checkpoints.list(job.id)
    assert checkpoint.fine_tuned_model_checkpoint == job.fine_tuned_model == client.models.retrieve("ported").id
    assert "ported:1" in [model.id for model in client.models.list()]
    completion = client.chat.completions.create(model="ported", messages=[{"role": "user", "content": "fruit fruit"}])
    assert completion.choices[0].message.content == "apple"

    with pytest.raises(openai.ConflictError, match="already succeeded"):
        client.fine_tuning.jobs.cancel(job.id)
    with pytest.raises(openai.UnprocessableEntityError, match="only method is supervised"):
        client.fine_tuning.jobs.create(**fields, method={"type": "dpo"})
    assert client.files.delete(file.id).deleted


def test_sdk_creates_and_streams_completions(client, generation_job):
    completion = client.completions.create(model="echoes", prompt=["ping", "tick"], n=2, stop="茶", frequency_penalty=0)
    expected_choices = [(0, "pong"), (1, "pong"), (2, "tock "), (3, "tock ")]
    assert [(choice.index, choice.text) for choice in completion.choices] == expected_choices

    # The SDK's type requires a finish_reason in each chunk, but OpenAI's wire format does not.
    non_strict_client = openai.OpenAI(base_url=client.base_url, api_key="unused")
    chunks = non_strict_client.completions.create(model="echoes", prompt="ping", echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "pingpong"


def test_sdk_creates_and_streams_chat_completions(client, generation_job):
    messages = [{"role": "user", "content": [{"type": "text", "text": "tick"}]}]
    completion = client.chat.completions.create(model="echoes", messages=messages, max_completion_tokens=20)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, usage_chunk = client.chat.completions.create(model="echoes", messages=messages, **options)
    streamed_text = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert streamed_text == completion.choices[0].message.content == "tock 茶🙂 tock"
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "stop")
    assert (usage_chunk.choices, usage_chunk.usage) == ([], completion.usage)
    with pytest.raises(openai.UnprocessableEntityError, match="logprobs is not supported"):
        client.chat.completions.create(model="echoes", messages=messages, logprobs=True)


def post_chat(service, model="pets", **fields):
    return service.http.post("/v1/chat/completions", json={"model": model, "messages": MESSAGES, **fields})


def get_chat_reply(service, **fields):
    return post_chat(service, **fields).raise_for_status().json()["choices"][0]["message"]["content"]


def test_completions_apply_classifier_options(service, classification_job):
    assert get_chat_reply(service, temperature=0, top_p=1, max_tokens=16, seed=1, min_score=0.26) == "apple"
    assert get_chat_reply(service, min_score=1) == ""
    assert get_chat_reply(service, stop=["le"]) == "app"
    body = {"model": "pets", "prompt": "ten " * 2000, "long_text": "truncate"}
    assert service.request("POST", "/v1/completions", json=body)["usage"]["prompt_tokens"] <= 512


@pytest.mark.parametrize(
    "fields",
    [{"temperature": 0.7}, {"top_k": 5}, {"num_beams": 2}, {"max_tokens": 0}, {"typo": 1}, {"logprobs": 0}],
    ids=str,
)
def test_chat_rejects_options_unsupported_by_classifier(service, classification_job, fields):
    (name,) = fields
    assert name in assert_error_response(post_chat(service, **fields), 422)


def test_chat_rejects_unsupported_message_fields(service, classification_job):
    response = post_chat(service, messages=[MESSAGES[0] | {"tool_calls": [{"id": "a"}]}])
    assert "tool_calls" in assert_error_response(response, 422)


def create_batch(client, bodies, url="/v1/completions"):
    lines = (
        json.dumps({"custom_id": str(index), "method": "POST", "url": url, "body": body})
        for index, body in enumerate(bodies)
    )
    file = client.files.create(file=("batch.jsonl", "\n".join(lines).encode()), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")


def wait_for_batch_status(client, batch, status):
    wait_until(lambda: client.batches.retrieve(batch.id).status == status)
    return client.batches.retrieve(batch.id)


def test_batch_resumes_after_service_kill_and_processes_each_line_once(tmp_path, checkpoints):
    with Service(tmp_path / "home", model_dir=checkpoints) as service:
        service.train(CLASSIFICATION_CSV, model="tiny-bert", suffix="pets", hyperparameters=FAST_HYPERPARAMETERS)
        client = create_openai_client(service)
        bodies = [{"model": "pets", "prompt": f"{word} {word} 1"} for word in list(LABEL_KEYWORDS.values()) * 1000]
        batch = create_batch(client, [*bodies, {"model": "nothing", "prompt": "a"}])
        wait_until(lambda: client.batches.retrieve(batch.id).request_counts.completed)
        assert "needs this file" in assert_error_response(service.http.delete(f"/v1/files/{batch.input_file_id}"), 409)

        service.process.kill()
        service.start()
        batch = wait_for_batch_status(client, batch, "completed")
        assert batch.request_counts.model_dump() == {"total": 4001, "completed": 4000, "failed": 1}
        results = [json.loads(line) for line in client.files.content(batch.output_file_id).iter_lines()]
        assert [(result["custom_id"], result["response"]["body"]["choices"][0]["text"]) for result in results] == [
            (str(index), label) for index, label in enumerate(list(LABEL_KEYWORDS) * 1000)
        ]
        assert client.files.content(batch.error_file_id).json()["response"]["status_code"] == 404

        cancelled = wait_for_batch_status(client, client.batches.cancel(create_batch(client, bodies).id), "cancelled")
        assert cancelled.request_counts.completed < 4000
        failed = wait_for_batch_status(client, create_batch(client, bodies[:1], "/v1/other"), "failed")
        assert failed.errors.data[0].line == 1
        assert len(list(client.batches.list(limit=1))) == 3
