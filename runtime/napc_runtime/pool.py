"""The process's thread pool (pool.c), with what tells the processor's level (processor.c)."""

import ctypes
import functools
from pathlib import Path

from napc_runtime import toolchain

FLAGS = ("-pthread", "-DNAPC_PROCESS_POOL")


def source() -> str:
    return "\n".join(Path(__file__).with_name(name).read_text(encoding="utf-8") for name in ("pool.c", "processor.c"))


@functools.cache
def library() -> ctypes.CDLL:
    """Built for this processor."""
    return declared(toolchain.build(source(), flags=FLAGS))


def declared(pool: ctypes.CDLL) -> ctypes.CDLL:
    """`napc_parallel(work, call, threads)` returns 0 or an errno value. Prebuilt bundles bring a pool of their own,
    so this function and `napc_processor_level()` are part of their format."""
    pool.napc_parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long)
    return pool
