"""How every contender is checked and timed."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import platformdirs

from napc_runtime import NapcError

# In relative L2 error. A float32 sum over a large batch depends on its order by more than one example does.
TOLERANCE = 1e-3
# With operands rounded to TF32 or bfloat16, a check only stops a contender that computes something else.
ROUNDED_TOLERANCE = 0.25
TOLERANCES = {"float32": TOLERANCE, "bfloat16": ROUNDED_TOLERANCE}
MIN_CALLS = 3
WARM_UP_SHARE = 0.3
# Long enough for the idle threads of the previous contender to stop spinning.
SETTLE_SECONDS = 0.1
CACHE = platformdirs.user_cache_path("napc-peers")  # of what the peers have compiled

Clock = Callable[[Callable[[], object]], float]


class BenchmarkError(NapcError):
    """The comparison that was asked for cannot be made, or would mean nothing."""


@dataclass(frozen=True)
class Contender:
    call: Callable[[], Mapping[str, Any]]  # NumPy in, NumPy out
    resident: Callable[[], object]  # the same work on arrays that stay on the device
    comparable: Callable[[Mapping[str, Any]], Mapping[str, Any]] = dict  # a call's results as all contenders have them

    def results(self) -> dict[str, Any]:
        return dict(self.comparable(self.call()))


@dataclass(frozen=True)
class Row:
    """One contender's medians, or why it has none."""

    name: str
    seconds: float = math.nan  # NumPy in, NumPy out
    resident_seconds: float = math.nan  # CUDA backends only
    failure: str | None = None


def check(
    name: str,
    result: Mapping[str, Any],
    expected: Mapping[str, Any],
    tolerance: float = TOLERANCE,
    reference: str = "napc",
) -> float:
    """Returns the largest relative L2 error. `reference` is who gave what is expected."""
    # A gradient that cancels to zero, such as a bias's before a softmax, is all rounding error.
    floor = 1e-4 * max((_norm(wanted) for wanted in expected.values() if np.ndim(wanted)), default=0.0)
    largest = 0.0
    for key, wanted in expected.items():
        if not np.isfinite(wanted).all():
            raise BenchmarkError(f'"{key}" is not finite on random inputs, so results cannot be compared')
        if np.shape(result[key]) != np.shape(wanted):
            raise BenchmarkError(f'{name} gives "{key}" the shape {np.shape(result[key])}, not {np.shape(wanted)}')
        error = _norm(result[key] - wanted) / (max(_norm(wanted), floor) or 1.0)
        if not error <= tolerance:
            raise BenchmarkError(
                f'{name} and {reference} differ on "{key}" by {error:.1e} in relative L2 error, over {tolerance:g}; '
                "if the network amplifies rounding errors, compare fewer steps"
            )
        largest = max(largest, error)
    return largest


def _norm(values: Any) -> float:
    """Without BLAS, whose threads would still be spinning when the timing starts."""
    return math.sqrt(np.square(values, dtype=np.float64).sum())


def wall_clock(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def event_clock(call: Callable[[], object]) -> float:
    """Events on the default stream, which napc and PyTorch launch on; JAX's calls wait for its own."""
    from cupy import cuda

    start, end = cuda.Event(), cuda.Event()
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(cuda.get_elapsed_time(start, end)) / 1000


def sample(call: Callable[[], object], seconds: float, calls: int, clock: Clock = wall_clock) -> list[float]:
    """The times of at least so many calls, which last at least so long together."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < calls or time.perf_counter() < deadline:
        times.append(clock(call))
    return times


def median_seconds(call: Callable[[], object], budget: float, clock: Clock = wall_clock) -> float:
    """Warms up, then calls for `budget` seconds."""
    time.sleep(SETTLE_SECONDS)
    sample(call, budget * WARM_UP_SHARE, 1, clock)
    return statistics.median(sample(call, budget, MIN_CALLS, clock))


def cause(error: Exception) -> str:
    """In one short line, for a table."""
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def measure(name: str, contender: Contender, backend: str, budget: float) -> Row:
    clock = event_clock if backend == "cuda" else wall_clock
    resident = math.nan if backend == "cpu" else median_seconds(contender.resident, budget, clock)
    return Row(name, median_seconds(contender.call, budget, clock), resident)
