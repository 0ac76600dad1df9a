"""Loading of a model's config, tokenizer, weights and adapter from disk."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load

from finetune.errors import DamagedModel, InvalidInput, is_out_of_memory
from finetune.models.base import AdaptedModel, Backbone, Encoder
from finetune.models.heads import import_head, read_hf_head
from finetune.models.loader import freeze_backbone, load_hf_model, read_config, read_tokenizer
from finetune.models.lora import build_adapter, strip_peft_name, validate_adapter_tensors
from finetune.models.tokenizer import TextTokenizer
from finetune.ops.compute import ComputeConfig
from finetune.ops.device import select_compute
from finetune.ops.lora import LoraAdapter
from finetune.schemas import Json, Precision
from finetune.schemas.task_spec import HeadSpec, TaskSpec
from finetune.tasks import TASKS, list_task_names
from finetune.tasks.base import Task
from finetune.tasks.ngram_table import NGRAM_TABLE_FILE, load_ngram_table
from finetune.tasks.specs import build_base_spec

ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG_FILE = "adapter_config.json"
_UNSUPPORTED_ADAPTER_OPTIONS = ("rank_pattern", "alpha_pattern", "use_rslora", "use_dora")


def read_adapter_config(directory: Path) -> Json:
    return json.loads((directory / ADAPTER_CONFIG_FILE).read_bytes())


@dataclass(frozen=True)
class Artifact:
    """The location and settings of a version's or a base model's files."""

    id: str
    weights_directory: Path  # the shared base model's directory, or `directory` for a full fine-tune
    directory: Path | None  # None for a base model
    spec: TaskSpec | None
    precision: Precision

    @property
    def head_spec(self) -> HeadSpec | None:
        return TASKS[self.spec.task].build_head_spec(self.spec) if self.spec else None

    @contextmanager
    def wrap_read_errors(self, file_name: str) -> Iterator[None]:
        """Convert a failure to read `file_name` to `DamagedModel`, or `FileNotFoundError` if the version is deleted."""
        try:
            yield
        except Exception as error:  # `tokenizers` raises plain `Exception`
            if self.directory and not self.directory.exists():
                raise FileNotFoundError(self.directory) from error
            if is_out_of_memory(error) or (self.directory is None and isinstance(error, InvalidInput)):
                raise
            cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)[:300]
            raise DamagedModel(f"The file {file_name} of {self.id} is damaged: {cause}") from error

    def load_config(self) -> tuple[type[Backbone], Any]:
        with self.wrap_read_errors("config.json"):
            return read_config(self.weights_directory)

    def load_tokenizer(self) -> TextTokenizer:
        assert self.directory
        with self.wrap_read_errors("tokenizer.json"):
            return TextTokenizer.from_directory(self.directory)

    def load_task(self, route: str | None = None) -> Task:
        """Load the task and its tokenizer. For a base model, `route` selects the task."""
        if self.spec and self.directory:
            definition = TASKS[self.spec.task]
            with self.wrap_read_errors(NGRAM_TABLE_FILE):
                ngram_table = load_ngram_table(self.directory) if definition.is_generative else None
            return definition.task_class(self.spec, self.load_tokenizer(), ngram_table)
        family, config = self.load_config()
        hf_tokenizer = read_tokenizer(self.weights_directory)
        task_names = list_task_names(family.architecture)
        task_name = next((name for name in task_names if TASKS[name].route == route), task_names[0])
        spec = build_base_spec(task_name, family, config, hf_tokenizer)
        return TASKS[task_name].task_class(spec, TextTokenizer(hf_tokenizer.backend_tokenizer.to_str()))

    def select_compute(self) -> ComputeConfig:
        """Select the device, and the precision closest to this model's that the machine can run."""
        family, _ = self.load_config()
        return select_compute(self.precision, supports_fp16=family.supports_fp16)

    def load_backbone(self, compute: ComputeConfig, tokenizer: TextTokenizer) -> Backbone:
        """Load the weights in `weights_directory` onto `compute.device` and freeze them."""
        self.load_config()  # report a damaged config.json under its own name
        head_spec = self.head_spec if self.directory == self.weights_directory else None
        with self.wrap_read_errors("model.safetensors"):
            family, hf_model = load_hf_model(self.weights_directory, head_spec)
        backbone = family(hf_model.to(compute.device), compute)
        backbone.hf_model.requires_grad_(False)
        freeze_backbone(backbone, tokenizer.backend)
        return backbone

    def load_adapter_tensors(self) -> dict:
        assert self.directory
        # Read the file instead of memory-mapping it, because it may be deleted while the model is loaded.
        with self.wrap_read_errors(ADAPTER_FILE):
            tensors = load((self.directory / ADAPTER_FILE).read_bytes())
            return {strip_peft_name(name): tensor for name, tensor in tensors.items()}

    def _load_adapter(self, backbone: Backbone, tensors: dict) -> LoraAdapter:
        assert self.directory and self.spec
        with self.wrap_read_errors(ADAPTER_CONFIG_FILE):
            config = read_adapter_config(self.directory)
            scaling = config["lora_alpha"] / config["r"]
        if unsupported := [name for name in _UNSUPPORTED_ADAPTER_OPTIONS if config.get(name)]:
            raise DamagedModel(f"The {ADAPTER_CONFIG_FILE} of {self.id} sets {unsupported[0]}, which is not supported.")
        with self.wrap_read_errors(ADAPTER_FILE):
            validate_adapter_tensors(backbone, tensors, config["r"], self.head_spec)
        return build_adapter(backbone, tensors, scaling)

    def load_model(self, backbone: Backbone) -> AdaptedModel:
        """Attach this version's adapter and task head, if it has them, to `backbone`."""
        if self.directory is None or self.spec is None:
            return AdaptedModel(backbone)
        is_adapter = self.directory != self.weights_directory
        tensors = self.load_adapter_tensors() if is_adapter else backbone.hf_model.state_dict()
        adapter = self._load_adapter(backbone, tensors) if is_adapter else None
        if (head_spec := self.head_spec) is None:
            return AdaptedModel(backbone, adapter)
        assert isinstance(backbone, Encoder)
        with self.wrap_read_errors(ADAPTER_FILE if is_adapter else "model.safetensors"):
            if self.spec.has_stock_head:
                return AdaptedModel(backbone, adapter, *read_hf_head(backbone, tensors, head_spec))
            return AdaptedModel(backbone, adapter, import_head(backbone, tensors, head_spec))
