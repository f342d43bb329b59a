"""Benchmarks of Mixtura and other Gaussian mixture libraries: `python -m benchmarks --help`."""
