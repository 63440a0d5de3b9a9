"""Each peer and this package, side by side in one run: ``python -m benchmarks``."""
