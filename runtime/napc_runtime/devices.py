"""From a backend's name to its device."""

from __future__ import annotations

import ctypes

from napc_runtime.cpu import Cpu
from napc_runtime.device import Device
from napc_runtime.errors import ArgumentError, BackendError
from napc_runtime.gpu import Gpu
from napc_runtime.simulator import Simulated


def open_device(backend: str, threads: int | None) -> Device:
    if backend not in (known := ("auto", "cpu", "cuda", "cuda-sim")):
        raise ArgumentError(f'no backend "{backend}"; choose from {", ".join(known)}')
    if backend == "cuda" or (backend == "auto" and _has_driver()):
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
