"""The base classes of the model families. A backbone runs a checkpoint's transformers modules on a backend."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
import transformers as hf
from torch import Tensor, nn
from torch.nn import functional as F

from finetune.models.batches import Window, build_encoder_batch, build_teacher_forcing_batch
from finetune.models.heads import Head
from finetune.ops.compute import ComputeConfig
from finetune.ops.device import create_backend
from finetune.ops.linear import Linear
from finetune.ops.lora import LoraAdapter
from finetune.ops.packed_batch import PackedBatch
from finetune.schemas import Architecture
from finetune.schemas.task_spec import HeadSpec

type KeysAndValues = Sequence[Sequence[Tensor]]  # a pair for each decoder layer, both [tokens, heads, head size]

_CALIBRATION_SEQUENCE_TOKENS = 24


class HfModelSpec(NamedTuple):
    """How transformers and peft represent a model with one type of head."""

    auto_class: Any
    peft_task_type: str | None
    head_modules: tuple[str, ...] = ()  # fine-tuning supplies these, so a checkpoint may lack them


class Backbone(ABC):
    architecture: ClassVar[Architecture]
    uses_task_prefixes: ClassVar[bool] = False  # whether it was pretrained with prefixes such as "summarize: "
    supports_fp16: ClassVar[bool] = False  # whether the activations of its usual checkpoints stay below 65,504

    def __init__(self, hf_model: Any, compute: ComputeConfig) -> None:
        self.hf_model = hf_model
        self.config = hf_model.config
        self.compute = compute
        self.device = compute.device
        self.backend = create_backend(compute)
        self.linears: list[Linear] = []
        self.adaptable_linears: list[Linear] = []
        self._module_names = {module: name for name, module in hf_model.named_modules()}

    def build_linear(self, *modules: nn.Module, activation: str | None = None, is_adaptable: bool = True) -> Linear:
        """Register one operation that fuses `modules`, which must all take the same input."""
        named_modules = {self._module_names[module]: module for module in modules}
        layer_index = len(self.adaptable_linears) if is_adaptable else None
        linear = self.backend.create_linear(named_modules, layer_index, activation)
        self.linears.append(linear)
        if is_adaptable:
            self.adaptable_linears.append(linear)
        return linear

    def apply_rms_norm(self, module: Any, x: Tensor) -> Tensor:
        return self.backend.compute_rms_norm(x, module.weight, module.variance_epsilon)

    @abstractmethod
    def forward(self, batch: PackedBatch) -> Tensor:
        """Return the final hidden states at `batch.output_indices`, as [outputs, hidden size].

        This may be captured in a graph, so it must not read tensor values or create tensors on the host.
        """

    @classmethod
    @abstractmethod
    def get_position_limit(cls, config: Any) -> int:
        """Return the maximum length of a sequence, in tokens."""

    @staticmethod
    @abstractmethod
    def get_activation(config: Any) -> str | None:
        """Return the name of the feed-forward activation, if it must be a key of `ACTIVATIONS`."""

    @staticmethod
    def list_unsupported_settings(config: Any) -> list[str]:
        """Name the config's settings that this family does not implement."""
        return []

    @classmethod
    @abstractmethod
    def get_hf_spec(cls, head_spec: HeadSpec | None) -> HfModelSpec: ...

    @abstractmethod
    def run_calibration(self, token_ids: list[int]) -> None:
        """Run every linear operation on inputs derived from `token_ids`."""


class Encoder(Backbone):
    """A bidirectional model, to which a task adds a `Head`."""

    architecture = "encoder"
    # The modules of transformers' sequence classifier, and the activation between them.
    pooler_name: ClassVar[str] = ""
    classifier_name: ClassVar[str] = ""
    pooler_activation: Any = staticmethod(torch.tanh)
    uses_mean_pooling = False  # for a window with one output, instead of its first token

    @classmethod
    def get_hf_spec(cls, head_spec: HeadSpec | None) -> HfModelSpec:
        if head_spec and head_spec.type == "token":
            return HfModelSpec(hf.AutoModelForTokenClassification, "TOKEN_CLS", ("classifier",))
        if head_spec and head_spec.type == "span":
            # peft's class for QUESTION_ANS drops token_type_ids. Its plain class passes them on.
            return HfModelSpec(hf.AutoModelForQuestionAnswering, None, ("qa_outputs",))
        return HfModelSpec(hf.AutoModelForSequenceClassification, "SEQ_CLS", (cls.pooler_name, cls.classifier_name))

    def get_linear_pooler(self) -> tuple[float, Tensor]:
        """Return a scale and a shift that map every hidden state to where `pooler_activation` is linear."""
        return 2.0**-10, torch.zeros(self.config.hidden_size, device=self.device)

    def run_calibration(self, token_ids: list[int]) -> None:
        # The last layer sees only first tokens, so the sample needs many short sequences.
        length = _CALIBRATION_SEQUENCE_TOKENS
        sequences = [
            [token_ids[0], *token_ids[start : start + length], token_ids[-1]]
            for start in range(1, len(token_ids) - length, length)
        ]
        batch = build_encoder_batch(self, [Window(sequence) for sequence in sequences or [token_ids]])
        self.forward(self.backend.transfer(batch))


class Decoder(Backbone):
    """A causal language model."""

    architecture: ClassVar[Architecture] = "decoder"
    has_encoder: ClassVar[bool] = False
    lm_head: Linear
    kv_shape: tuple[int, int, int]  # layers, KV heads, head size

    @classmethod
    def get_hf_spec(cls, head_spec: HeadSpec | None) -> HfModelSpec:
        return HfModelSpec(hf.AutoModelForCausalLM, "CAUSAL_LM")

    def build_prompt(self, source: Sequence[int]) -> list[int]:
        """Return the decoder's input before the first generated token."""
        return list(source)

    def split_heads(self, projected: Tensor) -> tuple[Tensor, ...]:
        """Split the output of equally sized fused projections into one [tokens, heads, head size] view for each."""
        return projected.view(len(projected), -1, *self.kv_shape[1:]).unbind(1)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden, None).float().contiguous()

    def compute_target_states(
        self,
        sources: Sequence[Sequence[int]],
        targets: Sequence[Sequence[int]],
        adapter: LoraAdapter | None,
        prompts: Sequence[Sequence[int]] | None = None,
    ) -> Tensor:
        """Return the hidden state that predicts each target token. See `build_teacher_forcing_batch`."""
        batch = self.backend.transfer(build_teacher_forcing_batch(self, sources, targets, prompts))
        return self.forward(batch.with_adapter(self.backend, adapter))[: sum(map(len, targets))]

    def run_calibration(self, token_ids: list[int]) -> None:
        middle = len(token_ids) // 2
        source = token_ids[:middle] + token_ids[-1:]  # an encoder's largest activations are at the closing token
        self.compute_logits(self.compute_target_states([source], [token_ids[middle:]], None))


class EncoderDecoder(Decoder):
    """A decoder that attends to an encoded source."""

    architecture = "encoder_decoder"
    has_encoder = True

    @classmethod
    def get_hf_spec(cls, head_spec: HeadSpec | None) -> HfModelSpec:
        return HfModelSpec(hf.AutoModelForSeq2SeqLM, "SEQ_2_SEQ_LM")

    @staticmethod
    def get_start_tokens(config: Any) -> list[int]:
        """Return the decoder's prompt in fine-tuning."""
        return [config.decoder_start_token_id]

    def build_prompt(self, source: Sequence[int]) -> list[int]:
        return self.get_start_tokens(self.config)

    def forward(self, batch: PackedBatch) -> Tensor:
        if batch.source:
            return self.run_decoder(batch, self.encode_source(batch.source))
        assert batch.kv_cache
        return self.run_decoder(batch, batch.kv_cache.layers)

    @abstractmethod
    def encode_source(self, batch: PackedBatch) -> KeysAndValues:
        """Run the encoder, and return the keys and values of each decoder layer's cross-attention."""

    @abstractmethod
    def run_decoder(self, batch: PackedBatch, source_kv: KeysAndValues) -> Tensor:
        """Return the result of `forward`, given the keys and values that `batch.cross_attention_metadata` indexes."""


@dataclass(frozen=True, eq=False)
class AdaptedModel:
    """A shared backbone with the weights of one fine-tuned model."""

    backbone: Backbone
    adapter: LoraAdapter | None = None
    head: Head | None = None
    pooler: Head | None = None  # precedes the head in an imported classifier

    def apply_pooler(self, hidden: Tensor) -> Tensor:
        """Return the head's input."""
        if self.pooler is None:
            return hidden
        assert isinstance(self.backbone, Encoder)
        return self.backbone.pooler_activation(F.linear(hidden, *self.pooler))

    def forward(self, batch: PackedBatch) -> Tensor:
        """Run this model alone on a batch. Return the head's outputs, or the hidden states if there is no head."""
        hidden = self.backbone.forward(batch.with_adapter(self.backbone.backend, self.adapter))
        return F.linear(self.apply_pooler(hidden), *self.head) if self.head else hidden
