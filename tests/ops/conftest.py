"""Fixtures for the tests of `finetune.ops`."""

from unittest.mock import Mock

import pytest
import torch


@pytest.fixture
def stub_gpus(monkeypatch):
    """A function that makes PyTorch report GPUs of the given compute capabilities."""
    monkeypatch.setattr("finetune.ops.diagnostics._hidden_gpu_problems", [])

    def install_stub(capabilities, architectures="sm_75 sm_80 sm_90", is_driver_usable=True):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(f"GPU-{index}" for index in range(len(capabilities))))
        monkeypatch.setattr(torch.version, "cuda", "13.2")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: is_driver_usable)
        monkeypatch.setattr(torch.cuda, "get_arch_list", architectures.split)
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Stub")
        monkeypatch.setattr(
            "finetune.ops.device.PartialState", lambda cpu: Mock(device=torch.device("cpu" if cpu else "cuda"))
        )

    return install_stub
