"""Loads a checkpoint directory into a backbone."""

import json
import threading
from copy import deepcopy
from functools import lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import CONFIG_MAPPING, MODEL_MAPPING, AutoTokenizer, PreTrainedConfig
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from finetune.errors import InvalidInput
from finetune.models.bart import Bart
from finetune.models.base import Backbone, Decoder
from finetune.models.bert import Bert, DistilBert, Roberta
from finetune.models.gpt2 import Gpt2
from finetune.models.llama import Llama
from finetune.models.modernbert import ModernBert
from finetune.models.t5 import T5
from finetune.ops.compute import ComputeConfig
from finetune.ops.linear import ACTIVATIONS
from finetune.schemas import Json
from finetune.schemas.task_spec import HeadSpec
from finetune.system_resources import release_free_memory

FAMILIES: dict[str, type[Backbone]] = {
    "bert": Bert,
    "distilbert": DistilBert,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
    "modernbert": ModernBert,
    "gpt2": Gpt2,
    "llama": Llama,
    "t5": T5,
    "bart": Bart,
}
_LOAD_LOCK = threading.Lock()  # while it loads, transformers patches torch for the whole process


def _describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _find_unsupported_settings(family: type[Backbone], config: Any, values: Json) -> list[str]:
    unsupported = [name for name in ("is_decoder", "add_cross_attention", "quantization_config") if values.get(name)]
    unsupported += family.list_unsupported_settings(config)
    if issubclass(family, Decoder) and not values.get("is_causal", True):
        unsupported.append("is_causal: false")
    if family.get_activation(config) not in (None, *ACTIVATIONS):
        unsupported.append(f"the activation {family.get_activation(config)}")
    return unsupported


@lru_cache(maxsize=256)
def _validate_architecture(config_json: str) -> None:
    """Build the modules without weights, since transformers checks many sizes only there."""
    values = json.loads(config_json)
    config = CONFIG_MAPPING[values["model_type"]].from_dict(values, attn_implementation="eager")
    with torch.device("meta"):
        MODEL_MAPPING[type(config)](config)


def has_tokenizer_files(directory: Path) -> bool:
    return any(any(directory.glob(pattern)) for pattern in ("tokenizer.json", "vocab.*", "*.model"))


def read_config(directory: Path) -> tuple[type[Backbone], Any]:
    """Return the checkpoint's family and config. Only listed architectures load, so no remote code runs."""
    try:
        values, _ = PreTrainedConfig.get_config_dict(directory, local_files_only=True)
        model_type = str(values.get("model_type"))
    except Exception as error:  # transformers' errors share no base class
        raise InvalidInput("The checkpoint's config.json is not a valid JSON object.", "model") from error
    if model_type not in FAMILIES:
        raise InvalidInput(
            f"The architecture {model_type!r} is not supported. Supported: {', '.join(FAMILIES)}.", "model"
        )
    family = FAMILIES[model_type]
    try:
        config = CONFIG_MAPPING[model_type].from_dict(deepcopy(values))
        unsupported = _find_unsupported_settings(family, config, values)
        if not unsupported:
            _validate_architecture(json.dumps(values))
    except Exception as error:
        message = f"transformers rejects the checkpoint's config.json ({_describe_error(error)})."
        raise InvalidInput(message, "model") from error
    if unsupported:
        raise InvalidInput(f"This checkpoint uses {unsupported[0]}, which is not supported.", "model")
    # With no vocabulary file, transformers silently builds an empty tokenizer.
    if not has_tokenizer_files(directory):
        raise InvalidInput("The checkpoint has no tokenizer files.", "model")
    config.name_or_path = directory
    return family, config


def read_tokenizer(directory: Path) -> Any:
    """Load the checkpoint's tokenizer. Raise `InvalidInput` unless the `tokenizers` library can run it."""
    try:
        settings = get_tokenizer_config(directory, local_files_only=True)
        # transformers takes these as paths, which could lead to any file of this host.
        for key in ("vocab", "merges", "init_inputs", "fast_tokenizer_files", "gguf_file"):
            if settings.get(key):
                raise ValueError(f"tokenizer_config.json sets {key}, which is not supported")
        tokenizer = AutoTokenizer.from_pretrained(directory, local_files_only=True, trust_remote_code=False)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(f"{type(tokenizer).__name__} is Python-only, and a tokenizer.json is required")
        if tokenizer.backend_tokenizer.get_vocab_size() <= len(tokenizer.added_tokens_decoder):
            raise ValueError("its vocabulary is empty")
    except Exception as error:  # `tokenizers` raises plain `Exception`
        raise InvalidInput(
            f"The checkpoint's tokenizer cannot be loaded ({_describe_error(error)}).", "model"
        ) from error
    return tokenizer


def load_hf_model(
    directory: Path,
    head_spec: HeadSpec | None = None,
    optional_modules: tuple[str, ...] | None = None,
) -> tuple[type[Backbone], Any]:
    """Load the checkpoint into transformers' own class, in fp32, with the head of `head_spec`.

    The checkpoint may lack the weights of `optional_modules`, which default to those of the head.
    """
    family, config = read_config(directory)
    hf_spec = family.get_hf_spec(head_spec)
    if head_spec:
        config.id2label = dict(enumerate(head_spec.output_names))
        config.label2id = {name: index for index, name in enumerate(head_spec.output_names)}
        config.problem_type = head_spec.problem_type
    with _LOAD_LOCK:
        hf_model, loading_info = hf_spec.auto_class.from_pretrained(
            directory,
            config=config,
            dtype=torch.float32,
            attn_implementation="eager",  # a config may name a kernel on the Hub, which is remote code
            use_safetensors=True,
            trust_remote_code=False,
            local_files_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    if optional_modules is None:
        optional_modules = hf_spec.head_modules
    unloaded = {*loading_info["missing_keys"], *(name for name, *_ in loading_info["mismatched_keys"])}
    missing = sorted(name for name in unloaded if not name.startswith(optional_modules))
    if missing:
        raise InvalidInput(f"The checkpoint lacks {len(missing)} of its weights, such as {missing[0]}.", "model")
    return family, hf_model.eval()


def load_backbone(directory: Path, compute: ComputeConfig, head_spec: HeadSpec | None = None) -> Backbone:
    family, hf_model = load_hf_model(directory, head_spec)
    return family(hf_model.to(compute.device), compute)


@torch.no_grad()
def freeze_backbone(backbone: Backbone, tokenizer: Tokenizer) -> None:
    """Convert the base's weights for its precision, once, and release the originals."""

    def run_calibration() -> None:
        # The text is fixed, so that all adapters of a base are trained and served with the same quantized weights.
        text = files("finetune.models").joinpath("calibration.txt").read_text(encoding="utf-8")
        backbone.run_calibration(tokenizer.encode(text).ids[: backbone.get_position_limit(backbone.config)])

    backbone.backend.freeze_linears(backbone.linears, run_calibration)
    for linear in backbone.adaptable_linears:
        for module in linear.modules.values():
            module.get_parameter("weight").data = torch.empty(0, device=backbone.device)
    if backbone.compute.precision != "fp32":
        # Weights are views of the mapped file, all of which stays resident while any view exists.
        for parameter in backbone.hf_model.parameters():
            parameter.data = parameter.data.clone()
    release_free_memory()


def estimate_backbone_bytes(backbone: Backbone) -> int:
    """Estimate the memory of a frozen backbone."""
    weight_count = sum(linear.input_size * sum(linear.output_sizes) for linear in backbone.linears)
    weight_bytes = 1 if backbone.compute.precision == "int8" else backbone.compute.dtype.itemsize
    return weight_count * weight_bytes + sum(parameter.nbytes for parameter in backbone.hf_model.parameters())
