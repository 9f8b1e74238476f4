"""The backends: where arrays live, and how a kernel starts."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import numpy as np

from napc_runtime import pool, toolchain
from napc_runtime.arguments import MOST_THREADS, unknown, whole_number
from napc_runtime.errors import ArgumentError, BackendError

Launcher = Callable[[str, int, int, int, bytes], None]  # kernel, blocks, threads, shared bytes, struct Call


class Cpu:
    name, target, integer = "cpu", "cpu", "l"  # `integer` is the struct code of the kernels' idx
    xp: Any = np
    pooled = True  # buffers are cut from one allocation

    def __init__(self, threads: int | None) -> None:
        self.threads = pool.usable_cores() if threads is None else whole_number("threads", threads, MOST_THREADS)

    def facts(self) -> dict[str, int]:
        """What guards and sizes may depend on."""
        return {"threads": self.threads, "lanes": pool.library().napc_lanes(), "shared_limit": 0}

    def memory(self) -> int:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        limit = Path("/sys/fs/cgroup/memory.max")
        return min(total, int(text)) if limit.exists() and (text := limit.read_text().strip()).isdigit() else total

    def queue(self) -> Hashable:
        """Calls on one queue run in order, so they can share their buffers."""
        return None

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def allocate(self, size: int) -> Any:
        return self.xp.empty(size, np.uint8)

    def load(self, source: str, shared: int) -> Launcher:
        library, parallel = toolchain.build(source), pool.library().napc_parallel

        def launch(kernel: str, blocks: int, threads: int, shared: int, call: bytes) -> None:
            if error := parallel(getattr(library, kernel), call, threads):
                raise BackendError(f"cannot start {threads} threads: {os.strerror(error)}; pass threads=1")

        return launch

    def record(self, launches: Callable[[], None]) -> Callable[[], None]:
        """Something that repeats these launches, as quickly as the device can."""
        return launches


class Simulated(Cpu):
    """Chooses plans as a large card would, and gives each buffer an allocation of its own, full of NaNs."""

    name, target, integer, pooled = "cuda-sim", "cuda", "i", False

    def facts(self) -> dict[str, int]:
        return {"processors": 132, "shared_limit": 227 << 10}

    def allocate(self, size: int) -> Any:
        return np.full(size, 255, np.uint8)

    def load(self, source: str, shared: int) -> Launcher:
        from napc_runtime.simulator import Module

        return Module(source).launch


def open_device(backend: str, threads: int | None) -> Cpu:
    if backend not in (known := ("auto", "cpu", "cuda", "cuda-sim")):
        raise ArgumentError(unknown("backend", backend, known))
    if backend == "cuda" or (backend == "auto" and _has_driver()):
        from napc_runtime.gpu import Gpu

        try:
            return Gpu(threads)
        except BackendError:
            if backend == "cuda":
                raise
    return Simulated(threads) if backend == "cuda-sim" else Cpu(threads)


def _has_driver() -> bool:
    """Much quicker than importing CuPy to ask."""
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False
