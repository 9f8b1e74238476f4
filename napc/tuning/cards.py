"""A well-known card of each architecture: the architecture's limits, and that card's nominal figures."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil

from napc.bundle.layout_limits import BLOCK_REGISTERS
from napc.codegen.cuda import WARP
from napc_runtime.errors import ArgumentError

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
