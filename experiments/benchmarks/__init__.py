"""Each module is a benchmark: `python -m experiments.benchmarks.NAME --help`."""
