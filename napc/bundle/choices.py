"""Which plans a network gets, and the guard under which the runtime takes each: the first that holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from math import lcm

from napc.codegen.cpu import build_cpu
from napc.codegen.cuda import DEVICE_THREADS, build_cuda
from napc.codegen.plan import Plan
from napc.codegen.target import BATCH
from napc.ir.index import TRUE, Int, ceil_div, round_up, select, variable
from napc.ir.lower import Size
from napc.ir.pipeline import ENTRIES, Entry, build_program
from napc.ir.program import HEIGHT, WIDTH, Program
from napc.schedule.layout import Layout, TargetLayout
from napc.spec.network import Feature, Network

LANES, THREADS, PROCESSORS = variable("lanes"), variable("threads"), variable("processors")
MOST_SHARED = 227 << 10  # bytes for one block, on the largest cards

_SWEEP_FROM = 4 << 20  # bytes of activities, above which they leave the cores' own caches
_EXAMPLES_UP_TO = 64 << 10  # cells times channels, above which a group of examples does
_HALVES_FROM = 500_000  # products in a step, above which two threads share a group with little waiting
_LAUNCH_PRODUCTS = 250_000  # what one multiprocessor multiplies in the time that a launch takes


@dataclass(frozen=True)
class Choice:
    name: str
    target: str
    entry: Entry
    kind: str
    size: Size
    guard: Int
    build: Callable[[], Plan]


@dataclass(frozen=True)
class _Sizes:
    """A class of image sizes."""

    name: str
    size: Size
    guard: Int


def choices(network: Network, layout: Layout) -> list[Choice]:
    chooser = _Chooser(network, layout)
    entries = [entry for entry in ENTRIES if entry != "gradient" or not chooser.is_ordered]
    return [c for entry in entries for c in (*chooser.cpu(entry, 16), *chooser.cpu(entry, 8), *chooser.cuda(entry))]


def fusing(own: TargetLayout) -> Callable[..., bool]:
    return lambda grid: own.of(grid.layer).fuse is not False


class _Chooser:
    def __init__(self, network: Network, layout: Layout) -> None:
        self.network, self.layout = network, layout
        self.program = cache(self._program)
        height, width = network.size_seen(network.size)
        fits = TRUE if network.tied else HEIGHT.equals(height) & WIDTH.equals(width)
        self.usual = _Sizes("usual", (Int(height), Int(width)), fits)

    def _program(self, target: str, entry: Entry, size: Size) -> Program:
        return build_program(self.network, entry, size, fusing(getattr(self.layout, target)))

    def general(self, entry: Entry) -> list[_Sizes]:
        """Classes that cover all sizes. Where every layer halves evenly, a wrapped border's adjoint is cheaper."""
        if self.network.tied:
            return [self.usual]
        features = self.network.features.values()
        unit = lcm(*(feature.scale or 1 for feature in features))
        even = _Sizes("even", (HEIGHT // unit * unit, WIDTH // unit * unit), (HEIGHT % unit + WIDTH % unit).equals(0))
        wraps = entry == "gradient" and unit > 1 and any(feature.border == "wrap" for feature in features)
        return [*[even] * wraps, _Sizes("any", (HEIGHT, WIDTH), TRUE)]

    def total(self, measure: Callable[[Feature, Int, Int], Int], size: Size) -> Int:
        """The sum over all features of a measure of the feature and its rows and columns."""
        features = self.network.features.values()
        sides = ([ceil_div(side, f.scale) if f.scale else Int(1) for side in size] for f in features)
        return sum((measure(f, *shape) for f, shape in zip(features, sides, strict=True)), Int(0))

    def values(self, size: Size) -> Int:
        return self.total(lambda feature, rows, columns: feature.count * rows * columns, size)

    def products(self, size: Size, lanes: int = 1) -> Int:
        """Multiplications in one step of one example, with rows rounded up to whole vectors."""

        def measure(feature: Feature, rows: Int, columns: Int) -> Int:
            each = sum(p.weights.shape[3] * p.window[0] * p.window[1] for p in feature.projections) + 10
            return feature.count * each * rows * round_up(columns, lanes)

        return self.total(measure, size)

    @cached_property
    def is_local(self) -> bool:
        """Whether every cell depends on nearby rows alone."""
        features = self.network.features.values()
        return not self.is_ordered and all(f.scale is not None and f.border != "wrap" for f in features)

    @cached_property
    def is_ordered(self) -> bool:
        """Whether some feature is updated a cell at a time, and so has no gradient."""
        return any(feature.update != "parallel" for feature in self.network.features.values())

    def choice(self, target: str, entry: Entry, kind: str, sizes: _Sizes, guard: Int, lanes: int = 0) -> Choice:
        name = "_".join([entry, kind, sizes.name, *[f"x{lanes}"] * bool(lanes)])
        builder = partial(build_cpu, lanes=lanes) if target == "cpu" else build_cuda

        def build() -> Plan:
            layout = replace(self.layout, history=self.layout.history_on(target))
            return builder(name, self.network, self.program(target, entry, sizes.size), layout, kind)

        return Choice(name, target, entry, kind, sizes.size, guard & sizes.guard, build)

    def cpu(self, entry: Entry, lanes: int) -> Iterator[Choice]:
        """The plans for 8 lanes run on any processor."""
        wanted, fits = self.layout.cpu.plan, LANES.equals(16) if lanes == 16 else TRUE
        for sizes in self.general(entry):
            values = self.values(sizes.size)
            if wanted == "examples" and not self.is_ordered:
                yield self.choice("cpu", entry, "examples", sizes, fits, lanes)
                continue
            if wanted is None and not self.is_ordered:
                # A thread's share is whole examples, or whole or half groups. Loads across columns cost a little more.
                groups, products = ceil_div(BATCH, lanes), self.products(sizes.size)
                halves = select(products > _HALVES_FROM, ceil_div(2 * groups, THREADS), 2 * ceil_div(groups, THREADS))
                across_examples = halves * (lanes // 2) * products
                across_columns = ceil_div(BATCH, THREADS) * self.products(sizes.size, lanes)
                better = (values <= _EXAMPLES_UP_TO) & (8 * across_examples <= 9 * across_columns)
                yield self.choice("cpu", entry, "examples", sizes, fits & better, lanes)
            if entry == "run" and self.is_local and wanted != "columns":
                large = TRUE if wanted == "sweep" else 4 * values > _SWEEP_FROM
                yield self.choice("cpu", entry, "sweep", sizes, fits & large, lanes)
                if wanted == "sweep":
                    continue
            yield self.choice("cpu", entry, "columns", sizes, fits, lanes)

    def cuda(self, entry: Entry) -> Iterator[Choice]:
        wanted, usual = self.layout.cuda.plan, self.usual
        whole_history = entry != "gradient" or (self.layout.history_on("cuda"), self.layout.memory) == (None, None)
        if wanted == "resident" or (
            wanted is None and whole_history and 4 * self.values(usual.size).constant <= MOST_SHARED
        ):
            # Resident leaves multiprocessors idle in its last round of examples; tiled pays for its launches.
            idle = ceil_div(BATCH, PROCESSORS) * PROCESSORS - BATCH
            better = idle * self.products(usual.size) <= 4 * _LAUNCH_PRODUCTS * PROCESSORS
            yield self.choice("cuda", entry, "resident", usual, TRUE if wanted else better)
        if entry == "run":
            yield self.choice("cuda", entry, "latency", usual, BATCH * self.values(usual.size) <= 32 * DEVICE_THREADS)
        if not self.network.tied:
            yield self.choice("cuda", entry, "tiled", usual, TRUE)
        for sizes in self.general(entry):
            yield self.choice("cuda", entry, "tiled", sizes, self.values(sizes.size) < 2**31)
