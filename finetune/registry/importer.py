"""Import of an externally trained model, which is registered only if its outputs match those of transformers."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig

from finetune.errors import DamagedModel, InvalidInput, is_disk_full
from finetune.models.generation_config import build_generation_config
from finetune.models.loader import has_tokenizer_files, load_hf_model, read_config, read_tokenizer
from finetune.models.lora import build_lora_config, set_base_reference
from finetune.ops.compute import ComputeConfig
from finetune.registry.artifact import ADAPTER_CONFIG_FILE, ADAPTER_FILE, Artifact
from finetune.registry.cards import render_import_card
from finetune.registry.external_checkpoint import (
    normalize_adapter,
    read_json_object,
    reorder_head_rows,
    validate_adapter_config,
)
from finetune.registry.import_spec import infer_external_spec, read_exported_spec, read_source_generation_values
from finetune.registry.parity import verify_parity
from finetune.registry.versions import Registry, validate_model_name
from finetune.schemas.jobs import BaseModelRef
from finetune.schemas.manifest import MANIFEST_FILE, EvaluationSummary, Manifest
from finetune.schemas.registry import ImportRequest
from finetune.store.import_sources import fetch_source
from finetune.store.model_references import format_version_id
from finetune.store.storage import flush_to_disk
from finetune.store.tables import Version, generate_id
from finetune.tasks import TASKS
from finetune.tasks.ngram_table import save_ngram_table

_LOAD_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RuntimeError, OSError, SafetensorError)


class _ModelImporter:
    """Converts the checkpoint or peft adapter in `source_directory` to the registry's layout."""

    def __init__(
        self, registry: Registry, request: ImportRequest, source_directory: Path, origin: BaseModelRef
    ) -> None:
        self.request = request
        self.source_directory = source_directory
        self.adapter_config = read_json_object(source_directory / ADAPTER_CONFIG_FILE)  # empty for a full checkpoint
        self.base = origin
        self.weights_directory = source_directory
        if request.revision is not None and not origin.on_hub:
            raise InvalidInput("revision applies only to a source on the Hugging Face Hub.", "revision")
        if self.adapter_config:
            validate_adapter_config(self.adapter_config)
            base_name = request.base or str(self.adapter_config.get("base_model_name_or_path"))
            base_revision = None if request.base else self.adapter_config.get("revision")
            self.base = registry.base_models.pin(base_name, base_revision)
            self.weights_directory = registry.base_models.pull(self.base)
        elif request.base is not None:
            raise InvalidInput("base applies only to an adapter, and this source is a full checkpoint.", "base")

        self.family, self.config = read_config(self.weights_directory)
        tokenizer_directory = source_directory if has_tokenizer_files(source_directory) else self.weights_directory
        self.hf_tokenizer = read_tokenizer(tokenizer_directory)
        self.source_manifest = read_json_object(source_directory / MANIFEST_FILE)  # only this service's exports
        spec, self.source_head_spec = (
            read_exported_spec(request, self.source_manifest, self.family, self.config)
            if self.source_manifest
            else infer_external_spec(
                request, source_directory, self.adapter_config, self.family, self.config, self.hf_tokenizer
            )
        )
        self.definition = TASKS[spec.task]
        self.head_spec = self.definition.build_head_spec(spec)
        self.hf_spec = self.family.get_hf_spec(self.head_spec)
        self.spec = spec.replace(has_stock_head=len(self.hf_spec.head_modules) > 1)

    def _load_reference_model(self) -> Any:
        """Load the source with transformers, and with peft if it is an adapter."""
        _, model = load_hf_model(
            self.weights_directory,
            self.source_head_spec,
            optional_modules=self._list_adapter_tensor_names(),
        )
        if not self.adapter_config:
            return model
        import peft

        config = peft.LoraConfig.from_pretrained(self.source_directory)
        if self.hf_spec.peft_task_type is None:
            config.task_type = None
        return peft.PeftModel.from_pretrained(
            model, self.source_directory, config=config, torch_device="cpu", strict_adapter_check="error"
        ).eval()

    def _list_adapter_tensor_names(self) -> tuple[str, ...]:
        """Return the names of the adapter's tensors.

        Head parameters that are not among them must be in the checkpoint, or they would be randomly initialized.
        """
        if not self.adapter_config:
            return ()
        with safe_open(self.source_directory / ADAPTER_FILE, "pt") as file:
            names = file.keys()
        return tuple(name.removeprefix("base_model.model.") for name in names)

    def write_artifact(self, output_directory: Path) -> tuple[Artifact, Any]:
        """Write the converted files, and return their artifact and the source as a transformers model."""
        reference_model = self._load_reference_model()
        head_modules = self.hf_spec.head_modules
        self.hf_tokenizer.save_pretrained(output_directory)
        save_ngram_table([], output_directory)
        _, converted_model = load_hf_model(self.weights_directory, self.head_spec)

        lora_tensors: dict[str, Tensor] = {}
        if self.adapter_config:
            backbone = self.family(converted_model, ComputeConfig(torch.device("cpu"), "fp32", False))
            lora_tensors, rank = normalize_adapter(reference_model, backbone, head_modules)
            config = build_lora_config(backbone, self.head_spec, rank, alpha=rank)
            set_base_reference(config, self.base).save_pretrained(output_directory)
            reference_model = reference_model.merge_and_unload()

        head = {name: tensor for name, tensor in reference_model.state_dict().items() if name.startswith(head_modules)}
        if self.source_head_spec and self.head_spec and self.source_head_spec != self.head_spec:
            source_names = self.source_head_spec.output_names
            target_names = self.head_spec.output_names
            head = {name: reorder_head_rows(tensor, source_names, target_names) for name, tensor in head.items()}

        if self.adapter_config:
            tensors = lora_tensors | head
            peft_tensors = {f"base_model.model.{name}": tensor.contiguous() for name, tensor in tensors.items()}
            save_file(peft_tensors, output_directory / ADAPTER_FILE)
        else:
            converted_model.load_state_dict(head, strict=False)
            if self.definition.is_generative:
                converted_model.generation_config = build_generation_config(self.spec, self.family, self.config)
            converted_model.save_pretrained(output_directory)
        weights_directory = self.weights_directory if self.adapter_config else output_directory
        return Artifact(self.request.name, weights_directory, output_directory, self.spec, "fp32"), reference_model

    def verify_artifact(self, artifact: Artifact, reference_model: Any) -> None:
        """Raise `InvalidInput` unless the outputs of `artifact` match those of `reference_model`."""
        if self.spec.value_function == "sigmoid":
            # Restore the source's setting, which `load_hf_model` replaced with "regression".
            reference_model.config.problem_type = None
        if self.definition.is_generative:
            reference_model.generation_config = (
                build_generation_config(self.spec, self.family, self.config)
                if self.source_manifest
                else GenerationConfig(**read_source_generation_values(self.source_directory, self.config))
            )
        verify_parity(artifact, reference_model, self.hf_tokenizer)


@torch.no_grad()
def import_model(registry: Registry, request: ImportRequest) -> Version:
    """Fetch, convert and verify the requested model, and register it as a new version."""
    storage = registry.storage
    validate_model_name(request.name, "name")
    with tempfile.TemporaryDirectory(dir=storage.work_directory) as temp_directory:
        source_directory = Path(temp_directory, "source")
        output_directory = Path(temp_directory, "model")
        origin = fetch_source(storage, registry.base_models, request, source_directory)
        try:
            importer = _ModelImporter(registry, request, source_directory, origin)
            importer.verify_artifact(*importer.write_artifact(output_directory))
        except (*_LOAD_ERRORS, DamagedModel) as error:
            if is_disk_full(error):
                raise
            message = f"The source cannot be loaded ({type(error).__name__}: {str(error)[:300]})."
            raise InvalidInput(message, "source") from error

        empty_evaluation = EvaluationSummary(
            precision=request.precision, metrics={}, baseline={}, baseline_name="", beats_baseline=None, rows=0
        )
        manifest = Manifest(
            base=importer.base,
            tuning="lora" if importer.adapter_config else "full",
            spec=importer.spec,
            assessment=empty_evaluation,
        )
        (output_directory / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
        flush_to_disk(*output_directory.iterdir())
        with storage.begin_transaction() as session:
            version = registry.add_version(session, request.name, None, generate_id("import"))
            card = render_import_card(format_version_id(version), importer.family, origin, manifest)
            (output_directory / "README.md").write_text(card, encoding="utf-8")
            registry.install_files(version, output_directory)
    return version
