"""Keeps other libraries' GPU arrays alive while queued kernels may still read them.

CuPy's own pool reuses memory in stream order. But when its view of another library's array dies, it calls that
library's deleter at once, and the memory may be overwritten from another stream.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

_MAX_PENDING = 64  # calls by which the host may run ahead while it holds their arrays

_lock = threading.Lock()
_pending: deque[tuple[Any, list[Any]]] = deque()  # an event, and the arrays that wait for it
_captured: list[Any] = []  # read by a graph that the caller is capturing, when events cannot be asked


def hold(cupy: Any, arrays: Iterable[Any]) -> None:
    """Until the work that is now queued on the current stream is done, and a later call finds it so."""
    pooled = cupy.cuda.memory.PooledMemory
    foreign = [a for a in arrays if isinstance(a, cupy.ndarray) and not isinstance(a.data.mem, pooled)]
    if not (foreign or _pending or _captured):
        return
    stream = cupy.cuda.get_current_stream()
    with _lock:
        if stream.ptr and stream.is_capturing():
            _captured.extend(foreign)
            return
        if foreign or _captured:
            event = cupy.cuda.Event(disable_timing=True)
            event.record(stream)
            _pending.append((event, foreign + _captured))
            _captured.clear()
        while _pending and (len(_pending) > _MAX_PENDING or _pending[0][0].done):
            _pending[0][0].synchronize()
            _pending.popleft()
