"""Tests of the diagnostics report, with stubbed GPUs."""

import os
from contextlib import ExitStack
from unittest.mock import Mock

import pytest
import torch

from app import server
from app.diagnostics import build_diagnostics
from app.settings import Settings
from finetune.jobs import supervisor
from finetune.ops import diagnostics
from finetune.ops.device import select_compute
from finetune.ops.static.graph_runner import GraphRunner
from finetune.ops.step_runner import StepRunner
from tests.support.replay import ReplayGraph

T4 = (7, 5)
H100 = (9, 0)


@pytest.fixture
def stub_machine(stub_gpus, monkeypatch):
    """A function that installs a driver and GPUs of the given capabilities, whose graphs are emulated on the CPU."""

    def install_stub(capabilities, driver_version="580.1", graph_type=ReplayGraph, **options):
        stub_gpus(capabilities, **options)
        monkeypatch.setenv("FINETUNE_CUDA_GRAPHS", "1")
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Mock(total_memory=16 << 30))
        monkeypatch.setattr(
            "finetune.ops.device.has_native_bf16", lambda device: capabilities[device.index or 0][0] > 7
        )
        monkeypatch.setattr(diagnostics, "_read_driver_version", lambda: driver_version)
        monkeypatch.setattr(diagnostics, "GraphRunner", lambda *_: GraphRunner(torch.device("cpu"), graph_type))

    diagnostics._probe_graphs.cache_clear()
    yield install_stub
    diagnostics._probe_graphs.cache_clear()


def get_fast_path(report, name):
    return next(path for path in report.fast_paths if path.name == name)


def list_paths_in_use(report):
    return [path.name for path in report.fast_paths if path.in_use]


def test_h100_uses_bf16_and_graphs_for_every_family(stub_machine):
    stub_machine([H100])
    report = build_diagnostics(Settings(device="cuda"))
    assert (report.device, report.backend, report.error) == ("cuda", "static", None)
    assert (report.driver_version, report.cuda_version) == ("580.1", "13.2")
    assert [(gpu.name, gpu.memory_bytes, gpu.compute_capability) for gpu in report.gpus] == [("Stub", 16 << 30, "9.0")]
    assert set(report.precision.model_dump().values()) == {"bf16"}
    assert report.family_precision == {}
    assert list_paths_in_use(report) == ["gpu", "cuda_graphs", "bf16"]


def test_t4_uses_fp16_only_for_families_that_support_it(stub_machine):
    stub_machine([T4])
    report = build_diagnostics(Settings())
    assert set(report.precision.model_dump().values()) == {"fp16"}
    assert set(report.family_precision["t5"].model_dump().values()) == {"fp32"}
    assert not {"bert", "gpt2", "bart"} & report.family_precision.keys()
    assert list_paths_in_use(report) == ["gpu", "cuda_graphs", "fp16"]
    assert "compute capability 8.0" in get_fast_path(report, "bf16").detail


@pytest.mark.parametrize(("device", "has_error"), [("auto", False), ("cuda", True)])
def test_old_driver_is_reported_with_the_required_version(stub_machine, device, has_error):
    stub_machine([H100], driver_version="535.2", is_driver_usable=False)
    report = build_diagnostics(Settings(device=device))
    assert (report.device, report.driver_version, report.gpus) == ("cpu", "535.2", [])
    assert "NVIDIA driver 580 or later" in get_fast_path(report, "gpu").detail
    assert (report.error is not None) == has_error


def test_gpu_problem_is_still_reported_after_the_server_hides_the_gpu(stub_machine, monkeypatch):
    stub_machine([H100], is_driver_usable=False)
    server.select_gpus(Settings())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert "NVIDIA driver 580 or later" in get_fast_path(build_diagnostics(Settings()), "gpu").detail


@pytest.mark.parametrize(
    ("device", "driver_version", "cuda_version", "visible_devices", "expected"),
    [
        ("cpu", "580.1", "13.2", "", "FINETUNE_DEVICE is cpu"),
        ("auto", None, "13.2", None, "No NVIDIA driver"),
        ("auto", "580.1", None, None, "built without CUDA"),
        ("auto", "580.1", "13.2", "-1", "CUDA_VISIBLE_DEVICES is '-1'"),
        ("auto", "580.1", "13.2", None, "PyTorch finds no GPU"),
    ],
)
def test_absent_gpu_has_a_cause_and_a_fix(
    stub_machine, monkeypatch, device, driver_version, cuda_version, visible_devices, expected
):
    stub_machine([], driver_version, is_driver_usable=False)
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    if visible_devices is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    gpu_path = get_fast_path(build_diagnostics(Settings(device=device)), "gpu")
    assert not gpu_path.in_use
    assert expected in gpu_path.detail
    assert gpu_path.fix


def test_failed_test_capture_is_reported(stub_machine):
    class FailingGraph(ReplayGraph):
        def capture(self, function):
            raise RuntimeError("operation not permitted")

    stub_machine([H100], graph_type=FailingGraph)
    graph_path = get_fast_path(build_diagnostics(Settings()), "cuda_graphs")
    assert not graph_path.in_use
    assert "operation not permitted" in graph_path.detail


def test_fallback_of_a_loaded_base_is_reported(stub_machine, monkeypatch):
    stub_machine([H100])
    step_runner = StepRunner()
    step_runner.fallback_reason = "a graph's result differs"
    monkeypatch.setattr("app.diagnostics.STEP_RUNNERS", {step_runner})
    graph_path = get_fast_path(build_diagnostics(Settings()), "cuda_graphs")
    assert not graph_path.in_use
    assert step_runner.fallback_reason in graph_path.detail


def test_missing_cpu_kernels_are_reported_with_a_fix(stub_machine, monkeypatch):
    stub_machine([], is_driver_usable=False)
    monkeypatch.setattr("finetune.ops.device.load_cpu_kernels", lambda: False)
    monkeypatch.setattr("finetune.ops.device._measure_int8_speedup", lambda: 0)
    report = build_diagnostics(Settings())
    assert report.backend == "static"
    assert "libgomp1" in get_fast_path(report, "cpu_kernels").fix
    assert not get_fast_path(report, "int8").in_use


@pytest.mark.parametrize(("value", "is_enabled"), [("false", False), ("off", False), ("0", False), ("true", True)])
def test_cuda_graphs_setting_is_a_boolean(stub_machine, monkeypatch, value, is_enabled):
    stub_machine([H100])
    monkeypatch.setenv("FINETUNE_CUDA_GRAPHS", value)
    monkeypatch.setattr("app.settings.configure_process", Mock())
    settings = Settings()
    settings.configure_process()
    assert os.environ["FINETUNE_CUDA_GRAPHS"] == str(int(is_enabled))
    assert (select_compute("auto").graph_type is not None) == is_enabled
    assert get_fast_path(build_diagnostics(settings), "cuda_graphs").in_use == is_enabled


def test_cuda_graphs_setting_reaches_a_job_process_on_another_node(monkeypatch):
    launcher_class = Mock()
    monkeypatch.setattr(supervisor, "Launcher", launcher_class)
    limits = supervisor.WorkerLimits(1, use_cuda_graphs=False)
    with ExitStack() as stack:
        supervisor.Supervisor(Mock(), limits, ["0"], Mock())._launch_rank(0, stack)
    _, environment = launcher_class.call_args.args
    assert environment["FINETUNE_CUDA_GRAPHS"] == "0"
