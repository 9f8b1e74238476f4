"""What rules a layout out: a limit of the hardware, a plan that cannot run the network, a setting with no effect."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from math import ceil, log, prod

from napc.bundle.choices import choices
from napc.bundle.dry_run import dry_run
from napc.ir.index import Int
from napc.ir.pipeline import Entry, build_program
from napc.ir.program import Update
from napc.schedule.cpu_machine import REGISTERS
from napc.schedule.gpu_machine import (
    ADDRESS_REGISTERS,
    BLOCK_REGISTERS,
    MOST_SHARED,
    MOST_THREADS,
    THREAD_REGISTERS,
    WARP,
)
from napc.schedule.layout import LayerLayout, Layout, TargetLayout
from napc.schedule.staging import can_stage
from napc.schedule.sums import gather_sums
from napc.schedule.sweep import obstacle_to_sweep
from napc.spec.network import Network
from napc_runtime.arguments import Sizes

Keys = tuple[str, ...]  # where a setting is written, such as ("cuda", "layers", "top", "tile")
Fault = tuple[Keys, str]

_SMALLEST_DEVICE = {"threads": 1, "lanes": 8, "processors": 1, "shared_limit": MOST_SHARED, "memory": 1 << 60}


def faults(network: Network, layout: Layout) -> list[Fault]:
    """Each with the limit that it breaks and a setting nearby that fits. Layers go by their expanded names."""
    found = [*_threads(layout), *_cpu_plan(network, layout.cpu), *_channel_order(layout.cpu), *_tiles(layout.cuda)]
    found += [*_Updates(network, "cpu", layout.cpu).faults(), *_Updates(network, "cuda", layout.cuda).faults()]
    # These generate kernels, which takes a layout that is otherwise sound.
    return found or list(_resident(network, layout)) or list(_memory(network, layout))


def _settings(target: str, own: TargetLayout) -> Iterator[tuple[Keys, LayerLayout]]:
    yield (target,), own.default
    for name, layer in own.layers.items():
        yield (target, "layers", name), layer


def _threads(layout: Layout) -> Iterator[Fault]:
    if (threads := layout.cpu.threads) and threads > MOST_THREADS:
        yield ("cpu", "threads"), f"{threads} threads are over the limit of {MOST_THREADS}; {MOST_THREADS} fits"
    if (threads := layout.cuda.threads) and (threads % WARP or threads > MOST_THREADS):
        nearby = min(max(round(threads / WARP), 1) * WARP, MOST_THREADS)
        limit = f"a block's threads are a multiple of {WARP} up to {MOST_THREADS}"
        yield ("cuda", "threads"), f"{limit}, not {threads}; {nearby} fits"


def _cpu_plan(network: Network, own: TargetLayout) -> Iterator[Fault]:
    for feature in network.features.values():
        if feature.update != "parallel" and own.plan in ("examples", "sweep"):
            cause = f"{feature.name} is updated a cell at a time, which the plan {own.plan} cannot do"
            yield ("cpu", "plan"), f"{cause}; columns fits, with any channel order but hwc"
            return
    if own.plan == "sweep" and (obstacle := obstacle_to_sweep(network)):
        yield ("cpu", "plan"), f"a sweep holds only a few rows at a time, and {obstacle}; columns fits"


def _channel_order(own: TargetLayout) -> Iterator[Fault]:
    for keys, layer in _settings("cpu", own):
        if layer.channel_order == "hwc" and own.plan != "examples":
            limit = f"the plan {own.plan} loads neighbouring columns as one vector, and hwc stores them apart"
            yield (*keys, "channel_order"), f"{limit}; hcw fits, and so does the plan examples"


def _tiles(own: TargetLayout) -> Iterator[Fault]:
    for keys, layer in _settings("cuda", own):
        most = min(own.threads or MOST_THREADS, MOST_THREADS)
        if layer.tile and own.plan == "resident":
            yield (*keys, "tile"), "a resident block covers a whole example and has no tile; remove it, or use tiled"
        elif layer.tile and prod(layer.tile) > most:
            columns = min(layer.tile[1], most)
            limit = f"the tile {list(layer.tile)} takes {prod(layer.tile)} threads, and a block has {most}"
            yield (*keys, "tile"), f"{limit}; {[most // columns, columns]} fits"


def _register_limit(target: str, threads: int | None) -> int:
    """The registers that a thread has for sums and their operands."""
    if target == "cpu":
        return max(REGISTERS.values())
    share = BLOCK_REGISTERS // min(threads or WARP, MOST_THREADS) // 8 * 8
    return min(share, THREAD_REGISTERS) - ADDRESS_REGISTERS


def _registers_needed(sums: int, channels: int, cells: int) -> int:
    """The sums, and the weights or the sources, whichever are fewer, while the others pass through one more."""
    return sums * channels * cells + min(channels, cells) + 1


def _smaller_tiles(wanted: tuple[int, int, int], most_sums: int) -> list[tuple[int, int, int]]:
    """The nearest first."""
    tiles = (
        (k, y, x)
        for k in range(1, min(wanted[0], most_sums) + 1)
        for y in range(1, min(wanted[1], most_sums // k) + 1)
        for x in range(1, min(wanted[2], most_sums // (k * y)) + 1)
    )
    return sorted(tiles, key=lambda tile: sum(log(a / b) ** 2 for a, b in zip(tile, wanted, strict=True)))


class _Updates:
    """Checks the settings that shape the window sums of a target's layers."""

    def __init__(self, network: Network, target: str, own: TargetLayout) -> None:
        self.network, self.target, self.own = network, target, own
        self.summing = cache(self._summing)

    def _summing(self, entry: Entry) -> list[Update]:
        if entry == "gradient" and self.network.is_serial:
            return []
        size = Int(self.network.size[0]), Int(self.network.size[1])
        unfused = self.own.unfused(self.network)
        program = build_program(self.network, entry, size, lambda grid: grid.layer not in unfused)
        return [update for update in program.updates if gather_sums(update).sums and not update.order]

    def faults(self) -> Iterator[Fault]:
        for keys, layer in _settings(self.target, self.own):
            where = f'layer "{keys[-1]}"' if len(keys) > 1 else "the network"
            if layer.registers and not self.any_update(keys, lambda _: True):
                yield (*keys, "registers"), f"{where} has no window sum to keep in registers; remove this"
            elif layer.registers:
                yield from self.registers(keys, layer.registers)
            if layer.tile and not self.any_update(keys, lambda update: can_stage(gather_sums(update).windows)):
                yield (*keys, "tile"), f"{where} has no overlapping windows for a tile to share; remove this"

    def any_update(self, keys: Keys, holds: Callable[[Update], bool]) -> bool:
        """A setting for a repeated layer has an effect if it has one at any level."""
        written = {layer.name: layer.repeat_of or layer.name for layer in self.network.layers}
        entries: tuple[Entry, ...] = ("run", "gradient")
        updates = (update for entry in entries for update in self.summing(entry))
        return any(holds(u) and (len(keys) == 1 or written[u.grid.layer] == written[keys[-1]]) for u in updates)

    def registers(self, keys: Keys, registers: tuple[int, int, int]) -> Iterator[Fault]:
        def is_governed(layer: str) -> bool:
            return layer == keys[-1] if len(keys) > 1 else not self.own.layers.get(layer, LayerLayout()).registers

        updates = [update for update in self.summing("run") if is_governed(update.grid.layer)]
        updates = updates or [update for update in self.summing("gradient") if is_governed(update.grid.layer)]
        limit = _register_limit(self.target, self.own.threads)
        kinds = {(len(gather_sums(update).sums), update.channels) for update in updates}

        def needed(tile: tuple[int, int, int]) -> int:
            return max((_registers_needed(n, min(tile[0], k), tile[1] * tile[2]) for n, k in kinds), default=0)

        if needed(registers) > limit:
            nearby = next((list(tile) for tile in _smaller_tiles(registers, limit) if needed(tile) <= limit), None)
            has = f"the largest processors have {limit} vector registers"
            if self.target == "cuda":
                block = f" in a block of {self.own.threads}" if self.own.threads else ""
                has = f"a thread{block} can spare {limit}"
            fix = f"{nearby} fits" if nearby else "remove this, and napc chooses the smallest tile"
            yield (*keys, "registers"), f"{list(registers)} takes {needed(registers):,} registers, and {has}; {fix}"


def _resident(network: Network, layout: Layout) -> Iterator[Fault]:
    if layout.cuda.plan != "resident":
        return
    if layout.cuda.history or layout.history:
        fix = "remove it, move it under cpu, or use the plan tiled"
        keys = ("cuda", "history") if layout.cuda.history else ("history",)
        yield keys, f"the resident plan runs all steps in one launch, and so keeps them all; {fix}"
        return
    offered = (plan for plan in choices(network, layout) if (plan.kind, plan.entry) == ("resident", "run"))
    if (shared := min(plan.shared for plan in offered)) > MOST_SHARED:
        limit = f"the largest cards give a block {MOST_SHARED >> 10} KiB"
        yield ("cuda", "plan"), f"resident takes {_kibibytes(shared):,} KiB of shared memory, and {limit}; tiled fits"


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
