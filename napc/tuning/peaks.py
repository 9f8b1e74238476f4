"""The two limits of a processor's roofline, measured."""

from __future__ import annotations

import ctypes
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

from napc.bench.timing import wall_clock
from napc_runtime import toolchain

_TRIES = 10


def peak_flops(threads: int) -> float:
    """Of so many threads that do nothing but multiply and add."""
    return _best_rate("multiply_add", 4_000_000, threads)


def cache_bandwidth(threads: int) -> float:
    """Bytes read and written in a second, by so many threads that each copy within their second cache."""
    return _best_rate("copy_in_cache", 10_000, threads)


def _best_rate(function: str, rounds: int, threads: int) -> float:
    """The rounds take some ten milliseconds, beside which starting the threads does not count."""
    loop = getattr(toolchain.build((files("napc.templates") / "cpu" / "peaks.j2").read_text("utf-8")), function)
    loop.argtypes, loop.restype = (ctypes.c_long,), ctypes.c_double
    with ThreadPoolExecutor(threads) as pool:
        seconds = min(wall_clock(lambda: list(pool.map(loop, [rounds] * threads))) for _ in range(_TRIES))
    return float(loop(1) * rounds * threads / seconds)
