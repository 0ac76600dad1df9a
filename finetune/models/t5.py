"""T5 and Flan-T5."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from finetune.models.base import EncoderDecoder, KeysAndValues
from finetune.ops.backend import LoraMapping
from finetune.ops.compute import ComputeConfig
from finetune.ops.linear import Linear
from finetune.ops.packed_batch import PackedBatch

_MAX_POSITIONS = 2048  # T5's positions are relative, so this limit only bounds the cost of attention


class _Attention(NamedTuple):
    norm: nn.Module
    in_proj: Linear  # query, key and value; in cross-attention, the query alone
    o_proj: Linear


class _FeedForward(NamedTuple):
    norm: nn.Module
    up_proj: Linear
    gate_proj: Linear | None
    down_proj: Linear


class _RelativePositionBias:
    def __init__(self, stack: Any, device: torch.device) -> None:
        attention = stack.block[0].layer[0].SelfAttention
        self._embedding = attention.relative_attention_bias
        self._buckets = attention._relative_position_bucket(
            torch.arange(_MAX_POSITIONS, -_MAX_POSITIONS - 1, -1, device=device),
            bidirectional=not attention.is_decoder,
            num_buckets=attention.relative_attention_num_buckets,
            max_distance=attention.relative_attention_max_distance,
        )

    def compute_bias(self) -> Tensor:
        """Return the stack's attention bias for every distance from key to query, as [heads, distances]."""
        return self._embedding.weight.T.index_select(1, self._buckets)


class T5(EncoderDecoder):
    uses_task_prefixes = True

    def __init__(self, hf_model: Any, compute: ComputeConfig) -> None:
        super().__init__(hf_model, compute)
        config = self.config
        self.encoder = hf_model.encoder
        self.decoder = hf_model.decoder
        self.kv_shape = (config.num_decoder_layers, config.num_heads, config.d_kv)
        self.encoder_layers = [
            (self._build_self_attention(block.layer[0]), self._build_feed_forward(block.layer[1]))
            for block in self.encoder.block
        ]
        self.decoder_layers: list[tuple[_Attention, _Attention, _FeedForward]] = []
        self.cross_kv_projs = []
        for self_layer, cross_layer, feed_forward_layer in (block.layer for block in self.decoder.block):
            cross = cross_layer.EncDecAttention
            cross_attention = _Attention(cross_layer.layer_norm, self.build_linear(cross.q), self.build_linear(cross.o))
            self.decoder_layers.append(
                (self._build_self_attention(self_layer), cross_attention, self._build_feed_forward(feed_forward_layer))
            )
            self.cross_kv_projs.append(self.build_linear(cross.k, cross.v))
        self.lm_head = self.build_linear(hf_model.lm_head, is_adaptable=False)
        self.output_scale = config.d_model**-0.5 if config.scale_decoder_outputs else 1.0
        self.encoder_bias = _RelativePositionBias(self.encoder, self.device)
        self.decoder_bias = _RelativePositionBias(self.decoder, self.device)

    def _build_self_attention(self, layer: Any) -> _Attention:
        attention = layer.SelfAttention
        qkv_proj = self.build_linear(attention.q, attention.k, attention.v)
        return _Attention(layer.layer_norm, qkv_proj, self.build_linear(attention.o))

    def _build_feed_forward(self, layer: Any) -> _FeedForward:
        dense = layer.DenseReluDense
        is_gated = self.config.is_gated_act
        return _FeedForward(
            layer.layer_norm,
            self.build_linear(dense.wi_0 if is_gated else dense.wi, activation=self.get_activation(self.config)),
            self.build_linear(dense.wi_1) if is_gated else None,
            self.build_linear(dense.wo),
        )

    @classmethod
    def get_position_limit(cls, config: Any) -> int:
        return _MAX_POSITIONS

    @staticmethod
    def get_activation(config: Any) -> str:
        return config.dense_act_fn

    def _project_heads(self, attention: _Attention, x: Tensor, lora_mapping: LoraMapping) -> tuple[Tensor, ...]:
        return self.split_heads(attention.in_proj(self.apply_rms_norm(attention.norm, x), lora_mapping))

    def _apply_feed_forward(self, feed_forward: _FeedForward, x: Tensor, lora_mapping: LoraMapping) -> Tensor:
        normalized = self.apply_rms_norm(feed_forward.norm, x)
        intermediate = feed_forward.up_proj(normalized, lora_mapping)
        if feed_forward.gate_proj:
            intermediate = intermediate * feed_forward.gate_proj(normalized, lora_mapping)
        return feed_forward.down_proj(intermediate, lora_mapping, residual=x)

    def encode_source(self, batch: PackedBatch) -> KeysAndValues:
        x = self.encoder.embed_tokens(batch.input_ids)
        lora_mapping = batch.lora_mapping
        bias = self.encoder_bias.compute_bias()
        for self_attention, feed_forward in self.encoder_layers:
            query, key, value = self._project_heads(self_attention, x, lora_mapping)
            attended = self.backend.compute_attention(query, key, value, batch.attention_metadata, 1.0, bias=bias)
            x = self_attention.o_proj(attended, lora_mapping, residual=x)
            x = self._apply_feed_forward(feed_forward, x, lora_mapping)
        x = self.apply_rms_norm(self.encoder.final_layer_norm, x)
        return [self.split_heads(kv_proj(x, lora_mapping)) for kv_proj in self.cross_kv_projs]

    def run_decoder(self, batch: PackedBatch, source_kv: KeysAndValues) -> Tensor:
        x = self.decoder.embed_tokens(batch.input_ids)
        lora_mapping = batch.lora_mapping
        bias = self.decoder_bias.compute_bias()
        for layer_index, (self_attention, cross_attention, feed_forward) in enumerate(self.decoder_layers):
            query, key, value = self._project_heads(self_attention, x, lora_mapping)
            key, value = batch.write_kv_cache(layer_index, key, value)
            attended = self.backend.compute_attention(
                query, key, value, batch.attention_metadata, 1.0, is_causal=True, bias=bias
            )
            x = self_attention.o_proj(attended, lora_mapping, residual=x)
            (query,) = self._project_heads(cross_attention, x, lora_mapping)
            key, value = source_kv[layer_index]
            attended = self.backend.compute_attention(query, key, value, batch.cross_attention_metadata, 1.0)
            x = cross_attention.o_proj(attended, lora_mapping, residual=x)
            x = self._apply_feed_forward(feed_forward, x, lora_mapping)
        x = x.index_select(0, batch.output_indices)
        return self.apply_rms_norm(self.decoder.final_layer_norm, x) * self.output_scale
