"""Runs compiled Neural Abstraction Pyramids, without the compiler.

It needs NumPy, safetensors and platformdirs, and CuPy on a GPU.
"""

from __future__ import annotations

from os import PathLike
from pathlib import Path

from napc_runtime.bundle import read_bundle
from napc_runtime.calls import State
from napc_runtime.errors import ArgumentError, BackendError, BundleError, NapcError
from napc_runtime.net import Net
from napc_runtime.parameters import WeightsSource
from napc_runtime.stream import Stream

__all__ = ["ArgumentError", "BackendError", "BundleError", "NapcError", "Net", "State", "Stream", "load"]


def load(
    folder: str | PathLike[str],
    backend: str = "auto",
    weights: WeightsSource | None = None,
    threads: int | None = None,
) -> Net:
    """Opens a bundle that `napc compile` wrote, with its own weights unless others are given.

    A bundle holds code that this process runs: load only those that you would run as programs.
    """
    bundle = read_bundle(Path(folder))
    return Net(bundle, backend, bundle.weights if weights is None else weights, threads)
