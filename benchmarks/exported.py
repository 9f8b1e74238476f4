"""Builds a C export as a shared library, and calls it through ctypes."""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import Any

import numpy as np

from napc_runtime import toolchain

_RESULTS = {"create": ctypes.c_void_p, "error": ctypes.c_char_p}


class Sizes(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("batch", "height", "width", "steps"))


class Span(ctypes.Structure):
    """napc_in and napc_out."""

    _fields_ = (("data", ctypes.c_void_p), ("count", ctypes.c_size_t))


class ExportError(Exception):
    """A status other than NAPC_OK, as "STATUS: message"."""


def span(array: Any) -> Span:
    """Of a NumPy array, a CuPy array or None."""
    made = Span()
    if array is not None:
        made = Span(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr, array.size)
    made.keeps = array
    return made


def spans(*arrays: Any) -> Any:
    made = (Span * len(arrays))(*map(span, arrays))
    made.keeps = arrays
    return made


def build(folder: Path, *options: str) -> Path:
    """Runs the export's own CMakeLists.txt, and returns the library."""
    binaries = folder / "build"
    toolchain.run(["cmake", "-S", str(folder), "-B", str(binaries), "-DBUILD_SHARED_LIBS=ON", *options])
    toolchain.run(["cmake", "--build", str(binaries)])
    (library,) = binaries.glob("libnapc_*")
    return library


class Exported:
    """A net. `net.run(...)` is `napc_NAME_run(net, ...)`, with a failure as an ExportError."""

    def __init__(self, library: Path) -> None:
        self.library, self._prefix = ctypes.CDLL(str(library)), library.stem.removeprefix("lib")
        for name, result in _RESULTS.items():
            self.function(name).restype = result
        self.handle = ctypes.c_void_p(self.function("create")())

    def function(self, name: str) -> Any:
        return getattr(self.library, f"{self._prefix}_{name}")

    def __getattr__(self, name: str) -> Any:
        function = self.function(name)

        def call(*arguments: Any) -> None:
            if (status := function(self.handle, *arguments)) and name not in ("reset", "destroy"):
                raise ExportError(f"{status}: {self.function('error')(self.handle).decode()}")

        return call
