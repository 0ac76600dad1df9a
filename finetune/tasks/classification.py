"""Single-label classification of a text or a text pair."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from finetune.data.examples import Example, Input, normalize_label
from finetune.schemas import Json, Metrics
from finetune.schemas.inference import PredictRequest
from finetune.schemas.jobs import DataReport
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks.base import EvalOutputs
from finetune.tasks.encoder import MAX_LISTED_MISTAKES, NO_LABEL, EncoderTask, Pad, rank_labels, softmax
from finetune.tasks.metrics import LabelScores, Occurrences
from finetune.tasks.windowing import EncodedExample

_CALIBRATION_BIN_COUNT = 15
_LOG_TEMPERATURE_PRIOR_STD = 0.35
_MAX_ACCURACY_DROP = 0.005
_WITHHELD_INDEX = -1
_COVERAGE_THRESHOLDS = (0, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


def compute_calibration_error(confidences: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the expected calibration error: the mean gap between confidence and accuracy over equal-width bins."""
    bins = np.minimum(np.nan_to_num(confidences) * _CALIBRATION_BIN_COUNT, _CALIBRATION_BIN_COUNT - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidences - is_correct)).sum() / len(bins))


def _get_true_and_predicted(eval_outputs: EvalOutputs) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's true and predicted label indexes."""
    return eval_outputs.details[:, 0].astype(int), eval_outputs.details[:, 1:].argmax(1)


def _score_classes(labels: list[str], true: np.ndarray, predicted: np.ndarray) -> LabelScores:
    row_indexes = np.arange(len(true))
    is_correct = true == predicted
    has_prediction = predicted != _WITHHELD_INDEX
    return LabelScores(
        ("accuracy", "macro_f1"),
        labels,
        len(row_indexes),
        hits=Occurrences(row_indexes[is_correct], true[is_correct]),
        predicted=Occurrences(row_indexes[has_prediction], predicted[has_prediction]),
        true=Occurrences(row_indexes, true),
    )


class ClassificationTask(EncoderTask):
    """Predicts one label. A row's evaluation details are its label index followed by its logits."""

    baseline_name = "the majority class"
    request_options = ("top_k", "min_score")

    def compute_prior(self, report: DataReport) -> Tensor:
        label_counts = torch.tensor(self.get_label_counts(report))
        return (label_counts / label_counts.float().mean()).log()

    def encode_target(self, row: EncodedExample, example: Example) -> list[int]:
        return [self.label_to_index[example.target]]

    def pool_windows(self, outputs: Tensor, is_valid: Tensor) -> Tensor:
        """Pool centered logits by log-mean-exp: small logits are averaged, and one confident window dominates."""
        centered = outputs - outputs.mean(2, keepdim=True)
        return centered.where(is_valid, -torch.inf).logsumexp(1) - is_valid.sum(1).log()

    def build_loss_tensors(self, rows: Sequence[EncodedExample], pad: Pad) -> dict[str, Tensor]:
        return super().build_loss_tensors(rows, pad) | {"labels": pad(np.array([row.target[0] for row in rows]), 0)}

    def compute_row_losses(self, outputs: Tensor, tensors: dict[str, Tensor]) -> Tensor:
        return F.cross_entropy(outputs, tensors["labels"], reduction="none")

    def compute_row_details(self, row: EncodedExample, output: np.ndarray) -> np.ndarray:
        return np.concatenate([row.target[:1], output])

    def get_label_indexes(self, row: EncodedExample) -> list[int]:
        return [] if row.target[0] == NO_LABEL else [int(row.target[0])]

    def score_eval_outputs(self, eval_outputs: EvalOutputs) -> LabelScores:
        return _score_classes(self.labels, *_get_true_and_predicted(eval_outputs))

    def score_predictions(
        self, examples: Sequence[Example], predictions: Sequence[Json], labels: list[str]
    ) -> LabelScores:
        label_to_index = {label: index for index, label in enumerate(labels)}
        true = np.array([label_to_index[example.target] for example in examples])
        predicted_labels = [normalize_label(prediction["label"] or "") for prediction in predictions]
        predicted = np.array([label_to_index.get(label, _WITHHELD_INDEX) for label in predicted_labels])
        return _score_classes(labels, true, predicted)

    def describe_prediction(self, example: Example, prediction: Json) -> tuple[str, str | None]:
        return example.target, prediction["label"]

    def withhold_prediction(self, prediction: Json) -> Json:
        score = 1 / len(self.labels)
        return {"label": None, "score": score, "scores": dict.fromkeys(prediction["scores"], score)}

    def beats_baseline(self, metrics: Metrics, baseline: Metrics) -> bool:
        return super().beats_baseline(metrics, baseline) and metrics["accuracy"] > baseline["accuracy"]

    def compute_degradation(self, eval_outputs: EvalOutputs, reference: EvalOutputs) -> tuple[np.ndarray, float]:
        accuracies = np.equal(*_get_true_and_predicted(eval_outputs)).astype(float)
        reference_accuracies = np.equal(*_get_true_and_predicted(reference)).astype(float)
        return reference_accuracies - accuracies, _MAX_ACCURACY_DROP

    def calibrate(self, eval_outputs: EvalOutputs) -> TaskSpec:
        """Fit `temperature` to its maximum a posteriori estimate, under a log-normal prior centered on 1.

        Without the prior, a few validation rows that are all correct would drive the temperature to 0.
        """
        labels = torch.from_numpy(eval_outputs.details[:, 0]).long()
        logits = torch.from_numpy(eval_outputs.details[:, 1:])

        def compute_cost(log_temperature: float) -> float:
            loss = float(F.cross_entropy(logits / math.exp(log_temperature), labels, reduction="sum"))
            return loss + log_temperature**2 / (2 * _LOG_TEMPERATURE_PRIOR_STD**2)

        return self.spec.replace(temperature=math.exp(min(np.linspace(-2, 2, 101).tolist(), key=compute_cost)))

    def build_evaluation_details(self, eval_outputs: EvalOutputs) -> Json:
        true, predicted = _get_true_and_predicted(eval_outputs)
        confidences = np.array([softmax(logits).max() for logits in eval_outputs.details[:, 1:]])
        is_correct = true == predicted

        confusion: dict[str, dict[str, int]] = defaultdict(dict)
        pair_counts = Counter(zip(true.tolist(), predicted.tolist(), strict=True))
        for (true_index, predicted_index), count in sorted(pair_counts.items()):
            confusion[self.labels[true_index]][self.labels[predicted_index]] = count

        coverage = []
        for threshold in _COVERAGE_THRESHOLDS:
            accepted = is_correct[confidences >= threshold]
            if len(accepted):
                coverage.append(
                    {"min_score": threshold, "coverage": len(accepted) / len(true), "accuracy": float(accepted.mean())}
                )

        mistake_indexes = [index for index in np.argsort(-confidences).tolist() if not is_correct[index]]
        mistakes = [
            {
                "row": index,
                "label": self.labels[true[index]],
                "predicted": self.labels[predicted[index]],
                "score": confidences[index],
            }
            for index in mistake_indexes[:MAX_LISTED_MISTAKES]
        ]
        return {
            "confusion": dict(confusion),
            "calibration_error": compute_calibration_error(confidences, is_correct),
            "coverage": coverage,
            "mistakes": mistakes,
        }

    def build_prediction(self, item: Input, row: EncodedExample, output: np.ndarray, options: PredictRequest) -> Json:
        scores = rank_labels(self.labels, softmax(output), options.top_k)
        label, score = next(iter(scores.items()))
        return {"label": label if score >= options.min_score else None, "score": score, "scores": scores}
