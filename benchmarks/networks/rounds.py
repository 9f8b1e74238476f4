"""Checks and times the engines on one task, on the CPU. They take turns, so that a slow minute falls on all."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing import get_context
from typing import Any

import torch

from benchmarks.networks.contenders import CPU_PEERS, Engine
from benchmarks.networks.task import Task
from napc.bench.timing import SETTLE_SECONDS, TOLERANCES, BenchmarkError, cause, check, sample

# A peer that is so much slower than another of its precision, after so many rounds, sits the other rounds out.
_GIVE_UP_RATIO, _FULL_ROUNDS = 1.5, 2
_REFERENCE = CPU_PEERS["eager"]


@dataclass
class Entry:
    engine: Engine
    rounds: list[float] = field(default_factory=list)  # the median seconds of each
    error: float = math.nan
    failure: str | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)


def compete(
    tasks: Sequence[Task], engines: Sequence[Engine], threads: int, budget: float, rounds: int
) -> Iterator[list[Entry]]:
    """For each task, an entry for each engine that suits it. `budget` is an engine's seconds in all rounds together."""
    with ExitStack() as stack:
        # A process for each library keeps their thread pools apart, and lets them get ready side by side.
        processes = {
            library: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"), _REFERENCE.configure, (threads,)))
            for library in dict.fromkeys(engine.library for engine in (_REFERENCE, *engines))
        }
        for task in tasks:
            entries = [Entry(engine) for engine in engines if engine.suits(task)]
            _prepare_all(processes, task, entries, threads)
            for number in range(rounds):
                for entry in _still_in(entries, number):
                    timed = processes[entry.engine.library].submit(_time, _key(entry.engine), budget / rounds)
                    entry.rounds.append(timed.result())
            for process in processes.values():
                process.submit(_forget).result()
            yield entries


def _prepare_all(processes: dict[str, ProcessPoolExecutor], task: Task, entries: list[Entry], threads: int) -> None:
    """Every engine has to give the results of the original model in eager PyTorch."""
    engines = {_key(engine): engine for engine in (_REFERENCE, *(entry.engine for entry in entries))}
    found = {key: processes[e.library].submit(_prepare, e, task, threads) for key, e in engines.items()}
    expected = found[_key(_REFERENCE)].result()
    for entry in entries:
        try:
            results = found[_key(entry.engine)].result()
            tolerance = TOLERANCES[entry.engine.precision]
            entry.error = check(entry.engine.title, results, expected, tolerance, _REFERENCE.title)
        except BenchmarkError as error:
            entry.failure = str(error)
        except Exception as error:  # whatever one engine raises must not cost the others
            entry.failure = cause(error)


def _still_in(entries: list[Entry], number: int) -> list[Entry]:
    working = [entry for entry in entries if not entry.failure and len(entry.rounds) == number]
    if number != _FULL_ROUNDS:
        return working
    peers = [entry for entry in working if entry.engine.library != "napc"]

    def is_far_slower(entry: Entry) -> bool:
        best = min(min(peer.rounds) for peer in peers if peer.engine.precision == entry.engine.precision)
        return min(entry.rounds) > _GIVE_UP_RATIO * best

    return [entry for entry in working if entry not in peers or not is_far_slower(entry)]


def _key(engine: Engine) -> str:
    return f"{engine.title} in {engine.precision}"


# What follows runs in the libraries' processes.

_calls: dict[str, Callable[[], object]] = {}


def _prepare(engine: Engine, task: Task, threads: int) -> dict[str, Any]:
    contender = engine.contender(task, "cpu", threads)
    _calls[_key(engine)] = contender.call
    return contender.results()


def _time(key: str, seconds: float) -> float:
    time.sleep(SETTLE_SECONDS)
    return statistics.median_low(sample(_calls[key], seconds, 1))


def _forget() -> None:
    _calls.clear()
    torch.compiler.reset()  # other tasks use the same `forward`, of which PyTorch compiles only a few versions
