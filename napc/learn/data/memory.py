"""Refuses data that cannot fit, before it is read or made."""

from napc_runtime import ArgumentError
from napc_runtime.limits import usable_memory

_SURELY_FITS = 1 << 26  # bytes; asking for the limit reads several files


def check_memory(needed: int, what: str, fix: str) -> None:
    """`needed` is in bytes."""
    if needed > _SURELY_FITS and needed > (memory := usable_memory()):
        raise ArgumentError(
            f"{what} needs {needed / 2**30:,.1f} GiB, and this machine has {memory / 2**30:,.1f} GiB; {fix}"
        )
