"""Counts the operators and host synchronizations of the static backend's steps: python -m benchmarks.operator_count.

It runs on a CPU, with a GPU's precision, buckets and batch limits. The models have their real depth and a small width,
which does not change the counts. Views are not counted, because they launch no kernel.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu.fixtures import LORA_RANK, ModelFixture, randomize_adapter
from finetune.engine.core import create_engine_core, create_sequence_group
from finetune.engine.request import EngineRequest
from finetune.models.base import Decoder
from finetune.ops.compute import GPU_LIMITS, ComputeConfig
from finetune.ops.step_runner import StepOutputs
from finetune.schemas import TaskName
from finetune.schemas.inference import SamplingParams
from finetune.schemas.jobs import Hyperparameters, RowCounts
from finetune.tasks.encoder import EncoderTask
from finetune.tasks.generative import GenerativeTask
from finetune.training.hyperparameters import resolve_training_config
from finetune.training.objective import Objective
from finetune.training.progress import Progress
from finetune.training.trainer import Trainer

aten = torch.ops.aten
MODELS: dict[str, tuple[TaskName, Any]] = {
    "bert-base": (
        "classification",
        hf.BertConfig(vocab_size=300, hidden_size=32, num_attention_heads=2, intermediate_size=128),
    ),
    "gpt2": ("generation", hf.GPT2Config(vocab_size=300, n_embd=32, n_head=2, bos_token_id=1, eos_token_id=1)),
    "t5-small": (
        "summarization",
        hf.T5Config(vocab_size=300, d_model=32, d_kv=16, num_heads=2, d_ff=128, decoder_start_token_id=0),
    ),
}
_CALLER_COUNT = 32
_MAX_PROMPT_TOKENS = 60
_SAMPLING_PARAMS = SamplingParams(
    max_tokens=8, min_tokens=8, temperature=0.8, top_k=50, top_p=0.9, repetition_penalty=1.2, no_repeat_ngram_size=3
)
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view}
_SYNCHRONIZATIONS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal}
_HOST_READS = {Tensor.numpy, Tensor.tolist}


@dataclass
class StepCounts:
    operators: int = 0
    uploads: int = 0  # asynchronous copies to the device
    synchronizations: int = 0  # reads of device values on the host


class _OperatorCounter(TorchDispatchMode):
    def __init__(self, counts: StepCounts, results: list[Tensor]) -> None:
        super().__init__()
        self._counts = counts
        self._results = results

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # inference mode passes composite operators whole, which would hide their kernels
            result = operator.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        result = operator(*args, **kwargs)
        packet = operator.overloadpacket
        if packet in _SYNCHRONIZATIONS:
            self._counts.synchronizations += 1
        elif packet is aten.copy_ and args[0].dtype == torch.uint8:
            self._counts.uploads += 1
        elif operator.namespace == "aten" and not operator.is_view and packet not in _ALLOCATIONS:
            self._counts.operators += 1
            self._results += [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        return result


class _HostReadCounter(TorchFunctionMode):
    """On a CPU, reading an operator's result dispatches nothing, so it is counted here."""

    def __init__(self, counts: StepCounts, results: list[Tensor]) -> None:
        super().__init__()
        self._counts = counts
        self._results = results

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _HOST_READS:
            address = args[0].untyped_storage().data_ptr()
            self._counts.synchronizations += any(
                result.untyped_storage().data_ptr() == address for result in self._results
            )
        return function(*args, **kwargs or {})


@contextmanager
def count_operators() -> Iterator[StepCounts]:
    counts = StepCounts()
    results: list[Tensor] = []
    with _HostReadCounter(counts, results), _OperatorCounter(counts, results):
        yield counts


class _UnusedGraph:
    """Selects the padding of graphs. Each counted step is the first of its shape, so it runs eagerly."""

    def __init__(self, device: torch.device, sibling: Any) -> None:
        raise AssertionError("A counted step must not be captured.")

    def warm_up(self, function: Callable[[], StepOutputs]) -> StepOutputs:
        return function()

    capture = warm_up

    def replay(self) -> None: ...


_COMPUTE = ComputeConfig(torch.device("cpu"), "bf16", graph_type=_UnusedGraph, limits=GPU_LIMITS)


def count_training_step(fixture: ModelFixture) -> StepCounts:
    """Count the forward pass, the backward pass, clipping and AdamW, once their buffers exist."""
    hyperparameters = Hyperparameters(batch_size=fixture.batch_size)
    config = resolve_training_config(
        hyperparameters, fixture.task_name, "lora", RowCounts(training=1000), 10**5, 512, False
    )
    trainer = Trainer(fixture.build_trainable_model(_COMPUTE), Objective(fixture.task), config, Progress(None))
    batch = fixture.generate_examples(fixture.batch_size)
    for _ in range(2):
        trainer.step_runner.clear_graphs()
        with count_operators() as counts:
            trainer.accumulate_gradients(batch)
            trainer.optimizer.step(1)
    return counts


def count_peft_training_step(fixture: ModelFixture) -> StepCounts:
    """Count the forward and backward passes of transformers and peft, under bf16 autocast and without dropout."""
    lora_config = peft.LoraConfig(
        r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear", fan_in_fan_out=fixture.name == "gpt2"
    )
    model = peft.get_peft_model(fixture.load_hf_model().cpu(), lora_config).eval()
    batch = fixture.collate_examples(fixture.generate_examples(fixture.batch_size))
    with count_operators() as counts:
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
    return counts


@torch.no_grad()
def count_serving_steps(fixture: ModelFixture, adapter_count: int) -> dict[str, StepCounts]:
    """Count each type of step for `_CALLER_COUNT` requests, with sampling and penalties."""
    trainable_model = fixture.build_trainable_model(_COMPUTE)
    models = []
    for _ in range(adapter_count):
        randomize_adapter(trainable_model)
        models.append(trainable_model.build_model())
    backbone = trainable_model.backbone
    core = create_engine_core(backbone)
    backbone.backend.build_lora_mapping([model.adapter for model in models], [1] * adapter_count)  # loads them
    for model, example in zip(cycle(models), fixture.generate_examples(_CALLER_COUNT)):
        if isinstance(fixture.task, EncoderTask):
            core.add_request(EngineRequest(model, fixture.task.get_windows(example)))
        else:
            assert isinstance(fixture.task, GenerativeTask) and isinstance(backbone, Decoder)
            group = create_sequence_group(fixture.task, backbone, example.source[:_MAX_PROMPT_TOKENS], _SAMPLING_PARAMS)
            core.add_request(EngineRequest(model, [group]))
    with count_operators() as first_counts:
        core.step()
    core.runner.step_runner.clear_graphs()
    with count_operators() as second_counts:
        core.step()
    if not isinstance(backbone, Decoder):
        return {"encode": first_counts}
    if not backbone.has_encoder:
        return {"prefill": first_counts, "decode": second_counts}
    # The first step of an encoder-decoder is two graphs: the encoder, and an ordinary decode step.
    differences = (first - second for first, second in zip(astuple(first_counts), astuple(second_counts), strict=True))
    return {"encode": StepCounts(*differences), "decode": second_counts}


def main() -> None:
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    print("| Model | Step | Operators | Uploads | Synchronizations |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as root:
        for name, (task_name, config) in MODELS.items():
            fixture = ModelFixture(name, task_name, config, Path(root, name))
            rows = {"training": count_training_step(fixture), "training in peft": count_peft_training_step(fixture)}
            for adapter_count in (1, 32):
                for step, counts in count_serving_steps(fixture, adapter_count).items():
                    rows[f"{step}, adapters: {adapter_count}"] = counts
            for step, counts in rows.items():
                print(f"| {name} | {step} | {counts.operators} | {counts.uploads} | {counts.synchronizations} |")


if __name__ == "__main__":
    main()
