"""A plan: the source of one entry point for one target, with all that the runtime needs to launch it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from napc.codegen.tiles import Tile
from napc.ir.index import Index, Int, index, variable
from napc.ir.program import Operation, Program
from napc.ir.window import Tensor

BARRIERS = "barriers"  # the one buffer that kernels expect to find as they left it, and at first all zero


@dataclass(frozen=True)
class Launch:
    kernel: str
    blocks: Int  # nothing is launched if it is 0; on the CPU it is 1
    threads: Int
    shared: int = 0  # bytes


@dataclass(frozen=True)
class Loop:
    name: str
    begin: Int
    end: Int
    body: list[Step]


@dataclass(frozen=True)
class Branch:
    condition: Int
    body: list[Step]


@dataclass(frozen=True)
class Let:
    name: str
    value: Int


Step = Launch | Loop | Branch | Let


class Steps:
    """Collects a launch plan the way a `Writer` collects C."""

    def __init__(self) -> None:
        self.steps: list[Step] = []

    def add(self, step: Step) -> None:
        self.steps.append(step)

    def let(self, hint: str, value: Int) -> Int:
        self.add(Let(hint, value))
        return variable(hint)

    @contextmanager
    def _inside(self, step: Loop | Branch) -> Iterator[None]:
        self.add(step)
        outer, self.steps = self.steps, step.body
        yield
        self.steps = outer

    @contextmanager
    def loop(self, hint: str, begin: Index, end: Index) -> Iterator[Int]:
        with self._inside(Loop(hint, index(begin), index(end), [])):
            yield variable(hint)

    @contextmanager
    def when(self, condition: Int) -> Iterator[None]:
        with self._inside(Branch(condition, [])):
            yield


@dataclass(frozen=True)
class Part:
    """One operation of a kernel, for those who tune it."""

    operation: Operation
    function: str
    layout: str
    tile: Tile | None  # of an update


@dataclass(frozen=True)
class Plan:
    name: str
    program: Program
    source: str
    pointers: tuple[str, ...]  # the fields of the source's `struct Call`: these, then
    integers: tuple[str, ...]
    derived: Mapping[str, Int]  # from the call's sizes, in order
    buffers: Mapping[str, Int]  # bytes
    tables: Mapping[str, NDArray[Any]]
    steps: list[Step]
    kernels: Mapping[str, list[Part]] = field(default_factory=dict)
    shared: int = 0  # the most bytes of shared memory that a launch asks for
    symbols: Mapping[Tensor, str] = field(default_factory=dict)  # the name of each one's buffer, if it has one

    def manifest(self) -> dict[str, Any]:
        return {
            "pointers": list(self.pointers),
            "integers": list(self.integers),
            "derived": [[name, value.bare("python")] for name, value in self.derived.items()],
            "buffers": [[name, size.bare("python")] for name, size in self.buffers.items()],
            "zeroed": [name for name in self.buffers if name == BARRIERS],
            "shared": self.shared,
            "steps": [_describe(step) for step in self.steps],
        }


def _describe(step: Step) -> dict[str, Any]:
    match step:
        case Launch(kernel, blocks, threads, shared):
            sizes = {"blocks": blocks.bare("python"), "threads": threads.bare("python"), "shared": shared}
            return {"launch": kernel, **sizes}
        case Loop(name, begin, end, body):
            return {
                "for": name,
                "from": begin.bare("python"),
                "to": end.bare("python"),
                "do": [*map(_describe, body)],
            }
        case Branch(condition, body):
            return {"if": condition.bare("python"), "do": [*map(_describe, body)]}
        case Let(name, value):
            return {"let": name, "be": value.bare("python")}
