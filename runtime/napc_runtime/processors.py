"""The classes of processors that kernels can be built for ahead of time."""

from __future__ import annotations

import platform
import sys
from typing import NamedTuple


class Processor(NamedTuple):
    machine: str
    level: int  # the least that `napc_processor_level` of processor.c returns on one
    lanes: int
    flags: tuple[str, ...]  # beyond the machine's baseline. processor.c checks for all that they allow


_AVX2 = ("-mavx2", "-mfma", "-mbmi", "-mbmi2")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl")

# The fastest first.
PROCESSORS = {
    "avx512bf16": Processor("x86_64", 3, 16, (*_AVX512, "-mavx512bf16")),
    "avx512": Processor("x86_64", 2, 16, _AVX512),
    "avx2": Processor("x86_64", 1, 8, _AVX2),
    "sse2": Processor("x86_64", 0, 8, ()),
    "neon": Processor("aarch64", 0, 4, ()),
}


def this_system() -> str:
    return "macos" if sys.platform == "darwin" else sys.platform


def this_machine() -> str:
    """That of this process: x86_64 under Rosetta."""
    return platform.machine().replace("arm64", "aarch64")
