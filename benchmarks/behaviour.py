"""Measure abstention, long-text handling, label error detection, the loss gap of int8, and large-file overhead."""

import argparse
import json
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.service import run_job, start_service, upload_pairs
from benchmarks.workloads import MINILM, T5, WORKLOADS
from finetune import Client

# (tuning, precision, seed). The second seed measures run-to-run variance.
_PRECISION_RUNS = [
    ("lora", "int8", 0),
    ("lora", "fp32", 0),
    ("lora", "int8", 1),
    ("full", "int8", 0),
    ("full", "fp32", 0),
]
_SENTIMENT_SENTENCES = {
    "pos": "In the end it is a wonderful, moving and perfectly made film, one of the best of the year.",
    "neg": "In the end it is an awful, boring and stupid mess, one of the worst films of the year.",
}
_FILLER_WORD_COUNT = 3000
_TOP_LABEL_ERROR_COUNT = 300


def measure_abstention(client: Client, data_directory: Path) -> dict[str, Any]:
    """Train on Banking77 without ten of its intents, and measure abstention at several values of min_score."""
    workload = WORKLOADS["banking77"]
    pairs = workload.load_training_pairs(data_directory)
    test_cases = workload.load_test_cases(data_directory)
    unseen_labels = set(random.Random(0).sample(sorted({label for _, label in pairs}), 10))
    file_id = upload_pairs(client, [(text, label) for text, label in pairs if label not in unseen_labels])
    job = run_job(client, workload, file_id, model=MINILM)
    texts = [text for text, _ in test_cases]
    results = {}
    for threshold in (0.5, 0.8, 0.9, 0.95):
        predictions = client.classify(job["fine_tuned_model"], texts, min_score=threshold, top_k=1)["data"]
        label_pairs = [
            (prediction["label"], label) for prediction, (_, (label,)) in zip(predictions, test_cases, strict=True)
        ]
        seen_pairs = [(predicted, expected) for predicted, expected in label_pairs if expected not in unseen_labels]
        results[str(threshold)] = {
            "unseen_abstention_rate": mean(
                predicted is None for predicted, expected in label_pairs if expected in unseen_labels
            ),
            "seen_coverage": mean(predicted is not None for predicted, _ in seen_pairs),
            "selective_accuracy": mean(predicted == expected for predicted, expected in seen_pairs if predicted),
        }
    return results


def measure_long_text(client: Client, data_directory: Path, model: str) -> dict[str, Any]:
    """Classify texts of 3,000 neutral words from abstracts, followed by one sentence that carries the sentiment."""
    words = " ".join(text for text, _ in WORKLOADS["scitldr"].load_test_cases(data_directory)).split()
    test_cases = [
        (" ".join([*words[start : start + _FILLER_WORD_COUNT], sentence]), label)
        for start in range(0, 10 * _FILLER_WORD_COUNT, _FILLER_WORD_COUNT)
        for label, sentence in _SENTIMENT_SENTENCES.items()
    ]
    results = {}
    for long_text in ("window", "truncate"):
        predictions = client.classify(model, [text for text, _ in test_cases], long_text=long_text)["data"]
        scores = [prediction["scores"]["pos"] for prediction in predictions]
        results[long_text] = {
            "accuracy": mean(
                prediction["label"] == label for prediction, (_, label) in zip(predictions, test_cases, strict=True)
            ),
            "pairwise_accuracy": mean(
                positive > negative for positive, negative in zip(scores[::2], scores[1::2], strict=True)
            ),
        }
    return results


def measure_label_error_detection(client: Client, data_directory: Path) -> dict[str, Any]:
    """Flip 5% of Banking77's training labels at random, and score the top 300 label errors that the job reports."""
    workload = WORKLOADS["banking77"]
    generator = random.Random(0)
    pairs = workload.load_training_pairs(data_directory)
    labels = sorted({label for _, label in pairs})
    flipped_indices = set(generator.sample(range(len(pairs)), len(pairs) // 20))
    noisy_pairs = list(pairs)
    for index in sorted(flipped_indices):
        text, true_label = pairs[index]
        noisy_pairs[index] = (text, generator.choice([label for label in labels if label != true_label]))
    job = run_job(client, workload, upload_pairs(client, noisy_pairs), model=MINILM)
    label_errors = client.request("GET", f"/v1/models/{job['fine_tuned_model']}/wrong_labels")["data"]
    top_rows = label_errors[:_TOP_LABEL_ERROR_COUNT]
    return {
        "precision_at_300": sum(row["line"] - 1 in flipped_indices for row in top_rows) / _TOP_LABEL_ERROR_COUNT,
        "suggestion_accuracy": mean(row["suggested"] == pairs[row["line"] - 1][1] for row in top_rows),
    }


def measure_precision_loss(client: Client, data_directory: Path) -> dict[str, Any]:
    """Return the validation loss after one short epoch, for each model and each of _PRECISION_RUNS."""
    results = {}
    for name, model, row_count in (("banking77", MINILM, 4000), ("e2e", "distilgpt2", 400), ("e2e-t5", T5, 400)):
        workload = WORKLOADS[name]
        pairs = workload.load_training_pairs(data_directory)
        training_file_id = upload_pairs(client, pairs[:row_count])
        validation_file_id = upload_pairs(client, pairs[row_count : row_count + row_count // 4])
        fields = {"model": model, "validation_file": validation_file_id, "hyperparameters": {"n_epochs": 1}}
        for tuning, precision, seed in _PRECISION_RUNS:
            job = run_job(client, workload, training_file_id, tuning=tuning, precision=precision, seed=seed, **fields)
            events = client.request("GET", f"/v1/fine_tuning/jobs/{job['id']}/events")["data"]
            metrics = next(event["data"] for event in events if "valid_loss" in (event["data"] or {}))
            results[f"{model} {tuning} {job['precision']} seed {seed}"] = metrics["valid_loss"]
    return results


def measure_large_file(client: Client, data_directory: Path, home: Path) -> dict[str, Any]:
    """Train for one epoch on numbered copies of Banking77. The model is tiny, so data handling dominates the cost."""
    import transformers as hf

    workload = WORKLOADS["banking77"]
    pairs = workload.load_training_pairs(data_directory)[:10_000]
    config = hf.BertConfig(hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=128)
    model_directory = home / "sources/small"
    hf.BertModel(config).save_pretrained(model_directory)
    hf.AutoTokenizer.from_pretrained(MINILM).save_pretrained(model_directory)
    results = {}
    for copy_count in (1, 10):
        copied_pairs = [(f"{index} {text}", label) for index in range(copy_count) for text, label in pairs]
        file_id = upload_pairs(client, copied_pairs)
        job = run_job(client, workload, file_id, model="small", hyperparameters={"n_epochs": 1, "batch_size": 32})
        results[str(len(copied_pairs))] = {
            key: job[key] for key in ("peak_memory_bytes", "job_seconds", "train_seconds")
        }
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("home", type=Path)
    parser.add_argument(
        "checks", nargs="+", choices=["abstention", "last-sentence", "wrong-labels", "precision", "large-file"]
    )
    parser.add_argument("--reviews", default="movie-reviews", help="a sentiment model trained by benchmarks.quality")
    args = parser.parse_args()
    checks: dict[str, Callable[[Client, Path], dict[str, Any]]] = {
        "abstention": measure_abstention,
        "last-sentence": partial(measure_long_text, model=args.reviews),
        "wrong-labels": measure_label_error_detection,
        "precision": measure_precision_loss,
        "large-file": partial(measure_large_file, home=args.home),
    }
    with start_service(args.home) as client:
        for name in args.checks:
            print(json.dumps(checks[name](client, args.data)), flush=True)


if __name__ == "__main__":
    main()
