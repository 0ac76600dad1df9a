"""Knowledge distillation: training a classifier on a teacher's logits, for labelled and unlabelled examples."""

from collections.abc import Iterator, Sequence
from itertools import batched

import numpy as np
import torch
from torch.nn import functional as F

from finetune.data.dataset import ExampleDataset
from finetune.data.examples import Example, normalize_label
from finetune.data.split import hash_input
from finetune.models.base import AdaptedModel, Backbone
from finetune.models.loader import read_config
from finetune.registry.artifact import Artifact
from finetune.schemas import Metrics
from finetune.tasks.base import EvalOutputs, LossOutput, Task, TaskInputs
from finetune.tasks.encoder import NO_LABEL, EncoderTask
from finetune.tasks.windowing import EncodedExample
from finetune.training.dataset import EncodedDataset, split_micro_batches
from finetune.training.objective import Objective
from finetune.training.tokenization import TokenizationStatistics, encode_dataset
from finetune.training.verification import reload_model

_TEMPERATURE = 2
_HARD_LABEL_WEIGHT = 0.5
_UNLABELLED_CHUNK_SIZE = 256
_TEACHER_BATCH_TOKENS = 2048
_METRICS_BATCH_TOKENS = 8192


def _estimate_layer_size(artifact: Artifact) -> int:
    """Return a number proportional to the parameter count of the transformer layers."""
    _, config = read_config(artifact.weights_directory)
    return config.num_hidden_layers * config.hidden_size**2


class Teacher:
    """Encodes the rows of a single-label `student_task` with `teacher_logits`. Such a row may lack a label."""

    def __init__(
        self, student_task: Task, base: Artifact, teacher: Artifact, unlabelled_dataset: ExampleDataset | None
    ) -> None:
        assert isinstance(student_task, EncoderTask)
        self._student_task = student_task
        self._teacher = teacher
        self._unlabelled_dataset = unlabelled_dataset
        self._size_ratio = _estimate_layer_size(base) / _estimate_layer_size(teacher)

    def encode_dataset(
        self, dataset: ExampleDataset, statistics: TokenizationStatistics
    ) -> Iterator[tuple[EncodedExample, bool]]:
        """Yield (row, is_validation) for the labelled examples, and then for the unlabelled ones.

        The teacher is in memory only during the iteration.
        """
        teacher_task = self._teacher.load_task()
        assert isinstance(teacher_task, EncoderTask)
        self._teacher_task = teacher_task
        self._teacher_model = reload_model(self._teacher, self._teacher.select_compute())
        # An imported teacher may order its labels differently.
        self._teacher_label_indexes = [
            teacher_task.label_to_index[normalize_label(label)] for label in self._student_task.labels
        ]
        yield from encode_dataset(dataset, self._encode_examples, statistics)
        if self._unlabelled_dataset:
            validation_hashes = {
                hash_input(example.input) for example in dataset.iter_examples() if example.is_validation
            }
            examples = (
                example
                for example in self._unlabelled_dataset.iter_examples()
                if hash_input(example.input) not in validation_hashes
            )
            for chunk in batched(examples, _UNLABELLED_CHUNK_SIZE):
                for rows in self._encode_examples(chunk):
                    assert not isinstance(rows, str)
                    yield from ((row, False) for row in rows)
        del self._teacher_model

    @torch.no_grad()
    def _encode_examples(self, examples: Sequence[Example]) -> list[list[EncodedExample] | str]:
        inputs = [example.input for example in examples]
        use_windows = self._student_task.spec.long_text == "window"
        teacher_rows = self._teacher_task.encode_inputs(inputs, use_windows)
        teacher_logits = [
            output[self._teacher_label_indexes].tolist()
            for micro_batch in split_micro_batches(teacher_rows, _TEACHER_BATCH_TOKENS)
            for output in self._teacher_task.compute_outputs(self._teacher_model, micro_batch)
        ]
        labels = [self._student_task.label_to_index.get(example.target, NO_LABEL) for example in examples]
        rows = self._student_task.encode_inputs(inputs, use_windows)
        return [
            [row._replace(target=[label], teacher_logits=logits)]
            for row, label, logits in zip(rows, labels, teacher_logits, strict=True)
        ]

    def compute_metrics(self, rows: EncodedDataset) -> Metrics:
        """Return the teacher's metrics from the logits stored in `rows`, and the student's size relative to it."""
        task = self._student_task
        eval_outputs = []
        for micro_batch in split_micro_batches(rows, _METRICS_BATCH_TOKENS):
            logits = torch.tensor([row.teacher_logits for row in micro_batch])
            window_counts = torch.from_numpy(task.count_output_tokens(micro_batch))
            eval_outputs.append(task.evaluate_outputs(micro_batch, logits.repeat_interleave(window_counts, 0)))
        return task.compute_metrics(EvalOutputs.concatenate(eval_outputs)) | {"size_ratio": self._size_ratio}


class DistillationObjective(Objective):
    """`T² KL(teacher ‖ student)` at temperature `T`, plus the weighted cross-entropy of the labelled rows."""

    task: EncoderTask

    def build_inputs(self, backbone: Backbone, rows: Sequence[EncodedExample]) -> TaskInputs:
        inputs = super().build_inputs(backbone, rows)
        teacher_logits = backbone.backend.pad(np.array([row.teacher_logits for row in rows], np.float32))
        return TaskInputs(inputs.batches, inputs.tensors | {"teacher_logits": teacher_logits})

    def compute_loss(self, model: AdaptedModel, inputs: TaskInputs) -> LossOutput:
        logits = self.task.compute_pooled_outputs(model, inputs)
        tensors = inputs.tensors
        teacher_log_probs = (tensors["teacher_logits"] / _TEMPERATURE).log_softmax(1)
        student_log_probs = (logits / _TEMPERATURE).log_softmax(1)
        soft_losses = F.kl_div(student_log_probs, teacher_log_probs, reduction="none", log_target=True).sum(1)
        hard_losses = F.cross_entropy(logits, tensors["labels"], reduction="none", ignore_index=NO_LABEL)
        row_losses = _TEMPERATURE**2 * soft_losses + _HARD_LABEL_WEIGHT * hard_losses
        return LossOutput((row_losses * tensors["row_weights"]).sum(), logits)
