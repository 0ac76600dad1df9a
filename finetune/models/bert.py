"""BERT and its relatives: MiniLM, RoBERTa, XLM-R and DistilBERT."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from finetune.models.base import Encoder
from finetune.ops.compute import ComputeConfig
from finetune.ops.linear import Linear
from finetune.ops.packed_batch import PackedBatch


class _Layer(NamedTuple):
    qkv_proj: Linear
    o_proj: Linear
    attention_norm: nn.LayerNorm
    up_proj: Linear
    down_proj: Linear
    output_norm: nn.LayerNorm


class Bert(Encoder):
    supports_fp16 = True
    pooler_name = "bert.pooler.dense"
    classifier_name = "classifier"
    layers_name = "encoder.layer"
    module_names = (
        "attention.self.query attention.self.key attention.self.value attention.output.dense "
        "attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm"
    )

    def __init__(self, hf_model: Any, compute: ComputeConfig) -> None:
        super().__init__(hf_model, compute)
        self.embeddings = hf_model.base_model.embeddings
        self.head_count = self.config.num_attention_heads
        self.position_offset = self._get_position_offset(self.config)
        self.layers = [self._build_layer(layer) for layer in hf_model.base_model.get_submodule(self.layers_name)]

    def _build_layer(self, layer: Any) -> _Layer:
        modules = map(layer.get_submodule, self.module_names.split())
        q_proj, k_proj, v_proj, o_proj, attention_norm, up_proj, down_proj, output_norm = modules
        return _Layer(
            self.build_linear(q_proj, k_proj, v_proj),
            self.build_linear(o_proj),
            attention_norm,
            self.build_linear(up_proj, activation=self.get_activation(self.config)),
            self.build_linear(down_proj),
            output_norm,
        )

    @staticmethod
    def _get_position_offset(config: Any) -> int:
        return 0

    @classmethod
    def get_position_limit(cls, config: Any) -> int:
        return config.max_position_embeddings - cls._get_position_offset(config)

    @staticmethod
    def get_activation(config: Any) -> str:
        return config.hidden_act

    @staticmethod
    def list_unsupported_settings(config: Any) -> list[str]:
        is_absolute = getattr(config, "position_embedding_type", None) in (None, "absolute")
        return [] if is_absolute else ["position_embedding_type"]

    def _embed_tokens(self, batch: PackedBatch) -> Tensor:
        options = {"position_ids": batch.positions[None] + self.position_offset}
        if batch.token_type_ids is not None:
            options["token_type_ids"] = batch.token_type_ids[None]
        return self.embeddings(batch.input_ids[None], **options).squeeze(0)

    def forward(self, batch: PackedBatch) -> Tensor:
        assert batch.output_queries
        x = self._embed_tokens(batch)
        lora_mapping = batch.lora_mapping
        metadata = batch.attention_metadata
        for layer in self.layers:
            query, key, value = layer.qkv_proj(x, lora_mapping).view(len(x), 3, self.head_count, -1).unbind(1)
            if layer is self.layers[-1]:  # from here on, only the output tokens matter
                x = x.index_select(0, batch.output_indices)
                query = query.index_select(0, batch.output_indices)
                lora_mapping = batch.output_queries.lora_mapping
                metadata = batch.output_queries.attention_metadata
            attended = self.backend.compute_attention(query, key, value, metadata, query.shape[-1] ** -0.5)
            x = layer.attention_norm(layer.o_proj(attended, lora_mapping, residual=x))
            x = layer.output_norm(layer.down_proj(layer.up_proj(x, lora_mapping), lora_mapping, residual=x))
        return x


class Roberta(Bert):
    pooler_name = "classifier.dense"
    classifier_name = "classifier.out_proj"

    @staticmethod
    def _get_position_offset(config: Any) -> int:
        return config.pad_token_id + 1


class DistilBert(Bert):
    pooler_name = "pre_classifier"
    pooler_activation = staticmethod(torch.relu)
    layers_name = "transformer.layer"
    module_names = (
        "attention.q_lin attention.k_lin attention.v_lin attention.out_lin "
        "sa_layer_norm ffn.lin1 ffn.lin2 output_layer_norm"
    )

    @staticmethod
    def get_activation(config: Any) -> str:
        return config.activation

    def get_linear_pooler(self) -> tuple[float, Tensor]:
        """ReLU is linear above zero, and a normalized state's magnitude is at most sqrt(hidden size)."""
        norm = self.layers[-1].output_norm
        return 1.0, torch.ceil(norm.weight.abs() * len(norm.weight) ** 0.5 + norm.bias.abs())
