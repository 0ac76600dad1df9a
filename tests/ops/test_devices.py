"""Tests of device selection and of the CUDA code path that need no GPU."""

import os
import subprocess
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from app import server
from app.settings import Settings
from finetune.data.examples import Example, Input, Span
from finetune.errors import FinetuneError
from finetune.jobs.supervisor import WorkerLimits
from finetune.jobs.worker import LocalWorker
from finetune.ops.compute import ComputeConfig
from finetune.ops.device import get_default_device, list_visible_gpus
from finetune.store.storage import Storage
from finetune.training.trainable_model import TrainableModel
from tests.support.server import Service
from tests.support.tiny_models import TrainedModelFixture, build_task
from tests.support.training import build_trainer

TARGETS = {
    "classification": "apple",
    "multilabel": ["apple"],
    "regression": 1.0,
    "generation": "yes",
    "summarization": "yes",
    "token_classification": [Span(0, 3, "apple")],
    "question_answering": Span(0, 3),
}


class SingleDeviceMode(TorchDispatchMode):
    """Fail any operation but a copy that mixes devices. CUDA is less strict: it implicitly copies a host index."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        devices = {leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.ndim}
        assert len(devices) <= 1 or "copy" in str(function), function
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("task_name", TARGETS)
def test_training_step_keeps_all_tensors_on_the_device(checkpoints, task_name):
    directory = checkpoints / {"generation": "tiny-gpt2", "summarization": "tiny-flan"}.get(task_name, "tiny-bert")
    task = build_task(
        directory,
        task=task_name,
        max_length=16,
        pair_column="pair" if task_name in ("regression", "question_answering") else None,
    )
    trainable_model = TrainableModel(
        directory, ComputeConfig(torch.device("meta"), "bf16", use_cpu_kernels=False), task, 4
    )
    examples = [
        Example(Input(text, text if task.spec.pair_column else None), TARGETS[task_name])
        for text in ("tea", "tea " * 40)
    ]
    rows = [row for rows in task.encode_examples(examples) for row in rows]
    trainer = build_trainer(TrainedModelFixture(directory, task, trainable_model))
    with SingleDeviceMode():
        trainer.accumulate_gradients(rows)
    assert all(weight.grad.is_meta for weight in trainable_model.parameters)


def test_local_worker_assigns_each_gpu_to_one_job(tmp_path):
    worker = LocalWorker(Storage(tmp_path), WorkerLimits(1), ["0", "1", "2"])
    worker._running_jobs["first"] = (Mock(), worker._find_free_devices(2))
    assert worker._find_free_devices(1) == ["2"]
    assert worker._find_free_devices(2) is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="requires a machine without a GPU")
def test_serve_exits_if_cuda_is_requested_without_gpu(tmp_path):
    command = [Service.executable, "serve", "--home", tmp_path]
    result = subprocess.run(
        command, env=os.environ | {"FINETUNE_DEVICE": "cuda"}, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 1
    assert "finds no GPU" in result.stderr


@pytest.mark.parametrize(
    ("architectures", "capability", "is_usable"),
    [
        ("sm_80", (8, 9), True),
        ("sm_86", (8, 0), False),
        ("sm_75 sm_80", (7, 0), False),
        ("sm_90", (12, 0), False),
        ("sm_100", (10, 3), True),
        ("sm_90 compute_90", (12, 0), True),
        ("compute_90", (8, 9), False),
        ("sm_100a compute_100a", (10, 3), False),
        ("sm_90a", (9, 0), True),
        ("compute_100f", (10, 3), True),
        ("compute_100f", (12, 0), False),
    ],
)
def test_list_visible_gpus_requires_compatible_cubin_or_ptx(stub_gpus, architectures, capability, is_usable):
    stub_gpus([capability], architectures)
    assert list_visible_gpus() == (["GPU-0"] if is_usable else [])


@pytest.mark.parametrize(
    ("capability", "is_driver_usable", "cause"),
    [((9, 0), False, "CUDA 13.2, which needs NVIDIA driver 580 or later"), ((7, 0), True, "compute capability 7.0")],
)
def test_select_gpus_with_unusable_gpus_fails_for_cuda_and_uses_cpu_for_auto(
    stub_gpus, caplog, capability, is_driver_usable, cause
):
    stub_gpus([capability] * 4, is_driver_usable=is_driver_usable)
    assert list_visible_gpus() == []
    with pytest.raises(FinetuneError, match=cause):
        server.select_gpus(Settings(device="cuda"))
    assert server.select_gpus(Settings(device="auto")) == []
    assert cause in caplog.text
    assert "Using the CPU" in caplog.text
    assert (get_default_device().type, os.environ["CUDA_VISIBLE_DEVICES"]) == ("cpu", "")


def test_unusable_gpu_is_skipped_for_jobs_and_serving(stub_gpus, caplog):
    stub_gpus([(6, 1), (8, 6)])
    assert list_visible_gpus() == server.select_gpus(Settings(device="cuda")) == ["GPU-1"]
    assert get_default_device() == torch.device("cuda", 1)
    assert "GPU 0 (Stub) has compute capability 6.1" in caplog.text
