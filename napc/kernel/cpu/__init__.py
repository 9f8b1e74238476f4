"""Builds the kernel IR of a CPU schedule, starting from `module.py`."""
