"""Train with transformers' Trainer and peft. Each run needs its own process, so that peak memory covers only it."""

import argparse
import json
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf

from benchmarks.peer_tasks import TASK_COMPONENTS, PeerTask
from benchmarks.public_datasets import Pair
from benchmarks.workloads import WORKLOADS, Workload
from finetune.schemas import TaskName
from finetune.system_resources import get_peak_memory
from finetune.tasks import TASKS

_MEGABATCH_SIZE = 50  # The number of batches that Trainer sorts by length at a time.


class _StepTimer(hf.TrainerCallback):
    def __init__(self) -> None:
        self.timestamps: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.timestamps.append(time.perf_counter())


def select_benchmark_pairs(workload: Workload, data_directory: Path, batch_count: int) -> list[Pair]:
    """Return `batch_count` evenly spaced batches of a length-sorted megabatch.

    A short run on these has the same amount of padding per batch as a full run grouped by length.
    """
    batch_size = workload.batch_size
    pairs = workload.load_training_pairs(data_directory)[: _MEGABATCH_SIZE * batch_size]
    task = PeerTask(workload.task, workload.model, pairs)
    pairs.sort(key=lambda pair: len(task.encode_example(*pair)["input_ids"]))
    available_batch_count = len(pairs) // batch_size
    offsets = [batch_size * int(available_batch_count * (index + 0.5) / batch_count) for index in range(batch_count)]
    return [pair for offset in offsets for pair in pairs[offset : offset + batch_size]]


def _disable_dropout(config: Any) -> None:
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)


def _build_lora_config(task: TaskName, peft_task_type: str | None) -> Any:
    config = peft.LoraConfig(task_type=peft_task_type, r=16, lora_alpha=32, target_modules="all-linear")
    config.exclude_modules = ["pooler.dense", "classifier", "qa_outputs"] if not TASKS[task].is_generative else None
    config.modules_to_save = ["qa_outputs"] if task == "question_answering" else None
    return config


def _get_default_learning_rate(tuning: str, is_encoder_decoder: bool) -> float:
    if tuning == "full":
        return 3e-5
    return 1e-3 if is_encoder_decoder else 5e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("setup", choices=["stock", "tuned", "tuned-bf16"])
    parser.add_argument("--tuning", choices=["lora", "full"], default="lora")
    parser.add_argument("--batches", type=int, help="time this many batches instead of the whole file")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument("--score", action="store_true", help="score the model on the test file")
    args = parser.parse_args()
    workload = WORKLOADS[args.workload]
    workload = replace(workload, batch_size=args.batch_size or workload.batch_size)
    is_tuned = args.setup != "stock"
    if args.batches:
        sampling_strategy = "sequential"
        pairs = select_benchmark_pairs(workload, args.data, args.batches)
        if not is_tuned:
            random.Random(0).shuffle(pairs)
        pairs = pairs[: workload.batch_size] + pairs  # Prepend a warmup batch, since the first step is not timed.
    else:
        sampling_strategy = "group_by_length" if is_tuned else "random"
        pairs = workload.load_training_pairs(args.data)

    hf.set_seed(0)
    task = PeerTask(workload.task, workload.model, pairs)
    config = hf.AutoConfig.from_pretrained(workload.model)
    if task.labels:
        config.num_labels = len(task.labels)
    if is_tuned:
        _disable_dropout(config)
    model_class, peft_task_type, collator_class = TASK_COMPONENTS[workload.task]
    model = model_class.from_pretrained(workload.model, config=config, dtype=torch.float32)
    examples = [task.encode_example(*pair) for pair in pairs]
    initial_bias = task.compute_initial_bias(examples)
    if initial_bias is not None:
        model.classifier.bias.data = initial_bias
    if args.tuning == "lora":
        model = peft.get_peft_model(model, _build_lora_config(workload.task, peft_task_type))

    timer = _StepTimer()
    with tempfile.TemporaryDirectory() as output_directory:
        training_arguments = hf.TrainingArguments(
            output_directory,
            per_device_train_batch_size=workload.batch_size,
            num_train_epochs=args.epochs,
            learning_rate=args.learning_rate or _get_default_learning_rate(args.tuning, config.is_encoder_decoder),
            warmup_steps=0.06,
            weight_decay=0.01,
            train_sampling_strategy=sampling_strategy,
            bf16=args.setup == "tuned-bf16",
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            logging_steps=100,
            disable_tqdm=True,
        )
        hf.Trainer(model, training_arguments, collator_class(task.tokenizer), examples, callbacks=[timer]).train()

    timed_example_count = (len(timer.timestamps) - 1) * workload.batch_size
    result = {
        "examples_per_second": timed_example_count / (timer.timestamps[-1] - timer.timestamps[0]),
        "peak_memory_bytes": get_peak_memory(),
    }
    if args.score:
        sources, references = zip(*workload.load_test_cases(args.data), strict=True)
        if args.tuning == "lora":
            model = model.merge_and_unload()
        result |= workload.compute_metrics(task.predict_all(model.eval(), list(sources)), list(references))
    print(json.dumps(result))


if __name__ == "__main__":
    main()
