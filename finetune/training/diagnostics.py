"""Diagnosis of a run's loss curves: divergence, no progress or overfitting."""

from collections.abc import Iterator
from statistics import mean

from finetune.training.trainer import TrainingHistory

_MIN_STEPS = 10


def diagnose_training(history: TrainingHistory) -> Iterator[str]:
    """Yield at most one warning, which names the problem and the hyperparameter to change."""
    if len(history.losses) < _MIN_STEPS:
        return
    window_size = max(len(history.losses) // 10, 3)
    initial_loss = mean(history.losses[:window_size])
    final_loss = mean(history.losses[-window_size:])
    validation_losses = [metrics["loss"] for metrics in history.evaluations.values()]
    if final_loss > 1.1 * initial_loss:
        yield (
            f"The training loss rose from {initial_loss:.3f} to {final_loss:.3f}. "
            "Lower learning_rate, to a third or a tenth."
        )
    elif final_loss > 0.97 * initial_loss:
        yield (
            f"The training loss did not fall ({initial_loss:.3f} to {final_loss:.3f}). Check that the targets "
            "follow from the texts and that the columns are the right ones. If so, leave learning_rate at its default "
            "and raise n_epochs."
        )
    elif validation_losses and validation_losses[-1] > 1.1 * min(validation_losses) + 0.05:
        yield (
            f"The model began overfitting: the training loss kept falling, while the validation loss rose from "
            f"{min(validation_losses):.3f} to {validation_losses[-1]:.3f}. The best checkpoint, from step "
            f"{history.best_step}, is kept. More rows would help most; a lower n_epochs would save time."
        )
