"""Run jobs with default settings and score them on test files. Each model stays in HOME, named after its workload."""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.service import build_input_item, run_job, start_service, upload_pairs
from benchmarks.workloads import WORKLOADS, Workload
from finetune import Client
from finetune.tasks import TASKS
from finetune.tasks.classification import compute_calibration_error

_REPORTED_JOB_FIELDS = """fine_tuned_model precision served_precision metrics baseline hyperparameters progress
first_step_seconds train_seconds job_seconds examples_per_second peak_memory_bytes""".split()


def _extract_output(task: str, prediction: dict[str, Any]) -> Any:
    """Return the part of `prediction` that is compared with the references."""
    if task == "token_classification":
        return [[entity["start"], entity["end"], entity["label"]] for entity in prediction["entities"]]
    return next(prediction[key] for key in ("label", "labels", "value", "answer", "text") if key in prediction)


def evaluate_model(
    client: Client, workload: Workload, data_directory: Path, model: str, **options: Any
) -> dict[str, Any]:
    """Score `model` on the test file of `workload`. `options` are extra fields of the inference request."""
    test_cases = workload.load_test_cases(data_directory)
    inputs = [build_input_item(source) for source, _ in test_cases]
    references = [targets for _, targets in test_cases]
    predictions = getattr(client, TASKS[workload.task].route)(model, inputs, **options)["data"]
    outputs = [_extract_output(workload.task, prediction) for prediction in predictions]
    result = workload.compute_metrics(outputs, references) | {"first_output": outputs[0]}
    if workload.task == "classification":
        is_correct = np.array([output == targets[0] for output, targets in zip(outputs, references, strict=True)])
        confidences = np.array([prediction["score"] for prediction in predictions])
        result["calibration_error"] = compute_calibration_error(confidences, is_correct)
    if TASKS[workload.task].is_generative:
        stop_count = sum(prediction["finish_reason"] == "stop" for prediction in predictions)
        result["stop_rate"] = stop_count / len(predictions)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("home", type=Path)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--fields", type=json.loads, default={}, help="extra fields for each job request, as JSON")
    parser.add_argument("--base", action="store_true", help="also score the base model without fine-tuning")
    parser.add_argument(
        "--all-rows", action="store_true", help="train on all rows, with no validation split, like Trainer"
    )
    args = parser.parse_args()
    with start_service(args.home) as client:
        for name in args.workloads:
            workload = WORKLOADS[name]
            pairs = workload.load_training_pairs(args.data)
            file_id = upload_pairs(client, pairs)
            fields = {"suffix": name, "validation_file": upload_pairs(client, pairs[:2]) if args.all_rows else None}
            job = run_job(client, workload, file_id, **fields | args.fields)
            evaluate_on_test = partial(evaluate_model, client, workload, args.data)
            result = {field: job[field] for field in _REPORTED_JOB_FIELDS}
            result["test"] = evaluate_on_test(job["fine_tuned_model"])
            for trial in job["trials"] or ():
                metrics = evaluate_on_test(trial["fine_tuned_model"]) if trial["fine_tuned_model"] else None
                result.setdefault("trials", []).append(trial | {"test": metrics})
            if job["report"]["rows"]["windowed"]:
                result["truncated_on_test"] = evaluate_on_test(job["fine_tuned_model"], long_text="truncate")
            if args.base and TASKS[workload.task].is_generative:
                result["base_on_test"] = evaluate_on_test(job["model"])
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
