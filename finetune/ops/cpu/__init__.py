"""The CPU backend: int8 linear layers, attention, norm and loss on Numba kernels."""
