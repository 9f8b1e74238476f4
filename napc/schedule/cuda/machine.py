"""The numbers that CUDA schedules rest on. Limits and nominal figures are from NVIDIA's programming guide and data
sheets. Those marked ptxas come from its reports on the shipped specs. The rest are estimates: none is measured."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import ceil

from napc.schedule.tile_costs import Core
from napc.schedule.tiles import Tile
from napc_runtime.errors import ArgumentError

WARP = 32
CHUNK = 4  # floats in the widest load, store or copy
MOST_THREADS = 1024  # in a block
BLOCK_REGISTERS, THREAD_REGISTERS = 65536, 255
INDEX_LIMIT = 2**31  # values in one step of one example, which 32 bits have to number
MOST_SHARED = 227 << 10  # bytes for one block, on the largest cards
SMALL_SHARED = 48 << 10  # bytes; every card has them, and a large one runs several such blocks at once
PORTION_BYTES = 4 << 30  # working memory for one portion of the batch
PORTION_EXAMPLES = 1 << 20  # and its examples, which keeps the count of blocks within 32 bits

DEVICE_THREADS = 32768  # about what keeps a large card's multipliers busy
LAUNCH_PRODUCTS = 250_000  # what one multiprocessor multiplies in the time that a launch takes
LAUNCHES_A_STEP = 4  # of a typical pyramid
LATENCY_UP_TO = 32 * DEVICE_THREADS  # values in a step, up to which small register tiles finish sooner
LARGE_IMAGE_VALUES = LATENCY_UP_TO // 4  # in a step of one example
PROCESSORS = 132  # multiprocessors of a large card
BUSY_BLOCKS = 176  # of a tiled update, below which it takes no less time: one for each multiprocessor, and a few more
MOST_SHARING = 2  # times fewer blocks are enough for an update that shares its launch with others
# Tiles for a spec's own size have to fill a card with a batch of so many values in a step, or so many examples.
TRAINING_VALUES, USUAL_BATCH = 3 * LATENCY_UP_TO, 64

TILED_THREADS, RESIDENT_THREADS = 128, 256  # in a block; twice the latter if no second block fits beside it
STAGE_FLOATS = 8192  # of shared memory in a tiled block; several such blocks fit a multiprocessor
EARLY_STAGE_FLOATS = 10240  # for the windows that a block copies all at once, when it starts
BLOCK_CHANNEL_TILES = 4  # the most that one block covers
WIDE_BLOCK_GAIN = 1 / 200  # for each column of threads, as wide blocks load whole cache lines
DEEP_BLOCK_GAIN = 0.1  # for a block with all channels, which stages its sources once
LEAST_BLOCK_USE = 0.6  # of a block's threads, below which staging does not pay
THREAD_SETUP, STAGE_SETUP = 60, 60  # instructions: finding a thread's tile, and staging a window beside its copies
LOOP_PRODUCTS, LOOP_LOADS = 320, 80  # the most in one pass of an inner loop; ptxas: more loads spill
SMALL_TILE, SMALL_TILE_LOADS = 8, 136  # so few sums leave registers for so many loads
UNSTAGED_COST = 1.5  # of windows that map every load by the border, against staged ones
WIDE_CHANNELS = 16  # in and out, from which a window is worth a matrix tile of 8 by 8
NARROW_WORKERS = 256  # threads that a layer of one column should keep busy
SPLITS = (1, 4, 8, WARP)  # threads that may share a sum

# ptxas: with this many threads at once, each has 128 registers; or 168, for run-time strides or a matrix tile.
THREADS_AT_ONCE, FEWER_THREADS_AT_ONCE = 512, 384
THREAD_REGISTER_UNIT = 8  # a thread's registers are handed out in these
ADDRESS_REGISTERS = 24  # ptxas: a thread's pointers and indices

GRADIENT_THREADS, GRADIENT_BLOCKS_AT_ONCE = 128, 3
GRADIENT_WORKERS = 4 * DEVICE_THREADS  # threads that one weight gradient is spread over
GRADIENT_STAGE_FLOATS = SMALL_SHARED // 4
GRADIENT_BAND = 2048  # tiles of cells that a warp sums in one go
GRADIENT_SLICES = {1: 16, WARP: 264}  # the most partial sums of a weight, where a thread or a warp makes one

# A load from shared memory moves a quarter as many values in a cycle as the multipliers take.
CORE = Core(
    registers=48,  # ptxas: more spill
    channels=8,
    shapes=((1, 1), (2, 1), (3, 1), (4, 1), (6, 1), (7, 1), (8, 1)),
    load=4,
    weight=4,
    latency=1,
    load_beside_work=None,
    weights_at_once=4,
    intensity=4,
    in_flight=64,  # ptxas: more spill
)
GRADIENT_CORE = replace(CORE, registers=72, address=6)  # ptxas; a source's address has its border in it
WIDE_CORE = replace(CORE, registers=80)  # ptxas: beside run-time strides, so many spill
MOST_FLOAT4_VALUES = 24  # that an update reads and stores; each may hold four registers at once
FLOAT4_CORE = replace(CORE, shapes=((1, CHUNK), (2, CHUNK), (4, CHUNK)), load=2, intensity=0)

# mma.sync.m16n8k16: a warp has 8 columns by 4 tiles of channels, and sums over 16 source channels.
MMA_COLUMNS, MMA_TILES, MMA_DEPTH = 8, 4, 16
MMA_REGISTER_TILES = tuple(Tile(channels, rows) for channels in (2, 4, 8) for rows in (2, 4, 8))
MMA_FRAGMENT = 4  # of a thread's sums, which one instruction adds to
MMA_SUMS = 64  # in a thread
MMA_STAGE_FLOATS = SMALL_SHARED // 4
LEAST_SHARED_WITH_MMA = 99 << 10  # bytes for a block: every card from sm_80 on has them, and no earlier one

REGION_CELLS = (WARP, 2 * WARP, 4 * WARP)  # that a block of a masked region may take
REGION_FLOATS = (64 << 10) // 4  # of shared memory for its lists; every card has them
REGION_SLICES = 528  # the most blocks of a region with weight gradients: four for each multiprocessor

_REGISTER_UNIT, _SHARED_UNIT = 256, 128  # a warp's registers and a block's bytes are handed out in these
_SCHEDULERS = 4  # each owns a quarter of the registers


@dataclass(frozen=True)
class Card:
    name: str
    processors: int
    flops: float  # a second, in float32
    bandwidth: float  # bytes a second
    memory: int
    # Of one multiprocessor:
    threads: int
    blocks: int
    shared: int
    reserved: int = 1024  # bytes of it that the system takes from each block

    def facts(self) -> dict[str, int]:
        """As the runtime would find them."""
        return {"processors": self.processors, "shared_limit": self.shared - self.reserved}

    def blocks_at_once(self, threads: int, registers: int, shared: int) -> int:
        """On one multiprocessor."""
        warps = ceil(threads / WARP)
        per_warp = ceil(registers * WARP / _REGISTER_UNIT) * _REGISTER_UNIT
        by_registers = BLOCK_REGISTERS // _SCHEDULERS // per_warp * _SCHEDULERS // warps
        by_shared = self.shared // max(ceil((shared + self.reserved) / _SHARED_UNIT) * _SHARED_UNIT, 1)
        return min(self.blocks, self.threads // (warps * WARP), by_registers, by_shared)


CARDS = {
    "sm_75": Card("T4", 40, 8.1e12, 0.32e12, 16 << 30, 1024, 16, 64 << 10, reserved=0),
    "sm_80": Card("A100 SXM", 108, 19.5e12, 2.04e12, 80 << 30, 2048, 32, 164 << 10),
    "sm_86": Card("RTX 3090", 82, 35.6e12, 0.94e12, 24 << 30, 1536, 16, 100 << 10),
    "sm_89": Card("RTX 4090", 128, 82.6e12, 1.01e12, 24 << 30, 1536, 24, 100 << 10),
    "sm_90": Card("H100 SXM", 132, 67e12, 3.35e12, 80 << 30, 2048, 32, 228 << 10),
    "sm_100": Card("B200", 148, 75e12, 7.7e12, 180 << 30, 2048, 32, 228 << 10),
    "sm_120": Card("RTX 5090", 170, 105e12, 1.79e12, 32 << 30, 1536, 24, 100 << 10),
}


def card_of(arch: str) -> Card:
    if arch not in CARDS:
        raise ArgumentError(f'no architecture "{arch}"; choose from {", ".join(CARDS)}')
    return CARDS[arch]
