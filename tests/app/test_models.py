"""Tests of the model registry routes, on a live service."""

import shutil

import pytest

from finetune.errors import FinetuneError
from finetune.store.storage import Storage
from finetune.store.tables import Version
from tests.support.server import CLASSIFICATION_CSV, JOBS_PATH, assert_error_response


def test_versions_are_immutable_and_only_put_updates_alias(service, classification_job):
    def continue_training():
        return service.train(CLASSIFICATION_CSV, model="pets:1", suffix="intents", hyperparameters={"max_steps": 1})

    def put_alias(alias, version):
        return service.http.put(f"/v1/models/intents/aliases/{alias}", json={"version": version})

    first_job = continue_training()
    second_job = continue_training()
    assert (first_job["fine_tuned_model"], second_job["fine_tuned_model"]) == ("intents:1", "intents:2")
    assert second_job["metrics"]["accuracy"] == 1  # one step from the base model could not reach this
    assert service.classify("intents", "ten")["model"] == "intents:1"

    for version in (2, 1):
        assert put_alias("production", version).json()["aliases"] == ["production"]
        assert service.classify("intents@production", "ten")["model"] == f"intents:{version}"
    assert "intents:9" in assert_error_response(put_alias("canary", 9), 404)

    assert "NAME:VERSION" in assert_error_response(service.http.delete("/v1/models/intents"), 422)
    assert "intents@production" in assert_error_response(service.http.delete("/v1/models/intents:1"), 409)
    assert service.request("DELETE", "/v1/models/intents:2")["deleted"]
    assert not list((service.home / "models").glob(second_job["id"] + "*"))
    with pytest.raises(FinetuneError, match="no model 'intents:2'"):
        service.classify("intents:2", "ten")
    assert continue_training()["fine_tuned_model"] == "intents:3"


def test_continued_training_rejects_different_labels(service, classification_job):
    body = {"training_file": service.upload_text(CLASSIFICATION_CSV.replace("zebra", "horse")), "model": "pets"}
    assert "new: ['horse']; missing: ['zebra']" in assert_error_response(service.http.post(JOBS_PATH, json=body), 422)


def test_corrupt_manifest_does_not_affect_other_models(service, classification_job):
    storage = Storage(service.home)
    (source_directory,) = storage.models_directory.glob(f"{classification_job['id']}*")
    manifest_path = shutil.copytree(source_directory, storage.models_directory / "damaged") / "finetune.json"
    manifest_path.write_text(manifest_path.read_text()[:100])
    with storage.begin_transaction() as session:
        session.add(Version(name="damaged", number=1, directory="damaged"))

    errors = {model["id"]: model["error"] for model in service.request("GET", "/v1/models")["data"]}
    assert "finetune.json" in errors["damaged:1"]
    assert errors["pets:1"] is None
    response = service.http.post("/v1/classify", json={"model": "damaged:1", "input": "a"})
    assert "finetune.json" in assert_error_response(response, 500)
    service.request("DELETE", "/v1/models/damaged:1")


def test_list_models_paginates(service, classification_job, generation_job):
    model_ids = []
    params = {"limit": 1}
    while True:
        page = service.request("GET", "/v1/models", params=params)
        (model,) = page["data"]
        model_ids.append(model["id"])
        if not page["has_more"]:
            break
        params["after"] = model["id"]
    assert model_ids == service.list_model_ids()
    assert {"pets:1", "echoes:1", "tiny-bert"} <= set(model_ids)


def test_delete_base_model_succeeds_only_when_unreferenced(service, classification_job, checkpoints):
    assert "is an adapter of tiny-bert" in assert_error_response(service.http.delete("/v1/models/tiny-bert"), 409)
    shutil.copytree(checkpoints / "tiny-bert", checkpoints / "spare-bert")
    revision = service.preview(classification_job["training_file"], model="spare-bert")["revision"]
    service.request("DELETE", "/v1/models/spare-bert")
    assert "spare-bert" not in service.list_model_ids()
    assert not (service.home / "bases" / revision).exists()
    assert_error_response(service.http.delete("/v1/models/spare-bert"), 404)
