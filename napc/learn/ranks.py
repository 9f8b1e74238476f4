"""The processes of a data-parallel run. Outside `mpirun` there is one, and mpi4py is never imported."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from napc_runtime import BackendError

T = TypeVar("T")

_LAUNCHED = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")  # by MPICH and Intel MPI, Slurm, Open MPI


def to_host(array: Any) -> NDArray[Any]:
    return np.asarray(array.get() if hasattr(array, "get") else array)


class Ranks:
    """A single process."""

    rank, count = 0, 1
    local_rank, local_count = 0, 1  # on this machine

    def share(self, size: int) -> tuple[int, int]:
        """This rank's part of range(size). Rank 0's is never empty."""
        return -(-size * self.rank // self.count), -(-size * (self.rank + 1) // self.count)

    def sum(self, array: T) -> T:
        """Over the ranks, in place."""
        return array

    def largest(self, *values: float) -> tuple[float, ...]:
        return values

    def from_first(self, value: T) -> T:
        """Rank 0's value. No rank goes on before rank 0 has come here."""
        return value


class _Mpi(Ranks):
    def __init__(self, mpi: Any) -> None:
        self._mpi, self._world = mpi, mpi.COMM_WORLD
        self.rank, self.count = self._world.rank, self._world.size
        machine = self._world.Split_type(mpi.COMM_TYPE_SHARED)
        self.local_rank, self.local_count = machine.rank, machine.size
        machine.Free()

    def sum(self, array: Any) -> Any:
        # Through the host, because not every MPI reads a GPU's memory and a gradient is small.
        host = to_host(array)
        self._world.Allreduce(self._mpi.IN_PLACE, host)
        if not isinstance(array, np.ndarray):
            array.set(host)
        return array

    def largest(self, *values: float) -> tuple[float, ...]:
        array = np.array(values, float)
        self._world.Allreduce(self._mpi.IN_PLACE, array, self._mpi.MAX)
        return tuple(array.tolist())

    def from_first(self, value: T) -> T:
        first: T = self._world.bcast(value)
        return first


@contextmanager
def joined() -> Iterator[Ranks]:
    if not any(name in os.environ for name in _LAUNCHED):
        yield Ranks()
        return
    try:
        from mpi4py import MPI
        from mpi4py.run import set_abort_status
    except (ImportError, RuntimeError) as error:
        raise BackendError(f"training under mpirun needs mpi4py ({error}); run: pip install 'napc[mpi]'") from None
    started = int(os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE") or MPI.COMM_WORLD.size)
    if started != MPI.COMM_WORLD.size:
        raise BackendError(
            f"mpirun started {started} ranks, but mpi4py sees {MPI.COMM_WORLD.size}; "
            "use the mpirun of the MPI library that mpi4py loads"
        )
    try:
        yield _Mpi(MPI)
    except BaseException:
        # Otherwise this process would wait for the others as it exits, while they wait for its gradient.
        set_abort_status(1)
        raise
