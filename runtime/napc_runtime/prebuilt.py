"""Loads the libraries that `napc compile --prebuild` put into a bundle, where this processor can run them."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from napc_runtime import pool, toolchain
from napc_runtime.bundle import POOL, Prebuilt, source_key
from napc_runtime.errors import BackendError
from napc_runtime.processors import PROCESSORS, this_machine, this_system

_descriptors: set[int] = set()  # that have named a library


class Libraries:
    """A network's thread pool and kernels: the fastest prebuilt ones that run here, else built for this processor."""

    def __init__(self, prebuilt: Prebuilt) -> None:
        self._prebuilt = prebuilt
        self._unfit = ""  # why the prebuilt ones are not in use
        self.chosen: str | None = None
        try:
            self._choose()
        except OSError as error:
            self._note_failure(error)
        if self.chosen is None:
            with self._explained():
                self.pool = pool.library()
            self.lanes: int = self.pool.napc_lanes()

    def kernels(self, source: str) -> ctypes.CDLL:
        if self.chosen and (content := self._prebuilt[self.chosen].get(source_key(source))):
            try:
                return load_library(content)
            except OSError as error:
                self._note_failure(error)
        with self._explained():
            return toolchain.build(source)

    def _choose(self) -> None:
        for short, processor in PROCESSORS.items():
            name = f"{this_system()}-{short}"
            if name in self._prebuilt and processor.machine == this_machine():
                own = pool.declared(load_library(self._prebuilt[name][POOL]))  # built for the machine's baseline
                if own.napc_processor_level() >= processor.level:
                    self.chosen, self.pool, self.lanes = name, own, processor.lanes
                    return
        if names := [name for name in self._prebuilt if not name.startswith("sm_")]:
            safe = f"{this_system()}-{'sse2' if this_machine() == 'x86_64' else 'neon'}"
            self._unfit = (
                f"the bundle is prebuilt for {', '.join(names)}, which this machine cannot run; "
                f"compile it with --prebuild-for {safe} too"
            )

    def _note_failure(self, error: OSError) -> None:
        self._unfit = (
            f"the bundle's prebuilt kernels do not load here ({error}); "
            "if the C library is older than where they were built, prebuild them with CC=ziglang"
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BackendError as error:
            if self._unfit:
                raise BackendError(f"{self._unfit}. Without them, {error}") from None
            raise


@functools.cache
def load_library(content: bytes) -> ctypes.CDLL:
    """On Linux from memory, since a container may have no folder that allows both writing and execution."""
    if hasattr(os, "memfd_create"):
        with suppress(OSError):  # the system forbids it, or has no /proc
            return _load_from_memory(content)
    return ctypes.CDLL(str(as_file(content, ".so")))


def _load_from_memory(content: bytes) -> ctypes.CDLL:
    # The loader answers a name that it has seen with the earlier library. So the descriptor stays open, and has a
    # new number even in a daemon, which has closed them all.
    descriptor = os.memfd_create("napc kernels")
    while descriptor in _descriptors:
        descriptor = os.dup(descriptor)
    try:
        with os.fdopen(descriptor, "wb", closefd=False) as file:
            file.write(content)
        library = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
    except OSError:
        os.close(descriptor)
        raise
    _descriptors.add(descriptor)
    return library


def as_file(content: bytes, suffix: str) -> Path:
    return toolchain.cached([hashlib.sha256(content).hexdigest()], suffix, lambda path: path.write_bytes(content))


def cubin_for(prebuilt: Prebuilt, source: str, capability: int) -> bytes | None:
    """A card runs the code of its own compute capability, such as 86, and of lower ones of the same major number."""
    for number in range(capability, capability // 10 * 10 - 1, -1):
        if cubin := prebuilt.get(f"sm_{number}", {}).get(source_key(source)):
            return cubin
    return None
