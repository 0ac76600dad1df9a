"""Randomly initialized models with real architectures, and synthetic examples with realistic lengths."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence

from finetune.engine.core import EngineCore, create_engine_core, create_sequence_group
from finetune.engine.request import EngineRequest
from finetune.models.base import AdaptedModel, Decoder
from finetune.models.loader import FAMILIES, load_hf_model
from finetune.models.tokenizer import TextTokenizer
from finetune.ops.compute import GPU_LIMITS, ComputeConfig
from finetune.ops.device import get_default_device, select_compute
from finetune.ops.step_runner import StepRunner
from finetune.schemas import Json, Precision, TaskName, Tuning
from finetune.schemas.inference import SamplingParams
from finetune.schemas.jobs import Hyperparameters, RowCounts
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks import TASKS
from finetune.tasks.encoder import EncoderTask
from finetune.tasks.generative import GenerativeTask
from finetune.tasks.windowing import EncodedExample
from finetune.training.dataset import EncodedDataset, write_dataset
from finetune.training.hyperparameters import resolve_training_config
from finetune.training.objective import Objective
from finetune.training.progress import Progress
from finetune.training.trainable_model import TrainableModel
from finetune.training.trainer import Trainer

LORA_RANK = 16
_LABEL_COUNT = 77
_EOS_TOKEN_ID = 1
_IGNORE_INDEX = -100
_LORA_B_STD = 0.01
_CPU_CACHED_CONTEXTS = 4  # a CPU capture copies the whole KV cache


class _DataShape(NamedTuple):
    median_input_length: int
    median_target_length: int
    batch_size: int


# These match Banking77, E2E and SciTLDR. Lengths are in tokens.
_DATA_SHAPES: dict[TaskName, _DataShape] = {
    "classification": _DataShape(14, 0, 32),
    "generation": _DataShape(42, 28, 8),
    "summarization": _DataShape(220, 32, 8),
}
_AUTO_CLASSES = {
    "classification": hf.AutoModelForSequenceClassification,
    "generation": hf.AutoModelForCausalLM,
    "summarization": hf.AutoModelForSeq2SeqLM,
}
_SPECIAL_TOKEN_IDS: dict[str, Any] = {"pad_token_id": 0, "bos_token_id": _EOS_TOKEN_ID, "eos_token_id": _EOS_TOKEN_ID}


class ModelDefinition(NamedTuple):
    task_name: TaskName
    config: Any
    is_benchmarked: bool = True
    is_large: bool = False  # a larger model of a family that is already checked, so only its throughput is measured


def _build_t5_config(**overrides: int) -> Any:
    return hf.T5Config(decoder_start_token_id=0, dropout_rate=0, **overrides)


def _build_gpt2_config(**overrides: float) -> Any:
    return hf.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **_SPECIAL_TOKEN_IDS, **overrides)


def _build_bert_config(**overrides: int) -> Any:
    return hf.BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0, **overrides)


def _build_shallow_models(vocabulary_size: int, width: int, head_size: int) -> dict[str, ModelDefinition]:
    """Return two-layer models of the families whose throughput is not measured."""
    head_count = width // head_size
    common: dict[str, Any] = _SPECIAL_TOKEN_IDS | {"vocab_size": vocabulary_size}
    sizes = common | {"hidden_size": width, "intermediate_size": 2 * width}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": head_count}
    bart_sizes = common | {"d_model": width}
    for stack in ("encoder", "decoder"):
        bart_sizes |= {f"{stack}_layers": 2, f"{stack}_attention_heads": head_count, f"{stack}_ffn_dim": 2 * width}
    llama = hf.LlamaConfig(num_key_value_heads=head_count // 2, **sizes)
    bart = hf.BartConfig(dropout=0.0, forced_eos_token_id=None, decoder_start_token_id=0, **bart_sizes)
    modernbert = hf.ModernBertConfig(local_attention=16, cls_token_id=2, sep_token_id=3, **sizes)
    return {
        "llama": ModelDefinition("generation", llama, is_benchmarked=False),
        "bart": ModelDefinition("summarization", bart, is_benchmarked=False),
        "modernbert": ModelDefinition("classification", modernbert, is_benchmarked=False),
    }


FULL_SIZE_MODELS = {
    "bert-base": ModelDefinition("classification", _build_bert_config()),
    "gpt2": ModelDefinition("generation", _build_gpt2_config()),
    "t5-small": ModelDefinition("summarization", _build_t5_config()),
    **_build_shallow_models(vocabulary_size=32000, width=768, head_size=64),
    "gpt2-medium": ModelDefinition("generation", _build_gpt2_config(n_embd=1024, n_layer=24, n_head=16), is_large=True),
    "t5-base": ModelDefinition(
        "summarization", _build_t5_config(d_model=768, d_ff=3072, num_layers=12, num_heads=12), is_large=True
    ),
}
TINY_MODELS = {
    "bert": ModelDefinition(
        "classification",
        _build_bert_config(
            vocab_size=300, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64
        ),
    ),
    "gpt2": ModelDefinition(
        "generation", _build_gpt2_config(vocab_size=300, n_embd=32, n_layer=1, n_head=2, initializer_range=0.2)
    ),
    "t5": ModelDefinition(
        "summarization", _build_t5_config(vocab_size=300, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
    ),
    **_build_shallow_models(vocabulary_size=300, width=32, head_size=8),
}


def build_compute(precision: Precision, use_graphs: bool, is_frozen: bool = True) -> ComputeConfig:
    """Return what the service selects on a GPU. On a CPU, return the same backend with emulated graphs."""
    device = get_default_device()
    if device.type == "cuda":
        compute = select_compute(precision, is_frozen=is_frozen, supports_fp16=True)
    else:
        from tests.support.replay import ReplayGraph

        limits = replace(GPU_LIMITS, max_cached_contexts=_CPU_CACHED_CONTEXTS)
        compute = ComputeConfig(device, precision, graph_type=ReplayGraph, limits=limits)
    return compute if use_graphs else replace(compute, graph_type=None)


def describe_graphs(step_runner: StepRunner) -> Json:
    """Return the runner's graph statistics. They pass if it has replayed a graph and has not fallen back."""
    return {
        "graph_count": step_runner.graph_count,
        "replay_count": step_runner.replay_count,
        "fallback_reason": step_runner.fallback_reason,
        "passed": step_runner.replay_count > 0 and step_runner.fallback_reason is None,
    }


@torch.no_grad()
def randomize_adapter(model: TrainableModel) -> None:
    """Initialize the B matrices randomly. At their initial value of zero, the adapter has no effect."""
    for name, weight in model.weights.items():
        if ".lora_B." in name:
            weight.normal_(std=_LORA_B_STD)


@dataclass
class ModelFixture:
    """A random checkpoint, written to `directory` on construction, with factories for its data, trainer and runner."""

    name: str
    task_name: TaskName
    config: Any
    directory: Path
    is_small: bool = False  # whether inputs are shortened for a CPU

    def __post_init__(self) -> None:
        torch.manual_seed(0)
        with get_default_device():
            _AUTO_CLASSES[self.task_name].from_config(self.config).save_pretrained(self.directory)
        tokenizer = Tokenizer(models.WordLevel({str(index): index for index in range(self.config.vocab_size)}, "0"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.save(str(self.directory / "tokenizer.json"))
        labels = [str(label) for label in range(_LABEL_COUNT)] if self.task_name == "classification" else None
        spec = TaskSpec(task=self.task_name, max_length=512, labels=labels, end_token=_EOS_TOKEN_ID)
        self.task = TASKS[self.task_name].task_class(spec, TextTokenizer.from_directory(self.directory))
        self.batch_size = _DATA_SHAPES[self.task_name].batch_size
        self.supports_fp16 = FAMILIES[self.config.model_type].supports_fp16
        self.greedy_params = SamplingParams(max_tokens=self.new_token_count, min_tokens=self.new_token_count)

    @property
    def new_token_count(self) -> int:
        return 6 if self.is_small else 32

    def generate_examples(self, count: int, seed: int = 0) -> list[EncodedExample]:
        """Generate examples with log-normal lengths. Targets use only three token ids, so the loss can decrease."""
        generator = np.random.default_rng(seed)
        shape = _DATA_SHAPES[self.task_name]
        length_scale = 0.125 if self.is_small else 1

        def sample_length(median: int) -> int:
            return min(math.ceil(median * length_scale * generator.lognormal(0, 0.45)), 480)

        examples = []
        for _ in range(count):
            input_length = sample_length(shape.median_input_length)
            target_length = max(sample_length(shape.median_target_length), 1)
            source = generator.integers(5, self.config.vocab_size, input_length).tolist()
            target = generator.integers(2, 5, target_length).tolist()
            examples.append(EncodedExample(source, target, window_layouts=[(input_length, 0)]))
        return examples

    def generate_dataset(self, count: int) -> EncodedDataset:
        """Write `count` generated examples to disk as a training set."""
        rows = ((example, False) for example in self.generate_examples(count))
        return write_dataset(rows, self.directory / f"{count}.arrow", "int32")[0]

    def build_trainable_model(self, compute: ComputeConfig, tuning: Tuning = "lora") -> TrainableModel:
        torch.manual_seed(0)
        return TrainableModel(self.directory, compute, self.task, LORA_RANK if tuning == "lora" else None)

    def build_trainer(
        self, precision: Precision, use_graphs: bool = True, tuning: Tuning = "lora", **overrides: Any
    ) -> Trainer:
        """`overrides` are fields of Hyperparameters."""
        model = self.build_trainable_model(build_compute(precision, use_graphs, tuning == "lora"), tuning)
        hyperparameters = Hyperparameters(batch_size=self.batch_size, **overrides)
        config = resolve_training_config(
            hyperparameters, self.task_name, tuning, RowCounts(training=1000), 10**5, 512, False
        )
        return Trainer(model, Objective(self.task), config, Progress(None))

    @torch.no_grad()
    def build_engine(
        self, precision: Precision, use_graphs: bool, adapter_count: int
    ) -> tuple[EngineCore, list[AdaptedModel]]:
        """Return an engine and `adapter_count` models that share its backbone, each with a random adapter."""
        trainable_model = self.build_trainable_model(build_compute(precision, use_graphs))
        adapted_models = []
        for _ in range(adapter_count):
            randomize_adapter(trainable_model)
            adapted_models.append(trainable_model.build_model())
        return create_engine_core(trainable_model.backbone), adapted_models

    def run_requests(
        self,
        engine: EngineCore,
        requests: Sequence[tuple[AdaptedModel, EncodedExample]],
        params: SamplingParams | None = None,
    ) -> list:
        """Enqueue all `requests` at once, step `engine` until it is idle, and return one output per request."""
        params = params or self.greedy_params
        engine_requests = [self._build_request(model, example, params) for model, example in requests]
        for request in engine_requests:
            engine.add_request(request)
        while engine.has_work:
            engine.step()
        return [request.future.result()[0] for request in engine_requests]

    def _build_request(self, model: AdaptedModel, example: EncodedExample, params: SamplingParams) -> EngineRequest:
        if isinstance(self.task, EncoderTask):
            return EngineRequest(model, self.task.get_windows(example))
        assert isinstance(self.task, GenerativeTask) and isinstance(model.backbone, Decoder)
        return EngineRequest(model, [create_sequence_group(self.task, model.backbone, example.source, params)])

    def load_hf_model(self, dtype: torch.dtype = torch.float32) -> Any:
        """Load the checkpoint as a transformers model with SDPA attention, on the default device."""
        _, model = load_hf_model(self.directory, self.task.head_spec)
        model.set_attn_implementation("sdpa")
        return model.to(get_default_device(), dtype)

    def get_training_input_ids(self, example: EncodedExample) -> list[int]:
        """Return the input_ids that transformers trains on. For a causal model they include the target."""
        return example.source + example.target if self.task_name == "generation" else example.source

    def collate_examples(self, examples: list[EncodedExample], is_training: bool = True) -> dict[str, torch.Tensor]:
        """Pad `examples` into the keyword arguments of a transformers model, with `labels` if `is_training`."""
        is_causal = self.task_name == "generation"
        padding_side = "left" if is_causal and not is_training else "right"

        def pad_sequences(sequences: list[list[int]], padding_value: int) -> torch.Tensor:
            tensors = [torch.tensor(sequence) for sequence in sequences]
            return pad_sequence(tensors, batch_first=True, padding_value=padding_value, padding_side=padding_side)

        input_ids = [self.get_training_input_ids(example) if is_training else example.source for example in examples]
        batch = {
            "input_ids": pad_sequences(input_ids, 0),
            "attention_mask": pad_sequences([[1] * len(ids) for ids in input_ids], 0),
        }
        if not is_training:
            return batch
        if is_causal:
            targets = [[_IGNORE_INDEX] * len(example.source) + example.target for example in examples]
        elif self.config.model_type == "bart":  # its decoder's second start token is an input, and is not predicted
            start_tokens = [self.config.decoder_start_token_id, self.config.bos_token_id]
            batch["decoder_input_ids"] = pad_sequences([start_tokens + example.target[:-1] for example in examples], 0)
            targets = [[_IGNORE_INDEX, *example.target] for example in examples]
        else:
            targets = [example.target for example in examples]
        labels = pad_sequences(targets, _IGNORE_INDEX)
        batch["labels"] = labels[:, 0] if self.task_name == "classification" else labels
        return batch
