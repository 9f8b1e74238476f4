"""Which plans a network gets, and the guard under which the runtime takes each: the first that holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from math import inf, lcm

from napc.bundle.plan import Plan
from napc.ir.index import TRUE, Int, ceil_div, minimum, round_up, select, variable
from napc.ir.lower import Size
from napc.ir.pipeline import ENTRIES, Entry, Pass, build_program
from napc.ir.program import HEIGHT, WIDTH, Update
from napc.ir.totals import totals_in_a_row
from napc.schedule.analysis import Analysis
from napc.schedule.cpu import machine as cpu
from napc.schedule.cpu import winograd_choice
from napc.schedule.cpu.schedule import CpuSchedule, schedule_cpu
from napc.schedule.cpu.sweep import obstacle_to_sweep
from napc.schedule.cpu.teams import THREADS
from napc.schedule.cuda import machine as gpu
from napc.schedule.cuda.regions import regions_fit
from napc.schedule.cuda.schedule import CudaSchedule, schedule_cuda
from napc.schedule.history import memory_limit
from napc.schedule.layout import Case, Layout
from napc.schedule.schedule import BATCH, Kind
from napc.schedule.storage import FLOAT_BYTES
from napc.spec.network import Network

LANES, PROCESSORS = variable("lanes"), variable("processors")
HAS_TENSOR_CORES = variable("shared_limit") >= gpu.LEAST_SHARED_WITH_MMA
Passes = tuple[Pass, ...]
_Analyser = Callable[[Entry, Size, frozenset[str], Passes], Analysis]


@dataclass(frozen=True)
class _Sizes:
    """A class of image sizes."""

    name: str
    size: Size
    guard: Int


def choices(
    network: Network, layout: Layout, lanes: Sequence[int] = cpu.BUNDLED_LANES, entries: Sequence[Entry] = ENTRIES
) -> list[Plan]:
    """The last of the vector widths serves every processor that has none of the others."""
    analysis, plans = cache(partial(_analysis, network)), list[Plan]()
    choosers = {target: list(_choosers(network, layout, target, analysis)) for target in ("cpu", "cuda")}
    for entry in ("run",) if network.is_serial else entries:
        for width in lanes:
            for chooser in (chooser for chooser in choosers["cpu"] if chooser.serves(entry, width)):
                plans += chooser.cpu(entry, width, TRUE if width == lanes[-1] else LANES.equals(width))
        for chooser in (chooser for chooser in choosers["cuda"] if chooser.serves(entry)):
            plans += chooser.cuda(entry)
    return plans


def _analysis(network: Network, entry: Entry, size: Size, unfused: frozenset[str], optional: Passes) -> Analysis:
    program = build_program(network, entry, size, lambda grid: grid.layer not in unfused, optional)
    return Analysis(program, network.size, network.steps)


def _choosers(network: Network, layout: Layout, target: str, analysis: _Analyser) -> Iterator[_Chooser]:
    """One for each of the layout's cases, and one for all other calls."""
    for number, case in enumerate(layout.of(target).calls, 1):
        yield _Chooser(network, layout.on(target, case.layout), analysis, case, f"_case{number}")
    yield _Chooser(network, layout, analysis, Case(None, {}, layout.of(target)), "")


class _Chooser:
    def __init__(self, network: Network, layout: Layout, analysis: _Analyser, case: Case, suffix: str) -> None:
        self.network, self.layout, self.analysis, self.case, self.suffix = network, layout, analysis, case, suffix
        self.with_winograd = cache(self._with_winograd)
        self.guard = TRUE
        for name, (least, most) in case.ranges.items():
            self.guard &= (variable(name) >= least) & (variable(name) <= most)
        height, width = network.size_seen(network.size)
        fits = TRUE if network.tied else HEIGHT.equals(height) & WIDTH.equals(width)
        self.usual = _Sizes("usual", (Int(height), Int(width)), fits)
        # For a cell at each scale, in one step:
        self.channels, self.work = Counter[int | None](), Counter[int | None]()
        for feature in network.features.values():
            each = sum(p.weights.shape[3] * p.window[0] * p.window[1] for p in feature.projections)
            self.channels[feature.scale] += feature.count
            self.work[feature.scale] += feature.count * (each + cpu.FEATURE_OVERHEAD)

    def serves(self, entry: Entry, lanes: int | None = None) -> bool:
        least, most = self.case.ranges.get("lanes", (0, inf))
        return self.case.gradient in (None, entry == "gradient") and (lanes is None or least <= lanes <= most)

    def _with_winograd(self, plain: Analysis, is_swept: bool) -> Analysis:
        """Winograd's windows get updates of their own."""
        asked, is_fused = self.layout.cpu.settings(plain.program), not self.layout.cpu.unfused(self.network)

        def wanted(update: Update) -> bool | None:
            return asked[update].winograd if is_fused else bool(asked[update].winograd)

        program = winograd_choice.separate(plain.program, lambda grid: plain.likely_shape(grid, is_swept), wanted)
        return plain if program is plain.program else Analysis(program, self.network.size, self.network.steps)

    def optional(self, entry: Entry, kind: Kind) -> Passes:
        """Only those that may change something, so that plans share their program where they can."""
        features, in_columns = self.network.features.values(), kind in ("columns", "sweep")
        has_phases = any(p.direction == "backward" and min(p.window) > 1 for f in features for p in f.projections)
        section = self.case.layout
        is_fused = not section.unfused(self.network)
        may_unshuffle, may_compact = (
            is_fused if asked is None else asked for asked in (section.unshuffle, section.compact)
        )
        wanted: dict[Pass, bool] = {
            "unshuffle": may_unshuffle and in_columns and has_phases,
            "compact": may_compact and kind not in ("examples", "resident") and any(f.where for f in features),
            "totals": kind == "sweep" and any(f.scale is None or f.normalize for f in features),
        }
        return tuple(name for name, is_wanted in wanted.items() if is_wanted)

    def general(self, entry: Entry) -> Iterator[_Sizes]:
        """Classes that cover all sizes. Where every layer halves evenly, a wrapped border's adjoint is cheaper."""
        if self.network.tied:
            yield self.usual
            return
        unit = lcm(*(feature.scale or 1 for feature in self.network.features.values()))
        if entry == "gradient" and unit > 1 and self.network.wraps:
            yield _Sizes(
                "even", (HEIGHT // unit * unit, WIDTH // unit * unit), (HEIGHT % unit + WIDTH % unit).equals(0)
            )
        yield _Sizes("any", (HEIGHT, WIDTH), TRUE)

    def values(self, size: Size) -> Int:
        return _over_cells(self.channels, size, 1)

    def stored(self, size: Size) -> Int:
        """Those values that have a place for every cell, which the lists under a mask do not."""
        optional = self.optional("run", "sweep")
        if "compact" not in optional:
            return self.values(size)
        program = self.analysis("run", size, self.layout.cpu.unfused(self.network), optional).program
        return sum((t.channels * t.grid.rows * t.grid.columns for t in program.tensors if not t.grid.mask), Int(0))

    def products(self, size: Size, lanes: int = 1) -> Int:
        """Multiplications in one step of one example, with rows rounded up to whole vectors."""
        return _over_cells(self.work, size, lanes)

    @cached_property
    def sweep_from(self) -> Int | None:
        """Bytes of activities above which a run is a sweep; None if it cannot be one."""
        if self.network.is_serial or obstacle_to_sweep(self.network):
            return None
        totals = totals_in_a_row(self.network) or 0
        # Under a limit on memory, it is also the plan that needs least.
        needed = memory_limit(self.layout) // cpu.ALL_PER_ACTIVITY
        if totals > cpu.FEW_PASSES:
            return needed
        return minimum(Int(cpu.PASSES_FROM) // minimum(BATCH, THREADS) if totals else cpu.SWEEP_FROM, needed)

    def plan(
        self, target: str, entry: Entry, kind: Kind, sizes: _Sizes, guard: Int, lanes: int = 0, mma: bool = False
    ) -> Plan:
        unfused, optional = self.layout.of(target).unfused(self.network), self.optional(entry, kind)
        has_regions = target == "cuda" and "compact" in optional
        if has_regions and not regions_fit(self.analysis(entry, sizes.size, unfused, optional).program):
            optional = ()

        def decide() -> CpuSchedule | CudaSchedule:
            layout = replace(self.layout, history=self.layout.history_on(target))
            analysis = self.analysis(entry, sizes.size, unfused, optional)
            if kind in ("columns", "sweep"):
                analysis = self.with_winograd(analysis, kind == "sweep")
            if target == "cuda":
                return schedule_cuda(analysis, layout, kind, mma)
            return schedule_cpu(analysis, layout, kind, lanes, self.network.precision == "bfloat16")

        variant = f"_x{lanes}" if lanes else "_mma" if mma else ""
        name = f"{entry}_{kind}_{sizes.name}{variant}{self.suffix}"
        guard &= sizes.guard & self.guard
        return Plan(self.network.name, name, target, entry, kind, lanes, sizes.size, optional, guard, decide)

    def cpu(self, entry: Entry, lanes: int, fits: Int) -> Iterator[Plan]:
        wanted = self.layout.cpu.plan
        for sizes in self.general(entry):
            values = self.values(sizes.size)
            if wanted == "examples" and not self.network.is_serial:
                yield self.plan("cpu", entry, "examples", sizes, fits, lanes)
                continue
            if wanted is None and not self.network.is_serial:
                # A thread's share is whole examples, or whole or half groups.
                groups, products = ceil_div(BATCH, lanes), self.products(sizes.size)
                halves = select(
                    products > cpu.HALVES_FROM, ceil_div(2 * groups, THREADS), 2 * ceil_div(groups, THREADS)
                )
                across_examples = halves * (lanes // 2) * products * cpu.COLUMNS_COST[1]
                across_columns = ceil_div(BATCH, THREADS) * self.products(sizes.size, lanes) * cpu.COLUMNS_COST[0]
                better = (values <= cpu.EXAMPLES_UP_TO) & (across_examples <= across_columns)
                yield self.plan("cpu", entry, "examples", sizes, fits & better, lanes)
            if entry == "run" and self.sweep_from is not None and wanted != "columns":
                large = TRUE if wanted == "sweep" else FLOAT_BYTES * self.stored(sizes.size) > self.sweep_from
                yield self.plan("cpu", entry, "sweep", sizes, fits & large, lanes)
                if wanted == "sweep":
                    continue
            yield self.plan("cpu", entry, "columns", sizes, fits, lanes)

    def cuda(self, entry: Entry) -> Iterator[Plan]:
        wanted, usual, values = self.layout.cuda.plan, self.usual, self.values(self.usual.size)
        whole_history = entry != "gradient" or (self.layout.history_on("cuda"), self.layout.memory) == (None, None)
        if wanted == "resident":
            yield self.plan("cuda", entry, "resident", usual, TRUE)
        elif wanted is None and whole_history and FLOAT_BYTES * values.constant <= gpu.MOST_SHARED:
            # Resident leaves multiprocessors idle in its last round of examples; tiled pays for its launches.
            idle = ceil_div(BATCH, PROCESSORS) * PROCESSORS - BATCH
            better = idle * self.products(usual.size) <= gpu.LAUNCHES_A_STEP * gpu.LAUNCH_PRODUCTS * PROCESSORS
            yield self.plan("cuda", entry, "resident", usual, better)
        # Fixed stencils on large images wait for memory, and gain nothing by knowing their size.
        is_stencils = not self.network.parameters and values.constant >= gpu.LARGE_IMAGE_VALUES
        tiled = [] if self.network.tied or is_stencils else [(usual, TRUE)]
        tiled += [
            (each, _over_cells(self.channels, each.size, gpu.CHUNK) < gpu.INDEX_LIMIT) for each in self.general(entry)
        ]
        if wanted == "latency" and entry == "run":
            yield self.plan("cuda", entry, "latency", usual, TRUE)
        if self.has_bfloat16_matrices:
            yield from (self.plan("cuda", entry, "tiled", s, fits & HAS_TENSOR_CORES, mma=True) for s, fits in tiled)
        if wanted != "latency" and entry == "run":
            yield self.plan("cuda", entry, "latency", usual, BATCH * values <= gpu.LATENCY_UP_TO)
        yield from (self.plan("cuda", entry, "tiled", sizes, fits) for sizes, fits in tiled)

    @property
    def has_bfloat16_matrices(self) -> bool:
        sides = (min(f.count, p.weights.shape[3]) for f in self.network.features.values() for p in f.projections)
        return self.network.precision == "bfloat16" and max(sides, default=0) >= gpu.MMA_COLUMNS


def _over_cells(each: Counter[int | None], size: Size, lanes: int) -> Int:
    total = Int(0)
    for scale, count in each.items():
        rows, columns = (ceil_div(side, scale) if scale else Int(1) for side in size)
        total += count * rows * round_up(columns, lanes)
    return total
