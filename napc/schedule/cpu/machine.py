"""The numbers that CPU schedules rest on. Those marked Zen 5 were fitted to benchmarks on two such cores, which
have 48 KiB and 1 MiB of cache each, and share 32 MiB; the others follow from the instruction sets."""

from __future__ import annotations

from math import ceil

from napc.schedule.tile_costs import Core

# Vector registers, by the floats in one: AVX-512, AVX2 and NEON.
REGISTERS = {16: 32, 8: 16, 4: 32}
ALL_LANES, BUNDLED_LANES = (16, 4, 8), (16, 8)  # the plans for 8 lanes, which come last, run on any processor
LINE_FLOATS = 16
CACHE_LINE_PAIR = 128  # bytes that x86 fetches together, and so what two threads should not share

FMA_LATENCY = 8  # two units, of four cycles each
_TILE_CHANNELS = 16
_SOURCE_LOAD = 2  # Zen 5: a shifted load straddles two cache lines, and a group of examples seldom fits the first cache
_LOAD_BESIDE_WORK = 0.15  # Zen 5
_TILE_ROWS, _TILE_COLUMNS = 8, 14  # no larger tile was ever the fastest
_SWEEP_TILE = 8  # rows of pixels that a tile of a coarse layer may cover; each adds to the sweep's lag
SWEEP_SQUARE = 32  # Zen 5: the same for Winograd's squares, in a recurrent network

PREFETCH_VECTORS, LEAST_PREFETCH = 16, 2  # Zen 5: how far ahead a tile's rows are prefetched, together and each
PREFETCH_FROM = 400 << 10  # Zen 5: bytes of a member's share of a tensor, from which prefetching it pays
PREFETCH_BAND_FROM = 256 << 10  # the same for a band, beside which the next update's scratch memory has to fit

# Zen 5, in vector operations:
BARRIER_COST = 1500  # a team's barrier, its waiting included
THREAD_COST = 40_000  # waking the other threads
FEATURE_OVERHEAD = 10  # a value's loads, transfer function and store

# Under a limit on memory:
THREAD_BYTES = 4 * CACHE_LINE_PAIR  # a thread's part of its team's barrier, and some padding
THREADS_SHARE = 4  # what threads keep for themselves takes at most one part in so many
SLACK_SHARE = 16  # and one in so many is left for the room after each tensor

# Zen 5, for choosing a plan:
SWEEP_FROM = 4 << 20  # bytes of activities, above which they leave the cores' own caches
PASSES_FROM = 56 << 20  # the same for all teams together, where sums over whole layers take a sweep several passes
FEW_PASSES = 4  # such sums in a row. With more, computing so much again is worth it only if memory is short
ALL_PER_ACTIVITY = 4  # bytes that whole tensors take for each of activities, halos and temporaries included, at most
EXAMPLES_UP_TO = 64 << 10  # cells times channels, above which a group of examples leaves those caches
HALVES_FROM = 500_000  # products in a step, above which two threads share a group with little waiting
COLUMNS_COST = 9, 8  # a product with columns in the lanes, over one with examples there

SWEEP_CACHE = 24 << 20  # bytes of rows that a sweep keeps in use
SWEEP_BAND = 192  # rows of pixels by which a team advances; each cut between two members moves rows between cores
ALONE_BAND = 8  # for a thread alone, which has no barriers to pay for
SWEEP_TEAMS = 4  # that share that cache, at most
SWEEP_MEMORY = 224 << 20  # bytes that a sweep keeps to, where strips and sliding allow it
CHEAP_SLIDE = 16  # rows that are written for each that a slide copies, from which it costs next to nothing
WINDOW_UNITS = 4  # into which the rows of all steps are cut, to round the ends of a tensor's window
SPARE_ROWS = 32  # of pixels, for halos and the last tiles' reads
LEAST_ROOM = 4  # a stack has room to move by at least one part in so many of its size
CHEAP_SLAB = 12  # rows for each row of overlap, from which slabs are quicker than a team that shares its rows
CHEAP_STRIP = 64  # overlaps in a strip, from which they cost less than leaving the cache does
GRADIENT_BLOCK = 128  # vectors of cells that a weight gradient goes over again and again, from the cache
FEW_CELLS = 32  # vectors, below which a weight gradient is summed over all steps at once

# A matrix product's register tile: with three vectors, each weight's load is shared as well as each source's.
PRODUCT_VECTORS = 3
_PRODUCT_CHANNELS = 8  # the most
BFLOAT16_LANES = 16  # only AVX-512 multiplies pairs of bfloat16
ROUNDED_FROM, ROUNDED_UP_TO = 8, 2048  # channels of a product in bfloat16; its rounded sources lie on the stack
GRADIENT_SOURCES = 16  # the most channels in the tile of a fast weight gradient
ZERO_ROWS_FROM = 4  # channels of an update, from which skipping its rows of zeros repays looking for them
LIST_CELLS = 512  # Zen 5: active cells in a block of a masked region, whose lists then fit the second cache

# A processor prefetches several strides past a loop's end. These gaps keep that out of the next thread's memory:
LIST_GAP = 16  # channels
SCRATCH_GAP = 16 << 10  # floats

# Zen 5, in multiply-adds for one channel of a vector of Winograd's squares, with its trips through the second cache:
SOURCE_TRANSFORM, OUTPUT_TRANSFORM = 360, 280
# The same for one position of a vector of columns, where the rows alone are transformed:
ROW_SOURCE_TRANSFORM, ROW_OUTPUT_TRANSFORM = 5, 5
NARROW_ROW_COST = 1.5  # how much dearer its products are with one vector; this falls with the square of their number
FEWEST_CHANNELS = 2.4  # that any sum across columns counts as, since it waits for its shifted loads
WINOGRAD_MARGIN = 1.15  # by which it has to win


def odd_lines(floats: int) -> int:
    """At least so many, as an odd number of cache lines: rows of that length fall into different sets."""
    return ceil(floats / (2 * LINE_FLOATS)) * 2 * LINE_FLOATS + LINE_FLOATS


def row_vectors(lanes: int) -> int:
    """Of the register tile of a product whose rows alone are transformed."""
    return REGISTERS[lanes] // _PRODUCT_CHANNELS


def product_channels(channels: int, lanes: int, vectors: int = PRODUCT_VECTORS) -> int:
    """Of a matrix product's register tile: as many as fit beside the operands, in tiles of equal size."""
    most = min((REGISTERS[lanes] - 1) // vectors - 1, _PRODUCT_CHANNELS)
    return ceil(channels / ceil(channels / most))


def core(kind: str, lanes: int, scale: int = 1) -> Core:
    """For a layer of this scale, in a plan of this kind."""
    if kind == "examples":
        shapes = [(rows, columns) for rows in (1, 2) for columns in range(1, _TILE_COLUMNS + 1)]
    elif kind == "sweep":
        shapes = [(rows, 1) for rows in (1, 2, 4) if rows == 1 or rows * scale <= _SWEEP_TILE]
    else:
        shapes = [(rows, 1) for rows in range(1, _TILE_ROWS + 1)]
    return Core(
        REGISTERS[lanes],
        _TILE_CHANNELS,
        tuple(shapes),
        load=_SOURCE_LOAD,
        weight=1,
        latency=FMA_LATENCY,
        load_beside_work=_LOAD_BESIDE_WORK,
        vector_columns=1 if kind == "examples" else lanes,
    )
