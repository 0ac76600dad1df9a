"""Regression of one number from a text or a text pair."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from finetune.data.dataset import ExampleDataset
from finetune.data.examples import Example, Input
from finetune.models.base import Backbone
from finetune.schemas import Json
from finetune.schemas.inference import PredictRequest
from finetune.schemas.jobs import DataReport, JobPlan
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks.base import EvalOutputs
from finetune.tasks.encoder import MAX_LISTED_MISTAKES, EncoderTask, Pad
from finetune.tasks.metrics import RegressionScores
from finetune.tasks.windowing import EncodedExample


class RegressionTask(EncoderTask):
    """Predicts a number. A row's evaluation details are its true and predicted values."""

    baseline_name = "the mean"
    request_options = ("top_k",)  # a single output satisfies any top_k
    target_dtype = "float64"

    @classmethod
    def build_spec(
        cls, base_spec: TaskSpec, family: type[Backbone], plan: JobPlan, dataset: ExampleDataset
    ) -> TaskSpec:
        spec = super().build_spec(base_spec, family, plan, dataset)
        target_range = dataset.report.target_range
        return spec.replace(target_std=target_range.std) if target_range and target_range.std else spec

    def compute_prior(self, report: DataReport) -> Tensor:
        return torch.tensor([report.target_range.mean if report.target_range else 0.0])

    def encode_target(self, row: EncodedExample, example: Example) -> list[float]:
        return [example.target]

    def build_loss_tensors(self, rows: Sequence[EncodedExample], pad: Pad) -> dict[str, Tensor]:
        targets = np.array([row.target[0] for row in rows], np.float32)
        return super().build_loss_tensors(rows, pad) | {"targets": pad(targets, 0)}

    def compute_row_losses(self, outputs: Tensor, tensors: dict[str, Tensor]) -> Tensor:
        """Return squared errors in units of `target_std`, so that the default hyperparameters suit any scale."""
        return ((outputs.squeeze(1) - tensors["targets"]) / self.spec.target_std).square()

    def compute_row_details(self, row: EncodedExample, output: np.ndarray) -> Sequence[float]:
        return row.target[0], output[0]

    def score_eval_outputs(self, eval_outputs: EvalOutputs) -> RegressionScores:
        return RegressionScores(*eval_outputs.details.astype(float).T)

    def score_predictions(
        self, examples: Sequence[Example], predictions: Sequence[Json], labels: list[str]
    ) -> RegressionScores:
        pairs = list(map(self.describe_prediction, examples, predictions))
        return RegressionScores(*np.array(pairs).T)

    def describe_prediction(self, example: Example, prediction: Json) -> tuple[float, float]:
        return example.target, prediction["value"]

    def build_evaluation_details(self, eval_outputs: EvalOutputs) -> Json:
        mistakes = []
        for index in np.argsort(-eval_outputs.losses)[:MAX_LISTED_MISTAKES].tolist():
            true, predicted = eval_outputs.details[index].tolist()
            mistakes.append({"row": index, "label": true, "predicted": predicted})
        return {"mistakes": mistakes}

    def build_prediction(self, item: Input, row: EncodedExample, output: np.ndarray, options: PredictRequest) -> Json:
        return {"value": float(output[0])}
