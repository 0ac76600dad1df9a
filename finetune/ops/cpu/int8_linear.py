"""The forward and backward passes of the linear operation on a frozen int8 weight.

    weight[n, k] ~ output_scales[n] * integers[n, k] * input_scales[k]

Each token is quantized with its own scale. Outlier input channels would dominate that scale, so they are multiplied in
fp32. `input_scales` is 0 for them, and equalizes the ranges of the other channels. The backward GEMM multiplies the
gradient, scaled by `output_scales`, by the transposed integers. Adapters stay in fp32.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from finetune.ops.cpu.int8_matrix import Int8Matrix, quantize_matrix
from finetune.ops.cpu.kernels.linear import GELU, NO_ACTIVATION, RELU, LayerParameters
from finetune.ops.cpu.kernels.linear_backward import BackwardArrays
from finetune.ops.cpu.kernels.loss import compute_cross_entropy
from finetune.ops.cpu.kernels.quantize import GRADIENT_CHUNK_SIZE
from finetune.ops.cpu.kernels.simd import allocate_aligned
from finetune.ops.cpu.lora import SegmentedLoraMapping
from finetune.ops.cpu.tensors import to_numpy
from finetune.ops.linear import Linear

MAX_OUTLIER_CHANNELS = 16
_KERNEL_ACTIVATIONS = {None: NO_ACTIVATION, "relu": RELU, "gelu": GELU, "gelu_new": GELU, "gelu_pytorch_tanh": GELU}
# The kernels take an empty array in place of None.
_EMPTY_FLOAT32 = np.empty((0, 0), np.float32)
_EMPTY_INT8 = np.empty((0, 0), np.int8)


class _SavedArrays(NamedTuple):
    """What the backward pass needs from the forward pass. The large arrays are int8, to save memory."""

    quantized_x: np.ndarray
    row_scales: np.ndarray
    side_inputs: np.ndarray
    activation_grads: np.ndarray


def _to_transposed_array(matrix: Tensor) -> np.ndarray:
    return to_numpy(matrix.detach().T.contiguous())


def _compute_input_scales(weight: Tensor, input_maxima: Tensor) -> Tensor:
    """Return the scale of each input channel that gives the input and the weight the same range, as in SmoothQuant."""
    weight_maxima = torch.maximum(weight.amax(0), -weight.amin(0))
    # Clamp to the median: a channel near zero in calibration can be large at inference.
    median = input_maxima[input_maxima > 0].median().nan_to_num(1)
    ratios = weight_maxima.clamp(min=1e-8) / input_maxima.clamp(min=median)
    # Rounding the exponent gives the same integers on machines whose float sums differ in the last bit.
    return 2 ** (ratios.log2().round() / 2)


class Int8Weight:
    """The quantized weight of `linear`, calibrated on `sample`, which holds typical inputs as [tokens, inputs]."""

    def __init__(self, linear: Linear, sample: Tensor) -> None:
        if linear.activation not in _KERNEL_ACTIVATIONS:
            supported = ", ".join(filter(None, _KERNEL_ACTIVATIONS))
            raise ValueError(f"activation={linear.activation!r} has no int8 kernel. Supported values: {supported}.")
        weight, bias = linear.get_weights()
        input_maxima = sample.abs().amax(0)
        outlier_channels = input_maxima.topk(min(MAX_OUTLIER_CHANNELS, len(input_maxima) // 4)).indices.sort().values
        input_scales = _compute_input_scales(weight, input_maxima)
        weight_scales = (1 / input_scales).index_fill(0, outlier_channels, 0)
        self.matrix, self.output_scales = quantize_matrix(to_numpy(weight), to_numpy(weight_scales))
        self.inverse_input_scales = to_numpy(1 / input_scales)
        self.layer_index = linear.layer_index
        self.parameters = LayerParameters(
            input_scales=to_numpy(input_scales.index_fill(0, outlier_channels, 0)),
            output_scales=self.output_scales,
            bias=np.empty(0, np.float32) if bias is None else to_numpy(bias.clone()),
            outlier_channels=to_numpy(outlier_channels),
            outlier_weight=_to_transposed_array(weight[:, outlier_channels]),
            projection_offsets=np.cumsum((0, *linear.output_sizes), dtype=np.int64),
            activation=_KERNEL_ACTIVATIONS[linear.activation],
        )
        self._parameter_tuple = tuple(self.parameters)
        self._outlier_count = len(outlier_channels)
        self._projection_count = len(linear.output_sizes)

    @cached_property
    def transposed(self) -> tuple[Int8Matrix, np.ndarray]:
        """The backward GEMM's matrix and scales. It is requantized, because the bounds hold only along rows."""
        parameters = self.parameters
        weight = torch.from_numpy(self.matrix.get_integers()) * torch.from_numpy(parameters.input_scales)
        weight[:, parameters.outlier_channels] = torch.from_numpy(parameters.outlier_weight / self.output_scales).T
        unit_scales = np.ones_like(self.output_scales)
        return quantize_matrix(to_numpy(weight).T, unit_scales, GRADIENT_CHUNK_SIZE, type(self.matrix))

    def __call__(self, x: Tensor, lora_mapping: SegmentedLoraMapping, residual: Tensor | None) -> Tensor:
        if torch.is_grad_enabled():
            ((_, _, adapter),) = lora_mapping.segments
            assert adapter and self.layer_index is not None, "An int8 layer needs an adapter when grad mode is enabled."
            return _Int8Linear.apply(x, residual, *adapter.layers[self.layer_index], self, lora_mapping)
        return self.run_forward(x, lora_mapping, residual, _EMPTY_INT8)[0]

    def run_forward(
        self, x: Tensor, lora_mapping: SegmentedLoraMapping, residual: Tensor | None, activation_grads: np.ndarray
    ) -> tuple[Tensor, tuple[np.ndarray, ...]]:
        """Return the output and the fields of `_SavedArrays`. Fill `activation_grads` unless it has no rows."""
        inputs = to_numpy(x)
        row_count = len(inputs)
        quantized_x = np.empty((row_count, self.matrix.depth), np.int8)
        row_scales = np.empty(row_count, np.float32)
        side_input_count = self._outlier_count + self._projection_count * lora_mapping.max_rank
        side_inputs = np.empty((row_count, side_input_count), np.float32)
        residual_array = _EMPTY_FLOAT32 if residual is None else to_numpy(residual)
        lora_table = lora_mapping.get_weight_table(self.layer_index)
        # These are the fields of `BatchArrays`. Decoding calls this for each token, so it constructs no NamedTuple.
        batch = (row_scales, side_inputs, residual_array, activation_grads, lora_table)
        output = self.matrix.run_forward(inputs, quantized_x, self._parameter_tuple, batch, lora_mapping.blocks)
        return torch.from_numpy(output), (quantized_x, row_scales, side_inputs, activation_grads)

    def compute_token_losses(
        self, hidden: Tensor, targets: Tensor, weight: Tensor, grad_hidden: Tensor | None
    ) -> Tensor:
        """Return each target's cross-entropy, with this weight as the output layer.

        If `grad_hidden` is given, the gradients are added to it. They are computed from the fp32 `weight`.
        """
        logits, _ = self.run_forward(hidden, SegmentedLoraMapping([None], [len(hidden)]), None, _EMPTY_INT8)
        losses = torch.empty(len(hidden))
        grad_array = _EMPTY_FLOAT32 if grad_hidden is None else to_numpy(grad_hidden)
        compute_cross_entropy(to_numpy(losses), to_numpy(logits), to_numpy(targets), to_numpy(weight), grad_array)
        return losses


class _Int8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        lora_a: Tensor,
        lora_b: Tensor,
        weight: Int8Weight,
        lora_mapping: SegmentedLoraMapping,
    ) -> Tensor:
        has_activation = weight.parameters.activation != NO_ACTIVATION
        activation_grads = np.empty((len(x) if has_activation else 0, len(weight.output_scales)), np.int8)
        output, saved_arrays = weight.run_forward(x, lora_mapping, residual, activation_grads)
        ctx.save_for_backward(lora_a, lora_b, *map(torch.from_numpy, saved_arrays))
        ctx.weight = weight
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        weight: Int8Weight = ctx.weight
        lora_a, lora_b, *saved_tensors = ctx.saved_tensors
        saved = _SavedArrays(*map(to_numpy, saved_tensors))
        needs_grad_x, needs_grad_residual = ctx.needs_input_grad[:2]
        matrix, transposed_weight_scales = weight.transposed
        grad_output = grad_output.contiguous()
        row_count = grad_output.shape[0]
        worker_count = min(torch.get_num_threads(), row_count)
        grad_x = allocate_aligned((row_count if needs_grad_x else 0, matrix.output_count))
        grad_lora_a = torch.empty(worker_count, *lora_a.T.shape)
        grad_lora_b = torch.empty(worker_count, *lora_b.shape)
        arrays = BackwardArrays(
            quantized_x=saved.quantized_x,
            row_scales=saved.row_scales,
            side_inputs=saved.side_inputs,
            activation_grads=saved.activation_grads,
            inverse_input_scales=weight.inverse_input_scales,
            outlier_channels=weight.parameters.outlier_channels,
            output_scales=weight.output_scales,
            projection_offsets=weight.parameters.projection_offsets,
            transposed_weight_scales=transposed_weight_scales,
            transposed_lora_a=_to_transposed_array(lora_a),
            transposed_lora_b=_to_transposed_array(lora_b),
            grad_output=to_numpy(grad_output),
            grad_x=grad_x,
            grad_lora_a=to_numpy(grad_lora_a),
            grad_lora_b=to_numpy(grad_lora_b),
            grad_row_scales=np.empty(row_count, np.float32),
            grad_lora_hidden=np.empty((row_count, lora_a.shape[1]), np.float32),
        )
        quantized_grad = np.empty((row_count, matrix.depth), np.int8)
        matrix.run_backward(grad_x.view(np.int32), quantized_grad, tuple(arrays), worker_count)
        return (
            torch.from_numpy(grad_x) if needs_grad_x else None,
            grad_output if needs_grad_residual else None,
            grad_lora_a.sum(0).T,
            grad_lora_b.sum(0),
            None,
            None,
        )
