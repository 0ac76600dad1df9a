"""Tests of `finetune doctor` and GET /v1/diagnostics."""

import json
import os

import httpx

from finetune import Client
from tests.support.cli import run_finetune
from tests.support.server import Service


def test_doctor_applies_the_settings_and_starts_no_service(tmp_path):
    settings = {"FINETUNE_DEVICE": "cpu", "FINETUNE_THREADS": "1", "FINETUNE_HOME": str(tmp_path / "home")}
    report = json.loads(run_finetune("doctor", "--json", env=os.environ | settings).stdout)
    assert (report["device"], report["threads"], report["backend"]) == ("cpu", 1, "cpu_kernels")
    fast_paths = {path["name"]: path for path in report["fast_paths"]}
    assert fast_paths["gpu"]["detail"] == "FINETUNE_DEVICE is cpu."
    assert fast_paths["cpu_kernels"]["in_use"]
    assert fast_paths["int8"]["speedup"] > 0
    assert not (tmp_path / "home").exists()


def test_doctor_prints_the_report_and_fails_if_cuda_is_required_without_a_gpu():
    environment = os.environ | {"FINETUNE_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": ""}
    result = run_finetune("doctor", env=environment, exit_code=1)
    assert "Fix: " in result.stdout
    assert "FINETUNE_DEVICE is cuda, and no GPU is usable" in result.stderr


def test_doctor_rejects_a_cuda_graphs_setting_that_is_not_boolean():
    result = run_finetune("doctor", env=os.environ | {"FINETUNE_CUDA_GRAPHS": "maybe"}, exit_code=1)
    assert "cuda_graphs is invalid" in result.stderr


def test_service_reports_diagnostics_only_to_a_full_key(tmp_path):
    with Service(tmp_path / "home", api_key="operator-key", worker=False) as service:
        report = service.get_diagnostics()
        assert report["threads"] == 1
        environment = os.environ | {"FINETUNE_API_KEY": "operator-key"}
        assert json.loads(run_finetune("doctor", "--url", service.url, "--json", env=environment).stdout) == report
        key = service.request("POST", "/v1/keys", json={"name": "caller", "scope": "inference"})
        with Client(service.url, key["key"]) as client:
            assert client.http.get("/v1/diagnostics").status_code == 403
        assert httpx.get(f"{service.url}/v1/diagnostics").status_code == 401
