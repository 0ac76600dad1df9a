"""Tests of `python -m benchmarks.gpu`, in its CPU mode."""

import json
import sys
from unittest.mock import Mock

import pytest

from benchmarks.gpu import __main__ as gpu_check
from benchmarks.gpu import checks, service
from tests.support.replay import ReplayGraph


@pytest.fixture
def run_gpu_check(tmp_path, monkeypatch):
    """Return a function that runs the command with `--only names`, and returns its exit message and its results."""
    output_path = tmp_path / "results.json"
    monkeypatch.setattr(gpu_check, "configure_process", Mock())
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def run_command(*names):
        monkeypatch.setattr(sys, "argv", ["gpu", "--small", "--output", str(output_path), "--only", *names])
        exit_message = None
        try:
            gpu_check.main()
        except SystemExit as error:
            exit_message = error.code
        return exit_message, json.loads(output_path.read_text()) if output_path.exists() else None

    return run_command


def test_every_family_has_parity(run_gpu_check):
    exit_message, results = run_gpu_check("parity")
    assert exit_message is None, results
    for name in ("bert", "gpt2", "t5", "llama", "bart", "modernbert"):
        assert results[name].keys() == {"parity"}


def test_all_checks_pass_for_a_decoder(run_gpu_check):
    exit_message, results = run_gpu_check("gpt2")
    assert exit_message is None, results
    model_results = results["gpt2"]
    assert {"graph_training_full", "learning_full", "learning_fp16", "mixed_serving"} <= model_results.keys()
    for mode in ("greedy", "sampling", "penalties", "beams"):
        assert model_results["graph_serving"][mode]["replay_count"] > 0
    for name in ("training", "serving"):
        result = model_results[name]
        assert result["ratio"] == pytest.approx(result["graphs"]["per_second"] / result["peer"]["per_second"])
        assert result["eager"]["per_second_with_warmup"] > 0


def test_encoder_serving_checks_pass(run_gpu_check):
    exit_message, results = run_gpu_check("bert", "graph_serving", "serving")
    assert exit_message is None, results
    assert results["bert"].keys() == {"graph_serving", "serving"}


def test_fallback_fails_the_check(run_gpu_check, monkeypatch):
    monkeypatch.setattr(ReplayGraph, "capture", Mock(side_effect=RuntimeError("not capturable")))
    exit_message, results = run_gpu_check("bert", "graph_training")
    assert "bert graph_training" in exit_message
    assert "not capturable" in results["bert"]["graph_training"]["fallback_reason"]


def test_error_fails_the_run_without_stopping_it(run_gpu_check, monkeypatch):
    monkeypatch.setattr(checks, "check_parity", Mock(side_effect=ValueError("broken")))
    _, results = run_gpu_check("bert", "parity", "mixed_serving")
    assert results["failed"] == ["bert parity"]
    assert results["passed"] is False
    assert results["bert"]["mixed_serving"]["passed"] is True


def test_only_rejects_an_unknown_name(run_gpu_check):
    exit_message, results = run_gpu_check("bret")
    assert "'bret'" in exit_message
    assert results is None


def test_service_job_resumes_after_a_kill(run_gpu_check):
    exit_message, results = run_gpu_check("kill_and_resume", "diagnostics")
    assert exit_message is None, results
    assert results["service"]["kill_and_resume"]["has_resumed"] is True


def test_service_is_unmeasured_if_a_package_is_missing(run_gpu_check, monkeypatch):
    monkeypatch.setattr(service, "_REQUIRED_MODULES", ["fastapi", "absent_package"])
    exit_message, results = run_gpu_check("service")
    assert exit_message is None
    assert results["service"]["job_t5"] == {"unmeasured": "missing packages: absent_package"}
