"""Tests of the wheel, the Dockerfile and the Compose file."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import yaml

from tests.support.server import CLASSIFICATION_CSV, FAST_HYPERPARAMETERS, Service, find_free_port

REPOSITORY_ROOT = Path(__file__).parent.parent


def test_wheel_trains_and_serves_outside_checkout(tmp_path, checkpoints):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, REPOSITORY_ROOT], check=True
    )
    install_directory = tmp_path / "installed"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(install_directory)
    service = Service(tmp_path / "home", model_dir=checkpoints, api_key="a key")
    # TBB is not installed, so Numba's threading layer fails to load and the service falls back to PyTorch.
    service.environment |= {"PYTHONPATH": str(install_directory), "NUMBA_THREADING_LAYER": "tbb"}
    with service:
        job = service.train(
            CLASSIFICATION_CSV, model="tiny-bert", suffix="packaged", hyperparameters=FAST_HYPERPARAMETERS
        )
        assert service.classify("packaged", "fruit fruit 1")["data"][0]["label"] == "apple"
        assert service.http.get("/static/dashboard/main.js").is_success
    for log_path in (service.log_path, service.home / "logs" / job["id"]):
        assert "Using plain PyTorch" in log_path.read_text()
    assert job["served_precision"] != "int8"
    code = "import app, finetune; print(app.__file__, finetune.__file__)"
    output = subprocess.check_output([sys.executable, "-c", code], env=service.environment, cwd=tmp_path, text=True)
    assert output.count(str(install_directory)) == 2


def test_docker_health_check_ignores_http_proxy(service):
    dockerfile = (REPOSITORY_ROOT / "docker/Dockerfile").read_text().replace("\\\n", "")
    _, *arguments = json.loads(re.search(r"^HEALTHCHECK .* CMD (.*)", dockerfile, re.M)[1])
    closed_port = find_free_port()
    environment = {"PATH": os.environ["PATH"], "HTTP_PROXY": f"http://127.0.0.1:{closed_port}"}
    for port, expected_status in ((service.http.base_url.port, 0), (closed_port, 1)):
        environment["FINETUNE_PORT"] = str(port)
        result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True)
        assert result.returncode == expected_status, result.stderr


def test_compose_sets_project_name_and_shm_size():
    compose = yaml.safe_load((REPOSITORY_ROOT / "docker/compose.yaml").read_text())
    assert compose["name"] == "finetune"
    assert {compose["services"][name]["shm_size"] for name in ("finetune", "finetune-cuda", "worker")} == {"1gb"}
