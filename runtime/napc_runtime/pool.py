"""The process's thread pool (pool.c)."""

import ctypes
import functools
from pathlib import Path

from napc_runtime import toolchain


@functools.cache
def library() -> ctypes.CDLL:
    """`napc_parallel(work, call, threads)`, which returns 0 or an errno value, and `napc_lanes()`."""
    source = Path(__file__).with_name("pool.c").read_text(encoding="utf-8")
    pool = toolchain.build(source, flags=("-pthread", "-DNAPC_PROCESS_POOL"))
    pool.napc_parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long)
    pool.napc_lanes.argtypes = ()
    return pool
