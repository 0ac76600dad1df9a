"""Tiny random checkpoints with real tokenizers, and fine-tuned models that also load in transformers and peft."""

import io
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf
from huggingface_hub import snapshot_download
from tokenizers.pre_tokenizers import ByteLevel

from finetune.models.base import AdaptedModel
from finetune.models.heads import Head
from finetune.models.loader import read_config, read_tokenizer
from finetune.models.lora import build_adapter
from finetune.models.tokenizer import TextTokenizer
from finetune.ops.compute import CPU_LIMITS, ComputeConfig
from finetune.ops.device import load_cpu_kernels
from finetune.registry.artifact import Artifact
from finetune.registry.cards import render_import_card
from finetune.registry.export import write_export_archive
from finetune.schemas.jobs import BaseModelRef
from finetune.schemas.manifest import MANIFEST_FILE, EvaluationSummary, Manifest
from finetune.schemas.task_spec import TaskSpec
from finetune.tasks import TASKS, list_task_names
from finetune.tasks.ngram_table import save_ngram_table
from finetune.training.trainable_model import TrainableModel
from model_cards import BASE_MODEL_CATALOG

CPU = torch.device("cpu")
CALIBRATION_TEXT_PATH = Path(__file__).parents[2] / "finetune/models/calibration.txt"
ENCODERS = [
    "tiny-bert",
    "tiny-distilbert",
    "tiny-roberta",
    "tiny-xlm-roberta",
    "half-bert-without-pooler",
    "tiny-modernbert",
]
DECODERS = ["tiny-gpt2", "tiny-t5", "tiny-flan", "tiny-llama", "tiny-bart"]
CHAT_TEMPLATE = """{% if messages[0].role != "system" %}<s>Be brief.{{ eos_token }}{% endif %}
{%- for message in messages %}<{{ message.role[0] }}>{{ message.content }}{{ eos_token }}{% endfor %}
{%- if add_generation_prompt %}<a>{% endif %}"""
LABELS = ["zebra", "apple", "10"]


def download_checkpoint(short_name, include_weights=True):
    """Return the directory of a catalog model at its pinned revision."""
    entry = next(entry for entry in BASE_MODEL_CATALOG if entry.short_name == short_name)
    file_names = ["config.json", "tokenizer.json", "tokenizer_config.json"]
    if include_weights:
        file_names.append("model.safetensors")
    return Path(snapshot_download(entry.id, revision=entry.revision, allow_patterns=file_names))


def write_tiny_checkpoints(root):
    """Write the checkpoints of `ENCODERS` and `DECODERS`, and byte-gpt2, to subdirectories of `root`."""
    torch.manual_seed(0)
    bert_tokenizer, roberta_tokenizer, gpt2_tokenizer, t5_tokenizer = (
        hf.AutoTokenizer.from_pretrained(download_checkpoint(name, include_weights=False))
        for name in ("all-MiniLM-L6-v2", "roberta-base", "distilgpt2", "t5-small")
    )
    byte_vocab = {token: index for index, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    byte_tokenizer = hf.GPT2Tokenizer(vocab=byte_vocab, merges=[])
    chat_tokenizer = hf.GPT2Tokenizer(vocab=byte_vocab, merges=[], chat_template=CHAT_TEMPLATE)

    bert_config = {
        "hidden_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 72,
        "initializer_range": 0.1,
    }
    roberta_config = bert_config | {
        "vocab_size": len(roberta_tokenizer),
        "max_position_embeddings": 514,
        "type_vocab_size": 1,
    }
    modernbert_config = bert_config | {
        "vocab_size": len(bert_tokenizer),
        "local_attention": 16,
        "classifier_pooling": "mean",
        "pad_token_id": 0,
        "bos_token_id": 101,
        "cls_token_id": 101,
        "eos_token_id": 102,
        "sep_token_id": 102,
    }
    distilbert_config = {"dim": 48, "n_layers": 2, "n_heads": 2, "hidden_dim": 72}
    gpt2_config = {"n_embd": 48, "n_layer": 2, "n_head": 2, "initializer_range": 0.2}
    byte_vocab_config = {"vocab_size": 257, "bos_token_id": 0, "eos_token_id": 0}
    llama_config = bert_config | byte_vocab_config
    llama_config |= {"num_attention_heads": 6, "num_key_value_heads": 2, "initializer_range": 0.2}
    t5_config = {"d_model": 48, "d_kv": 20, "d_ff": 72, "num_layers": 2, "num_heads": 3, "decoder_start_token_id": 0}
    flan_config = t5_config | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    bart_config = {"d_model": 48, "init_std": 0.2, "forced_eos_token_id": None}
    for stack in ("encoder", "decoder"):
        bart_config |= {f"{stack}_layers": 2, f"{stack}_attention_heads": 2, f"{stack}_ffn_dim": 72}

    flan_model = hf.T5ForConditionalGeneration(hf.T5Config(**flan_config))
    flan_model.lm_head.weight = torch.nn.Parameter(torch.randn_like(flan_model.lm_head.weight) * 0.2)
    checkpoints = {
        "tiny-bert": (hf.BertModel(hf.BertConfig(**bert_config)), bert_tokenizer),
        "half-bert-without-pooler": (hf.BertForMaskedLM(hf.BertConfig(**bert_config)).half(), bert_tokenizer),
        "tiny-distilbert": (hf.DistilBertModel(hf.DistilBertConfig(**distilbert_config)), bert_tokenizer),
        "tiny-roberta": (hf.RobertaModel(hf.RobertaConfig(**roberta_config)), roberta_tokenizer),
        "tiny-xlm-roberta": (hf.XLMRobertaModel(hf.XLMRobertaConfig(**roberta_config)), roberta_tokenizer),
        "tiny-gpt2": (hf.GPT2LMHeadModel(hf.GPT2Config(**gpt2_config)), gpt2_tokenizer),
        # With one token per byte, the model often generates EOS, and most characters span several tokens.
        "byte-gpt2": (hf.GPT2LMHeadModel(hf.GPT2Config(**gpt2_config, **byte_vocab_config)), byte_tokenizer),
        "tiny-t5": (hf.T5ForConditionalGeneration(hf.T5Config(**t5_config)), t5_tokenizer),
        "tiny-flan": (flan_model, t5_tokenizer),
        "tiny-modernbert": (hf.ModernBertForMaskedLM(hf.ModernBertConfig(**modernbert_config)), bert_tokenizer),
        "tiny-llama": (hf.LlamaForCausalLM(hf.LlamaConfig(**llama_config)), chat_tokenizer),
        "tiny-bart": (hf.BartForConditionalGeneration(hf.BartConfig(**bart_config)), roberta_tokenizer),
    }
    for name, (model, tokenizer) in checkpoints.items():
        model.save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
    return root


def build_task(directory, **overrides):
    """Build the default task of the checkpoint in `directory`. `overrides` are fields of `TaskSpec`."""
    family, config = read_config(directory)
    hf_tokenizer = read_tokenizer(directory)
    task_name = overrides.get("task", list_task_names(family.architecture)[0])
    definition = TASKS[task_name]
    task_class = definition.task_class
    default_spec = TaskSpec(
        task=task_name,
        max_length=min(family.get_position_limit(config), definition.default_max_length),
        labels=LABELS if definition.min_label_count else None,
        prefix=task_class.prefix,
        suffix=task_class.suffix,
        end_token=hf_tokenizer.eos_token_id,
        keeps_whitespace=task_name == "generation",
    )
    spec = default_spec.replace(**overrides)
    return task_class(spec, TextTokenizer(hf_tokenizer.backend_tokenizer.to_str()))


@dataclass
class TrainedModelFixture:
    """A trainable model whose LoRA B matrices and head are random, so that it differs from its base model."""

    base_directory: Path
    task: Any
    trainable_model: TrainableModel

    @classmethod
    def create(
        cls,
        base_directory,
        precision="fp32",
        use_cpu_kernels=True,
        rank=4,
        seed=0,
        lora_std=0.05,
        graph_type=None,
        limits=CPU_LIMITS,
        **spec_overrides,
    ):
        """Create a fixture on the CPU. `rank=None` selects full fine-tuning."""
        torch.manual_seed(seed)
        task = build_task(base_directory, **spec_overrides)
        compute = ComputeConfig(
            CPU, precision, use_cpu_kernels and not graph_type and load_cpu_kernels(), graph_type, limits
        )
        trainable_model = TrainableModel(base_directory, compute, task, rank)
        with torch.no_grad():
            for name, weight in trainable_model.weights.items():
                if ".lora_B." in name:
                    weight.normal_(std=lora_std)
            for tensor in trainable_model.head or ():
                tensor.normal_(std=0.2)
        return cls(base_directory, task, trainable_model)

    @property
    def compute(self):
        return self.trainable_model.backbone.compute

    @property
    def base_reference(self):
        return BaseModelRef(id=str(self.base_directory), revision="0", on_hub=False)

    def build_random_model(self, rank, label_count=None):
        """Return a model on the same backbone, with a random adapter and an optional random head."""
        backbone = self.trainable_model.backbone
        tensors = {
            name: torch.randn((rank, weight.shape[1]) if ".lora_A." in name else (len(weight), rank)) * 0.2
            for name, weight in self.trainable_model.weights.items()
        }
        head = Head(torch.randn(label_count, 48), torch.randn(label_count)) if label_count else None
        return AdaptedModel(backbone, build_adapter(backbone, tensors, 1), head)

    def save(self, directory):
        self.trainable_model.save(directory, self.base_reference)
        read_tokenizer(self.base_directory).save_pretrained(directory)
        save_ngram_table([], directory)
        return directory

    def save_artifact(self, directory, precision="fp32"):
        """Save the model to `directory`, and return it as the artifact of version m:1."""
        self.save(directory)
        weights_directory = self.base_directory if self.trainable_model.is_lora else directory
        return Artifact("m:1", weights_directory, directory, self.task.spec, precision)

    def load_hf_model(self, directory):
        """Save the model to `directory`, and load it with transformers and peft."""
        self.save(directory)
        auto_class = self.trainable_model.hf_spec.auto_class
        if not self.trainable_model.is_lora:
            return auto_class.from_pretrained(directory).eval()
        head_options = {"num_labels": self.task.head_output_count} if self.task.head_spec else {}
        base_model = auto_class.from_pretrained(self.base_directory, dtype="float32", **head_options)
        return peft.PeftModel.from_pretrained(
            base_model, directory, is_trainable=True, strict_adapter_check="error"
        ).eval()


def export_version(fixture, directory, export_format):
    """Store `fixture` as a version, and extract its export into `directory`/model."""
    version_directory = directory / "stored"
    artifact = fixture.save_artifact(version_directory)
    summary = EvaluationSummary(
        precision="fp32", metrics={}, baseline={}, baseline_name="", beats_baseline=None, rows=0
    )
    tuning = "lora" if fixture.trainable_model.is_lora else "full"
    manifest = Manifest(base=fixture.base_reference, tuning=tuning, spec=fixture.task.spec, assessment=summary)
    (version_directory / MANIFEST_FILE).write_text(manifest.model_dump_json())
    card = render_import_card("m:1", type(fixture.trainable_model.backbone), fixture.base_reference, manifest)
    (version_directory / "README.md").write_text(card)
    archive = io.BytesIO()
    write_export_archive(artifact, export_format, archive, directory)
    zipfile.ZipFile(archive).extractall(directory / "model")
