"""Evaluation and comparison of versions on a labelled file, using the serving engine."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

import numpy as np

from finetune.data.examples import Example, Input, normalize_label
from finetune.errors import InvalidInput
from finetune.pluralization import format_count
from finetune.registry.versions import Registry
from finetune.schemas import Json
from finetune.schemas.inference import GenerateRequest, PredictRequest
from finetune.schemas.registry import EvaluationRequest
from finetune.serving.evaluation_files import EvaluationFile, read_evaluation_file
from finetune.serving.label_comparison import compare_labels
from finetune.serving.service import InferenceService
from finetune.store.model_references import format_version_id
from finetune.tasks.base import Task
from finetune.tasks.encoder import EncoderTask
from finetune.tasks.generative import GenerativeTask
from finetune.tasks.metrics import LabelScores, RowScores, compute_percentile_interval
from finetune.thread_pools import run_file_task

_ROWS_PER_REQUEST = 256
_MAX_NOTABLE_ROWS = 200
# Each evaluation holds all its rows in memory, and garbage collection pauses every thread in proportion to their count.
_EVALUATION_SEMAPHORE = asyncio.Semaphore(2)


@dataclass
class _Candidate:
    """One version under evaluation, with its examples and predictions."""

    model_id: str
    task: Task
    examples: Sequence[Example]
    predictions: list[Json] = field(default_factory=list)

    async def run_inference(self, inference: InferenceService) -> None:
        task = self.task
        route = task.definition.route
        for examples in batched(self.examples, _ROWS_PER_REQUEST):
            fields: Json = {"model": self.model_id, "input": [_get_prompt(example) for example in examples]}
            if isinstance(task, EncoderTask):
                top_k = 1 if "top_k" in task.request_options else None
                response = await inference.predict_batch(PredictRequest.model_construct(**fields, top_k=top_k), route)
            else:
                assert isinstance(task, GenerativeTask)
                fields["long_text"] = None if task.reduces_long_inputs else "truncate"
                request = GenerateRequest.model_construct(**fields, temperature=0)
                response = await inference.generate_text(request, route)
            self.predictions += response["data"]

    def describe_prediction(self, index: int) -> tuple[Any, Any]:
        """Return the target and the prediction of the example at `index`."""
        return self.task.describe_prediction(self.examples[index], self.predictions[index])


def _get_prompt(example: Example) -> Input:
    """Return the example's input without the last chat turn, which is the target."""
    return example.input._replace(turns=example.input.turns[:-1])


class _Evaluation:
    """The state of one evaluation: the parsed file and one or two candidates."""

    def __init__(
        self, registry: Registry, model: str, request: EvaluationRequest, ignored_labels: Collection[str]
    ) -> None:
        versions = [registry.get_version(name) for name in (model, *filter(None, [request.against]))]
        if len({registry.get_task_name(version) for version in versions}) > 1:
            raise InvalidInput("The two versions differ in task, so they cannot be compared.", "against")
        tasks = [registry.load_task(version) for version in versions]
        self._file: EvaluationFile = read_evaluation_file(registry, versions, request)
        self._labels = sorted({label for task in tasks for label in task.spec.normalized_labels})
        self._unknown_labels: Counter[str] = Counter()
        self._unknown_row_count = 0
        self._definition = tasks[0].definition
        if self._definition.is_generative:
            rows = self._group_references()
        else:
            rows = self._select_known_rows(set(self._labels) - set(map(normalize_label, ignored_labels)))
        self.candidates = [
            _Candidate(format_version_id(version), task, examples)
            for version, task, examples in zip(versions, tasks, zip(*rows, strict=True), strict=True)
        ]

    def _select_known_rows(self, known_labels: set[str]) -> list[tuple[Example, ...]]:
        """Return the rows whose target labels are all in `known_labels`, and count the others."""
        rows = []
        for row in self._file.rows:
            if unknown_labels := set(self._definition.get_target_labels(row[0].target)) - known_labels:
                self._unknown_labels.update(unknown_labels)
                self._unknown_row_count += 1
            else:
                rows.append(row)
        if not rows:
            message = f"Every row of {self._file.filename} has a label that the model lacks"
            raise InvalidInput(f"{message}: {sorted(self._unknown_labels)[:20]}. Check columns.target.", "file")
        return rows

    def _group_references(self) -> list[tuple[Example, ...]]:
        """Keep one row per distinct input, whose target is the list of all that input's targets."""
        groups = defaultdict(list)
        for row in self._file.rows:
            groups[_get_prompt(row[0])].append(row)
        rows = []
        for group in groups.values():
            references = [row[0].target for row in group]
            rows.append(tuple(example._replace(target=references) for example in group[0]))
        return rows

    def build_result(self) -> Json:
        first = self.candidates[0]
        metric = self._definition.comparison_metric
        scores = [
            candidate.task.score_predictions(candidate.examples, candidate.predictions, self._labels)
            for candidate in self.candidates
        ]
        result: Json = {
            "file": self._file.filename,
            "columns": self._file.columns[0].model_dump(),
            "format": self._file.dataset.report.format.model_dump(),
            "metric": metric,
            "rows": len(first.examples),
            "rows_left_out": self._file.trained_row_count,
            "rows_skipped": self._file.dataset.report.rows.skipped,
            "rows_with_unknown_labels": self._unknown_row_count,
            "unknown_labels": dict(sorted(self._unknown_labels.items())),
            "models": [self._describe_model(index, row_scores, metric) for index, row_scores in enumerate(scores)],
            "notable_rows": self._list_notable_rows(scores),
        }
        if len(scores) > 1:
            value = result["models"][0]["value"] - result["models"][1]["value"]
            replicates = scores[0].resampled_metrics[metric] - scores[1].resampled_metrics[metric]
            result["difference"] = {
                "value": value,
                "interval": compute_percentile_interval(replicates, value),
                "is_worse": value > 0 if self._definition.is_comparison_metric_minimized else value < 0,
            }
            if isinstance(scores[0], LabelScores) and isinstance(scores[1], LabelScores):
                label_sets = (candidate.task.spec.normalized_labels for candidate in self.candidates)
                result["labels"] = compare_labels(scores[0], scores[1], *label_sets)
        return result | {"summary": list(_describe_coverage(result))}

    def _describe_model(self, index: int, scores: RowScores, metric: str) -> Json:
        candidate = self.candidates[index]
        metrics = scores.compute_metrics()
        intervals = scores.compute_intervals()
        description = {
            "model": candidate.model_id,
            "value": metrics[metric],
            "interval": intervals[metric],
            "metrics": metrics,
            "intervals": intervals,
            "columns": self._file.columns[index].model_dump(),
            "unreadable_rows": sum(prediction.get("unreadable", False) for prediction in candidate.predictions),
        }
        if isinstance(scores, LabelScores):
            description["per_class"] = scores.compute_label_metrics()
            description["recall_intervals"] = scores.compute_recall_intervals()
            candidate_labels = candidate.task.spec.normalized_labels
            description["unmeasured_labels"] = sorted(candidate_labels.intersection(scores.get_unmeasured_labels()))
        return description

    def _list_notable_rows(self, scores: list[RowScores]) -> list[Json]:
        """Return the rows with the largest error difference between two versions, or the largest error for one."""
        priorities = np.abs(scores[0].row_errors - scores[1].row_errors) if len(scores) > 1 else scores[0].row_errors
        examples = self.candidates[0].examples
        order = np.lexsort((np.array([example.line for example in examples]), -priorities))
        return [
            {
                "line": examples[index].line,
                "text": examples[index].input.text[:2000],
                "target": self.candidates[0].describe_prediction(index)[0],
                "predictions": [candidate.describe_prediction(index)[1] for candidate in self.candidates],
            }
            for index in order[:_MAX_NOTABLE_ROWS].tolist()
            if priorities[index]
        ]


def _describe_coverage(result: Json) -> Iterator[str]:
    """Yield summary sentences about which rows and labels the metrics cover."""
    roles = ", ".join(f"{role} {column!r}" for role, column in result["columns"].items() if column is not None)
    yield f"Scored {format_count(result['rows'], 'row')} of {result['file']}, with the columns {roles}."
    for count, reason in (
        (result["rows_left_out"], "seen in training"),
        (result["rows_skipped"], "unusable"),
        (result["rows_with_unknown_labels"], f"with labels that are not compared, {[*result['unknown_labels']][:20]}"),
    ):
        if count:
            yield f"Left out {format_count(count, 'row')} {reason}."
    for model in result["models"]:
        if model["unreadable_rows"]:
            yield f"{model['model']} cannot read {format_count(model['unreadable_rows'], 'input')}."
    first = result["models"][0]
    if unmeasured := first.get("unmeasured_labels"):
        yield f"No row measures {format_count(len(unmeasured), 'label')} of {first['model']}: {unmeasured[:20]}."
    labels = result.get("labels", {})
    if labels.get("new"):
        yield f"{first['model']} adds {format_count(len(labels['new']), 'label')}: {labels['new'][:20]}."
    if labels.get("lost"):
        yield f"{first['model']} lacks {format_count(len(labels['lost']), 'label')}: {labels['lost'][:20]}."
    for drop in labels.get("dropped", ())[:20]:
        candidate_hits, reference_hits = drop["hits"]
        yield f"{drop['label']!r} falls from {reference_hits} of {drop['support']} to {candidate_hits}."


async def evaluate_version(
    registry: Registry,
    inference: InferenceService,
    model: str,
    request: EvaluationRequest,
    ignored_labels: Collection[str] = (),
) -> Json:
    """Evaluate `model` on the requested file, and compare it with `request.against` if that is set.

    Rows with a label that no version has, or that is in `ignored_labels`, are counted but not scored.
    """
    async with _EVALUATION_SEMAPHORE:
        evaluation = await run_file_task(_Evaluation, registry, model, request, ignored_labels)
        for candidate in evaluation.candidates:
            await candidate.run_inference(inference)
        return await run_file_task(evaluation.build_result)
