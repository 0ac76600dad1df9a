"""Benchmarks of the service against other tools. docs/benchmarks.md describes the method."""
