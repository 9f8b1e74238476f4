"""Shows how a run is going: a bar on a terminal, and a line for each validation in a log file."""

from __future__ import annotations

import io
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from napc.learn.state import Record, State

_REDRAW_SECONDS = 0.25
_MOST_SECONDS = 1e12  # within what a timedelta holds


class Display:
    """Shows nothing."""

    def advanced(self, state: State, loss: float, done: float) -> None:
        """After each update. `done` is the part of the run that is over."""

    def recorded(self, state: State) -> None:
        """After each validation."""


class Lasting:
    """A stream whose reader may go away. What is written after a terminal or a pipe has closed is dropped."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            # Python flushes the stream again as it exits, and would make that failure the exit status.
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _Shown(Display):
    def __init__(self, bar: Progress) -> None:
        self._bar, self._task = bar, bar.add_task("building kernels", total=1, left="")
        self._first: tuple[float, float] | None = None  # the time and the part done, after the kernels were built
        self._drawn, self._left, self._losses = -math.inf, "", list[float]()

    def advanced(self, state: State, loss: float, done: float) -> None:
        now = time.monotonic()
        self._losses.append(loss)
        since, before = self._first = self._first or (now, done)
        if now - self._drawn < _REDRAW_SECONDS:
            return
        if done > before:
            seconds = min((now - since) * (1 - done) / (done - before), _MOST_SECONDS)
            self._left = f"{timedelta(seconds=round(seconds))} left"
        best = state.history[state.best]
        figures = _figures(loss=sum(self._losses) / len(self._losses), best=best.validation_loss, metric=best.metric)
        text = f"update {state.update:,}  {figures}"
        self._bar.update(self._task, description=text, completed=done, left=self._left, refresh=True)
        self._drawn, self._losses = now, []

    def recorded(self, state: State) -> None:
        if not self._bar.console.is_terminal and state.update:
            self._bar.console.out(f"{describe(state.history[-1])}  {self._left}".rstrip(), highlight=False)


def describe(record: Record) -> str:
    figures = _figures(loss=record.loss, validation=record.validation_loss, metric=record.metric)
    return f"update {record.update:,}  {figures}"


def _figures(**values: float) -> str:
    return "  ".join(f"{name} {value:#.4g}" for name, value in values.items() if not math.isnan(value))


@contextmanager
def displayed(wanted: bool) -> Iterator[Display]:
    if not wanted:
        yield Display()
        return
    console = Console(file=cast(TextIO, Lasting(getattr(sys.stderr, "rich_proxied_file", sys.stderr))))
    columns = TextColumn("{task.description}"), BarColumn(None), TaskProgressColumn(), TextColumn("{task.fields[left]}")
    # The loop redraws, because a thread that did would take a core from the kernels.
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
    with bar:
        yield _Shown(bar)
