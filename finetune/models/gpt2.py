"""GPT-2."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from finetune.models.base import Decoder
from finetune.ops.compute import ComputeConfig
from finetune.ops.linear import Linear
from finetune.ops.packed_batch import PackedBatch


class _Layer(NamedTuple):
    attention_norm: nn.Module
    qkv_proj: Linear
    attention_scale: float
    o_proj: Linear
    mlp_norm: nn.Module
    up_proj: Linear
    down_proj: Linear


class Gpt2(Decoder):
    supports_fp16 = True

    def __init__(self, hf_model: Any, compute: ComputeConfig) -> None:
        super().__init__(hf_model, compute)
        config = self.config
        self.transformer = hf_model.transformer
        self.kv_shape = (config.n_layer, config.n_head, config.n_embd // config.n_head)
        self.layers = [
            _Layer(
                block.ln_1,
                self.build_linear(block.attn.c_attn),
                block.attn.scaling,
                self.build_linear(block.attn.c_proj),
                block.ln_2,
                self.build_linear(block.mlp.c_fc, activation=self.get_activation(config)),
                self.build_linear(block.mlp.c_proj),
            )
            for block in self.transformer.h
        ]
        self.lm_head = self.build_linear(hf_model.lm_head, is_adaptable=False)

    @classmethod
    def get_position_limit(cls, config: Any) -> int:
        return config.n_positions

    @staticmethod
    def get_activation(config: Any) -> str:
        return config.activation_function

    def forward(self, batch: PackedBatch) -> Tensor:
        x = self.transformer.wte(batch.input_ids) + self.transformer.wpe(batch.positions)
        lora_mapping = batch.lora_mapping
        for layer_index, layer in enumerate(self.layers):
            query, key, value = self.split_heads(layer.qkv_proj(layer.attention_norm(x), lora_mapping))
            key, value = batch.write_kv_cache(layer_index, key, value)
            attended = self.backend.compute_attention(
                query, key, value, batch.attention_metadata, layer.attention_scale, is_causal=True
            )
            x = layer.o_proj(attended, lora_mapping, residual=x)
            x = layer.down_proj(layer.up_proj(layer.mlp_norm(x), lora_mapping), lora_mapping, residual=x)
        return self.transformer.ln_f(x.index_select(0, batch.output_indices))
