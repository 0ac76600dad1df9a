"""Default hyperparameters for each task, scaled to the amount of data."""

import math

from finetune.errors import InvalidInput
from finetune.schemas import Json, TaskName, Tuning
from finetune.schemas.jobs import Hyperparameters, RowCounts, TrainingConfig
from finetune.tasks import TASKS

# LoRA initializes A randomly and B to zero, and B trains best at 8 times A's learning rate. `learning_rate` is the
# geometric mean of the two.
LORA_LR_RATIO = 8
_FULL_TUNING_LR = 5e-5


def resolve_training_config(
    overrides: Hyperparameters,
    task: TaskName,
    tuning: Tuning,
    row_counts: RowCounts,
    character_count: int,
    position_limit: int,
    has_validation_file: bool,
) -> TrainingConfig:
    """Validate the user's `overrides`, and fill in the remaining hyperparameters with defaults for the data."""
    if overrides.max_length and overrides.max_length > position_limit:
        raise InvalidInput(
            f"max_length={overrides.max_length} exceeds the model's limit of {position_limit} tokens.",
            "hyperparameters.max_length",
        )
    if overrides.lora_rank and tuning == "full":
        raise InvalidInput(
            f"lora_rank={overrides.lora_rank} requires tuning=lora, but tuning=full.", "hyperparameters.lora_rank"
        )
    row_count = max(row_counts.training, 1)
    definition = TASKS[task]
    epoch_count, batch_size = definition.select_epochs_and_batch_size(row_count, max(character_count, 1))
    batch_size = overrides.batch_size or batch_size
    if overrides.max_steps:
        epoch_count = math.ceil(overrides.max_steps / math.ceil(row_count / batch_size))
    has_explicit_duration = bool(overrides.n_epochs or overrides.max_steps)
    is_small_dataset = row_counts.used < definition.refit_row_limit
    defaults = {
        "n_epochs": epoch_count,
        "max_steps": None,
        "batch_size": batch_size,
        "learning_rate": definition.lora_learning_rate if tuning == "lora" else _FULL_TUNING_LR,
        "warmup_ratio": 0.06,
        "weight_decay": 0.01,
        "max_length": min(definition.default_max_length, position_limit),
        "lora_rank": 16 if tuning == "lora" else None,
        "patience": 3,
        "refit": is_small_dataset and not has_validation_file and not has_explicit_duration,
    }
    values: Json = defaults | overrides.model_dump(exclude_none=True)
    values["learning_rate"] = min(values["learning_rate"] * values.pop("learning_rate_multiplier", 1), 1e30)
    config = TrainingConfig.model_validate(values)
    return config.model_copy(update={"refit": config.refit and row_counts.validation > 0})


def count_steps(config: TrainingConfig, row_count: int) -> int:
    """Return the number of optimizer steps for `row_count` rows, if training does not stop early."""
    step_count = config.n_epochs * math.ceil(row_count / config.batch_size)
    return min(step_count, config.max_steps or step_count)
