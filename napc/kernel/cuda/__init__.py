"""Builds the kernel IR of a CUDA schedule, starting from `module.py`."""
