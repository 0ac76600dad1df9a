"""Training from the initial weights or from a checkpoint, with bit-identical results in both cases."""

from dataclasses import replace
from pathlib import Path

import torch

from finetune.models.loader import read_config
from finetune.ops.device import select_compute
from finetune.registry.artifact import Artifact
from finetune.schemas import Json, Precision, Schema
from finetune.schemas.jobs import DataReport, JobPlan
from finetune.training.checkpoints import Checkpoint, CheckpointManager
from finetune.training.dataset import EncodedDataset
from finetune.training.label_errors import LabelErrorTracker
from finetune.training.objective import Objective
from finetune.training.process_group import ProcessGroup
from finetune.training.progress import Progress
from finetune.training.rare_labels import sample_unmeasured_rows
from finetune.training.trainable_model import TrainableModel
from finetune.training.trainer import Trainer, TrainingHistory

_LABEL_ERROR_TABLE_KEY = "doubts"  # the tensor's name in stored checkpoints


class _NumericSettings(Schema):
    """The settings that determine the order of floating-point sums. Checkpoints store these fields by name."""

    precision: Precision
    kernels: bool
    threads: int
    part_tokens: int  # the token limit of a micro-batch


def _select_numeric_settings(plan: JobPlan, supports_fp16: bool) -> _NumericSettings:
    is_lora = plan.tuning == "lora"
    compute = select_compute(plan.precision, is_frozen=is_lora, supports_fp16=supports_fp16)
    # In full tuning, each micro-batch casts every weight and accumulates every gradient, which costs about as much as
    # its bf16 matrix multiplications.
    has_high_overhead = compute.precision == "bf16" and not is_lora
    limits = compute.limits
    return _NumericSettings(
        precision=compute.precision,
        kernels=compute.use_cpu_kernels,
        threads=torch.get_num_threads(),
        part_tokens=limits.large_micro_batch_tokens if has_high_overhead else limits.micro_batch_tokens,
    )


class ResumableRun:
    """Runs `Trainer` with checkpointing, and keeps a job's numeric settings fixed across restarts."""

    def __init__(
        self,
        plan: JobPlan,
        base_directory: Path,
        parent: Artifact | None,
        checkpoint_manager: CheckpointManager,
        progress: Progress,
        process_group: ProcessGroup,
    ) -> None:
        self._plan = plan
        self._base_directory = base_directory
        self._parent = parent
        self._checkpoint_manager = checkpoint_manager
        self._progress = progress
        self._process_group = process_group
        self.uses_graphs = False  # whether the last `fit` ended with its steps captured in graphs

        family, _ = read_config(base_directory)
        self.supports_fp16 = family.supports_fp16
        settings = _select_numeric_settings(plan, self.supports_fp16)
        checkpoint = checkpoint_manager.resume_checkpoint
        if checkpoint and "setup" in checkpoint.state:
            settings = _NumericSettings(**checkpoint.state["setup"])
        self._settings = process_group.broadcast_object(settings)

        is_lora = plan.tuning == "lora"
        compute = select_compute(self._settings.precision, is_frozen=is_lora, supports_fp16=self.supports_fp16)
        is_int8 = compute.precision == "int8"
        self.compute = replace(compute, use_cpu_kernels=compute.use_cpu_kernels and (self._settings.kernels or is_int8))
        # In full tuning, int8 applies only to the backward pass.
        self.forward_compute = replace(self.compute, precision="fp32") if is_int8 and not is_lora else self.compute

    def fit(
        self,
        objective: Objective,
        report: DataReport,
        training_rows: EncodedDataset,
        validation_rows: EncodedDataset | None,
        step_count: int,
        tracker: LabelErrorTracker | None,
        extra_state: Json,
    ) -> tuple[TrainableModel, TrainingHistory]:
        """Create and train a model, resuming from the pending checkpoint if there is one.

        `extra_state` is added to the state of each checkpoint.
        """
        plan = self._plan
        task = objective.task
        manager = self._checkpoint_manager
        torch.manual_seed(plan.seed)
        prior = task.compute_prior(report)
        trainable_model = TrainableModel(
            self._base_directory, self.compute, task, plan.recipe.lora_rank, self._parent, prior
        )
        trainer = Trainer(trainable_model, objective, plan.recipe, self._progress, self._process_group)
        trainer.micro_batch_tokens = self._settings.part_tokens
        trainer.output_listener = tracker
        if validation_rows:
            trainer.unmeasured_rows = sample_unmeasured_rows(task, training_rows, validation_rows)

        # No local variable refers to the checkpoint, so that its tensors are freed before training.
        if manager.resume_checkpoint:
            trainer.load_checkpoint(manager.resume_checkpoint)
            if tracker and self._process_group.is_main_process:  # a checkpoint has only the main process's table
                tracker.load_table(manager.resume_checkpoint.tensors[_LABEL_ERROR_TABLE_KEY])
            manager.resume_checkpoint = None

        def build_checkpoint() -> Checkpoint:
            state, tensors = trainer.build_checkpoint()
            state["setup"] = self._settings.model_dump() | {"part_tokens": trainer.micro_batch_tokens}
            if tracker:
                tensors[_LABEL_ERROR_TABLE_KEY] = tracker.table
            return Checkpoint(state | extra_state | {"progress": self._progress.state_dict()}, tensors)

        # The weights and AdamW's two moments.
        checkpoint_bytes = 3 * sum(parameter.nbytes for parameter in trainable_model.parameters)
        history = trainer.fit(
            training_rows,
            validation_rows,
            step_count,
            plan.seed,
            after_step=lambda: manager.save_if_due(checkpoint_bytes, build_checkpoint),
        )
        self._settings.part_tokens = trainer.micro_batch_tokens
        self.uses_graphs = trainer.step_runner.graph_count > 0
        return trainable_model, history
