"""In-process tests of the CLI commands and the client, against the shared service or a mock of its responses."""

import json
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import httpx
import pytest

from app.cli import main
from finetune import Client
from finetune.errors import FinetuneError
from tests.support.server import CLASSIFICATION_CSV, JOBS_PATH

METRIC_COVERAGE = {
    "metrics": {"accuracy": 1.0, "loss": 0.25},
    "evaluation_rows": 1900,
    "intervals": {"accuracy": [0.832, 1.0]},
    "metric_rows": {"accuracy": 19},
    "unmeasured_labels": ["refund", "fraud"],
}
MODEL = {"id": "m:1", "aliases": [], "task": "classification", "base": "bert", "inputs": ["text"], **METRIC_COVERAGE}
JOB = {
    "id": "j",
    "status": "succeeded",
    "created_at": 0,
    "finished_at": 1,
    "error": None,
    "suffix": "m",
    "task": "classification",
    "model": "bert",
    "columns": {"text": "text"},
    "fine_tuned_model": "m:1",
    "progress": {"step": 1, "total_steps": 1},
    "baseline": {"accuracy": 0.5, "loss": 0.75},
    "report": {
        "rows": {"read": 40, "training": 21, "validation": 19, "skipped": 0},
        "labels": {},
        "estimated_seconds": None,
        "warnings": [],
    },
    **METRIC_COVERAGE,
}


def build_page(*entries, has_more=False):
    return {"data": list(entries), "has_more": has_more}


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """A function that runs a command and returns (stdout, stderr). If `fails`, stderr ends with the error message."""

    def run_command(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["finetune", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        assert bool(exit_info.value.code) == fails, (exit_info.value.code, stderr)
        if fails:
            stderr += str(exit_info.value.code)
        return stdout, stderr

    return run_command


@pytest.fixture
def mock_api(monkeypatch):
    """A replacement for httpx's transport, which records each request in `requests`.

    `responses` maps "METHOD path" to the bodies to return in order. The last body repeats.
    """
    api = SimpleNamespace(
        requests=[],
        responses={"POST /v1/files": [{"id": "f"}], "GET /v1/models/m:1": [MODEL], f"GET {JOBS_PATH}/j": [JOB]},
    )

    def handle_request(_, request):
        request.read()
        api.requests.append(request)
        bodies = api.responses.get(f"{request.method} {request.url.path}", [build_page()])
        return httpx.Response(200, json=bodies.pop(0) if len(bodies) > 1 else bodies[0])

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", handle_request)
    monkeypatch.setattr("app.service_discovery.ensure_service", lambda home: nullcontext((f"http://{home}", None)))
    monkeypatch.setenv("FINETUNE_URL", "http://environment-url")
    monkeypatch.setenv("FINETUNE_HOME", "environment-home")
    return api


@pytest.fixture
def csv_path(tmp_path):
    path = tmp_path / "pets.csv"
    path.write_text(CLASSIFICATION_CSV)
    return path


def list_file_ids(service):
    return {file["id"] for file in service.request("GET", "/v1/files")["data"]}


def split_normalized_lines(output):
    """Return the lines of `output`, with each run of whitespace collapsed to one space."""
    return [" ".join(line.split()) for line in output.splitlines()]


@pytest.mark.parametrize("flag", ["--url", "--home"])
@pytest.mark.parametrize("command", ["models", "models delete m:1", "jobs cancel j", "jobs delete j", "files prune"])
def test_connection_flag_overrides_environment_in_any_position(run_cli, mock_api, command, flag):
    mock_api.responses[f"POST {JOBS_PATH}/j/cancel"] = [JOB]
    arguments = command.split()
    for index in range(len(arguments) + 1):
        stdout, _ = run_cli(*arguments[:index], flag, "from-flag", "--json", *arguments[index:])
        json.loads(stdout)
    assert {request.url.host for request in mock_api.requests} == {"from-flag"}


def test_url_variable_takes_precedence_over_home_variable(run_cli, mock_api, monkeypatch):
    run_cli("models")
    monkeypatch.delenv("FINETUNE_URL")
    run_cli("models")
    assert [request.url.host for request in mock_api.requests] == ["environment-url", "environment-home"]


def test_keys_accepts_home_flag_in_any_position_and_rejects_url(run_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("FINETUNE_HOME", str(tmp_path / "environment"))
    arguments = ["keys", "create", "shop"]
    for index in reversed(range(4)):
        run_cli(*arguments[:index], "--home", tmp_path / "flag", *arguments[index:])
        assert not (tmp_path / "environment").exists()
    stdout, _ = run_cli("keys", "--json", "--home", tmp_path / "flag")
    assert len(json.loads(stdout)) == 4
    _, stderr = run_cli("--url", "127.0.0.1:1", *arguments, fails=True)
    assert "keys has no option --url" in stderr


@pytest.mark.parametrize(
    ("command", "message", "expected"),
    [
        ("train", "Set columns.target.", "Pass --target."),
        ("train", "If not, set columns.text_pair.", "If not, pass --text-pair."),
        ("train", "Set format.sheet.", "Pass --set format.sheet=VALUE."),
        ("train", "Set task to regression or generation.", "Pass --task with regression or generation."),
        ("train", "Lower learning_rate, or leave `model` out.", "Lower --learning-rate, or leave --model out."),
        ("train", "Try a lower max_length.", "Try a lower --set hyperparameters.max_length=VALUE."),
        ("train", "suffix: It is too long.", "--name: It is too long."),
        ("train", "The file's 'max_steps' and n_epochs.csv don't suit the task or model.", None),
        ("distil", "Set columns.target.", "Pass --set columns.target=VALUE."),
        ("distil", "Give training_file.", "Give --file."),
        ("distil", "Or set long_text to truncate.", "Or pass --set long_text=truncate."),
    ],
)
def test_error_messages_replace_api_fields_with_flags(run_cli, csv_path, monkeypatch, command, message, expected):
    def reject_request(*_):
        return httpx.Response(422, json={"error": {"message": message, "param": None, "code": "invalid_input"}})

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", reject_request)
    _, stderr = run_cli(command, csv_path, "--url", "127.0.0.1:1", fails=True)
    assert stderr == f"Error: {expected or message}"


def test_models_paginates_and_shows_metric_coverage_and_errors(run_cli, mock_api):
    no_coverage = {"evaluation_rows": None, "intervals": None, "metric_rows": {}, "unmeasured_labels": None}
    older = MODEL | {"id": "old:1"} | no_coverage
    damaged = {"id": "bad:1", "aliases": [], "task": None, "base": None, "metrics": None, "error": "It is truncated."}
    mock_api.responses["GET /v1/models"] = [build_page(MODEL, has_more=True), build_page(older, damaged)]
    stdout, _ = run_cli("models")
    assert split_normalized_lines(stdout)[1:] == [
        "m:1 classification accuracy 1.000 0.832 to 1.000 19 bert",
        "old:1 classification accuracy 1.000 bert",
        "bad:1 damaged",
        "m:1: The metrics omit 2 labels with no validation rows: 'refund', 'fraud'.",
        "bad:1: It is truncated.",
    ]
    assert mock_api.requests[1].url.params["after"] == "m:1"


def test_train_reports_pause_and_prints_metric_coverage(run_cli, mock_api, csv_path):
    paused = JOB | {"status": "paused", "finished_at": None}
    event = {"id": "e", "level": "warn", "message": "The disk is full.", "data": None}
    mock_api.responses[f"POST {JOBS_PATH}"] = [JOB]
    mock_api.responses[f"GET {JOBS_PATH}/j"] = [paused, paused, JOB]
    mock_api.responses[f"GET {JOBS_PATH}/j/events"] = [build_page(event), build_page()]
    stdout, stderr = run_cli("train", csv_path)
    assert "The disk is full.\nThe job is paused" in stderr
    assert stderr.count("finetune jobs resume j") == 1
    lines = split_normalized_lines(stdout)
    assert "accuracy 1 0.832 to 1.000 19 0.5" in lines
    assert "loss 0.25 1,900 0.75" in lines
    assert "'refund', 'fraud'" in stdout


def test_client_wait_logs_pause_reason_once(mock_api, caplog):
    paused = JOB | {"status": "paused", "finished_at": None, "error": {"message": "The disk is full."}}
    mock_api.responses[f"GET {JOBS_PATH}/j"] = [paused, paused, JOB]
    assert Client().wait("j")["status"] == "succeeded"
    (message,) = caplog.messages
    assert "j is paused" in message
    assert "The disk is full." in message


def test_promote_sends_gate_options_and_prints_summary(run_cli, mock_api, csv_path):
    summary = ["m:1 is better.", "It lacks 'fraud'."]
    mock_api.responses["PUT /v1/models/m/aliases/production"] = [MODEL | {"comparison": {"summary": summary}}]
    flags = ["--allow-lost-label", "fraud", "--allow-lost-label", "1", "--set", "columns.target=corrected"]
    stdout, _ = run_cli("models", "promote", "m:1", "--if-not-worse-on", csv_path, *flags)
    assert json.loads(mock_api.requests[1].content) == {
        "version": 1,
        "if_not_worse_on": "f",
        "allow_lost_labels": ["fraud", "1"],
        "columns": {"target": "corrected"},
    }
    assert stdout.splitlines()[-2:] == summary


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_train_preview_with_error_prints_report_and_fails(run_cli, mock_api, csv_path, flags):
    error = {"code": "invalid_input", "message": "The base cannot read the inputs.", "param": "model"}
    mock_api.responses[f"POST {JOBS_PATH}/preview"] = [JOB | {"error": error}]
    stdout, stderr = run_cli("train", csv_path, "--preview", *flags, fails=True)
    assert "40" in stdout
    assert stderr == "Error: The base cannot read the inputs."


@pytest.mark.parametrize(
    ("flags", "expected_ids"),
    [([], ["unused"]), (["--include-trained"], ["trained", "unused"]), (["--dry-run"], [])],
)
def test_files_prune_deletes_only_unused_uploads(run_cli, mock_api, flags, expected_ids):
    unused = {"id": "unused", "created_at": 0, "filename": "a.csv", "bytes": 1, "purpose": "fine-tune"}
    unused |= {"in_use": False, "models": []}
    retained = [unused | {"id": "queued", "in_use": True}, unused | {"id": "result", "purpose": "batch_output"}]
    trained = unused | {"id": "trained", "models": ["m:1"]}
    mock_api.responses["GET /v1/files"] = [build_page(*retained, has_more=True), build_page(trained, unused)]
    stdout, _ = run_cli("files", "prune", *flags)
    assert "unused" in stdout
    deleted_paths = [request.url.path for request in mock_api.requests if request.method == "DELETE"]
    assert deleted_paths == [f"/v1/files/{file_id}" for file_id in expected_ids]


def test_preview_and_rejected_job_delete_their_uploads(run_cli, service, csv_path):
    initial_file_ids = list_file_ids(service)
    flags = ["--model", "tiny-bert", "--url", service.url]
    run_cli("train", csv_path, csv_path, "--preview", *flags)
    _, stderr = run_cli("train", csv_path, "--validation", csv_path, "--target", "absent", *flags, fails=True)
    assert "absent" in stderr
    _, stderr = run_cli("distil", "absent:1", "--file", csv_path, *flags, fails=True)
    assert "absent" in stderr
    with pytest.raises(FinetuneError, match="absent"):
        Client.train(service, csv_path, model="tiny-bert", columns={"target": "absent"})
    assert list_file_ids(service) == initial_file_ids


def test_files_and_jobs_commands_list_and_delete_on_live_service(run_cli, service, classification_job):
    url_flag = ["--url", service.url]
    file_id = service.upload_text(CLASSIFICATION_CSV)
    job = service.submit(file_id, model="tiny-bert")
    service.request("POST", f"{JOBS_PATH}/{job['id']}/cancel")

    stdout, _ = run_cli("files", *url_flag)
    (line,) = [line for line in stdout.splitlines() if classification_job["training_file"] in line]
    assert classification_job["fine_tuned_model"] in line
    stdout, _ = run_cli("files", "prune", "--dry-run", "--json", *url_flag)
    prunable_ids = {file["id"] for file in json.loads(stdout)}
    assert file_id in prunable_ids
    assert classification_job["training_file"] not in prunable_ids

    run_cli("jobs", "delete", job["id"], *url_flag)
    run_cli("files", "delete", file_id, *url_flag)
    assert service.http.get(f"{JOBS_PATH}/{job['id']}").status_code == 404
    assert file_id not in list_file_ids(service)
