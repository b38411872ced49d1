"""Benchmarks of Farspan beside PyTorch. Run `python -m bench --help` from the root."""
