"""Benchmarks, each run as `python -m benchmarks.NAME DATA`. The docs have the methods and the figures."""
