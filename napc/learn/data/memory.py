"""The memory of a run's data: what cannot fit is refused before it is read or made."""

import numpy as np

from napc_runtime import ArgumentError
from napc_runtime.limits import usable_memory

_SURELY_FITS = 1 << 26  # bytes; asking for the limit reads several files
_LARGEST_REUSED = 31 << 20  # bytes; just under the limit of glibc's dynamic M_MMAP_THRESHOLD


def check_memory(needed: int, what: str, fix: str) -> None:
    """`needed` is in bytes."""
    if needed > _SURELY_FITS and needed > (memory := usable_memory()):
        raise ArgumentError(
            f"{what} needs {needed / 2**30:,.1f} GiB, and this machine has {memory / 2**30:,.1f} GiB; {fix}"
        )


def reuse_freed_arrays() -> None:
    """Saves a page fault for every 4 kB of an update's temporary arrays.

    glibc returns freed memory to the system, unless it has seen a larger block freed before.
    """
    np.empty(_LARGEST_REUSED, np.uint8)
