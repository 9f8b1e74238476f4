"""napc compiles Neural Abstraction Pyramids from YAML specs into CUDA and SIMD C."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from napc.driver import compile
    from napc.learn.trainer import train
    from napc.spec import SpecError
    from napc_runtime import ArgumentError, BackendError, BundleError, NapcError, Net

__all__ = ["ArgumentError", "BackendError", "BundleError", "NapcError", "Net", "SpecError", "compile", "train"]

_MODULES = {
    **dict.fromkeys(__all__, "napc_runtime"),
    "compile": "napc.driver",
    "train": "napc.learn.trainer",
    "SpecError": "napc.spec",
}


def __getattr__(name: str) -> Any:
    """Imports late, so that each command starts with only what it uses."""
    if name in ("jax", "torch"):
        return import_module(f"napc.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'napc' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
