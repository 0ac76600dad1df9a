"""The static backend: plain PyTorch on padded, fixed-shape batches, so that a whole step replays as one CUDA graph."""
