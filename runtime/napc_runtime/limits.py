"""The cores and the memory that this process may use, inside a container or not."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

MEMBERSHIP, MOUNT = "proc/self/cgroup", "sys/fs/cgroup"
# By controller, the files that hold its limit in version 1 of cgroups, and in version 2.
LIMIT_FILES: dict[str, tuple[Sequence[str], Sequence[str]]] = {
    "cpu": (("cpu.cfs_quota_us", "cpu.cfs_period_us"), ("cpu.max",)),
    "memory": (("memory.limit_in_bytes",), ("memory.max",)),
}


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, cut to its CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *(max(1, quota // period) for quota, period in _limits("cpu", root))])


def usable_memory(root: Path = Path("/")) -> int:
    """In bytes. The C export works it out in the same way."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(limit for (limit,) in _limits("memory", root))])


def _limits(controller: str, root: Path) -> Iterator[Sequence[int]]:
    """The numbers of each limit on this process's cgroup and on those above it."""
    try:
        lines = os.fsdecode((root / MEMBERSHIP).read_bytes()).splitlines()
    except OSError:
        return
    version_1, version_2 = LIMIT_FILES[controller]
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers:  # version 2 lists none
            mount, files = root / MOUNT, version_2
        elif controller in controllers.split(","):
            mount, files = root / MOUNT / controller, version_1
        else:
            continue
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            # A container sees only its own level, and a level without a limit says "max" or -1.
            with contextlib.suppress(OSError, ValueError):
                numbers = [int(word) for file in files for word in (mount / level / file).read_text().split()]
                if min(numbers) > 0:
                    yield numbers
