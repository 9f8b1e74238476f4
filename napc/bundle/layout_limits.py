"""What rules a layout out: a limit of the hardware, a plan that cannot run the network, a setting with no effect."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import takewhile
from math import ceil, log, prod

from napc.bundle.choices import choices
from napc.bundle.dry_run import dry_run
from napc.ir.index import Int
from napc.ir.pipeline import ENTRIES, Entry, build_program
from napc.ir.program import Update
from napc.schedule.cpu.machine import REGISTERS
from napc.schedule.cpu.sweep import obstacle_to_sweep
from napc.schedule.cuda.machine import (
    ADDRESS_REGISTERS,
    BLOCK_REGISTERS,
    MOST_SHARED,
    MOST_THREADS,
    THREAD_REGISTER_UNIT,
    THREAD_REGISTERS,
    WARP,
)
from napc.schedule.cuda.staging import can_stage
from napc.schedule.layout import SCOPES, Layout, Settings, TargetLayout
from napc.schedule.sites import PASSES
from napc.schedule.sums import gather_sums
from napc.spec.network import Network, Pair
from napc_runtime.arguments import Sizes

Keys = tuple[str, ...]  # where a setting is written, such as ("cuda", "layers", "top", "tile")
Fault = tuple[Keys, str]

_SMALLEST_DEVICE = {"threads": 1, "lanes": 8, "processors": 1, "shared_limit": MOST_SHARED, "memory": 1 << 60}


def faults(network: Network, layout: Layout) -> list[Fault]:
    """Each with the limit that it breaks and a setting nearby that fits. Layers go by their expanded names."""
    sections = list(_sections(layout))
    found = [fault for keys, section in sections for fault in _Section(network, keys, section).faults()]
    # These generate kernels, which takes a layout that is otherwise sound.
    resident = (fault for keys, section in sections for fault in _resident(network, layout, keys, section))
    return found or list(resident) or list(_memory(network, layout))


def _sections(layout: Layout) -> Iterator[tuple[Keys, TargetLayout]]:
    for target in ("cpu", "cuda"):
        yield (target,), layout.of(target)
        yield from (((target, "calls", str(n)), case.layout) for n, case in enumerate(layout.of(target).calls))


def _register_limit(target: str, threads: int | None) -> int:
    """The registers that a thread has for sums and their operands."""
    if target == "cpu":
        return max(REGISTERS.values())
    share = BLOCK_REGISTERS // min(threads or WARP, MOST_THREADS)
    share -= share % THREAD_REGISTER_UNIT
    return min(share, THREAD_REGISTERS) - ADDRESS_REGISTERS


def _registers_needed(tile: tuple[int, ...]) -> int:
    """The sums, and the weights or the sources, whichever are fewer, while the others pass through one more."""
    return prod(tile) + min(tile[0], prod(tile[1:])) + 1


def _nearest(wanted: tuple[int, ...], fits: Callable[[tuple[int, ...]], bool]) -> list[int]:
    """The smaller tile that fits and is most like it."""

    def may_fit(first_sides: tuple[int, ...]) -> bool:
        return fits(first_sides + (1,) * (len(wanted) - len(first_sides)))

    tiles: list[tuple[int, ...]] = [()]
    for side in wanted:
        lines = (((*tile, n) for n in range(1, min(side, THREAD_REGISTERS) + 1)) for tile in tiles)
        tiles = [tile for line in lines for tile in takewhile(may_fit, line)]
    return list(min(tiles, key=lambda tile: sum(log(a / b) ** 2 for a, b in zip(tile, wanted, strict=True))))


class _Section:
    """Checks a target's settings, or those for some of its calls."""

    def __init__(self, network: Network, keys: Keys, section: TargetLayout) -> None:
        self.network, self.keys, self.target, self.section = network, keys, keys[0], section
        self.summing = cache(self._summing)

    def faults(self) -> Iterator[Fault]:
        yield from self.threads()
        yield from self.plan()
        for keys, settings in self.scopes():
            if settings.channel_order == "hwc" and self.target == "cpu" and self.section.plan != "examples":
                limit = (
                    f"the plan {self.section.plan} loads neighbouring columns as one vector, and hwc stores them apart"
                )
                yield (*self.keys, *keys, "channel_order"), f"{limit}; hcw fits, and so does the plan examples"
            if settings.registers and (problem := self.registers(keys, settings.registers)):
                yield (*self.keys, *keys, "registers"), problem
            if settings.tile and (problem := self.tile(keys, settings.tile, settings.channel_tiles or 1)):
                yield (*self.keys, *keys, "tile"), problem

    def scopes(self) -> Iterator[tuple[Keys, Settings]]:
        named = (((scope, name), each) for scope in SCOPES for name, each in getattr(self.section, scope).items())
        for keys, settings in (((), self.section.default), *named):
            yield keys, settings
            yield from (((*keys, name), getattr(settings, name)) for name in PASSES if getattr(settings, name))

    def threads(self) -> Iterator[Fault]:
        keys, threads = (*self.keys, "threads"), self.section.threads
        if threads and self.target == "cpu" and threads > MOST_THREADS:
            yield keys, f"{threads} threads are over the limit of {MOST_THREADS}; {MOST_THREADS} fits"
        if threads and self.target == "cuda" and (threads % WARP or threads > MOST_THREADS):
            nearby = min(max(round(threads / WARP), 1) * WARP, MOST_THREADS)
            yield keys, f"a block's threads are a multiple of {WARP} up to {MOST_THREADS}, not {threads}; {nearby} fits"

    def plan(self) -> Iterator[Fault]:
        keys, plan = (*self.keys, "plan"), self.section.plan
        for feature in self.network.features.values():
            if feature.update != "parallel" and plan in ("examples", "sweep"):
                cause = f"{feature.name} is updated a cell at a time, which the plan {plan} cannot do"
                yield keys, f"{cause}; columns fits, with any channel order but hwc"
                return
        if plan == "sweep" and (obstacle := obstacle_to_sweep(self.network)):
            yield keys, f"a sweep holds only a few rows at a time, and {obstacle}; columns fits"

    def tile(self, keys: Keys, tile: Pair, deep: int) -> str | None:
        most = min(self.section.threads or MOST_THREADS, MOST_THREADS)
        if self.section.plan == "resident":
            return "a resident block covers a whole example and has no tile; remove it, or use tiled"
        if deep * prod(tile) > most:
            room = max(most // deep, 1)
            columns = min(tile[1], room)
            limit = f"the tile {list(tile)} takes {deep * prod(tile)} threads, and a block has {most}"
            return f"{limit}; {[room // columns, columns]} fits"
        if _is_broad(keys) and not self.any_update(keys, lambda update: can_stage(gather_sums(update).windows)):
            return f"{_in_words(keys)} has no overlapping windows for a tile to share; remove this"
        return None

    def registers(self, keys: Keys, registers: tuple[int, ...]) -> str | None:
        threads, channels = None, registers[0]
        if _is_broad(keys):
            if not self.any_update(keys, lambda _: True):
                return f"{_in_words(keys)} has no window sum to keep in registers; remove this"
            # Such a tile serves many updates, and is cut to the channels of each.
            threads, channels = self.section.threads, self.most_channels(keys)
        limit = _register_limit(self.target, threads)

        def needed(tile: tuple[int, ...]) -> int:
            return _registers_needed((min(tile[0], channels), *tile[1:]))

        if not channels or needed(registers) <= limit:
            return None
        has = f"the largest processors have {limit} vector registers"
        if self.target == "cuda":
            has = f"a thread{f' in a block of {threads}' if threads else ''} can spare {limit}"
        nearby = _nearest(registers, lambda tile: needed(tile) <= limit)
        return f"{list(registers)} takes {needed(registers):,} registers, and {has}; {nearby} fits"

    def _summing(self, entry: Entry) -> list[Update]:
        if entry == "gradient" and self.network.is_serial:
            return []
        size = Int(self.network.size[0]), Int(self.network.size[1])
        unfused = self.section.unfused(self.network)
        program = build_program(self.network, entry, size, lambda grid: grid.layer not in unfused)
        return [update for update in program.updates if gather_sums(update).sums and not update.order]

    def any_update(self, keys: Keys, holds: Callable[[Update], bool]) -> bool:
        """A setting for a repeated layer has an effect if it has one at any level."""
        written = {layer.name: layer.repeat_of or layer.name for layer in self.network.layers}
        updates = (update for entry in ENTRIES for update in self.summing(entry))
        return any(holds(u) and (not keys or written[u.grid.layer] == written[keys[-1]]) for u in updates)

    def most_channels(self, keys: Keys) -> int:
        """Of the forward sums that follow this tile; if there are none, of the backward ones."""

        def is_governed(layer: str) -> bool:
            return layer == keys[-1] if keys else not self.section.layers.get(layer, Settings()).registers

        each = ([u.channels for u in self.summing(entry) if is_governed(u.grid.layer)] for entry in ENTRIES)
        return max(next(filter(None, each), [0]))


def _is_broad(keys: Keys) -> bool:
    """Whether these are the settings of the network or of a layer, for both passes."""
    return not keys or (keys[0] == "layers" and len(keys) == 2)


def _in_words(keys: Keys) -> str:
    return f'layer "{keys[-1]}"' if keys else "the network"


def _resident(network: Network, layout: Layout, keys: Keys, section: TargetLayout) -> Iterator[Fault]:
    if section.plan != "resident":
        return
    if section.history or layout.history:
        fix = "remove it, move it under cpu, or use the plan tiled"
        keys = (*keys, "history") if section.history else ("history",)
        yield keys, f"the resident plan runs all steps in one launch, and so keeps them all; {fix}"
        return
    alone = replace(layout, cuda=replace(section, calls=()))
    offered = (plan for plan in choices(network, alone) if (plan.kind, plan.entry) == ("resident", "run"))
    if (shared := min(plan.shared for plan in offered)) > MOST_SHARED:
        limit = f"the largest cards give a block {MOST_SHARED >> 10} KiB"
        yield (*keys, "plan"), f"resident takes {_kibibytes(shared):,} KiB of shared memory, and {limit}; tiled fits"


def _memory(network: Network, layout: Layout) -> Iterator[Fault]:
    if layout.memory is None:
        return
    sizes = Sizes(1, *network.size_seen(network.size), network.steps)
    runs = (dry_run(network, layout, target, "run", sizes, _SMALLEST_DEVICE) for target in ("cpu", "cuda"))
    if (least := max(sum(run.buffers.values()) for run in runs)) > layout.memory:
        limit = f"even a run of one example takes {least:,} bytes, over these {layout.memory:,}"
        yield ("memory",), f"{limit}; {_kibibytes(least)} KiB fits"


def _kibibytes(size: int) -> int:
    return ceil(size / 1024)
