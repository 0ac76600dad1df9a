"""The final evaluation of a saved model, and its comparison with a baseline."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
import torch

from finetune.data.dataset import ExampleDataset
from finetune.engine.core import DecoderCore, create_sequence_group
from finetune.engine.request import EngineRequest
from finetune.errors import TrainingFailed
from finetune.models.base import AdaptedModel, Decoder
from finetune.registry.artifact import Artifact
from finetune.schemas import Json
from finetune.schemas.inference import SamplingParams
from finetune.schemas.jobs import DataReport
from finetune.schemas.manifest import EvaluationSummary
from finetune.tasks.base import EvalOutputs, Task
from finetune.tasks.encoder import EncoderTask
from finetune.tasks.generative import GenerativeTask
from finetune.tasks.metrics import LabelScores, LossScores, RowScores
from finetune.tasks.text_metrics import TextScores
from finetune.training.dataset import EncodedDataset, split_micro_batches
from finetune.training.trainer import evaluate_model
from finetune.training.verification import reload_model

_BASELINE_BATCH_TOKENS = 8192
_MAX_GENERATED_INPUTS = 48
_LATENCY_SAMPLE_COUNT = 9
_MAX_TEXT_CHARACTERS = 2000

# Maps an input's token IDs to its reference outputs.
type _References = dict[tuple[int, ...], list[str]]


def _collect_references(task: GenerativeTask, rows: EncodedDataset) -> _References:
    """Return the first `_MAX_GENERATED_INPUTS` distinct inputs of `rows`, each with all of its targets."""
    references: _References = defaultdict(list)
    for row in rows:
        source = tuple(row.source)
        if len(references) < _MAX_GENERATED_INPUTS or source in references:
            references[source].append(task.decode_output(task.get_first_target(row)))
    return references


@torch.inference_mode()
def _generate_texts(task: GenerativeTask, model: AdaptedModel, sources: Iterable[Sequence[int]]) -> list[str]:
    assert isinstance(model.backbone, Decoder)
    groups = [create_sequence_group(task, model.backbone, list(source), SamplingParams()) for source in sources]
    return [output.text for output in DecoderCore(model.backbone).run_to_completion(EngineRequest(model, groups))]


def _score_texts(task: GenerativeTask, model: AdaptedModel, references: _References) -> TextScores:
    return TextScores(_generate_texts(task, model, references), list(references.values()), task.has_bleu)


@torch.inference_mode()
def measure_latency_ms(task: Task, model: AdaptedModel, rows: EncodedDataset) -> float:
    """Return the median latency of a single input, excluding the service's overhead."""
    durations = []
    for row in islice(rows, _LATENCY_SAMPLE_COUNT):
        start_time = time.perf_counter()
        if isinstance(task, GenerativeTask):
            _generate_texts(task, model, [row.source])
        else:
            task.evaluate_batch(model, [row])
        durations.append(time.perf_counter() - start_time)
    return 1000 * float(np.median(durations))


def assess_model(
    task: Task, model: AdaptedModel, eval_outputs: EvalOutputs, rows: EncodedDataset, report: DataReport, base: Artifact
) -> EvaluationSummary:
    """Compute metrics and intervals from `eval_outputs`, the results of `model` on `rows`, and compare with a baseline.

    The baseline is the prior for an encoder task, and the untuned `base` for a generative task.
    """
    metrics = task.compute_metrics(eval_outputs)
    row_scores: list[RowScores] = [LossScores(eval_outputs.losses, eval_outputs.target_counts)]
    references: _References = {}
    unmeasured_labels = []
    if isinstance(task, EncoderTask):
        task_scores = task.score_eval_outputs(eval_outputs)
        row_scores.append(task_scores)
        if isinstance(task_scores, LabelScores):
            unmeasured_labels = task_scores.get_unmeasured_labels()
        micro_batches = split_micro_batches(rows, _BASELINE_BATCH_TOKENS)
        baseline_outputs = [task.evaluate_baseline(micro_batch, report) for micro_batch in micro_batches]
        baseline = task.compute_metrics(EvalOutputs.concatenate(baseline_outputs))
    else:
        assert isinstance(task, GenerativeTask)
        base_model = AdaptedModel(model.backbone) if model.adapter else reload_model(base, model.backbone.compute)
        baseline = task.compute_metrics(evaluate_model(task, base_model, rows))
        if task.has_prompts:
            references = _collect_references(task, rows)
            text_scores = _score_texts(task, model, references)
            row_scores.append(text_scores)
            metrics |= text_scores.compute_metrics()
            baseline |= _score_texts(task, base_model, references).compute_metrics()
    if not np.isfinite([*metrics.values(), *baseline.values()]).all():
        raise TrainingFailed("The validation loss is not finite. Lower learning_rate.")
    intervals = {name: interval for scores in row_scores for name, interval in scores.compute_intervals().items()}
    return EvaluationSummary(
        precision=model.backbone.compute.precision,
        metrics=metrics,
        baseline=baseline,
        baseline_name=task.baseline_name,
        beats_baseline=task.beats_baseline(metrics, baseline),
        rows=len(rows),
        written_rows=len(references),
        intervals={name: intervals[name] for name in metrics},
        unmeasured_labels=unmeasured_labels,
    )


def build_detailed_evaluation(
    task: EncoderTask, eval_outputs: EvalOutputs, rows: EncodedDataset, dataset: ExampleDataset
) -> Json:
    """Return the contents of the evaluation file: the task's details, per-label metrics, and the mistakes' texts."""
    evaluation = task.build_evaluation_details(eval_outputs)
    scores = task.score_eval_outputs(eval_outputs)
    if isinstance(scores, LabelScores):
        evaluation["per_class"] = scores.compute_label_metrics()
        evaluation["recall_intervals"] = scores.compute_recall_intervals()
    mistakes = evaluation.get("mistakes", ())
    for mistake in mistakes:
        mistake["row"] = int(rows.indexes[mistake["row"]])
    attach_texts(mistakes, dataset)
    return evaluation


def attach_texts(entries: Iterable[Json], dataset: ExampleDataset) -> None:
    """Replace each entry's `row` with its text, file and line.

    The tasks that list rows encode one row per example, so a row's index is also its example's index in `dataset`.
    """
    entries_by_row = {entry.pop("row"): entry for entry in entries}
    for index, example in enumerate(islice(dataset.iter_examples(), max(entries_by_row, default=-1) + 1)):
        if index in entries_by_row:
            pair = example.input.pair
            entries_by_row[index] |= {
                "text": example.input.text[:_MAX_TEXT_CHARACTERS],
                "text_pair": pair and pair[:_MAX_TEXT_CHARACTERS],
                "file": example.file,
                "line": example.line,
            }
