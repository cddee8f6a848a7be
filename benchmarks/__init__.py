"""Timings of effop beside its peers: `python -m benchmarks [topic ...] [--quick]`."""
