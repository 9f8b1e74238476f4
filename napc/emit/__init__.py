"""Prints a module as C or as CUDA. The printers decide nothing, and nothing reads what they print."""
