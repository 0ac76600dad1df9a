"""Multi-label classification, with a decision threshold for each label."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from finetune.data.examples import Example, Input, normalize_label
from finetune.schemas import Json
from finetune.schemas.inference import PredictRequest
from finetune.schemas.jobs import DataReport
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks.base import EvalOutputs
from finetune.tasks.encoder import MAX_LISTED_MISTAKES, EncoderTask, Pad, rank_labels
from finetune.tasks.metrics import LabelScores, Occurrences, compute_f1_scores
from finetune.tasks.windowing import EncodedExample

_METRIC_NAMES = ("micro_f1", "macro_f1", "accuracy")
# Sorted so that argmax breaks ties towards 0.5.
_CANDIDATE_THRESHOLDS = sorted(np.arange(2, 19) / 20, key=lambda threshold: abs(threshold - 0.5))
# With this many positive rows, a label's threshold is halfway between the global optimum and its own.
_SHRINKAGE_ROW_COUNT = 50


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def _count_by_label(true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return the counts of true positives, predictions and true labels, as [3, labels]."""
    return np.stack([(true & predicted).sum(0), predicted.sum(0), true.sum(0)])


class MultilabelTask(EncoderTask):
    """Predicts any number of labels. A row's evaluation details are its multi-hot target and its probabilities."""

    baseline_name = "the commonest labels"
    request_options = ("top_k", "min_score")

    @property
    def _thresholds(self) -> np.ndarray:
        return np.array(self.spec.thresholds or [0.5] * len(self.labels))

    def compute_prior(self, report: DataReport) -> Tensor:
        return torch.tensor([count / (report.rows.used + 1) for count in self.get_label_counts(report)]).logit(1e-4)

    def encode_target(self, row: EncodedExample, example: Example) -> list[int]:
        return [self.label_to_index[label] for label in example.target]

    def pool_windows(self, outputs: Tensor, is_valid: Tensor) -> Tensor:
        return outputs.where(is_valid, -torch.inf).amax(1)

    def _encode_multi_hot(self, row: EncodedExample) -> np.ndarray:
        return np.bincount(np.array(row.target, int), minlength=len(self.labels)).astype(np.float32)

    def build_loss_tensors(self, rows: Sequence[EncodedExample], pad: Pad) -> dict[str, Tensor]:
        targets = np.stack([self._encode_multi_hot(row) for row in rows])
        return super().build_loss_tensors(rows, pad) | {"targets": pad(targets, 0)}

    def compute_row_losses(self, outputs: Tensor, tensors: dict[str, Tensor]) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs, tensors["targets"], reduction="none").sum(1)

    def compute_row_details(self, row: EncodedExample, output: np.ndarray) -> np.ndarray:
        return np.stack([self._encode_multi_hot(row), _sigmoid(output)])

    def _get_true_and_predicted(self, eval_outputs: EvalOutputs) -> tuple[np.ndarray, np.ndarray]:
        """Return the true and the predicted labels, each as a boolean [rows, labels] array."""
        return eval_outputs.details[:, 0] > 0, eval_outputs.details[:, 1] >= self._thresholds

    def get_label_indexes(self, row: EncodedExample) -> list[int]:
        return row.target

    def score_eval_outputs(self, eval_outputs: EvalOutputs) -> LabelScores:
        true, predicted = self._get_true_and_predicted(eval_outputs)
        tables = map(Occurrences.from_table, (true & predicted, predicted, true))
        return LabelScores(_METRIC_NAMES, self.labels, len(true), *tables)

    def score_predictions(
        self, examples: Sequence[Example], predictions: Sequence[Json], labels: list[str]
    ) -> LabelScores:
        label_to_index = {label: index for index, label in enumerate(labels)}
        true = [{label_to_index[label] for label in example.target} for example in examples]
        predicted = [
            {label_to_index[normalize_label(label)] for label in prediction["labels"]} for prediction in predictions
        ]
        tables = map(Occurrences.from_rows, (map(set.intersection, true, predicted), predicted, true))
        return LabelScores(_METRIC_NAMES, labels, len(true), *tables)

    def describe_prediction(self, example: Example, prediction: Json) -> tuple[list[str], list[str]]:
        return example.target, prediction["labels"]

    def withhold_prediction(self, prediction: Json) -> Json:
        return {"labels": [], "scores": dict.fromkeys(prediction["scores"], 0.0)}

    def calibrate(self, eval_outputs: EvalOutputs) -> TaskSpec:
        """Fit each label's threshold to its F1 optimum, shrunk towards the threshold that maximizes micro-F1."""
        true = eval_outputs.details[:, 0] > 0
        probabilities = eval_outputs.details[:, 1]
        # [3, thresholds, labels]
        counts = np.stack([_count_by_label(true, probabilities >= threshold) for threshold in _CANDIDATE_THRESHOLDS], 1)
        global_threshold = _CANDIDATE_THRESHOLDS[compute_f1_scores(*counts.sum(2))["f1"].argmax()]
        label_thresholds = np.array(_CANDIDATE_THRESHOLDS)[compute_f1_scores(*counts)["f1"].argmax(0)]
        weights = true.sum(0) / (true.sum(0) + _SHRINKAGE_ROW_COUNT)
        thresholds = global_threshold + weights * (label_thresholds - global_threshold)
        return self.spec.replace(thresholds=thresholds.round(3).tolist())

    def build_evaluation_details(self, eval_outputs: EvalOutputs) -> Json:
        true, predicted = self._get_true_and_predicted(eval_outputs)
        labels = np.array(self.labels)
        errors = np.where(true != predicted, np.abs(true - eval_outputs.details[:, 1]), 0).max(1)
        mistakes = [
            {
                "row": index,
                "label": labels[true[index]].tolist(),
                "predicted": labels[predicted[index]].tolist(),
                "score": float(errors[index]),
            }
            for index in np.argsort(-errors)[:MAX_LISTED_MISTAKES].tolist()
            if errors[index]
        ]
        return {"mistakes": mistakes}

    def build_prediction(self, item: Input, row: EncodedExample, output: np.ndarray, options: PredictRequest) -> Json:
        probabilities = _sigmoid(output)
        is_predicted = probabilities >= np.maximum(self._thresholds, options.min_score)
        labels = list(rank_labels(self.labels, np.where(is_predicted, probabilities, 0), int(is_predicted.sum())))
        return {"labels": labels, "scores": rank_labels(self.labels, probabilities, options.top_k)}
