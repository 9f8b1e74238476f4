"""From a program to C and CUDA source with its launch plan."""
