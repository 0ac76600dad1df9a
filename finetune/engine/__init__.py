"""Continuous batching: the scheduler, the KV cache, the model runners and the sampler."""
