"""Passing tensors to the kernels, which take NumPy arrays."""

import numpy as np
from torch import Tensor


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Return an array that shares the tensor's memory."""
    return (tensor.detach() if tensor.requires_grad else tensor).numpy()
