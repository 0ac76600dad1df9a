"""Throughput compared with transformers and peft at their fastest settings, on the same device and examples."""

import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import peft
import torch
import transformers as hf

from benchmarks.gpu.fixtures import LORA_RANK, ModelFixture, describe_graphs
from benchmarks.timing import time_call
from finetune.ops.device import get_default_device
from finetune.schemas import Json
from finetune.tasks.windowing import EncodedExample

# The first half of the steps or rounds is the warm-up. Half of _STEP_COUNT is a multiple of the interval at which
# losses are read, and of the length-grouped sampler's period, so both halves have the same distribution of lengths.
_STEP_COUNT = 160
_SMALL_STEP_COUNT = 16
_ROUND_COUNTS = {"classification": 64, "generation": 16, "summarization": 16}
_SMALL_ROUND_COUNT = 6
_MIN_PEER_SECONDS = 1
_ADAPTER_COUNT = 8
_REQUEST_COUNT = 64
_PEFT_TASK_TYPES = {"classification": "SEQ_CLS", "generation": "CAUSAL_LM", "summarization": "SEQ_2_SEQ_LM"}


def _get_synchronized_time() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _measure_min_seconds(function: Callable[[], object], min_total_seconds: float) -> float:
    """Call `function` at least once and until `min_total_seconds` have passed, and return the shortest duration."""
    durations: list[float] = []
    while not durations or sum(durations) < min_total_seconds:
        durations.append(time_call(function, _get_synchronized_time))
    return min(durations)


class _StepTimer(hf.TrainerCallback):
    """Times a training run. It synchronizes the device only at the end of the warm-up and at the last step."""

    def __init__(self, fixture: ModelFixture) -> None:
        self.step_count = _SMALL_STEP_COUNT if fixture.is_small else _STEP_COUNT
        self.example_count = self.step_count * fixture.batch_size
        self._timestamps: list[float] = []

    def record_step(self, step: int) -> None:
        if step in (0, self.step_count // 2, self.step_count):
            self._timestamps.append(_get_synchronized_time())

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.record_step(0)

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self.record_step(state.global_step)

    def compute_metrics(self) -> Json:
        start_time, warmup_end_time, end_time = self._timestamps
        return _compute_rates(self.example_count, warmup_end_time - start_time, end_time - warmup_end_time)


def _compute_rates(example_count: int, warmup_seconds: float, steady_seconds: float) -> Json:
    """Return examples per second. The warm-up and the steady state each process half of `example_count`."""
    return {
        "per_second": example_count / 2 / steady_seconds,
        "per_second_with_warmup": example_count / (warmup_seconds + steady_seconds),
    }


def _build_comparison(eager: Json, graphs: Json, peer: Json) -> Json:
    """A peer without `per_second_with_warmup` is credited with its steady rate."""
    peer_rate_with_warmup = peer.get("per_second_with_warmup", peer["per_second"])
    return {
        "eager": eager,
        "graphs": graphs,
        "peer": peer,
        "eager_ratio": eager["per_second"] / peer["per_second"],
        "ratio": graphs["per_second"] / peer["per_second"],
        "ratio_with_warmup": graphs["per_second_with_warmup"] / peer_rate_with_warmup,
        "passed": graphs["passed"],
    }


def _build_lora_config(fixture: ModelFixture) -> Any:
    return peft.LoraConfig(
        task_type=_PEFT_TASK_TYPES[fixture.task_name],
        r=LORA_RANK,
        lora_alpha=2 * LORA_RANK,
        target_modules="all-linear",
        fan_in_fan_out=fixture.config.model_type == "gpt2",
        exclude_modules=["pooler.dense"] if fixture.task_name == "classification" else None,
    )


def _measure_hf_trainer(fixture: ModelFixture, torch_compile: bool = False) -> Json:
    """Measure the training throughput of transformers' Trainer with peft."""
    timer = _StepTimer(fixture)
    examples = fixture.generate_examples(timer.example_count)
    has_gpu = torch.cuda.is_available()
    training_arguments = hf.TrainingArguments(
        fixture.directory / "trainer",
        per_device_train_batch_size=fixture.batch_size,
        max_steps=timer.step_count,
        bf16=has_gpu,
        use_cpu=not has_gpu,
        optim="adamw_torch_fused",
        train_sampling_strategy="group_by_length",
        torch_compile=torch_compile,
        remove_unused_columns=False,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    # The length-grouped sampler reads input_ids, and the collator reads example.
    dataset = [{"input_ids": fixture.get_training_input_ids(example), "example": example} for example in examples]

    def collate_rows(rows: list[dict]) -> dict[str, torch.Tensor]:
        return fixture.collate_examples([row["example"] for row in rows])

    model = peft.get_peft_model(fixture.load_hf_model(), _build_lora_config(fixture))
    trainer = hf.Trainer(model, training_arguments, collate_rows, dataset, callbacks=[timer])
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
    return timer.compute_metrics()


def _measure_training(fixture: ModelFixture, use_graphs: bool) -> Json:
    timer = _StepTimer(fixture)
    dataset = fixture.generate_dataset(timer.example_count)
    trainer = fixture.build_trainer("bf16", use_graphs)
    timer.record_step(0)
    trainer.fit(dataset, None, timer.step_count, 0, lambda: timer.record_step(len(trainer.history.losses)))
    return timer.compute_metrics() | (describe_graphs(trainer.step_runner) if use_graphs else {})


def compare_training(fixture: ModelFixture) -> Json:
    """Compare LoRA training, eagerly and under graphs, with transformers' Trainer."""
    eager = _measure_training(fixture, use_graphs=False)
    graphs = _measure_training(fixture, use_graphs=True)
    return _build_comparison(eager, graphs, _measure_hf_trainer(fixture))


def compare_compiled_training(fixture: ModelFixture) -> Json:
    """Compare LoRA training under graphs with transformers' Trainer under torch.compile."""
    graphs = _measure_training(fixture, use_graphs=True)
    torch.compiler.reset()  # earlier models count towards the limit on recompilations
    peer = _measure_hf_trainer(fixture, torch_compile=True)
    return {"graphs": graphs, "peer": peer, "ratio": graphs["per_second"] / peer["per_second"]}


@torch.no_grad()
def _time_peft_serving(fixture: ModelFixture, examples: list[EncodedExample]) -> float:
    """Return peft's seconds for `examples`: the faster of one mixed-adapter batch and two batches split by length."""
    device = get_default_device()
    adapter_names = [str(index) for index in range(_ADAPTER_COUNT)]
    model = peft.get_peft_model(fixture.load_hf_model(), _build_lora_config(fixture), adapter_names[0])
    for name in adapter_names[1:]:
        model.add_adapter(name, _build_lora_config(fixture))
    model = model.to(device, torch.bfloat16).eval()

    def run_batches(*batches: list[EncodedExample]) -> None:
        for batch in batches:
            tensors = fixture.collate_examples(batch, is_training=False)
            inputs: dict[str, Any] = {name: tensor.to(device) for name, tensor in tensors.items()}
            inputs["adapter_names"] = [adapter_names[index % _ADAPTER_COUNT] for index in range(len(batch))]
            if fixture.task_name == "classification":
                model(**inputs).logits.cpu()
            else:
                token_count = fixture.new_token_count
                model.generate(**inputs, max_new_tokens=token_count, min_new_tokens=token_count, do_sample=False).cpu()

    sorted_examples = sorted(examples, key=lambda example: len(example.source))
    midpoint = len(examples) // 2
    min_total_seconds = 0 if fixture.is_small else _MIN_PEER_SECONDS
    run_batches(examples)  # the warm-up
    batchings = [[examples], [sorted_examples[:midpoint], sorted_examples[midpoint:]]]
    return min(_measure_min_seconds(partial(run_batches, *batches), min_total_seconds) for batches in batchings)


def _measure_serving(fixture: ModelFixture, use_graphs: bool) -> Json:
    """Each round has new requests, so the steady state includes any shape that is still to be captured."""
    engine, models = fixture.build_engine("bf16", use_graphs, _ADAPTER_COUNT)
    round_count = _SMALL_ROUND_COUNT if fixture.is_small else _ROUND_COUNTS[fixture.task_name]
    if not use_graphs:
        round_count = round_count // 4 * 2  # it has little to warm up
    durations = []
    for seed in range(round_count):
        requests = list(zip(cycle(models), fixture.generate_examples(_REQUEST_COUNT, seed)))
        durations.append(time_call(partial(fixture.run_requests, engine, requests), _get_synchronized_time))
    midpoint = round_count // 2
    rates = _compute_rates(round_count * _REQUEST_COUNT, sum(durations[:midpoint]), sum(durations[midpoint:]))
    rates["best_round_per_second"] = _REQUEST_COUNT / min(durations)
    return rates | (describe_graphs(engine.runner.step_runner) if use_graphs else {})


def compare_serving(fixture: ModelFixture) -> Json:
    """Compare serving, eagerly and under graphs, with peft's best round, on 64 concurrent requests over 8 adapters."""
    eager = _measure_serving(fixture, use_graphs=False)
    graphs = _measure_serving(fixture, use_graphs=True)
    peer_seconds = _time_peft_serving(fixture, fixture.generate_examples(_REQUEST_COUNT))
    return _build_comparison(eager, graphs, {"per_second": _REQUEST_COUNT / peer_seconds})
