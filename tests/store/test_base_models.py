"""Storage, repair and deletion of base models, against a mock Hub."""

import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest

from finetune.errors import Conflict, DamagedModel, InvalidInput, NotFound, Unreachable
from finetune.store.base_models import BaseModelStore
from finetune.store.storage import Storage
from tests.support.mock_hub import FORMER_ID, REPOSITORY_ID, MockHub
from tests.support.server import CLASSIFICATION_CSV, Service


@pytest.fixture
def hub(checkpoints, monkeypatch):
    with MockHub(checkpoints / "tiny-bert") as server:
        # The Hub client reads HF_ENDPOINT into these three attributes when it is imported.
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        yield server


@pytest.fixture
def base_models(tmp_path, checkpoints):
    return BaseModelStore(Storage(tmp_path / "home"), checkpoints)


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def test_pin_resolves_former_hub_id_offline(hub, tmp_path):
    base_models = BaseModelStore(Storage(tmp_path), allowed_patterns=[FORMER_ID])
    base = base_models.pin(FORMER_ID)
    base_models.pull(base)
    assert (base.id, base.revision) == (REPOSITORY_ID, "a" * 40)
    hub.commit = "b" * 40
    assert base_models.pin(FORMER_ID) == base
    hub.intercept = lambda path: (503, {})
    assert (
        base_models.pin(FORMER_ID) == base_models.pin(REPOSITORY_ID) == base_models.resolve_offline(FORMER_ID) == base
    )


def test_pin_resolves_former_hub_id_to_pinned_revision(hub, base_models):
    base = base_models.pin(REPOSITORY_ID)
    hub.commit = "b" * 40
    assert base_models.pin(FORMER_ID) == base


@pytest.mark.parametrize("failing_path", ["/api/", "/resolve/"])
@pytest.mark.parametrize("status", [429, 500, 503])
def test_pin_raises_unreachable_with_status_on_transient_hub_error(hub, base_models, status, failing_path):
    hub.intercept = lambda path: (status, {}) if failing_path in path else None
    with pytest.raises(Unreachable, match=f"HTTP {status}"):
        base_models.pin(REPOSITORY_ID)


def test_pin_rejects_missing_or_gated_repository(hub, base_models):
    with pytest.raises(InvalidInput, match=r"could not be found.*HTTP 404"):
        base_models.pin("acme/absent")
    hub.intercept = lambda path: (401, {"X-Error-Code": "GatedRepo"}) if "/resolve/" in path else None
    with pytest.raises(InvalidInput, match=r"gated repository \(HTTP 401\).*HF_TOKEN"):
        base_models.pin(REPOSITORY_ID)


@pytest.mark.parametrize(("name", "hanging_path"), [("gpt2", "/"), (REPOSITORY_ID, "/resolve/")])
def test_pin_times_out_without_retries_when_hub_hangs(hub, base_models, monkeypatch, name, hanging_path):
    monkeypatch.setattr("finetune.store.hub.TIMEOUT_SECONDS", 1)
    released = threading.Event()
    hanging_requests = []

    def block_request(path):
        if hanging_path in path:
            hanging_requests.append(path)
            released.wait(60)

    hub.intercept = block_request
    with pytest.raises(Unreachable, match="Timeout"):
        base_models.pin(name)
    released.set()
    assert len(hanging_requests) == 1


def test_pull_with_retries_backs_off_until_hub_recovers(hub, base_models, monkeypatch):
    base = base_models.pin(REPOSITORY_ID)
    statuses = [429, 503, 502]
    hub.intercept = lambda path: (statuses.pop(0), {}) if statuses else None
    monkeypatch.setattr("finetune.store.base_models._RETRY_DELAYS", (0.01, 0.02, 0.04, 0.08))
    messages = []
    directory = base_models.pull_with_retries(base, messages.append)
    assert (directory / "model.safetensors").read_bytes() == hub.files["model.safetensors"]
    for message, (status, delay) in zip(messages, [(429, 0.01), (503, 0.02), (502, 0.04)], strict=True):
        assert f"HTTP {status}" in message
        assert f"{delay} s" in message


@pytest.mark.parametrize("has_inventory", [True, False])
@pytest.mark.parametrize("damage_file", [os.unlink, truncate_file])
@pytest.mark.parametrize("filename", ["model.safetensors", "tokenizer.json", "config.json", "base.json"])
def test_repair_downloads_only_damaged_file(hub, base_models, filename, damage_file, has_inventory):
    base = base_models.pin(REPOSITORY_ID)
    directory = base_models.pull(base)
    expected = (directory / filename).read_bytes()
    damage_file(directory / filename)
    if not has_inventory:
        (directory / "inventory.json").unlink()
    hub.downloads.clear()
    base_models.repair(base_models.pin(REPOSITORY_ID))
    assert (directory / filename).read_bytes() == expected
    assert hub.downloads == ([] if filename == "base.json" else [filename])
    assert base_models.is_complete(base)


def test_pull_command_fails_until_weights_are_restored(hub, tmp_path):
    def run_pull():
        command = [Service.executable, "pull", REPOSITORY_ID, "--home", tmp_path]
        return subprocess.run(command, env=os.environ | {"HF_ENDPOINT": hub.url}, capture_output=True, text=True)

    base_models = BaseModelStore(Storage(tmp_path))
    weights_path = base_models.pull(base_models.pin(REPOSITORY_ID)) / "model.safetensors"
    weights_path.unlink()
    hub.intercept = lambda path: (503, {})
    result = run_pull()
    assert result.returncode == 1
    assert "HTTP 503" in result.stderr
    hub.intercept = lambda path: None
    assert run_pull().returncode == 0
    assert weights_path.read_bytes() == hub.files["model.safetensors"]


def test_pin_repairs_local_model_from_source(base_models, checkpoints):
    base = base_models.pin("tiny-bert")
    weights_path = base_models.get_directory(base) / "model.safetensors"
    truncate_file(weights_path)
    with pytest.raises(DamagedModel, match="finetune pull tiny-bert"):
        base_models.pull(base)
    assert base_models.pin("tiny-bert") == base
    assert weights_path.read_bytes() == (checkpoints / "tiny-bert/model.safetensors").read_bytes()


def test_pin_rejects_truncated_local_weights(tmp_path, checkpoints):
    truncate_file(shutil.copytree(checkpoints / "tiny-bert", tmp_path / "sources/truncated") / "model.safetensors")
    base_models = BaseModelStore(Storage(tmp_path / "home"), tmp_path / "sources")
    with pytest.raises(InvalidInput, match="incomplete or damaged"):
        base_models.pin("truncated")
    assert base_models.list_stored() == []


def test_list_stored_isolates_corrupt_marker(base_models):
    damaged = base_models.pin("tiny-bert")
    intact = base_models.pin("tiny-gpt2")
    truncate_file(base_models.get_directory(damaged) / "base.json")
    assert {base.id for base in base_models.list_stored()} == {damaged.id, intact.id}
    assert (base_models.is_complete(damaged), base_models.is_complete(intact)) == (False, True)
    truncate_file(base_models.get_directory(damaged) / "complete")
    assert base_models.list_stored() == [intact]


def test_delete_removes_all_revisions_unless_one_is_downloading(hub, base_models):
    other_base = base_models.pin("tiny-gpt2")
    revisions = [base_models.pin(REPOSITORY_ID, character * 40) for character in "ab"]
    started = threading.Event()
    released = threading.Event()

    def block_download(path):
        started.set()
        released.wait(60)

    hub.intercept = block_download
    with ThreadPoolExecutor() as pool:
        download = pool.submit(base_models.pull, revisions[1])
        started.wait(60)
        try:
            with pytest.raises(Conflict, match="being downloaded"):
                base_models.delete(REPOSITORY_ID)
        finally:
            released.set()
        download.result()
    assert base_models.is_complete(revisions[1])
    assert len(base_models.list_stored()) == 3
    base_models.delete(REPOSITORY_ID)
    assert base_models.list_stored() == [other_base]
    assert not any(base_models.get_directory(base).exists() for base in revisions)
    with pytest.raises(NotFound):
        base_models.delete(REPOSITORY_ID)


def test_job_retries_download_after_transient_hub_error(hub, tmp_path):
    statuses = [520]  # a status that the Hub client does not retry by itself
    hub.intercept = lambda path: (statuses.pop(), {}) if statuses and path.endswith(".safetensors") else None
    service = Service(tmp_path / "home")
    service.environment["HF_ENDPOINT"] = hub.url
    with service:
        job = service.train(CLASSIFICATION_CSV, model=FORMER_ID, hyperparameters={"max_steps": 1})
        assert any("HTTP 520" in event["message"] and event["level"] == "warn" for event in service.list_events(job))
