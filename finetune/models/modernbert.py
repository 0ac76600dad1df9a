"""ModernBERT."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from finetune.models.base import Encoder, HfModelSpec
from finetune.models.rotary import STATIC_ROPE_TYPES, build_rotary_function
from finetune.ops.compute import ComputeConfig
from finetune.ops.linear import ACTIVATIONS, Linear
from finetune.ops.packed_batch import PackedBatch
from finetune.schemas.task_spec import HeadSpec


class _Layer(NamedTuple):
    attention_type: str
    attention_norm: nn.Module
    qkv_proj: Linear
    o_proj: Linear
    mlp_norm: nn.Module
    up_gate_proj: Linear
    down_proj: Linear


class ModernBert(Encoder):
    """Its pretrained `head` module counts as part of the backbone, so the task head is `classifier` alone."""

    def __init__(self, hf_model: Any, compute: ComputeConfig) -> None:
        super().__init__(hf_model, compute)
        self.transformer = hf_model.model
        self.head_count = self.config.num_attention_heads
        self.uses_mean_pooling = self.config.classifier_pooling == "mean"
        self.activation = ACTIVATIONS[self.get_activation(self.config)]
        self.layers = [
            _Layer(
                layer.attention_type,
                layer.attn_norm,
                self.build_linear(layer.attn.Wqkv),
                self.build_linear(layer.attn.Wo),
                layer.mlp_norm,
                self.build_linear(layer.mlp.Wi),
                self.build_linear(layer.mlp.Wo),
            )
            for layer in self.transformer.layers
        ]

    @classmethod
    def get_hf_spec(cls, head_spec: HeadSpec | None) -> HfModelSpec:
        return super().get_hf_spec(head_spec)._replace(head_modules=("classifier",))

    @classmethod
    def get_position_limit(cls, config: Any) -> int:
        return config.max_position_embeddings

    @staticmethod
    def get_activation(config: Any) -> str:
        return config.hidden_activation

    @staticmethod
    def list_unsupported_settings(config: Any) -> list[str]:
        rope_types = [parameters["rope_type"] for parameters in config.rope_parameters.values()]
        return [rope_type for rope_type in rope_types if rope_type not in STATIC_ROPE_TYPES]

    def forward(self, batch: PackedBatch) -> Tensor:
        x = self.transformer.embeddings(batch.input_ids[None]).squeeze(0)
        lora_mapping = batch.lora_mapping
        rotary_functions = {
            attention_type: build_rotary_function(self.transformer.rotary_emb, batch.positions, attention_type)
            for attention_type in dict.fromkeys(self.config.layer_types)
        }
        for layer in self.layers:
            projected = layer.qkv_proj(layer.attention_norm(x), lora_mapping)
            query, key, value = projected.view(len(x), 3, self.head_count, -1).unbind(1)
            apply_rotary = rotary_functions[layer.attention_type]
            attended = self.backend.compute_attention(
                apply_rotary(query),
                apply_rotary(key),
                value,
                batch.attention_metadata,
                query.shape[-1] ** -0.5,
                window_size=self.config.sliding_window if layer.attention_type == "sliding_attention" else None,
            )
            x = layer.o_proj(attended, lora_mapping, residual=x)
            intermediate, gate = layer.up_gate_proj(layer.mlp_norm(x), lora_mapping).chunk(2, 1)
            x = layer.down_proj(self.activation(intermediate) * gate, lora_mapping, residual=x)
        return self.hf_model.head(self._pool_states(self.transformer.final_norm(x), batch))

    @staticmethod
    def _pool_states(x: Tensor, batch: PackedBatch) -> Tensor:
        if batch.mean_pooling is None:
            return x.index_select(0, batch.output_indices)
        sums = x.new_zeros(len(batch.output_indices) + 1, x.shape[1])  # the last row collects the discarded tokens
        return sums.index_add(0, batch.mean_pooling.output_rows, x * batch.mean_pooling.weights[:, None])[:-1]
