"""The base class and helpers of the tasks that apply a linear head to an encoder's hidden states."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from finetune.data.examples import Example, Input, clean_text, normalize_label
from finetune.models.base import AdaptedModel, Backbone, Encoder
from finetune.models.batches import Window, build_encoder_batch
from finetune.ops.indexing import compute_offsets, concatenate_ranges, round_up_to_power_of_two
from finetune.schemas import Json, Metrics
from finetune.schemas.inference import PredictRequest
from finetune.schemas.jobs import DataReport
from finetune.tasks.base import EvalOutputs, LossOutput, Task, TaskInputs
from finetune.tasks.metrics import RowScores
from finetune.tasks.windowing import EncodedExample, build_windows

MAX_LISTED_MISTAKES = 50
NO_LABEL = -1  # the target of an unlabelled row, in distillation

type Pad = Callable[[np.ndarray, float], Tensor]  # see `Backend.pad`


def batch_by_size[T](items: Iterable[T], max_size: int, get_size: Callable[[T], int]) -> Iterator[list[T]]:
    """Group consecutive items into batches of total size at most `max_size`. A larger item gets its own batch."""
    batch: list[T] = []
    batch_size = 0
    for item in items:
        item_size = get_size(item)
        if batch and batch_size + item_size > max_size:
            yield batch
            batch = []
            batch_size = 0
        batch.append(item)
        batch_size += item_size
    if batch:
        yield batch


def _skip_padding(values: np.ndarray, fill_value: float) -> Tensor:
    return torch.from_numpy(values)


def build_ragged_indices(indices: np.ndarray, counts: np.ndarray, pad: Pad) -> dict[str, Tensor]:
    """Arrange `indices` as [rows, maximum count, ...], given each row's count. `is_valid` marks the real ones."""
    is_valid = np.arange(round_up_to_power_of_two(int(counts.max()))) < counts[:, None]
    table = np.zeros((*is_valid.shape, *indices.shape[1:]), np.int64)
    table[is_valid] = indices
    return {"indices": pad(table, 0), "is_valid": pad(is_valid[:, :, None], True)}


def softmax(logits: np.ndarray, axis: int = -1) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(axis, keepdims=True), dtype=np.float64)
    return exponentials / exponentials.sum(axis, keepdims=True)


def rank_labels(labels: list[str], probabilities: np.ndarray, top_k: int | None) -> dict[str, float]:
    """Return the `top_k` most probable labels with their probabilities, in descending order."""
    order = np.argsort(-probabilities, kind="stable")[:top_k]
    ranked = zip(order.tolist(), probabilities[order].tolist(), strict=True)
    return {labels[index]: probability for index, probability in ranked}


def _count_output_tokens(windows: Iterable[Window]) -> int:
    return sum(window.output_token_count for window in windows)


class EncoderTask(Task):
    """Applies a head to the first token of each window or, if `is_token_level`, to every token."""

    is_token_level: ClassVar[bool] = False
    window_overlap: ClassVar[int] = 32
    request_options: ClassVar[tuple[str, ...]]  # the fields of `PredictRequest` that apply to this task

    @cached_property
    def labels(self) -> list[str]:
        return self.spec.labels or []

    @cached_property
    def label_to_index(self) -> dict[str, int]:
        """The index of each label, by its normal form. A stored plan or version may have labels in another form."""
        return {normalize_label(label): index for index, label in enumerate(self.labels)}

    def get_label_counts(self, report: DataReport) -> list[int]:
        counts = {normalize_label(label): count for label, count in report.labels.items()}
        return [counts[normalize_label(label)] for label in self.labels]

    @cached_property
    def mean_label_bytes(self) -> float:
        return len("".join(self.labels).encode()) / max(len(self.labels), 1)

    def encode_inputs(self, items: Sequence[Input], use_windows: bool = True) -> list[EncodedExample]:
        columns = [self.tokenizer.encode([clean_text(item.text) for item in items])]
        if self.spec.pair_column is not None:
            columns.append(self.tokenizer.encode([clean_text(item.pair or "") for item in items]))
        overlap = self.window_overlap if use_windows else None
        return [
            build_windows(self.tokenizer, segments, self.spec.max_length, overlap)
            for segments in zip(*columns, strict=True)
        ]

    def encode_examples(self, examples: Sequence[Example]) -> list[list[EncodedExample] | str]:
        rows = self.encode_inputs([example.input for example in examples], self.spec.long_text == "window")
        results: list[list[EncodedExample] | str] = []
        for row, example in zip(rows, examples, strict=True):
            target = self.encode_target(row, example)
            results.append(target if isinstance(target, str) else [row._replace(target=target)])
        return results

    def get_windows(self, row: EncodedExample) -> list[Window]:
        return [
            Window(token_ids, len(token_ids) if self.is_token_level else 1, pair_start)
            for token_ids, pair_start in row.split_windows()
        ]

    def build_inputs(self, backbone: Backbone, rows: Sequence[EncodedExample]) -> TaskInputs:
        inputs = self._build_forward_inputs(backbone, rows)
        pad = backbone.backend.pad
        row_weights = {"row_weights": pad(np.ones(len(rows), np.float32), 0)}
        return TaskInputs(inputs.batches, inputs.tensors | self.build_loss_tensors(rows, pad) | row_weights)

    def _build_forward_inputs(self, backbone: Backbone, rows: Sequence[EncodedExample]) -> TaskInputs:
        assert isinstance(backbone, Encoder)
        windows = chain.from_iterable(map(self.get_windows, rows))
        max_tokens = backbone.backend.limits.max_activation_tokens
        chunks = list(batch_by_size(windows, max_tokens, lambda window: len(window.token_ids)))
        batches = [build_encoder_batch(backbone, chunk) for chunk in chunks]
        if len(batches) == 1:
            return TaskInputs(batches, {})
        offsets = compute_offsets(np.array([len(batch.output_indices) for batch in batches]))
        unpadded_indices = concatenate_ranges(offsets, np.array(list(map(_count_output_tokens, chunks))))
        return TaskInputs(batches, {"unpadded_indices": backbone.backend.pad(unpadded_indices)})

    @staticmethod
    def _run_forward(model: AdaptedModel, inputs: TaskInputs) -> Tensor:
        """Return the head outputs of all windows, as [output tokens, head outputs]."""
        if len(inputs.batches) == 1:
            return model.forward(inputs.batches[0])
        # A row's loss depends on all of its windows, so activation checkpointing is what bounds a long row's memory.
        outputs = [
            checkpoint(model.forward, batch, use_reentrant=False, preserve_rng_state=False) for batch in inputs.batches
        ]
        return torch.cat(outputs).index_select(0, inputs.tensors["unpadded_indices"])

    def count_output_tokens(self, rows: Sequence[EncodedExample]) -> np.ndarray:
        """Return how many rows of head outputs each row has."""
        return np.array([len(row.source if self.is_token_level else row.window_layouts) for row in rows])

    def compute_head_outputs(self, model: AdaptedModel, rows: Sequence[EncodedExample]) -> Tensor:
        """Return the head outputs of all windows on the host, as [output tokens, head outputs]."""
        inputs = model.backbone.backend.transfer(self._build_forward_inputs(model.backbone, rows))
        return self._run_forward(model, inputs)[: self.count_output_tokens(rows).sum()].cpu()

    def compute_outputs(self, model: AdaptedModel, rows: Sequence[EncodedExample]) -> list[Tensor]:
        """Return `pool_outputs` for each row."""
        return self._pool_each_row(rows, self.compute_head_outputs(model, rows))

    def _pool_each_row(self, rows: Sequence[EncodedExample], head_outputs: Tensor) -> list[Tensor]:
        return list(map(self.pool_outputs, rows, head_outputs.split(self.count_output_tokens(rows).tolist())))

    def pool_outputs(self, row: EncodedExample, outputs: Tensor) -> Tensor:
        """Reduce one row's [output tokens, head outputs] to the tensor that its prediction uses."""
        if len(outputs) == 1:
            return outputs[0]
        return self.pool_windows(outputs[None], torch.ones(1, len(outputs), 1, dtype=torch.bool))[0]

    def pool_windows(self, outputs: Tensor, is_valid: Tensor) -> Tensor:
        """Reduce [rows, windows, head outputs] to [rows, head outputs], over the windows for which `is_valid`."""
        return outputs.where(is_valid, 0).sum(1) / is_valid.sum(1)

    def build_loss_tensors(self, rows: Sequence[EncodedExample], pad: Pad) -> dict[str, Tensor]:
        """Return the tensors that `pool_batch` and `compute_row_losses` need. Subclasses add their targets."""
        window_counts = self.count_output_tokens(rows)
        if window_counts.max() == 1:
            return {}
        return build_ragged_indices(np.arange(window_counts.sum()), window_counts, pad)

    def pool_batch(self, head_outputs: Tensor, tensors: dict[str, Tensor]) -> Tensor:
        """Pool the outputs of all rows at once, for `compute_row_losses`."""
        if "indices" not in tensors:
            return head_outputs
        outputs = head_outputs.index_select(0, tensors["indices"].flatten()).unflatten(0, tensors["indices"].shape)
        return self.pool_windows(outputs, tensors["is_valid"])

    def compute_pooled_outputs(self, model: AdaptedModel, inputs: TaskInputs) -> Tensor:
        return self.pool_batch(self._run_forward(model, inputs), inputs.tensors)

    def compute_loss(self, model: AdaptedModel, inputs: TaskInputs) -> LossOutput:
        outputs = self.compute_pooled_outputs(model, inputs)
        row_losses = self.compute_row_losses(outputs, inputs.tensors)
        return LossOutput((row_losses * inputs.tensors["row_weights"]).sum(), outputs)

    def evaluate_batch(self, model: AdaptedModel, rows: Sequence[EncodedExample]) -> EvalOutputs:
        return self.evaluate_outputs(rows, self.compute_head_outputs(model, rows))

    def evaluate_outputs(self, rows: Sequence[EncodedExample], head_outputs: Tensor) -> EvalOutputs:
        """Compare the result of `compute_head_outputs` with the targets of `rows`."""
        outputs = [output.numpy(force=True) for output in self._pool_each_row(rows, head_outputs)]
        details = np.array(list(map(self.compute_row_details, rows, outputs)))
        target_counts = np.array([self.count_targets(row) for row in rows])
        tensors = self.build_loss_tensors(rows, _skip_padding)
        losses = self.compute_row_losses(self.pool_batch(head_outputs, tensors), tensors).numpy(force=True)
        return EvalOutputs(losses, target_counts, details.astype(np.float32))

    def evaluate_baseline(self, rows: Sequence[EncodedExample], report: DataReport) -> EvalOutputs:
        """Evaluate the prior on `rows`, as a baseline that ignores the input."""
        output_count = int(self.count_output_tokens(rows).sum())
        return self.evaluate_outputs(rows, self.compute_prior(report).expand(output_count, -1))

    def build_evaluation_details(self, eval_outputs: EvalOutputs) -> Json:
        """Return the task-specific fields of the evaluation file. A mistake's `row` indexes `eval_outputs`."""
        return {}

    def compute_metrics(self, eval_outputs: EvalOutputs) -> Metrics:
        return self.score_eval_outputs(eval_outputs).compute_metrics() | {"loss": eval_outputs.loss}

    def withhold_prediction(self, prediction: Json) -> Json:
        """Return the replacement for `prediction` when the tokenizer does not cover its input."""
        return prediction

    @abstractmethod
    def score_eval_outputs(self, eval_outputs: EvalOutputs) -> RowScores:
        """Return the per-row statistics from which the metrics and their intervals are computed."""

    @abstractmethod
    def compute_prior(self, report: DataReport) -> Tensor:
        """Return the best constant head outputs for the data. They are the baseline and the head's initial bias."""

    @abstractmethod
    def encode_target(self, row: EncodedExample, example: Example) -> list | str:
        """Return the value for `row.target`, or the reason why the example must be skipped."""

    @abstractmethod
    def compute_row_losses(self, outputs: Tensor, tensors: dict[str, Tensor]) -> Tensor:
        """Return each row's loss, summed over its targets, from the result of `pool_batch`."""

    @abstractmethod
    def compute_row_details(self, row: EncodedExample, output: np.ndarray) -> Sequence[float] | np.ndarray:
        """Return the row's element of `EvalOutputs.details`."""

    @abstractmethod
    def build_prediction(self, item: Input, row: EncodedExample, output: np.ndarray, options: PredictRequest) -> Json:
        """Convert a row's pooled output to its entry in the response."""
