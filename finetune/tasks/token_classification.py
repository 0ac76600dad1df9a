"""Entity recognition with one BIO tag per word. Tag 0 is O, and label `i` has tags `2i + 1` (B) and `2i + 2` (I)."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from finetune.data.entities import decode_tags
from finetune.data.examples import Example, Input, Span, normalize_label
from finetune.ops.indexing import compute_offsets
from finetune.schemas import Json
from finetune.schemas.inference import PredictRequest
from finetune.schemas.jobs import DataReport
from finetune.tasks.base import EvalOutputs
from finetune.tasks.encoder import Pad, softmax
from finetune.tasks.metrics import LabelScores, Occurrences
from finetune.tasks.span_extraction import SpanTask
from finetune.tasks.windowing import EncodedExample

_METRIC_NAMES = ("precision", "recall", "f1")
_ENTITY_PRIOR_LOGIT = -4.0
_PADDING_TAG = -100


def viterbi_decode(logits: np.ndarray) -> list[int]:
    """Return the best tags for [words, tags] logits, such that an I tag follows a B or I tag of the same label."""
    greedy_tags = logits.argmax(1)
    previous_tags = np.concatenate([[0], greedy_tags[:-1]]) if len(greedy_tags) else greedy_tags
    is_inside = (greedy_tags > 0) & (greedy_tags % 2 == 0)
    changes_label = (previous_tags + 1) // 2 != greedy_tags // 2
    if not (is_inside & changes_label).any():
        return greedy_tags.tolist()

    tag_count = logits.shape[1]
    inside_tags = np.arange(2, tag_count, 2)
    begin_tags = inside_tags - 1
    path_scores = np.where(np.arange(tag_count) == 0, 0.0, -np.inf)
    backpointers = []
    for word_logits in logits:
        best_previous = np.full(tag_count, path_scores.argmax())
        prefers_begin = path_scores[begin_tags] >= path_scores[inside_tags]
        best_previous[inside_tags] = np.where(prefers_begin, begin_tags, inside_tags)
        path_scores = path_scores[best_previous] + word_logits
        backpointers.append(best_previous)
    path = [int(path_scores.argmax())]
    for best_previous in reversed(backpointers[1:]):
        path.append(int(best_previous[path[-1]]))
    return path[::-1]


def _get_predicted_spans(prediction: Json) -> list[Span]:
    return [Span(entity["start"], entity["end"], normalize_label(entity["label"])) for entity in prediction["entities"]]


def _format_entities(text: str, spans: Iterable[Span]) -> list[str]:
    return [f"{text[start:end]} ({label})" for start, end, label in spans]


class TokenClassificationTask(SpanTask):
    """Predicts labelled entity spans."""

    baseline_name = "finding nothing"
    request_options = ("min_score",)

    @cached_property
    def _tag_names(self) -> list[str]:
        """The BIO names of the tags. They contain label indexes, because a label may contain any character."""
        return ["O", *(f"{prefix}-{index}" for index in range(len(self.labels)) for prefix in "BI")]

    def compute_prior(self, report: DataReport) -> Tensor:
        return torch.tensor([0.0] + [_ENTITY_PRIOR_LOGIT] * (2 * len(self.labels)))

    def encode_target(self, row: EncodedExample, example: Example) -> list[int]:
        tags = [0] * len(row.token_positions)
        for span in example.target:
            word_range = self.get_word_range(row, span)
            for word_index in word_range:
                tags[word_index] = 2 * self.label_to_index[span.label] + (1 if word_index == word_range.start else 2)
        return tags

    def pool_outputs(self, row: EncodedExample, outputs: Tensor) -> Tensor:
        """Return the logits of each word's first token, as [words, tags]."""
        return outputs[torch.tensor(row.token_positions, dtype=torch.long)]

    def pool_batch(self, head_outputs: Tensor, tensors: dict[str, Tensor]) -> Tensor:
        return head_outputs.index_select(0, tensors["word_indices"])

    def count_targets(self, row: EncodedExample) -> int:
        return len(row.target)

    def build_loss_tensors(self, rows: Sequence[EncodedExample], pad: Pad) -> dict[str, Tensor]:
        word_counts = np.array([len(row.target) for row in rows])
        positions = np.fromiter(chain.from_iterable(row.token_positions for row in rows), np.int64)
        row_offsets = compute_offsets(self.count_output_tokens(rows))
        return {
            "word_indices": pad(positions + row_offsets.repeat(word_counts), 0),
            "word_rows": pad(np.arange(len(rows)).repeat(word_counts), 0),
            "tags": pad(np.fromiter(chain.from_iterable(row.target for row in rows), np.int64), _PADDING_TAG),
            "zeros": pad(np.zeros(len(rows), np.float32), 0),
        }

    def compute_row_losses(self, outputs: Tensor, tensors: dict[str, Tensor]) -> Tensor:
        word_losses = F.cross_entropy(outputs, tensors["tags"], reduction="none", ignore_index=_PADDING_TAG)
        return tensors["zeros"].index_add(0, tensors["word_rows"], word_losses)

    def _decode_spans(self, tags: Sequence[int]) -> list[Span]:
        """Return the entities of a tag sequence, as spans of word indexes whose label is the label's index."""
        return decode_tags([self._tag_names[tag] for tag in tags])

    def _count_by_label(self, spans: Iterable[Span]) -> np.ndarray:
        return np.bincount(np.array([int(span.label) for span in spans], int), minlength=len(self.labels))

    def compute_row_details(self, row: EncodedExample, output: np.ndarray) -> np.ndarray:
        """Return the counts of exactly matched, predicted and true entities, as [3, labels]."""
        predicted = set(self._decode_spans(viterbi_decode(output)))
        true = set(self._decode_spans(row.target))
        return np.stack([self._count_by_label(spans) for spans in (predicted & true, predicted, true)])

    def get_label_indexes(self, row: EncodedExample) -> set[int]:
        return {(tag - 1) // 2 for tag in row.target if tag}

    def score_eval_outputs(self, eval_outputs: EvalOutputs) -> LabelScores:
        tables = map(Occurrences.from_table, eval_outputs.details.swapaxes(0, 1))
        return LabelScores(_METRIC_NAMES, self.labels, len(eval_outputs.details), *tables)

    def _align_to_words(self, row: EncodedExample, spans: Iterable[Span]) -> set[tuple[range, str]]:
        return {(word_range, span.label) for span in spans if (word_range := self.get_word_range(row, span))}

    def score_predictions(
        self, examples: Sequence[Example], predictions: Sequence[Json], labels: list[str]
    ) -> LabelScores:
        """Score served predictions. Spans are compared as ranges of whole words, as on validation rows."""
        label_to_index = {label: index for index, label in enumerate(labels)}
        hit_rows = []
        predicted_rows = []
        true_rows = []
        for example, prediction in zip(examples, predictions, strict=True):
            (row,) = self.encode_inputs([example.input])
            predicted = self._align_to_words(row, _get_predicted_spans(prediction))
            true = self._align_to_words(row, example.target)
            hit_rows.append([label_to_index[label] for _, label in predicted & true])
            predicted_rows.append([label_to_index[label] for _, label in predicted])
            true_rows.append([label_to_index[label] for _, label in true])
        tables = map(Occurrences.from_rows, (hit_rows, predicted_rows, true_rows))
        return LabelScores(_METRIC_NAMES, labels, len(examples), *tables)

    def describe_prediction(self, example: Example, prediction: Json) -> tuple[list[str], list[str]]:
        text = example.input.text
        return _format_entities(text, example.target), _format_entities(text, _get_predicted_spans(prediction))

    def build_prediction(self, item: Input, row: EncodedExample, output: np.ndarray, options: PredictRequest) -> Json:
        tags = viterbi_decode(output)
        probabilities = softmax(output)
        entities = []
        for start_word, stop_word, label_index in self._decode_spans(tags):
            score = float(probabilities[np.arange(start_word, stop_word), tags[start_word:stop_word]].mean())
            if score >= options.min_score:
                label = self.labels[int(label_index)]
                start = row.word_spans[start_word][0]
                end = row.word_spans[stop_word - 1][1]
                text = item.text[start:end]
                entities.append({"label": label, "text": text, "start": start, "end": end, "score": score})
        return {"entities": entities}
