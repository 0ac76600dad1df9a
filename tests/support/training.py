"""Train a tiny model in the test process, without a job."""

from unittest.mock import Mock

from finetune.data.examples import Example, Input
from finetune.schemas.jobs import Hyperparameters, RowCounts
from finetune.training.dataset import write_dataset
from finetune.training.hyperparameters import count_steps, resolve_training_config
from finetune.training.objective import Objective
from finetune.training.progress import Progress
from finetune.training.trainer import Trainer

LABELLED_PAIRS = [("tea is nice", "zebra"), ("rain all day", "apple")] * 4


def build_training_config(row_count=8, task="classification", tuning="lora", **overrides):
    """Resolve the training config for `row_count` rows of 60 characters. `overrides` are hyperparameters."""
    row_counts = RowCounts(used=row_count, training=row_count * 9 // 10, validation=row_count // 10)
    return resolve_training_config(Hyperparameters(**overrides), task, tuning, row_counts, row_count * 60, 512, False)


def build_trainer(fixture, config=None, progress=None):
    objective = Objective(fixture.task)
    return Trainer(fixture.trainable_model, objective, config or build_training_config(), progress or Progress(None))


def store_examples(task, directory, training_pairs, validation_pairs):
    """Encode (text, target) pairs, and return the training dataset and the validation dataset."""
    examples = [Example(Input(text), target, is_validation=False) for text, target in training_pairs]
    examples += [Example(Input(text), target, is_validation=True) for text, target in validation_pairs]
    encoded = (
        (rows[0], example.is_validation) for rows, example in zip(task.encode_examples(examples), examples, strict=True)
    )
    return write_dataset(encoded, directory / "rows.arrow", task.target_dtype)


def train_model(fixture, directory, training_pairs, validation_pairs, **overrides):
    """Train `fixture` in place. Return the history, the validation dataset and the (level, message, data) events."""
    training_rows, validation_rows = store_examples(fixture.task, directory, training_pairs, validation_pairs)
    config = build_training_config(batch_size=4, **overrides)
    step_count = count_steps(config, len(training_rows))
    listener = Mock()
    progress = Progress(listener)
    progress.set_remaining_steps(step_count)
    trainer = build_trainer(fixture, config, progress)
    history = trainer.fit(training_rows, validation_rows, step_count, 0)
    return history, validation_rows, [call.args for call in listener.event.call_args_list]
