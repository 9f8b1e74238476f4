"""The `cpu` backend."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import Any

from napc_runtime.device import Device, Launcher
from napc_runtime.errors import BackendError
from napc_runtime.prebuilt import Libraries

_QUICK_SECONDS = 0.1  # a call that Ctrl-C can wait for; starting a thread costs a thousandth of that
_STOPPING_SECONDS = 0.5  # after which kernels that are deep in one step are left to stop by themselves


class Cpu(Device):
    name, target, integer = "cpu", "cpu", "l"
    _libraries: Libraries | None = None

    @property
    def libraries(self) -> Libraries:
        """Made by the first call. `cached_property` has a lock in Python 3.11, which a fork could find held."""
        if self._libraries is None:
            self._libraries = Libraries(self.prebuilt)
        return self._libraries

    def facts(self) -> dict[str, int]:
        return {"threads": self.threads, "lanes": self.libraries.lanes, "shared_limit": 0}

    def load(self, source: str, shared: int) -> Launcher:
        library, parallel = self.libraries.kernels(source), self.libraries.pool.napc_parallel

        def launch(kernel: str, blocks: int, threads: int, shared: int, call: bytes) -> None:
            if error := parallel(getattr(library, kernel), call, threads):
                raise BackendError(f"cannot start {threads} threads: {os.strerror(error)}; pass threads=1")

        return launch

    def watch(self, launches: Callable[[], None], stop: Any) -> bool:
        began = time.monotonic()
        if threading.current_thread() is threading.main_thread():
            _run_aside(launches, stop)
        else:
            launches()
        return time.monotonic() - began < _QUICK_SECONDS


def _run_aside(launches: Callable[[], None], stop: Any) -> None:
    """Python handles signals on the main thread alone, and not inside a C function, so another thread calls that.
    A handler that raises stops the kernels; one that returns lets them finish."""
    done, errors = threading.Event(), list[Exception]()

    def work() -> None:
        try:
            launches()
        except Exception as error:
            errors.append(error)
        finally:
            done.set()

    try:
        try:
            threading.Thread(target=work, name="napc call", daemon=True).start()
        except RuntimeError:  # the process may have no more threads, or is ending
            work()
        # A signal that the system gives to another thread does not end a wait.
        while not done.wait(_QUICK_SECONDS):
            pass
    except BaseException:
        stop[0] = 1
        done.wait(_STOPPING_SECONDS)
        raise
    if errors:
        raise errors[0]
