"""Benchmarks and studies. Not installed."""
