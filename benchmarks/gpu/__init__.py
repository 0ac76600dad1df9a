"""Correctness checks and throughput benchmarks for CUDA that need no download or server: python -m benchmarks.gpu."""
