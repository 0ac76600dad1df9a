"""BART."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from finetune.errors import InvalidInput
from finetune.models.base import EncoderDecoder, KeysAndValues
from finetune.ops.backend import LoraMapping
from finetune.ops.compute import ComputeConfig
from finetune.ops.linear import Linear
from finetune.ops.packed_batch import PackedBatch


class _Sublayer(NamedTuple):
    """Computes norm(x + out_proj(f(in_proj(x)))), where f is attention or the identity."""

    in_proj: Linear
    out_proj: Linear
    norm: nn.Module

    def compute_output(self, intermediate: Tensor, x: Tensor, lora_mapping: LoraMapping) -> Tensor:
        return self.norm(self.out_proj(intermediate, lora_mapping, residual=x))


class Bart(EncoderDecoder):
    supports_fp16 = True

    def __init__(self, hf_model: Any, compute: ComputeConfig) -> None:
        super().__init__(hf_model, compute)
        if hf_model.final_logits_bias.any():
            raise InvalidInput("This checkpoint uses final_logits_bias, which is not supported.", "model")
        config = self.config
        self.encoder = hf_model.model.encoder
        self.decoder = hf_model.model.decoder
        head_size = config.d_model // config.decoder_attention_heads
        self.kv_shape = (config.decoder_layers, config.decoder_attention_heads, head_size)
        self.attention_scale = head_size**-0.5
        self.encoder_layers = [
            (self._build_self_attention(layer), self._build_feed_forward(layer)) for layer in self.encoder.layers
        ]
        self.decoder_layers: list[tuple[_Sublayer, _Sublayer, _Sublayer]] = []
        self.cross_kv_projs = []
        for layer in self.decoder.layers:
            cross = layer.encoder_attn
            cross_attention = _Sublayer(
                self.build_linear(cross.q_proj), self.build_linear(cross.out_proj), layer.encoder_attn_layer_norm
            )
            self.decoder_layers.append(
                (self._build_self_attention(layer), cross_attention, self._build_feed_forward(layer))
            )
            self.cross_kv_projs.append(self.build_linear(cross.k_proj, cross.v_proj))
        self.lm_head = self.build_linear(hf_model.lm_head, is_adaptable=False)

    def _build_self_attention(self, layer: Any) -> _Sublayer:
        attention = layer.self_attn
        qkv_proj = self.build_linear(attention.q_proj, attention.k_proj, attention.v_proj)
        return _Sublayer(qkv_proj, self.build_linear(attention.out_proj), layer.self_attn_layer_norm)

    def _build_feed_forward(self, layer: Any) -> _Sublayer:
        up_proj = self.build_linear(layer.fc1, activation=self.get_activation(self.config))
        return _Sublayer(up_proj, self.build_linear(layer.fc2), layer.final_layer_norm)

    @classmethod
    def get_position_limit(cls, config: Any) -> int:
        return config.max_position_embeddings - 1  # two start tokens precede a target, whose last token is no input

    @staticmethod
    def get_activation(config: Any) -> str:
        return config.activation_function

    @staticmethod
    def list_unsupported_settings(config: Any) -> list[str]:
        has_equal_heads = config.encoder_attention_heads == config.decoder_attention_heads
        return [] if has_equal_heads else ["unequal numbers of heads"]

    @staticmethod
    def get_start_tokens(config: Any) -> list[int]:
        return [config.decoder_start_token_id, config.bos_token_id]

    @staticmethod
    def _embed_tokens(stack: Any, batch: PackedBatch) -> Tensor:
        positions = stack.embed_positions.weight.index_select(0, batch.positions + stack.embed_positions.offset)
        return stack.layernorm_embedding(stack.embed_tokens(batch.input_ids) + positions)

    def encode_source(self, batch: PackedBatch) -> KeysAndValues:
        x = self._embed_tokens(self.encoder, batch)
        lora_mapping = batch.lora_mapping
        for self_attention, feed_forward in self.encoder_layers:
            query, key, value = self.split_heads(self_attention.in_proj(x, lora_mapping))
            attended = self.backend.compute_attention(query, key, value, batch.attention_metadata, self.attention_scale)
            x = self_attention.compute_output(attended, x, lora_mapping)
            x = feed_forward.compute_output(feed_forward.in_proj(x, lora_mapping), x, lora_mapping)
        return [self.split_heads(kv_proj(x, lora_mapping)) for kv_proj in self.cross_kv_projs]

    def run_decoder(self, batch: PackedBatch, source_kv: KeysAndValues) -> Tensor:
        x = self._embed_tokens(self.decoder, batch)
        lora_mapping = batch.lora_mapping
        scale = self.attention_scale
        for layer_index, (self_attention, cross_attention, feed_forward) in enumerate(self.decoder_layers):
            query, key, value = self.split_heads(self_attention.in_proj(x, lora_mapping))
            key, value = batch.write_kv_cache(layer_index, key, value)
            attended = self.backend.compute_attention(
                query, key, value, batch.attention_metadata, scale, is_causal=True
            )
            x = self_attention.compute_output(attended, x, lora_mapping)
            (query,) = self.split_heads(cross_attention.in_proj(x, lora_mapping))
            key, value = source_kv[layer_index]
            attended = self.backend.compute_attention(query, key, value, batch.cross_attention_metadata, scale)
            x = cross_attention.compute_output(attended, x, lora_mapping)
            x = feed_forward.compute_output(feed_forward.in_proj(x, lora_mapping), x, lora_mapping)
        return x.index_select(0, batch.output_indices)
