"""Matrix products on the CPU with operands rounded to bfloat16: one instruction adds two products to each sum."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from math import ceil

from napc.ir.index import Int, minimum, round_up, variable
from napc.ir.program import Update, WeightGradient
from napc.ir.window import Window
from napc.kernel.access import Argument
from napc.kernel.builder import Builder, Registers
from napc.kernel.contraction import Place
from napc.kernel.cpu.access import CpuAccess, in_register, load, store, transform_pointers
from napc.kernel.packing import ALIGNMENT, PackedWeights, Packing
from napc.kernel.tree import ZERO, AddressOf, Load, Type, Value, apply
from napc.kernel.update import build_epilogue
from napc.schedule.cpu.schedule import CpuSchedule

HAS_BFLOAT16 = variable("HAS_BFLOAT16")  # a constant of the C compiler's target


def _first_pairs(schedule: CpuSchedule, update: Update) -> list[int]:
    """Of each window's source channels, and then the number of all."""
    return list(accumulate((ceil(window.depth / 2) for window in schedule.analysis.summed(update).windows), initial=0))


def paired_size(schedule: CpuSchedule, update: Update) -> int:
    """Paired weights lie as [tile of channels, pair of source channels, channel in tile]."""
    channels = schedule.updates[update].tile.channels
    floats = ceil(update.channels / channels) * _first_pairs(schedule, update)[-1] * channels
    return round_up(floats + ALIGNMENT, ALIGNMENT).constant


def _pairs(b: Builder, window: Window) -> Iterator[tuple[Int, bool]]:
    """Opens the loop over a window's pairs of source channels; and whether the pair has its second."""
    if window.depth > 1:
        with b.loop("pair", 0, window.depth // 2) as pair:
            yield pair, True
    if window.depth % 2:
        yield Int(window.depth // 2), False


def build_weight_pairs(schedule: CpuSchedule, update: Update, b: Builder, packed: PackedWeights) -> None:
    """Each store covers a whole vector, and the next one writes over what is too much."""
    channels, (*firsts, count) = schedule.updates[update].tile.channels, _first_pairs(schedule, update)
    weights, paired = transform_pointers(b)
    packing = Packing(channels, taps_first=True)
    with b.when(HAS_BFLOAT16), b.loop("tile_k", 0, ceil(update.channels / channels)) as tile:
        for window, first in zip(schedule.analysis.summed(update).windows, firsts, strict=True):
            for pair, is_whole in _pairs(b, window):
                at = weights.plus(packed.offset(window.weights, packing, tile, 2 * pair, 0, 0, 0, 0, 0))
                both = apply("pair_vectors", load(at), load(at.plus(channels)) if is_whole else ZERO)
                store(b, paired.plus((tile * count + first + pair) * channels), both)


def build_rounded_tiles(access: CpuAccess, update: Update, row: Int, column: Int) -> None:
    """All tiles of channels at one place, which share its rounded sources."""
    b, schedule, lanes = access.b, access.schedule, access.vector_columns
    tile, (node,) = schedule.updates[update].tile, schedule.analysis.summed(update).sums
    *firsts, count = _first_pairs(schedule, update)
    conditions = [access.at_step("is_read", condition) for condition, _ in node.parts]
    sources = b.declare("source_pairs", count, tile.columns)
    for (_, window), first, is_read in zip(node.parts, firsts, conditions, strict=True):
        view = access.source(window)
        with b.when(is_read):
            for pair, is_whole in _pairs(b, window):
                with b.loop("x", 0, tile.columns, unroll=True) as x:
                    one, other = (load(view.at(window.first + 2 * pair + n, row, column + x * lanes)) for n in (0, 1))
                    b.assign(sources(first + pair, x), apply("pair_vectors", one, other if is_whole else ZERO))

    weights = b.pointer("paired_weights", Argument.TRANSFORMED, Type.FLOAT, const=True)
    with b.loop("tile_k", 0, ceil(update.channels / tile.channels)) as tile_k:
        sums = b.declare_sums("sum", tile.channels, 1, tile.columns)
        for first, end, is_read in zip(firsts, [*firsts[1:], count], conditions, strict=True):
            with b.when(is_read), b.loop("pair", first, end, unroll_by=2) as pair:
                values = [in_register(b, "source", sources(pair, n)) for n in range(tile.columns)]
                with b.loop("k", 0, tile.channels, unroll=True) as k:
                    place = (tile_k * count + pair) * tile.channels + k
                    weight = b.let_value("weight", Load(weights.plus(place), Type.REAL, "load_pair"))
                    for n, value in enumerate(values):
                        b.assign(sums(k, 0, n), apply("add_pair_products", sums(k, 0, n), weight, value))
        build_epilogue(access, update, Place(tile_k, row, column), {node: sums})


def build_rounded_gradient(access: CpuAccess, gradient: WeightGradient) -> None:
    """Of a 1x1 window on a list. Here a pair is two cells."""
    b, lanes, window, error = access.b, access.vector_columns, gradient.window, gradient.error
    assert isinstance(error, Window)
    tile, cells = access.schedule.gradients[gradient].tile, access.extents(gradient.grid)[1]
    counts, whole = tile.counts(window), b.let("whole", cells // (2 * lanes))

    def add(sums: Registers, tile_k: Int, tile_c: Int, column: Int, is_last: bool) -> None:
        def paired(read: Window, channel: Int) -> Value:
            halves = [load(access.source(read).at(read.first + channel, 0, column + n * lanes)) for n in (0, 1)]
            if is_last:
                halves = [apply("first_lanes", half, cells - column - n * lanes) for n, half in enumerate(halves)]
            return b.let_value("pairs", apply("pair_lanes", *halves))

        # The last tile of channels may reach past them; those sums belong to no weight.
        errors = [paired(error, minimum(tile_k * tile.channels + k, window.channels - 1)) for k in range(tile.channels)]
        for c in range(tile.depth):
            source = paired(window, tile_c * tile.depth + c)
            for k, value in enumerate(errors):
                total = sums(0, 0, c * tile.channels + k)
                b.assign(total, apply("add_pair_products", total, source, value))

    with b.loop("tile_k", 0, counts["tile_k"]) as tile_k, b.loop("tile_c", 0, counts["tile_c"]) as tile_c:
        sums = b.declare_sums("weight_sum", 1, 1, tile.size)
        with b.loop("column", 0, whole * 2 * lanes, 2 * lanes) as column:
            add(sums, tile_k, tile_c, column, is_last=False)
        with b.when(whole * 2 * lanes < cells):
            add(sums, tile_k, tile_c, whole * 2 * lanes, is_last=True)
        item = tile_k * counts["tile_c"] + tile_c
        partials = b.pointer("partials", Argument.PARTIALS, Type.PARTIAL).plus(item * tile.size)
        b.call("add_lane_sums", partials, AddressOf(sums(0, 0, 0)), Int(tile.size))
