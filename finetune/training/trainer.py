"""The training loop that all tasks share: AdamW, gradient accumulation, validation and early stopping."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from finetune.errors import TrainingFailed, is_out_of_memory
from finetune.models.base import AdaptedModel
from finetune.ops.step_runner import StepOutputs
from finetune.schemas import Metrics
from finetune.schemas.jobs import TrainingConfig
from finetune.tasks.base import SELECTION_SCORE, EvalOutputs, Task
from finetune.tasks.windowing import EncodedExample
from finetune.training.checkpoints import Checkpoint
from finetune.training.dataset import EncodedDataset, split_micro_batches
from finetune.training.objective import Objective
from finetune.training.optimizer import Optimizer
from finetune.training.process_group import ProcessGroup
from finetune.training.progress import Progress
from finetune.training.trainable_model import TrainableModel

_MAX_EVALUATIONS = 10
_MIN_MICRO_BATCH_TOKENS = 64
_SINGLE_PROCESS = ProcessGroup()


class OutputListener(Protocol):
    """Observes the model's outputs for this rank's rows, on the host."""

    def record_training_outputs(self, rows: Sequence[EncodedExample], outputs: Tensor) -> None: ...

    def record_eval_outputs(self, rows: Sequence[EncodedExample], eval_outputs: EvalOutputs) -> None: ...


@torch.no_grad()
def evaluate_model(
    task: Task,
    model: AdaptedModel,
    rows: Sequence[EncodedExample] | EncodedDataset,
    process_group: ProcessGroup = _SINGLE_PROCESS,
    max_tokens: int = 0,
    listener: OutputListener | None = None,
) -> EvalOutputs:
    """Evaluate `model` in micro-batches of `max_tokens` (0 for the default). An `EncodedDataset` is sharded by rank."""
    if isinstance(rows, EncodedDataset):
        rows = rows.select(rows.indexes[process_group.get_shard_slice(len(rows))])
    eval_outputs = []
    for micro_batch in split_micro_batches(rows, max_tokens or model.backbone.backend.limits.micro_batch_tokens):
        eval_outputs.append(task.evaluate_batch(model, micro_batch))
        if listener:
            listener.record_eval_outputs(micro_batch, eval_outputs[-1])
    return EvalOutputs.concatenate(process_group.gather_objects(eval_outputs))


def _iter_batches(rows: EncodedDataset, batch_size: int, seed: int, start_step: int) -> Iterator[list[EncodedExample]]:
    """Yield shuffled batches indefinitely, skipping the first `start_step`."""
    steps_per_epoch = math.ceil(len(rows) / batch_size)
    start_epoch, start_index = divmod(start_step, steps_per_epoch)
    for epoch in count(start_epoch):
        order = np.random.default_rng([seed, epoch]).permutation(len(rows))
        # Split evenly: a last batch of one or two rows would take a full step on a noisy gradient.
        yield from map(rows.get_batch, np.array_split(order, steps_per_epoch)[start_index:])
        start_index = 0


def _get_lr_multiplier(step: int, total_steps: int, warmup_ratio: float) -> float:
    """Return the schedule's value at the zero-based `step`: linear warmup, then linear decay."""
    warmup_steps = math.ceil(total_steps * warmup_ratio)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    return (total_steps - step) / max(total_steps - warmup_steps, 1)


def _get_tensor_list(tensors: dict[str, Tensor], prefix: str) -> list[Tensor]:
    """Return the tensors named `{prefix}.0`, `{prefix}.1` and so on."""
    length = sum(name.startswith(f"{prefix}.") for name in tensors)
    return [tensors[f"{prefix}.{index}"] for index in range(length)]


@dataclass
class TrainingHistory:
    losses: list[float] = field(default_factory=list)  # the training loss of each step
    evaluations: dict[int, Metrics] = field(default_factory=dict)  # the validation metrics, by step
    best_step: int = 0
    best_eval_outputs: EvalOutputs | None = None

    def has_plateaued(self, patience: int) -> bool:
        """Return whether the last `patience` evaluations improved neither the selection score nor the loss."""
        lowest_loss_step = min(self.evaluations, key=lambda step: self.evaluations[step]["loss"])
        return sum(step > max(self.best_step, lowest_loss_step) for step in self.evaluations) >= patience


type _MicroBatchOutputs = list[tuple[list[EncodedExample], Tensor]]


class _PendingStep(NamedTuple):
    """A step whose results are still on the device."""

    batch: list[EncodedExample]
    learning_rate: float
    loss: Tensor
    grad_norm: Tensor
    outputs: _MicroBatchOutputs


class Trainer:
    """Optimizes a `TrainableModel`. The only randomness is the row order, which the seed and the step determine."""

    def __init__(
        self,
        trainable_model: TrainableModel,
        objective: Objective,
        config: TrainingConfig,
        progress: Progress,
        process_group: ProcessGroup = _SINGLE_PROCESS,
    ) -> None:
        self.trainable_model = trainable_model
        self.objective = objective
        self.task = objective.task
        self.config = config
        self.progress = progress
        self.process_group = process_group
        self.history = TrainingHistory()
        backend = trainable_model.backbone.backend
        self.micro_batch_tokens = backend.limits.micro_batch_tokens
        self.output_listener: OutputListener | None = None
        self.unmeasured_rows: EncodedDataset | None = None  # training rows of the labels that have no validation row
        self.step_runner = backend.create_step_runner()
        parameter_groups = trainable_model.build_parameter_groups(config)
        self.optimizer = Optimizer(backend, self.step_runner, trainable_model.parameters, parameter_groups)
        self._loss_read_interval = backend.limits.loss_read_interval
        self._best_snapshot: list[Tensor] = []

    def fit(
        self,
        training_rows: EncodedDataset,
        validation_rows: EncodedDataset | None,
        total_steps: int,
        seed: int,
        after_step: Callable[[], None] = lambda: None,
    ) -> TrainingHistory:
        """Train until `total_steps` or until validation plateaus, and then restore the best weights.

        `after_step` is called whenever the losses have been read, which is when a checkpoint is consistent.
        """
        config = self.config
        history = self.history
        epoch_count = math.ceil(total_steps / math.ceil(len(training_rows) / config.batch_size))
        evaluation_count = min(epoch_count, _MAX_EVALUATIONS)
        evaluation_steps = {total_steps * (index + 1) // evaluation_count for index in range(evaluation_count)}
        completed_steps = len(history.losses)
        batches = _iter_batches(training_rows, config.batch_size, seed, completed_steps)

        pending_steps = []
        start_time = time.perf_counter()
        for step, batch in enumerate(islice(batches, total_steps - completed_steps), completed_steps + 1):
            pending_steps.append(self._run_step(batch, _get_lr_multiplier(step - 1, total_steps, config.warmup_ratio)))
            if step % self._loss_read_interval and step not in evaluation_steps:  # which include the last step
                continue
            self._record_steps(pending_steps, start_time)
            pending_steps = []
            if validation_rows and step in evaluation_steps:
                self._validate(validation_rows, is_last_step=step == total_steps)
                if step < total_steps and history.has_plateaued(config.patience):
                    self.progress.log_event(
                        f"Stopping early: {config.patience} evaluations in a row brought no improvement."
                    )
                    break
            after_step()
            start_time = time.perf_counter()
        if self._best_snapshot:
            self.trainable_model.restore_snapshot(self._best_snapshot)
        return history

    def accumulate_gradients(self, batch: list[EncodedExample]) -> tuple[Tensor, _MicroBatchOutputs]:
        """Backpropagate this rank's shard of `batch`, and return its contribution to the batch's mean loss.

        Losses are divided by the whole batch's target count, so the sum does not depend on how the batch is split.
        """
        target_count = torch.tensor(float(max(self.objective.count_targets(batch), 1)))
        backbone = self.trainable_model.backbone
        total_loss = torch.zeros((), device=backbone.device)
        outputs: _MicroBatchOutputs = []
        shard = batch[self.process_group.get_shard_slice(len(batch))]
        for rows in self.objective.split_batch(shard, self.micro_batch_tokens):
            inputs = {"task": self.objective.build_inputs(backbone, rows), "target_count": target_count}
            loss, *task_outputs = self.step_runner.run(self._run_micro_batch, inputs, self.optimizer.list_gradients)
            total_loss += loss
            outputs += [(rows, output) for output in task_outputs]
        return total_loss, outputs

    def _run_micro_batch(self, inputs: dict[str, Any]) -> StepOutputs:
        loss_sum, outputs = self.objective.compute_loss(self.trainable_model.build_model(), inputs["task"])
        loss = loss_sum / inputs["target_count"]
        self.optimizer.accumulate_gradients(loss)
        if self.output_listener and outputs is not None:
            return loss.detach(), outputs.detach()
        return (loss.detach(),)

    def _compute_gradients(self, batch: list[EncodedExample]) -> tuple[Tensor, _MicroBatchOutputs]:
        """Accumulate the batch's gradients, halving `micro_batch_tokens` after each out-of-memory error."""
        while True:
            try:
                return self.accumulate_gradients(batch)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self.micro_batch_tokens <= _MIN_MICRO_BATCH_TOKENS:
                    raise
            self.step_runner.clear_graphs()
            self.optimizer.clear_gradients()
            self.micro_batch_tokens //= 2
            self.progress.log_event(f"Out of memory. Retrying with micro-batches of {self.micro_batch_tokens} tokens.")

    def _run_step(self, batch: list[EncodedExample], lr_multiplier: float) -> _PendingStep:
        had_fallback = self.step_runner.fallback_reason is not None
        shard_loss, outputs = self._compute_gradients(batch)
        loss = self.process_group.all_reduce_gradients(self.trainable_model.parameters, shard_loss)
        grad_norm = self.optimizer.step(lr_multiplier)
        if self.step_runner.fallback_reason and not had_fallback:
            message = f"Training continues without CUDA graphs, which is slower: {self.step_runner.fallback_reason}."
            self.progress.log_event(message, "warn")
        return _PendingStep(batch, self.config.learning_rate * lr_multiplier, loss, grad_norm, outputs)

    def _record_steps(self, steps: list[_PendingStep], start_time: float) -> None:
        """Read the steps' results, which waits for the device."""
        values = torch.stack([tensor for step in steps for tensor in (step.loss, step.grad_norm)]).view(-1, 2).tolist()
        step_seconds = (time.perf_counter() - start_time) / len(steps)
        for step, (loss, grad_norm) in zip(steps, values, strict=True):
            self._require_finite(loss + grad_norm, len(self.history.losses) + 1)
            self.history.losses.append(loss)
            self.progress.record_step(step.batch, loss, step.learning_rate, step_seconds)
            if self.output_listener:
                for rows, outputs in step.outputs:
                    self.output_listener.record_training_outputs(rows, outputs[: len(rows)].cpu())

    @torch.no_grad()
    def _evaluate(self, rows: EncodedDataset) -> EvalOutputs:
        model = self.trainable_model.build_model()
        return evaluate_model(self.task, model, rows, self.process_group, self.micro_batch_tokens, self.output_listener)

    def _validate(self, rows: EncodedDataset, is_last_step: bool) -> None:
        """Record the validation metrics, and snapshot the weights if they are the best so far."""
        task = self.task
        history = self.history
        step = len(history.losses)
        eval_outputs = self._evaluate(rows)
        self._require_finite(eval_outputs.loss, step)
        metrics = task.compute_metrics(eval_outputs)
        history.evaluations[step] = metrics
        self.progress.record_validation(metrics)
        if self.unmeasured_rows:  # otherwise a checkpoint that has not yet learned these labels could be selected
            combined_outputs = EvalOutputs.concatenate([eval_outputs, self._evaluate(self.unmeasured_rows)])
            metrics[SELECTION_SCORE] = task.compute_metrics(combined_outputs)[task.definition.main_metric]
        best_metrics = history.evaluations[history.best_step] if history.best_step else None
        if best_metrics is None or task.get_selection_score(metrics) > task.get_selection_score(best_metrics):
            history.best_step = step
            history.best_eval_outputs = eval_outputs
            self._best_snapshot = [] if is_last_step else self.trainable_model.take_snapshot()

    def _require_finite(self, value: float, step: int) -> None:
        if not math.isfinite(value):
            raise TrainingFailed(
                f"The loss is not finite at step {step}. The usual cause is a learning_rate that is too high "
                f"(it is {self.config.learning_rate:g}); the other is a corrupt base model.",
                "hyperparameters.learning_rate",
            )

    def build_checkpoint(self) -> Checkpoint:
        """Return the weights, the best snapshot, the optimizer state and the history. The keys are a stored format."""
        history = self.history
        tensor_lists = {
            "weights": self.trainable_model.parameters,
            "best": self._best_snapshot,
            "outcomes": [torch.from_numpy(array) for array in history.best_eval_outputs or ()],
        }
        tensors = self.optimizer.get_state_tensors()
        for prefix, tensor_list in tensor_lists.items():
            for index, tensor in enumerate(tensor_list):
                tensors[f"{prefix}.{index}"] = tensor
        tensors["losses"] = torch.tensor(history.losses, dtype=torch.float64)
        return Checkpoint({"evaluations": history.evaluations, "best_step": history.best_step}, tensors)

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        state, tensors = checkpoint
        self.trainable_model.restore_snapshot(_get_tensor_list(tensors, "weights"))
        self._best_snapshot = _get_tensor_list(tensors, "best")
        eval_arrays = [tensor.numpy() for tensor in _get_tensor_list(tensors, "outcomes")]
        self.history = TrainingHistory(
            losses=tensors["losses"].tolist(),
            evaluations={int(step): metrics for step, metrics in state["evaluations"].items()},
            best_step=state["best_step"],
            best_eval_outputs=EvalOutputs(*eval_arrays) if eval_arrays else None,
        )
        self.optimizer.load_state_tensors(tensors)
