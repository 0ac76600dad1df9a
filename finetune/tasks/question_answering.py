"""Extractive question answering.

An answer is a pair of inclusive start and end indexes. Index `i` is the passage's word `i - 1`, and index 0 is the
leading special token, which represents no answer.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from finetune.data.dataset import ExampleDataset
from finetune.data.examples import Example, Input, Span
from finetune.models.base import Backbone
from finetune.ops.indexing import compute_offsets
from finetune.schemas import Json
from finetune.schemas.inference import PredictRequest
from finetune.schemas.jobs import DataReport, JobPlan
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks.base import EvalOutputs
from finetune.tasks.encoder import Pad, build_ragged_indices, softmax
from finetune.tasks.metrics import AnswerScores
from finetune.tasks.span_extraction import SpanTask
from finetune.tasks.windowing import EncodedExample
from finetune.tasks.word_alignment import Word


def _get_index_positions(row: EncodedExample) -> np.ndarray:
    """Return the tokens that give the start logit and the end logit of every index, as [1 + words, 2]."""
    return np.array([0, 0, *row.token_positions]).reshape(-1, 2)


def _compare_answers(row: EncodedExample, predicted: Sequence[int], true: Sequence[int]) -> tuple[bool, float]:
    """Return the exact match and the word-level F1 of two answers. Words are compared by first and last token."""
    positions = _get_index_positions(row).tolist()

    def count_words(start_index: int, end_index: int) -> Counter[tuple[int, int]]:
        return Counter((row.source[first], row.source[last]) for first, last in positions[start_index : end_index + 1])

    predicted_words = count_words(*predicted)
    true_words = count_words(*true)
    overlap_count = (predicted_words & true_words).total()
    return predicted_words == true_words, 2 * overlap_count / (predicted_words.total() + true_words.total())


class QuestionAnsweringTask(SpanTask):
    """Predicts an answer's start and end. One softmax covers all windows, so their scores are comparable."""

    baseline_name = "the passage's first word"
    request_options = ("min_score",)

    @classmethod
    def build_spec(
        cls, base_spec: TaskSpec, family: type[Backbone], plan: JobPlan, dataset: ExampleDataset
    ) -> TaskSpec:
        spec = super().build_spec(base_spec, family, plan, dataset)
        return spec.replace(may_have_no_answer=dataset.statistics.has_unanswerable)

    def measure_target_lengths(self, rows: Sequence[EncodedExample]) -> list[int]:
        start_index, end_index = rows[0].target
        return [end_index - start_index + 1]

    def compute_prior(self, report: DataReport) -> Tensor:
        return torch.zeros(2)

    def _get_answer_indexes(self, row: EncodedExample, span: Span | None) -> list[int]:
        """Return the start and end indexes of a character span, which are 0 if it overlaps no word."""
        word_range = self.get_word_range(row, span) if span else None
        return [word_range.start + 1, word_range.stop] if word_range else [0, 0]

    def encode_target(self, row: EncodedExample, example: Example) -> list[int] | str:
        answer_indexes = self._get_answer_indexes(row, example.target)
        if example.target is not None and not answer_indexes[0]:
            return "the answer is in the truncated part of the passage, or has no tokens"
        return answer_indexes

    def pool_outputs(self, row: EncodedExample, outputs: Tensor) -> Tensor:
        """Return the start and end logits of every index, as [1 + words, 2]."""
        return outputs.gather(0, torch.from_numpy(_get_index_positions(row)))

    def pool_batch(self, head_outputs: Tensor, tensors: dict[str, Tensor]) -> Tensor:
        """Return [rows, indexes, 2], with -inf past the end of each row."""
        indices = tensors["indices"]
        return head_outputs.gather(0, indices.flatten(0, 1)).view(indices.shape).where(tensors["is_valid"], -torch.inf)

    def _get_word_positions(self, row: EncodedExample, words: list[Word]) -> list[int]:
        """Return the positions of each word's first token (for the start logit) and last token (for the end logit)."""
        return [
            row.token_positions[min(token_index, len(row.token_positions) - 1)]
            for word in words
            for token_index in (word.first_token, word.last_token)
        ]

    def build_loss_tensors(self, rows: Sequence[EncodedExample], pad: Pad) -> dict[str, Tensor]:
        row_offsets = compute_offsets(self.count_output_tokens(rows))
        positions = [_get_index_positions(row) + offset for row, offset in zip(rows, row_offsets, strict=True)]
        tensors = build_ragged_indices(np.concatenate(positions), np.array(list(map(len, positions))), pad)
        return tensors | {"answers": pad(np.array([[row.target] for row in rows]), 0)}

    def compute_row_losses(self, outputs: Tensor, tensors: dict[str, Tensor]) -> Tensor:
        return -outputs.log_softmax(1).gather(1, tensors["answers"]).mean((1, 2))

    def _find_best_answer(self, logits: np.ndarray) -> tuple[int, int, float]:
        """Return the start and end indexes with the highest joint probability, and that probability."""
        start_probabilities, end_probabilities = softmax(logits, 0).T
        allows_no_answer = self.spec.may_have_no_answer or len(logits) == 1
        best_start = 0
        best_end = 0
        best_probability = float(start_probabilities[0] * end_probabilities[0]) if allows_no_answer else -1.0
        for end_offset in range(min(self.spec.max_tokens, len(logits) - 1)):
            probabilities = start_probabilities[1 : len(logits) - end_offset] * end_probabilities[1 + end_offset :]
            word_index = int(probabilities.argmax())
            if probabilities[word_index] > best_probability:
                best_start = word_index + 1
                best_end = best_start + end_offset
                best_probability = float(probabilities[word_index])
        return best_start, best_end, best_probability

    def compute_row_details(self, row: EncodedExample, output: np.ndarray) -> Sequence[float]:
        return _compare_answers(row, self._find_best_answer(output)[:2], row.target)

    def score_eval_outputs(self, eval_outputs: EvalOutputs) -> AnswerScores:
        return AnswerScores(*eval_outputs.details.astype(float).T)

    def score_predictions(
        self, examples: Sequence[Example], predictions: Sequence[Json], labels: list[str]
    ) -> AnswerScores:
        scores = []
        for example, prediction in zip(examples, predictions, strict=True):
            (row,) = self.encode_inputs([example.input])
            predicted_span = None if prediction["answer"] is None else Span(prediction["start"], prediction["end"])
            predicted = self._get_answer_indexes(row, predicted_span)
            true = self._get_answer_indexes(row, example.target)
            scores.append(_compare_answers(row, predicted, true))
        return AnswerScores(*np.array(scores, float).T)

    def describe_prediction(self, example: Example, prediction: Json) -> tuple[str | None, str | None]:
        span = example.target
        true_answer = self.get_passage(example.input)[span.start : span.end] if span else None
        return true_answer, prediction["answer"]

    def withhold_prediction(self, prediction: Json) -> Json:
        return {"answer": None, "start": None, "end": None, "score": 0.0}

    def build_prediction(self, item: Input, row: EncodedExample, output: np.ndarray, options: PredictRequest) -> Json:
        start_index, end_index, score = self._find_best_answer(output)
        if not start_index or score < options.min_score:
            return {"answer": None, "start": None, "end": None, "score": score}
        start = row.word_spans[start_index - 1][0]
        end = row.word_spans[end_index - 1][1]
        return {"answer": self.get_passage(item)[start:end], "start": start, "end": end, "score": score}
