"""Checks on a saved model: that it reproduces the trained model, and that reduced precision preserves its results."""

import gc
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Literal

import numpy as np

from finetune.errors import TrainingFailed
from finetune.models.base import AdaptedModel
from finetune.ops.compute import ComputeConfig
from finetune.ops.device import select_compute
from finetune.registry.artifact import Artifact
from finetune.schemas import Metrics, Precision
from finetune.system_resources import release_free_memory
from finetune.tasks.base import EvalOutputs, Task
from finetune.tasks.windowing import EncodedExample
from finetune.training.dataset import EncodedDataset, split_micro_batches
from finetune.training.trainer import evaluate_model

_FINGERPRINT_TOKENS = 256
_PRECISION_CHECK_TOKENS = 8192
_PRECISION_CHECK_MIN_ROWS = 32
_ONE_SIDED_95_Z_SCORE = 1.645


def get_first_rows(rows: EncodedDataset, max_tokens: int, min_rows: int = 1) -> list[EncodedExample]:
    """Return the leading rows that fit in `max_tokens`, or the first `min_rows` if that is more."""
    return max(next(split_micro_batches(rows, max_tokens)), list(islice(rows, min_rows)), key=len)


def reload_model(artifact: Artifact, compute: ComputeConfig) -> AdaptedModel:
    """Load a model through the same code path as serving, after freeing unreferenced models."""
    gc.collect()  # a backbone contains reference cycles
    release_free_memory()
    return artifact.load_model(artifact.load_backbone(compute, artifact.load_task().tokenizer))


def compute_fingerprint(task: Task, model: AdaptedModel, rows: EncodedDataset) -> np.ndarray:
    """Return the losses of `model` on the first few `rows`."""
    losses = evaluate_model(task, model, get_first_rows(rows, _FINGERPRINT_TOKENS)).losses
    if not np.isfinite(losses).all():
        raise TrainingFailed("The loss is not finite after the last step. Lower learning_rate.")
    return losses


def load_verified_model(
    task: Task, artifact: Artifact, compute: ComputeConfig, rows: EncodedDataset, expected_fingerprint: np.ndarray
) -> AdaptedModel:
    """Load a saved model, and raise `TrainingFailed` unless it reproduces `expected_fingerprint` on `rows`."""
    model = reload_model(artifact, compute)
    if not np.allclose(compute_fingerprint(task, model, rows), expected_fingerprint, rtol=2e-3, atol=2e-3):
        raise TrainingFailed("The saved files do not reproduce the trained model, so it is not registered.")
    return model


def is_precision_acceptable(task: Task, reduced_outputs: EvalOutputs, fp32_outputs: EvalOutputs) -> bool:
    """Return False if the mean degradation exceeds the task's tolerance, by a paired one-sided test at 95%."""
    degradations, tolerance = task.compute_degradation(reduced_outputs, fp32_outputs)
    sampling_margin = _ONE_SIDED_95_Z_SCORE * degradations.std() / len(degradations) ** 0.5
    return bool(degradations.mean() <= tolerance + sampling_margin)


def select_serving_model(
    task: Task,
    load_model: Callable[[ComputeConfig], AdaptedModel],
    rows: EncodedDataset,
    requested_precision: Precision | Literal["auto"],
    supports_fp16: bool = False,
) -> tuple[AdaptedModel, Metrics]:
    """Load the model in `requested_precision`, or in fp32 if that precision degrades its results on `rows`.

    Returns the model and the metrics of the comparison. fp32 and explicitly requested bf16 are not compared, and have
    no metrics.
    """
    compute = select_compute(requested_precision, supports_fp16=supports_fp16)
    if compute.precision == "fp32" or requested_precision == compute.precision == "bf16":
        return load_model(compute), {}
    fp32_compute = replace(compute, precision="fp32")
    sample = get_first_rows(rows, _PRECISION_CHECK_TOKENS, _PRECISION_CHECK_MIN_ROWS)
    # Evaluate fp32 first, so that the two models are not in memory together when the check passes.
    fp32_outputs = evaluate_model(task, load_model(fp32_compute), sample)
    model = load_model(compute)
    reduced_outputs = evaluate_model(task, model, sample)
    metric = task.definition.precision_check_metric
    metrics = {
        "rows": float(len(sample)),
        f"{compute.precision}_{metric}": float(np.nan_to_num(task.compute_metrics(reduced_outputs)[metric])),
        f"fp32_{metric}": task.compute_metrics(fp32_outputs)[metric],
    }
    if np.isfinite(reduced_outputs.loss) and is_precision_acceptable(task, reduced_outputs, fp32_outputs):
        return model, metrics
    return load_model(fp32_compute), metrics
