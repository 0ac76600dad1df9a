"""Tests of the `finetune` executable, with and without a running service."""

import json
import os
import shlex
import subprocess
import sys

import psutil
import pytest

from tests.support.cli import run_finetune
from tests.support.server import CLASSIFICATION_CSV, wait_until


def test_train_and_predict_start_and_stop_a_temporary_service(tmp_path, checkpoints):
    (tmp_path / "pets.csv").write_text(CLASSIFICATION_CSV.replace("apple", "[red]\x9b2J"))
    settings = {
        "FINETUNE_MODEL_DIR": str(checkpoints),
        "FINETUNE_HOME": str(tmp_path / "home"),
        "FINETUNE_THREADS": "1",
    }
    options = {"env": os.environ | settings, "cwd": tmp_path}
    flags = ["--set", "format.encoding=utf-8", "--model", "tiny-bert", "--epochs", 3, "--learning-rate", 3e-3]
    stdout = run_finetune("train", "pets.csv", *flags, **options).stdout
    assert all(fragment in stdout for fragment in ("120 rows", "[red]", "accuracy"))
    assert "\x9b" not in stdout

    program, *arguments = shlex.split(stdout.splitlines()[-1].replace("Your text", "ten ten"))
    assert program == "finetune"
    assert run_finetune(*arguments, **options).stdout.startswith("10\t")
    wait_until(lambda: all(process.info["cwd"] != str(tmp_path) for process in psutil.process_iter(["cwd"])), 20)


def test_train_preview_reports_job_error_and_exits_nonzero(service, tmp_path):
    path = tmp_path / "gaps.csv"
    path.write_text(CLASSIFICATION_CSV + "no label,\n" * 20)
    flags = ["--model", "tiny-bert", "--preview", "--json", "--url", service.url]
    result = run_finetune("train", path, *flags, exit_code=1)
    assert "20 of 140 rows" in result.stderr
    assert json.loads(result.stdout)["error"]["code"] == "training_failed"


def test_cli_lists_exports_imports_and_promotes(service, classification_job, tmp_path):
    url_flag = ["--url", service.url]
    assert classification_job["id"] in run_finetune("jobs", "--limit", 1000, *url_flag).stdout
    job = json.loads(run_finetune("jobs", *url_flag, "follow", classification_job["id"], "--json").stdout)
    assert job["metrics"] == classification_job["metrics"]

    run_finetune("export", "pets", "--output", tmp_path / "copied", *url_flag)
    for _ in range(2):
        run_finetune("import", tmp_path / "copied", *url_flag)
    run_finetune("models", "promote", "copied:2", *url_flag)
    prediction = json.loads(run_finetune("predict", "copied", "--json", *url_flag, input="ten ten\n").stdout)
    assert prediction["model"] == "copied:2"
    assert "copied:2" in run_finetune("models", *url_flag).stdout


def test_keys_creates_and_revokes_key_in_home_directory(tmp_path):
    assert run_finetune("keys", "create", "shop", "--scope", "inference", "--home", tmp_path).stdout.startswith("ft-")
    (key,) = json.loads(run_finetune("keys", "--home", tmp_path, "--json").stdout)
    run_finetune("keys", "revoke", key["id"], "--home", tmp_path)
    assert json.loads(run_finetune("keys", "--home", tmp_path, "--json").stdout) == [key | {"revoked": True}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("predict nothing hi", "no model 'nothing'"), ("train absent.csv", "absent.csv"), ("jobs cancel x", "no job 'x'")],
)
def test_cli_prints_error_on_one_line(service, arguments, message):
    (line,) = run_finetune(*arguments.split(), "--url", service.url, exit_code=1).stderr.splitlines()
    assert line.startswith("Error: ")
    assert message in line


def test_cli_and_client_do_not_import_heavy_dependencies():
    code = (
        "import sys, app.cli, finetune.client; print({'torch', 'numpy', 'pydantic', 'sqlalchemy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
