"""What goes wrong with one file of `napc run` is reported, and the other files are still processed."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from napc.cli.terminal import one_line
from napc_runtime import ArgumentError


@contextmanager
def noting(faults: list[str], place: str) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        faults.append(str(error))
    except MemoryError:
        faults.append(f"{place}: there is too little memory for it; cut it into parts, or reduce its resolution")


def report(faults: list[str]) -> bool:
    """Prints them, and returns whether there are any."""
    for fault in faults:
        print(one_line(fault), file=sys.stderr)
    return bool(faults)


def warn_of_nans(planes: Any, path: Path) -> None:
    if np.isnan(planes.min()):
        warnings.warn(f"{path}: the result holds NaNs, which a picture shows as black", stacklevel=1)
