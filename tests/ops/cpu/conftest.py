"""Fixtures for the tests of the CPU kernels."""

import pytest

from finetune.ops.cpu.int8_matrix import MATRIX_CLASSES


@pytest.fixture(params=MATRIX_CLASSES)
def forced_matrix_class(request, monkeypatch):
    """Run the test once with each int8 matrix implementation."""
    monkeypatch.setattr("finetune.ops.cpu.int8_matrix.select_matrix_class", lambda: (request.param, 1))
