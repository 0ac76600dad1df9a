"""The benchmark workloads: a dataset, a task and a base model each, with the metrics for their test files."""

import json
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from statistics import correlation, mean
from typing import Any

from benchmarks.public_datasets import (
    Pair,
    Reader,
    create_column_reader,
    read_conll,
    read_consultations,
    read_restaurant_questions,
    read_similarity_pairs,
    read_summaries,
)
from finetune.schemas import TaskName
from finetune.tasks import TASKS

BERT = "google-bert/bert-base-uncased"
GPT2 = "openai-community/gpt2"
T5 = "google-t5/t5-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def _compute_micro_f1(outputs: list[list], targets: list[list]) -> float:
    """Return the micro-averaged F1, in percent, over each example's multiset of labels or spans."""
    true_positive_count = 0
    item_count = 0
    for output, target in zip(outputs, targets, strict=True):
        true_positive_count += (Counter(map(str, output)) & Counter(map(str, target))).total()
        item_count += len(output) + len(target)
    return 200 * true_positive_count / max(item_count, 1)


def _compute_rouge(outputs: list[str], references: list[list[str]]) -> dict[str, float]:
    """Return the mean ROUGE F-measures, in percent, against the best reference of each output."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
    scores = [scorer.score_multi(targets, output) for output, targets in zip(outputs, references, strict=True)]
    return {name: 100 * mean(score[name].fmeasure for score in scores) for name in scores[0]}


def _compute_bleu(outputs: list[str], references: list[list[str]]) -> float:
    from sacrebleu.metrics import BLEU

    reference_streams = [list(stream) for stream in zip_longest(*references)]
    return BLEU(lowercase=True).corpus_score(outputs, reference_streams).score


@dataclass(frozen=True)
class Workload:
    """A task, a base model and a dataset. The file paths are relative to the data directory."""

    task: TaskName
    model: str
    train_file: str
    test_file: str
    reader: Reader
    batch_size: int
    max_train_rows: int | None = None
    max_test_rows: int | None = None  # Taken from the end of the shuffled file, so test_file may equal train_file.
    max_rows_per_label: int | None = None

    def _load_shuffled_pairs(self, path: Path) -> list[Pair]:
        pairs = self.reader(path)
        random.Random(0).shuffle(pairs)
        return pairs

    def load_training_pairs(self, data_directory: Path) -> list[Pair]:
        pairs = self._load_shuffled_pairs(data_directory / self.train_file)[: self.max_train_rows]
        if self.max_rows_per_label is None:
            return pairs
        pairs_by_label = defaultdict(list)
        for source, label in pairs:
            pairs_by_label[label].append((source, label))
        return [pair for group in pairs_by_label.values() for pair in group[: self.max_rows_per_label]]

    def load_test_cases(self, data_directory: Path) -> list[tuple[Any, list[Any]]]:
        """Return (source, references) pairs. In a generative task, rows with the same source form one test case."""
        test_cases: dict[object, tuple[Any, list[Any]]] = {}
        for index, (source, target) in enumerate(self._load_shuffled_pairs(data_directory / self.test_file)):
            key = json.dumps(source) if TASKS[self.task].is_generative else index
            _, references = test_cases.setdefault(key, (source, []))
            references.append(target)
        return list(test_cases.values())[-(self.max_test_rows or 0) :]

    def compute_metrics(self, outputs: list[Any], references: list[list[Any]]) -> dict[str, float]:
        """Score `outputs` with the task's standard metric. Only BLEU and ROUGE use more than the first reference."""
        targets = [case_references[0] for case_references in references]
        match self.task:
            case "classification" | "question_answering":
                return {
                    "accuracy": 100 * mean(output == target for output, target in zip(outputs, targets, strict=True))
                }
            case "regression":
                return {"pearson": correlation(outputs, targets)}
            case "multilabel" | "token_classification":
                return {"f1": _compute_micro_f1(outputs, targets)}
            case "summarization":
                return _compute_rouge(outputs, references)
            case _:
                return {"bleu": _compute_bleu(outputs, references)}


def _get_split_files(directory: str, extension: str, test_split: str = "test") -> tuple[str, str]:
    return f"{directory}/train.{extension}", f"{directory}/{test_split}.{extension}"


_BANKING77 = Workload(
    "classification",
    BERT,
    *_get_split_files("banking77", "csv"),
    create_column_reader("text", "category"),
    batch_size=32,
)
_E2E = Workload("generation", GPT2, "e2e/train-8k.csv", "e2e/test.csv", create_column_reader("mr", "ref"), batch_size=8)
_MTS_DIALOG = Workload(
    "summarization",
    T5,
    *_get_split_files("mts-dialog", "csv"),
    create_column_reader("dialogue", "section_text"),
    batch_size=8,
)
_STSB = Workload("regression", MINILM, *_get_split_files("stsb", "csv", "dev"), read_similarity_pairs, batch_size=32)
WORKLOADS = {
    "banking77": _BANKING77,
    "banking77-10": replace(_BANKING77, max_rows_per_label=10),
    "movie-reviews": Workload(
        "classification",
        BERT,
        *_get_split_files("movie-reviews", "jsonl"),
        create_column_reader("text", "label"),
        batch_size=8,
    ),
    "e2e": _E2E,
    "scitldr": Workload("summarization", T5, *_get_split_files("scitldr", "jsonl"), read_summaries, batch_size=8),
    "mts-dialog": _MTS_DIALOG,
    "nlupp": Workload(
        "multilabel",
        MINILM,
        *_get_split_files("nlupp", "jsonl"),
        create_column_reader("text", "labels", list),
        batch_size=16,
    ),
    "stsb": _STSB,
    "stsb-300": replace(_STSB, batch_size=8, max_train_rows=300),
    "wnut17": Workload("token_classification", MINILM, *_get_split_files("wnut17", "conll"), read_conll, batch_size=32),
    "hotels-zh": Workload(
        "classification",
        "google-bert/bert-base-chinese",
        "hotels-zh/reviews.csv",
        "hotels-zh/reviews.csv",
        create_column_reader("review", "label"),
        batch_size=8,
        max_train_rows=600,
        max_test_rows=400,
    ),
    "e2e-questions": replace(
        _E2E,
        task="question_answering",
        model=MINILM,
        reader=read_restaurant_questions,
        batch_size=16,
        max_train_rows=2000,
        max_test_rows=600,
    ),
    "e2e-t5": replace(_E2E, task="translation", model=T5, max_train_rows=1500, max_test_rows=200),
    "mts-chat": replace(_MTS_DIALOG, task="generation", model="distilbert/distilgpt2", reader=read_consultations),
}
