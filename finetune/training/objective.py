"""What training minimizes. A task supplies the default loss, and an objective may replace it."""

from collections.abc import Iterable, Sequence

from finetune.models.base import AdaptedModel, Backbone
from finetune.tasks.base import LossOutput, Task, TaskInputs
from finetune.tasks.windowing import EncodedExample
from finetune.training.dataset import split_micro_batches


class Objective:
    """Supervised fine-tuning. A batch's loss is the sum of its micro-batches' losses over `count_targets(batch)`."""

    def __init__(self, task: Task) -> None:
        self.task = task

    def count_targets(self, batch: Sequence[EncodedExample]) -> int:
        return sum(map(self.task.count_targets, batch))

    def split_batch(self, batch: Sequence[EncodedExample], max_tokens: int) -> Iterable[list[EncodedExample]]:
        """Divide a batch into micro-batches. Rows whose losses depend on each other must stay together."""
        return split_micro_batches(batch, max_tokens)

    def build_inputs(self, backbone: Backbone, rows: Sequence[EncodedExample]) -> TaskInputs:
        """Convert a micro-batch to tensors, on the host."""
        return self.task.build_inputs(backbone, rows)

    def compute_loss(self, model: AdaptedModel, inputs: TaskInputs) -> LossOutput:
        """Run on the device. This may be captured in a graph, so it must not read tensor values on the host."""
        return self.task.compute_loss(model, inputs)
