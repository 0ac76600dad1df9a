"""Tests of quantization and the int8 GEMM, against NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.ops.cpu.int8_matrix import MATRIX_CLASSES, PackedInt8Matrix, quantize_matrix
from finetune.ops.cpu.kernels.quantize import CHUNK_SIZE, GRADIENT_CHUNK_SIZE, quantize_row_range
from finetune.ops.cpu.kernels.simd import CPU_FEATURES

DISTRIBUTIONS = {
    "normal": lambda generator, shape: generator.normal(size=shape),
    "constant rows": lambda generator, shape: np.ones(shape) * generator.choice([-1, 1], (shape[0], 1)),
    "random signs": lambda generator, shape: generator.choice([-1, 1], shape),
    "sparse": lambda generator, shape: generator.choice([0, 0, 0, 0, 0, 1], shape),
}
seeds = st.integers(0, 1000)
sizes = st.integers(1, 150)
distributions = st.sampled_from(list(DISTRIBUTIONS))
chunk_sizes = st.sampled_from([CHUNK_SIZE, GRADIENT_CHUNK_SIZE])


def sample_operands(distribution, seed, row_count, in_features, out_features):
    """Return an input of shape [row_count, in_features] and a weight of shape [out_features, in_features]."""
    generator = np.random.default_rng(seed)
    x = DISTRIBUTIONS[distribution](generator, (row_count, in_features))
    weight = DISTRIBUTIONS[distribution](generator, (out_features, in_features))
    return x.astype(np.float32), weight.astype(np.float32)


@given(seeds, sizes, sizes, sizes, distributions, st.sampled_from(MATRIX_CLASSES), chunk_sizes)
def test_int8_matmul_is_exact_at_quantization_bounds(
    seed, row_count, in_features, out_features, distribution, matrix_class, chunk_size
):
    x, weight = sample_operands(distribution, seed, row_count, in_features, out_features)
    channel_scales = np.ones(in_features, np.float32)
    matrix, weight_scales = quantize_matrix(weight, channel_scales, chunk_size, matrix_class)
    quantized_x = np.empty((row_count, matrix.depth), np.int8)
    row_scales = np.empty(row_count, np.float32)
    quantize_row_range(x, channel_scales, quantized_x, row_scales, 0, row_count, True, chunk_size)
    quantized_weight = np.rint(weight * (1 / weight_scales)[:, None]).astype(int)
    assert np.array_equal(matrix.multiply(quantized_x), quantized_x[:, :in_features].astype(int) @ quantized_weight.T)
    assert np.abs(quantized_x[:, :in_features] * row_scales[:, None] - x).max() <= 0.017 * np.abs(x).max() + 1e-9


@pytest.mark.skipif("avx512vnni" not in CPU_FEATURES, reason="without VNNI, the other tests cover the AVX2 kernel")
@given(seeds, sizes, sizes, sizes, distributions, chunk_sizes)
def test_avx2_gemm_matches_vnni(seed, row_count, in_features, out_features, distribution, chunk_size):
    from finetune.ops.cpu.kernels.gemm_avx2 import multiply_strip, pack_inputs

    x, weight = sample_operands(distribution, seed, row_count, in_features, out_features)
    channel_scales = np.ones(in_features, np.float32)
    matrix, _ = quantize_matrix(weight, channel_scales, chunk_size, PackedInt8Matrix)
    quantized_x = np.empty((row_count, matrix.depth), np.int8)
    quantize_row_range(x, channel_scales, quantized_x, np.empty(row_count, np.float32), 0, row_count, True, chunk_size)
    avx2_output = np.empty((row_count, out_features), np.int32)
    multiply_strip(avx2_output, pack_inputs(quantized_x, chunk_size // 4), matrix._panels, 0)
    assert np.array_equal(avx2_output, matrix.multiply(quantized_x))


@given(seeds, sizes, sizes)
def test_quantize_matrix_is_independent_of_memory_layout(seed, out_features, in_features):
    transposed_weight = np.random.default_rng(seed).normal(size=(in_features, out_features)).astype(np.float32).T
    channel_scales = np.ones(in_features, np.float32)
    matrix, scales = quantize_matrix(transposed_weight, channel_scales)
    expected_matrix, expected_scales = quantize_matrix(transposed_weight.copy(), channel_scales)
    assert np.array_equal(matrix.get_integers(), expected_matrix.get_integers())
    assert np.array_equal(scales, expected_scales)
