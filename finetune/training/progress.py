"""Progress reporting: step counters, job events and the estimate of the remaining time."""

import time
from collections.abc import Sequence
from statistics import mean
from typing import Literal, Protocol

from finetune.schemas import Json, Metrics
from finetune.tasks.windowing import EncodedExample

Level = Literal["info", "warn", "error"]
_STEP_EVENTS_PER_RUN = 50
_MAX_EVENT_INTERVAL_SECONDS = 30
_MAX_UPDATE_INTERVAL_SECONDS = 1
# Checkpoints store these attributes of `Progress` by name.
_STATE_ATTRIBUTES = ("step", "total_steps", "examples", "tokens", "seconds")


class ProgressListener(Protocol):
    def event(self, level: Level, message: str, data: Json | None = None) -> None:
        """Append an event to the job's log."""

    def update(self, **fields: Json) -> None:
        """Merge `fields` into the job's `progress`, `report` or `result`."""


class Progress:
    """Counts steps, examples, tokens and seconds, and reports them to `listener` at a limited rate."""

    def __init__(self, listener: ProgressListener | None) -> None:
        self._listener = listener
        self.step = 0
        self.total_steps = 0
        self.examples = 0
        self.tokens = 0
        self.seconds = 0.0
        self._unreported_losses: list[float] = []
        self._last_event_time = 0.0
        self._last_update_time = 0.0

    def state_dict(self) -> Json:
        return {name: getattr(self, name) for name in _STATE_ATTRIBUTES}

    def load_state_dict(self, state: Json) -> None:
        vars(self).update(state)
        self.update(progress=self._get_status())

    def log_event(self, message: str, level: Level = "info", data: Json | None = None) -> None:
        if self._listener:
            self._listener.event(level, message, data)

    def update(self, **fields: Json) -> None:
        if self._listener:
            self._listener.update(**fields)

    def set_remaining_steps(self, step_count: int) -> None:
        self.total_steps = self.step + step_count
        self._unreported_losses = []
        self.update(progress=self._get_status())

    def _get_status(self) -> Json:
        seconds_left = round(self.seconds / self.step * (self.total_steps - self.step), 1) if self.step else None
        return {"step": self.step, "total_steps": self.total_steps, "seconds_left": seconds_left}

    def record_step(self, batch: Sequence[EncodedExample], loss: float, learning_rate: float, seconds: float) -> None:
        """Count one optimizer step. A step event reports the mean loss since the previous one."""
        self.step += 1
        self.seconds += seconds
        self.examples += len(batch)
        self.tokens += sum(row.token_count for row in batch)
        self._unreported_losses.append(loss)
        now = time.monotonic()
        status = self._get_status()
        logging_steps = max(self.total_steps // _STEP_EVENTS_PER_RUN, 1)
        is_logging_step = self.step % logging_steps == 0 or self.step in (1, self.total_steps)
        if is_logging_step or now - self._last_event_time > _MAX_EVENT_INTERVAL_SECONDS:
            mean_loss = mean(self._unreported_losses)
            throughput = self.examples / self.seconds
            self._last_event_time = now
            self._unreported_losses = []
            self.log_event(
                f"Step {self.step}/{self.total_steps}: loss {mean_loss:.4f}, {throughput:.1f} examples/s, "
                f"{status['seconds_left']:.0f} s left",
                "info",
                status | {"train_loss": mean_loss, "learning_rate": learning_rate, "examples_per_second": throughput},
            )
        if is_logging_step or now - self._last_update_time > _MAX_UPDATE_INTERVAL_SECONDS:
            self._last_update_time = now
            self.update(progress=status)

    def record_validation(self, metrics: Metrics) -> None:
        formatted_metrics = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
        data = {"step": self.step} | {f"valid_{name}": value for name, value in metrics.items()}
        self.log_event(f"Validation at step {self.step}: {formatted_metrics}", "info", data)
