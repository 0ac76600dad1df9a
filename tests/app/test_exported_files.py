"""A labelling tool's export, from training to the model card and an evaluation."""

import gzip
import json

from tests.support.server import FAST_HYPERPARAMETERS


def build_export(labels):
    tasks = [
        {
            "data": {"text": f"{'one' if index % 2 else 'two'} number {index}"},
            "annotations": [{"result": [{"from_name": "kind", "value": {"choices": [labels[index % 2]]}}]}],
        }
        for index in range(40)
    ]
    unannotated_tasks = [{"data": {"text": "new"}, "annotations": []}] * 10
    return gzip.compress(json.dumps(tasks + unannotated_tasks).encode())


def test_compressed_export_is_trained_on_and_evaluated(service, tmp_path):
    (tmp_path / "tasks.json.gz").write_bytes(build_export(["caf\xe9", "tea"]))
    file_id = service.upload(tmp_path / "tasks.json.gz")
    job = service.wait(service.submit(file_id, model="tiny-bert", hyperparameters=FAST_HYPERPARAMETERS)["id"])
    assert (job["report"]["schema_name"], job["report"]["rows"]["excluded"]) == ("Label Studio", 10)
    model_path = f"/v1/models/{job['fine_tuned_model']}"
    assert "Schema: Label Studio." in service.http.get(f"{model_path}/card").text

    (tmp_path / "new.json.gz").write_bytes(build_export(["cafe\u0301", "tea"]))
    request = {"file": service.upload(tmp_path / "new.json.gz"), "include_trained_rows": True}
    result = service.request("POST", f"{model_path}/evaluation", json=request)
    assert (result["rows"], result["unknown_labels"]) == (40, {})
