"""What the runtime asks of a backend: where arrays live, and how a kernel starts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from ctypes import addressof, c_char
from types import MappingProxyType
from typing import Any

import numpy as np

from napc_runtime import limits
from napc_runtime.arguments import MAX_THREADS, whole_number
from napc_runtime.bundle import Prebuilt

Launcher = Callable[[str, int, int, int, bytes], None]  # kernel, blocks, threads, shared bytes, struct Call


class Device(ABC):
    """The defaults are those of a device whose arrays are NumPy's, and whose launches return when they are done."""

    name: str  # of the backend
    target: str  # whose plans it runs
    integer: str  # the struct code of the kernels' idx
    xp: Any = np
    pooled = True  # buffers are cut from one allocation
    prebuilt: Prebuilt = MappingProxyType({})  # of the network's bundle
    _memory = 0  # bytes, once they have been read

    def __init__(self, threads: int | None) -> None:
        self.threads = limits.usable_cores() if threads is None else whole_number("threads", threads, MAX_THREADS)

    @abstractmethod
    def facts(self) -> dict[str, int]:
        """What guards and sizes may depend on."""

    @abstractmethod
    def load(self, source: str, shared: int) -> Launcher: ...

    def memory(self) -> int:
        self._memory = self._memory or limits.usable_memory()
        return self._memory

    def queue(self) -> Hashable:
        """Calls on one queue run in order, so they can share their buffers."""
        return None

    def address(self, array: Any) -> int:
        if array.flags.writeable and array.size:  # three times as quick, which a call of microseconds notices
            return addressof(c_char.from_buffer(array))
        return int(array.ctypes.data)

    def allocate(self, size: int) -> Any:
        return self.xp.empty(size, np.uint8)

    def release_unused(self) -> None:  # noqa: B027
        """Gives other programs the memory that no array holds any more."""

    def wait(self) -> None:  # noqa: B027
        """Until the queue's work is done, or Ctrl-C."""

    def record(self, launches: Callable[[], None]) -> Callable[[], None]:
        """Something that repeats these launches, as quickly as the device can."""
        return launches

    def watch(self, launches: Callable[[], None], stop: Any) -> bool:
        """Makes launches that may take long, so that Ctrl-C ends them; their kernels return once `stop[0]` is set.
        Returns whether they were quick enough to need no watching."""
        launches()
        return True
