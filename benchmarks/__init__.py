"""Benchmarks, each run as `python -m benchmarks.NAME DATA`. docs/benchmarks.md has the method and the figures."""
