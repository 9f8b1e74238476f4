"""The process's thread pool (pool.c), and the number of threads that are worth starting."""

import contextlib
import ctypes
import functools
import os
from pathlib import Path

from napc_runtime import toolchain


@functools.cache
def library() -> ctypes.CDLL:
    """`napc_parallel(work, call, threads)`, which returns 0 or an errno value, and `napc_lanes()`."""
    source = Path(__file__).with_name("pool.c").read_text(encoding="utf-8")
    pool = toolchain.build(source, flags=("-pthread", "-DNAPC_PROCESS_POOL"))
    pool.napc_parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long)
    pool.napc_lanes.argtypes = ()
    return pool


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, cut to the CPU quota of its cgroup and of those above it."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    membership = root / "proc/self/cgroup"
    for line in os.fsdecode(membership.read_bytes()).splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 lists no controllers.
        mount, files = ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]) if controllers else ("", ["cpu.max"])
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            # A container sees only its own level, and a level without a quota says "max" or -1.
            with contextlib.suppress(OSError, ValueError):
                texts = [(root / "sys/fs/cgroup" / mount / level / file).read_text() for file in files]
                quota, period = map(int, " ".join(texts).split())
                if quota > 0:
                    limits.append(max(1, quota // period))
    return min(limits)
