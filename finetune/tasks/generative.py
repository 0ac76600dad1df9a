"""The base class of the tasks that generate text with a decoder."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from finetune.data.examples import Example
from finetune.models.base import AdaptedModel, Backbone, Decoder
from finetune.models.batches import build_teacher_forcing_batch
from finetune.models.generation_config import read_generation_values
from finetune.ops.indexing import compute_offsets
from finetune.ops.loss import compute_token_losses, compute_weighted_loss
from finetune.schemas import Json, Metrics
from finetune.schemas.inference import SamplingParams
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks.base import EvalOutputs, LossOutput, Task, TaskInputs
from finetune.tasks.loss_mask import count_supervised_tokens, get_loss_mask, get_supervised_prefix, unmask_tokens
from finetune.tasks.metrics import LossScores
from finetune.tasks.text_metrics import TextScores
from finetune.tasks.windowing import EncodedExample

_PLAIN_TEXT_MAX_TOKENS = 128


class GenerativeTask(Task):
    """Trains with teacher-forced cross-entropy on the target tokens."""

    baseline_name = "the untuned base"
    has_bleu: ClassVar[bool] = True
    # Whether serving replaces an input that exceeds `max_length` with the joined outputs of its windows.
    reduces_long_inputs: ClassVar[bool] = False

    @classmethod
    def apply_base_settings(cls, spec: TaskSpec, config: Any, hf_tokenizer: Any) -> TaskSpec:
        # Keep only special tokens: an ordinary end token, such as a newline, may occur inside a training target.
        special_ids = {token_id for token_id, token in hf_tokenizer.added_tokens_decoder.items() if token.special}
        eos_token_ids = read_generation_values(Path(config.name_or_path))["eos_token_id"]
        return spec.replace(extra_end_tokens=sorted(special_ids.intersection(eos_token_ids) - {spec.end_token}))

    @property
    def end_token_ids(self) -> list[int]:
        """The tokens that are appended to every target."""
        assert self.spec.end_token is not None
        return [self.spec.end_token]

    @cached_property
    def stop_tokens(self) -> list[int]:
        return self.spec.stop_tokens

    @property
    def has_prompts(self) -> bool:
        """Whether examples have a prompt and a target. Plain text has no reference to score an output against."""
        return True

    @property
    def is_continuation(self) -> bool:
        """Whether the output is decoded as text that follows the prompt, which keeps its leading space."""
        return False

    def trim_output(self, text: str) -> str:
        """Remove the formatting that training added around a target."""
        return text

    def decode_output(self, token_ids: Sequence[int]) -> str:
        """Convert generated tokens to the text that is returned to the caller."""
        decode = self.tokenizer.decode_continuation if self.is_continuation else self.tokenizer.decode
        return self.trim_output(decode(token_ids))

    @staticmethod
    def get_first_target(row: EncodedExample) -> list[int]:
        """Return the reference output for `row.source`. In a conversation, this is the first reply."""
        return get_supervised_prefix(row.target)

    def measure_target_lengths(self, rows: Sequence[EncodedExample]) -> list[int]:
        return [len(row.target) for row in rows]

    @property
    def max_tokens_limit(self) -> int:
        return self.spec.max_length if self.has_prompts else _PLAIN_TEXT_MAX_TOKENS

    def get_window_sampling_params(self, sampling_params: SamplingParams) -> SamplingParams:
        """Return the parameters for one window of a long input, if `reduces_long_inputs`."""
        return sampling_params

    def count_targets(self, row: EncodedExample) -> int:
        return count_supervised_tokens(row.target)

    def build_prompt(self, backbone: Decoder, source: list[int]) -> list[int]:
        """Return the decoder's initial tokens. An imported model starts with the same token as in `generate`."""
        start_token_id = self.spec.generation.decoder_start_token_id if self.spec.generation else None
        return backbone.build_prompt(source) if start_token_id is None else [start_token_id]

    def build_inputs(self, backbone: Backbone, rows: Sequence[EncodedExample]) -> TaskInputs:
        assert isinstance(backbone, Decoder)
        flat_targets = np.concatenate([row.target for row in rows])
        loss_mask = get_loss_mask(flat_targets)
        targets = [unmask_tokens(row.target) for row in rows]
        batch = build_teacher_forcing_batch(backbone, [row.source for row in rows], targets, loss_mask=loss_mask)
        labels = flat_targets[loss_mask]
        pad = backbone.backend.pad
        return TaskInputs([batch], {"labels": pad(labels), "token_weights": pad(np.ones(len(labels), np.float32))})

    def compute_loss(self, model: AdaptedModel, inputs: TaskInputs) -> LossOutput:
        backbone = model.backbone
        assert isinstance(backbone, Decoder)
        hidden = model.forward(inputs.batches[0])
        labels = inputs.tensors["labels"]
        token_weights = inputs.tensors["token_weights"]
        return LossOutput(compute_weighted_loss(backbone.backend, backbone.lm_head, hidden, labels, token_weights))

    def evaluate_batch(self, model: AdaptedModel, rows: Sequence[EncodedExample]) -> EvalOutputs:
        backbone = model.backbone
        assert isinstance(backbone, Decoder)
        inputs = backbone.backend.transfer(self.build_inputs(backbone, rows))
        hidden = model.forward(inputs.batches[0])
        token_losses = compute_token_losses(backbone.backend, backbone.lm_head, hidden, inputs.tensors["labels"])
        target_counts = np.array([self.count_targets(row) for row in rows])
        unpadded_losses = token_losses.numpy(force=True)[: target_counts.sum()]
        row_losses = np.add.reduceat(unpadded_losses, compute_offsets(target_counts))
        return EvalOutputs(row_losses, target_counts, np.empty((len(rows), 0), int))

    def compute_metrics(self, eval_outputs: EvalOutputs) -> Metrics:
        return LossScores(eval_outputs.losses, eval_outputs.target_counts).compute_metrics()

    def score_predictions(
        self, examples: Sequence[Example], predictions: Sequence[Json], labels: list[str]
    ) -> TextScores:
        """Score generated texts. Each example's target is the list of all references for its input."""
        texts = [prediction["text"] for prediction in predictions]
        return TextScores(texts, [example.target for example in examples], self.has_bleu)

    def describe_prediction(self, example: Example, prediction: Json) -> tuple[str, str]:
        return example.target[0], prediction["text"]

    def beats_baseline(self, metrics: Metrics, baseline: Metrics) -> bool:
        return metrics["loss"] < baseline["loss"] and metrics.get("rougeL", 0) >= baseline.get("rougeL", 0)
