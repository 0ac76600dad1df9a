"""Llama, and models with its architecture, such as SmolLM2."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from finetune.models.base import Decoder
from finetune.models.rotary import STATIC_ROPE_TYPES, build_rotary_function
from finetune.ops.compute import ComputeConfig
from finetune.ops.linear import Linear
from finetune.ops.packed_batch import PackedBatch

_MAX_POSITIONS = 4096  # bounds the KV cache


class _Layer(NamedTuple):
    attention_norm: nn.Module
    # Fusing these two would change their int8 scales, and with them the outputs of stored models.
    q_proj: Linear
    kv_proj: Linear
    o_proj: Linear
    mlp_norm: nn.Module
    gate_up_proj: Linear
    down_proj: Linear


class Llama(Decoder):
    def __init__(self, hf_model: Any, compute: ComputeConfig) -> None:
        super().__init__(hf_model, compute)
        config = self.config
        self.transformer = hf_model.model
        self.kv_shape = (config.num_hidden_layers, config.num_key_value_heads, config.head_dim)
        self.layers = [
            _Layer(
                layer.input_layernorm,
                self.build_linear(layer.self_attn.q_proj),
                self.build_linear(layer.self_attn.k_proj, layer.self_attn.v_proj),
                self.build_linear(layer.self_attn.o_proj),
                layer.post_attention_layernorm,
                self.build_linear(layer.mlp.gate_proj, layer.mlp.up_proj),
                self.build_linear(layer.mlp.down_proj),
            )
            for layer in self.transformer.layers
        ]
        self.lm_head = self.build_linear(hf_model.lm_head, is_adaptable=False)

    @classmethod
    def get_position_limit(cls, config: Any) -> int:
        return min(config.max_position_embeddings, _MAX_POSITIONS)

    @staticmethod
    def get_activation(config: Any) -> None:
        return None

    @staticmethod
    def list_unsupported_settings(config: Any) -> list[str]:
        settings = {config.hidden_act, config.rope_parameters["rope_type"]}
        return sorted(settings - {"silu", *STATIC_ROPE_TYPES})

    def forward(self, batch: PackedBatch) -> Tensor:
        x = self.transformer.embed_tokens(batch.input_ids)
        lora_mapping = batch.lora_mapping
        head_size = self.kv_shape[2]
        apply_rotary = build_rotary_function(self.transformer.rotary_emb, batch.positions)
        for layer_index, layer in enumerate(self.layers):
            normalized = self.apply_rms_norm(layer.attention_norm, x)
            query = apply_rotary(layer.q_proj(normalized, lora_mapping).view(len(x), -1, head_size))
            key, value = self.split_heads(layer.kv_proj(normalized, lora_mapping))
            key, value = batch.write_kv_cache(layer_index, apply_rotary(key), value)
            attended = self.backend.compute_attention(
                query, key, value, batch.attention_metadata, head_size**-0.5, is_causal=True
            )
            x = layer.o_proj(attended, lora_mapping, residual=x)
            gate, intermediate = layer.gate_up_proj(self.apply_rms_norm(layer.mlp_norm, x), lora_mapping).chunk(2, 1)
            x = layer.down_proj(F.silu(gate) * intermediate, lora_mapping, residual=x)
        return self.apply_rms_norm(self.transformer.norm, x.index_select(0, batch.output_indices))
