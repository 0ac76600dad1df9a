"""Tests of the float32 matrix product, against NumPy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from finetune.ops.cpu.kernels.matmul import matmul

seeds = st.integers(0, 1000)
sizes = st.integers(1, 150)


@given(seeds, st.integers(1, 20), sizes, sizes, st.booleans())
def test_matmul_matches_numpy(seed, row_count, inner_size, column_count, accumulate):
    generator = np.random.default_rng(seed)
    a = generator.normal(size=(inner_size, row_count)).astype(np.float32).T
    b = generator.normal(size=(inner_size, column_count)).astype(np.float32)
    output = generator.normal(size=(row_count, column_count)).astype(np.float32)
    expected = a @ b + output if accumulate else a @ b
    matmul(output, a, b, accumulate)
    assert np.allclose(output, expected, atol=1e-4)
