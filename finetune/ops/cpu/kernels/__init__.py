"""CPU kernels, compiled by Numba.

The order in which an output element is summed depends only on its own row, so each row's result is bitwise
independent of the rest of the batch.

Numba's cache tracks only the file that defines a kernel. Delete `__pycache__` after editing a file that others import.
"""

import os

# Numba reads these variables once, on import. Its fallback threading layer aborts on calls from two threads.
os.environ.setdefault("NUMBA_THREADING_LAYER", "threadsafe")

# Importing torch first makes Numba share its OpenMP thread pool. Two pools would compete while spin-waiting.
import torch

os.environ.setdefault("NUMBA_NUM_THREADS", str(torch.get_num_threads()))
