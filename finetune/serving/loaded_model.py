"""Preprocessing and postprocessing around the engine: inputs to tokens, and model outputs to predictions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from finetune.data.examples import Input
from finetune.engine import metrics
from finetune.engine.core import EngineCore
from finetune.errors import InvalidInput
from finetune.models.base import AdaptedModel
from finetune.models.tokenizer import MAX_CHUNK_CHARACTERS
from finetune.schemas import Json
from finetune.schemas.inference import InferenceRequest, PredictRequest, count_text_bytes
from finetune.tasks.base import Task
from finetune.tasks.coverage import measure_coverage
from finetune.tasks.encoder import EncoderTask, batch_by_size
from finetune.tasks.request_inputs import parse_request_item
from finetune.tasks.windowing import EncodedExample

_CHUNK_LOGITS = 4_000_000
_MAX_SCORES_BYTES = 64 << 20
_MAX_SPAN_INPUT_BYTES = 500_000  # span tasks keep offsets and logits for every token
_SCORE_BYTES = 26  # a float and its punctuation, in JSON


@dataclass(frozen=True)
class LoadedModel:
    """A model that is ready to serve, with its task and the engine core of its backbone."""

    id: str
    task: Task
    model: AdaptedModel
    core: EngineCore

    def build_envelope(self, results: list[Json]) -> Json:
        return {"model": self.id, "precision": self.model.backbone.compute.precision, "data": results}

    def parse_inputs(self, request: InferenceRequest) -> list[Input]:
        return [parse_request_item(self.task.spec, item) for item in request.items]

    def split_into_chunks(self, items: list[Input]) -> Iterator[list[Input]]:
        """Split `items` into chunks that bound the characters tokenized and the logits held in memory at once."""
        min_item_cost = max(self.task.head_output_count * MAX_CHUNK_CHARACTERS // _CHUNK_LOGITS, 1)
        return batch_by_size(items, MAX_CHUNK_CHARACTERS, lambda item: max(item.character_count, min_item_cost))

    def tokenize(self, items: list[Input], request: InferenceRequest) -> tuple[list[EncodedExample], list[Json]]:
        """Return the encoded example and the result flags (`truncated`, `unreadable`) of each item."""
        use_windows = (request.long_text or self.task.spec.long_text) == "window"
        examples = self.task.encode_inputs(items, use_windows)
        # On a GPU, an out-of-range embedding lookup would corrupt the CUDA context for every model in the process.
        max_token_id = max(max(example.source, default=0) for example in examples)
        if max_token_id >= self.model.backbone.config.vocab_size:
            raise InvalidInput(f"{self.id} has no weights for one of the input's tokens.", "input")
        return examples, list(map(self._get_flags, items, examples))

    def _get_flags(self, item: Input, example: EncodedExample) -> Json:
        flags = {"truncated": example.truncated}
        tokenizer = self.task.tokenizer
        if tokenizer.unk_token_id is not None and tokenizer.unk_token_id in example.source:
            coverages = measure_coverage(tokenizer, [item.text, *filter(None, [item.pair])])
            if any(coverage.is_unreadable for coverage in coverages):
                flags["unreadable"] = True
        return flags

    def build_response(self, results: list[Json], prompt_tokens: int, completion_tokens: int) -> Json:
        """Build the response body and record its token counts in the metrics."""
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
        metrics.PROMPT_TOKENS.inc(prompt_tokens)
        metrics.COMPLETION_TOKENS.inc(completion_tokens)
        return self.build_envelope(results) | {"usage": usage}


def validate_predict_request(model_id: str, task: EncoderTask, request: PredictRequest, items: list[Input]) -> None:
    """Reject options that `task` does not support, and requests that would exceed the memory limits."""
    if task.is_token_level:
        for index, item in enumerate(items):
            if count_text_bytes([item.text, item.pair]) > _MAX_SPAN_INPUT_BYTES:
                message = f"Input {index} has over {_MAX_SPAN_INPUT_BYTES:,} bytes of text"
                raise InvalidInput(f"{message}, the limit for {task.spec.task}. Send it in parts.", "input")
    for name in ("top_k", "min_score"):
        if getattr(request, name) and name not in task.request_options:
            raise InvalidInput(f"{name} does not apply to {model_id}, a {task.spec.task} model.", name)
    if "top_k" in task.request_options and task.labels:
        score_count = len(items) * min(request.top_k or len(task.labels), len(task.labels))
        if score_count * (task.mean_label_bytes + _SCORE_BYTES) > _MAX_SCORES_BYTES:
            message = f"The response's {score_count:,} scores would exceed {_MAX_SCORES_BYTES >> 20} MB."
            raise InvalidInput(f"{message} Set top_k, or send the inputs in parts.", "input")


def build_predictions(
    task: EncoderTask,
    request: PredictRequest,
    inputs: Iterable[tuple[Input, EncodedExample, Json]],
    window_outputs: list[np.ndarray],
) -> list[Json]:
    """Pool each input's window outputs into a prediction. `window_outputs` is flat and in input order."""
    predictions = []
    remaining_outputs = iter(window_outputs)
    for item, example, flags in inputs:
        outputs = list(islice(remaining_outputs, len(example.window_layouts)))
        if len(outputs) == 1 and not task.is_token_level:
            pooled = outputs[0][0]  # without PyTorch, whose every call hands the GIL to the engine's thread
        else:
            pooled = task.pool_outputs(example, torch.from_numpy(np.concatenate(outputs))).numpy()
        prediction = task.build_prediction(item, example, pooled, request)
        if "unreadable" in flags:
            prediction = task.withhold_prediction(prediction)
        predictions.append(prediction | flags)
    return predictions
