"""Export of a version as a zip archive that unmodified transformers, peft or ONNX Runtime can load."""

import json
import logging
import multiprocessing
import tempfile
import threading
import warnings
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import IO, Any, Literal

import torch
from transformers import GenerationConfig

from finetune.errors import InvalidInput
from finetune.models.base import Backbone
from finetune.models.generation_config import build_generation_config
from finetune.models.loader import load_hf_model, read_tokenizer
from finetune.registry.artifact import ADAPTER_CONFIG_FILE, ADAPTER_FILE, Artifact
from finetune.registry.cards import render_export_card
from finetune.registry.input_hashes import INPUT_HASHES_FILE
from finetune.schemas.manifest import EVALUATION_FILE, MANIFEST_FILE, Manifest
from finetune.tasks import TASKS
from finetune.tasks.definitions.base import EncoderDefinition
from finetune.tasks.ngram_table import NGRAM_TABLE_FILE

ExportFormat = Literal["adapter", "merged", "onnx"]
_EXPORT_LOCK = threading.Lock()  # each export holds a full fp32 model in memory
_TRAINING_DATA_FILES = (NGRAM_TABLE_FILE, EVALUATION_FILE, INPUT_HASHES_FILE)
_LENGTH_SETTINGS = ("max_length", "stride", "truncation_strategy", "truncation_side", "pad_to_multiple_of")


def _load_merged_model(artifact: Artifact) -> Any:
    with artifact.wrap_read_errors("model.safetensors"):
        _, model = load_hf_model(artifact.weights_directory, artifact.head_spec)
    if artifact.directory == artifact.weights_directory:
        return model
    from peft import PeftModel

    with artifact.wrap_read_errors(f"{ADAPTER_FILE} or {ADAPTER_CONFIG_FILE}"):
        peft_model = PeftModel.from_pretrained(
            model, artifact.directory, torch_device="cpu", strict_adapter_check="error"
        )
    return peft_model.merge_and_unload().eval()


def _write_tokenizer(artifact: Artifact, config: Any, directory: Path) -> None:
    """Write the tokenizer that the service uses, with truncation and padding disabled."""
    assert artifact.directory and artifact.spec
    tokenizer = artifact.load_tokenizer()
    (directory / "tokenizer.json").write_text(tokenizer.backend.to_str(), encoding="utf-8")
    with artifact.wrap_read_errors("tokenizer_config.json"):
        stored_settings = json.loads((artifact.directory / "tokenizer_config.json").read_bytes())
        settings = {name: value for name, value in stored_settings.items() if name not in _LENGTH_SETTINGS}
    has_token_types = tokenizer.has_token_types and getattr(config, "type_vocab_size", 1) > 1
    # A model-specific class would rebuild the pre-tokenizer from its own code. The generic one loads tokenizer.json.
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if has_token_types:
        settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    else:
        settings["model_input_names"] = ["input_ids", "attention_mask"]
    settings["clean_up_tokenization_spaces"] = False
    (directory / "tokenizer_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")
    if artifact.spec.is_chat and artifact.spec.chat:
        (directory / "chat_template.jinja").write_text(artifact.spec.chat.template, encoding="utf-8")


def _write_card(artifact: Artifact, family: type[Backbone], export_format: ExportFormat, directory: Path) -> None:
    assert artifact.directory
    with artifact.wrap_read_errors(MANIFEST_FILE):
        manifest = Manifest.model_validate_json((artifact.directory / MANIFEST_FILE).read_bytes())
    with artifact.wrap_read_errors("README.md"):
        stored_card = (artifact.directory / "README.md").read_text(encoding="utf-8")
    card = render_export_card(stored_card, artifact.id, family, manifest, export_format)
    (directory / "README.md").write_text(card, encoding="utf-8")


def _write_onnx(artifact: Artifact, directory: Path) -> None:
    assert artifact.directory and artifact.spec
    logging.disable(logging.WARNING)  # the exporter's output would interleave with the service's JSON logs
    warnings.simplefilter("ignore")
    model = _load_merged_model(artifact)
    tokenizer = read_tokenizer(directory)
    inputs = dict(tokenizer(["one", "one two three"], padding=True, return_tensors="pt"))
    definition = TASKS[artifact.spec.task]
    assert isinstance(definition, EncoderDefinition)
    output_names = list(definition.onnx_output_names)
    dynamic_shapes = {name: {0: "batch", 1: "tokens"} for name in inputs}
    program = torch.onnx.export(
        model, kwargs=inputs, output_names=output_names, dynamic_shapes=dynamic_shapes, verbose=False
    )
    assert program
    program.save(directory / "model.onnx")
    model.config.save_pretrained(directory)


def write_export_archive(
    artifact: Artifact, export_format: ExportFormat | None, destination: IO[bytes], work_directory: Path
) -> None:
    """Write the export to `destination`, staging generated files under `work_directory`.

    If `export_format` is None, the weights are exported as stored: "adapter" for LoRA and "merged" for a full
    fine-tune.
    """
    assert artifact.directory and artifact.spec
    is_adapter = artifact.directory != artifact.weights_directory
    is_generative = TASKS[artifact.spec.task].is_generative
    export_format = export_format or ("adapter" if is_adapter else "merged")
    if export_format == "adapter" and not is_adapter:
        raise InvalidInput(f"{artifact.id} is a full fine-tune, so it has no adapter. Use merged.", "format")
    if export_format == "onnx" and is_generative:
        raise InvalidInput("ONNX export is for encoders, and this model generates text. Use merged.", "format")
    with (
        _EXPORT_LOCK,
        tempfile.TemporaryDirectory(dir=work_directory) as temp_directory,
        zipfile.ZipFile(destination, "w") as archive,
    ):
        directory = Path(temp_directory)
        family, config = artifact.load_config()
        _write_tokenizer(artifact, config, directory)
        _write_card(artifact, family, export_format, directory)
        replaced_prefixes: tuple[str, ...] = ()
        if export_format == "onnx":
            # Use a subprocess, because the exporter monkey-patches torch while it runs.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                executor.submit(_write_onnx, artifact, directory).result()
            replaced_prefixes = ("adapter_", "model")
        elif export_format == "merged" and is_adapter:
            model = _load_merged_model(artifact)
            # `save_pretrained` validates the base model's generation config, which is overwritten below anyway.
            model.generation_config = GenerationConfig()
            model.save_pretrained(directory)
            replaced_prefixes = ("adapter_",)
        if is_generative:
            build_generation_config(artifact.spec, family, config).save_pretrained(directory)
        paths = {
            path.name: path
            for path in artifact.directory.iterdir()
            if path.name not in _TRAINING_DATA_FILES and not path.name.startswith(replaced_prefixes)
        }
        paths |= {path.name: path for path in directory.iterdir()}
        for name, path in sorted(paths.items()):
            archive.write(path, name)
