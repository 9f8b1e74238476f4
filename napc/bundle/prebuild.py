"""Builds a bundle's kernels ahead of time, for named processors and cards. `napc_runtime.prebuilt` loads them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from napc.schedule.cpu.machine import ALL_LANES, BUNDLED_LANES
from napc.spec.network import Network
from napc_runtime import pool, toolchain
from napc_runtime.bundle import POOL, PREBUILT, Bundle, source_key
from napc_runtime.errors import ArgumentError, BackendError
from napc_runtime.limits import usable_cores
from napc_runtime.processors import PROCESSORS, Processor, this_machine, this_system

# Each system's name in Zig, with the oldest version that the libraries load on.
_ZIG_SYSTEMS = {"linux": "linux-gnu.2.17", "macos": "macos.11.0"}
_BASELINES = {"x86_64": "-march=x86-64", "aarch64": "-march=armv8-a"}
_CARD = re.compile(r"sm_\d+")

CudaCompiler = Callable[[str, str], bytes]  # from a source and a card's architecture to a cubin


class Build(NamedTuple):
    """One file."""

    destination: str  # such as linux-avx2 or sm_90
    key: str
    path: str
    make: Callable[[], bytes]


def usual_destinations(network: Network) -> list[str]:
    """For machines of this one's kind."""
    if this_machine() == "aarch64":
        return ["neon"]
    return ["avx2", "avx512", "avx512bf16"] if network.precision == "bfloat16" else ["avx2", "avx512"]


def destinations_of(names: Iterable[str]) -> list[str]:
    """Full names, from a user's: a processor without a system is one under this machine's."""
    full = set()
    for name in names:
        system, _, processor = name.lower().rpartition("-")
        if _CARD.fullmatch(name.lower()):
            full.add(name.lower())
        elif processor in PROCESSORS and (system or this_system()) in _ZIG_SYSTEMS:
            full.add(f"{system or this_system()}-{processor}")
        else:
            raise ArgumentError(
                f'cannot prebuild for "{name}"; name a card, such as sm_90, or a processor ({", ".join(PROCESSORS)}), '
                "which may follow linux- or macos-"
            )
    return sorted(full)


def lanes_for(destinations: Sequence[str]) -> list[int]:
    """The vector widths of a bundle: the usual ones, and NEON's if it is made on or for ARM."""
    wanted = {*BUNDLED_LANES, *(_processor(name).lanes for name in destinations if not _CARD.fullmatch(name))}
    if this_machine() == "aarch64":
        wanted.add(PROCESSORS["neon"].lanes)
    return [lanes for lanes in ALL_LANES if lanes in wanted]


def builds_of(bundle: Bundle, destinations: Sequence[str], compile_cuda: CudaCompiler) -> list[Build]:
    """Generates the sources and finds the compilers, but runs none of them."""
    builds: list[Build] = []
    for name in destinations:
        builds += _for_card(bundle, name, compile_cuda) if _CARD.fullmatch(name) else _for_processor(bundle, name)
    return builds


def with_prebuilt(bundle: Bundle, builds: Sequence[Build], advance: Callable[[], None] = lambda: None) -> Bundle:
    """Runs the builds on all cores, and calls `advance` after each."""
    listed: dict[str, dict[str, str]] = {}
    binaries = {}
    with ThreadPoolExecutor(usable_cores()) as workers:
        for build, content in zip(builds, workers.map(lambda build: build.make(), builds), strict=True):
            listed.setdefault(build.destination, {})[build.key] = build.path
            binaries[build.path] = content
            advance()
    return bundle._replace(manifest={**bundle.manifest, "prebuilt": listed}, binaries=binaries)


def _for_card(bundle: Bundle, card: str, compile_cuda: CudaCompiler) -> Iterator[Build]:
    for plan, source in _sources(bundle, "cuda", 0):
        yield Build(card, source_key(source), f"{PREBUILT}/{card}/{plan}.cubin", partial(compile_cuda, source, card))


def _for_processor(bundle: Bundle, name: str) -> Iterator[Build]:
    processor = _processor(name)
    command = _baseline_compiler(name.partition("-")[0], processor.machine)

    def make(source: str, flags: Sequence[str]) -> bytes:
        return toolchain.shared_library(source, command, flags).read_bytes()

    yield Build(name, POOL, f"{PREBUILT}/{name}/{POOL}.so", partial(make, pool.source(), pool.FLAGS))
    for plan, source in _sources(bundle, "cpu", processor.lanes):
        yield Build(name, source_key(source), f"{PREBUILT}/{name}/{plan}.so", partial(make, source, processor.flags))


def _processor(destination: str) -> Processor:
    return PROCESSORS[destination.partition("-")[2]]


def _sources(bundle: Bundle, target: str, lanes: int) -> Iterator[tuple[str, str]]:
    for plan in bundle.manifest["plans"]:
        if (plan["target"], plan["lanes"]) == (target, lanes):
            yield plan["name"], bundle.code(target, plan["name"]).source


def _baseline_compiler(system: str, machine: str) -> list[str]:
    """The words that build for every processor of a machine: with the usual compiler if it can, else with Zig's."""
    zig, usual = toolchain.zig_compiler(), None
    with suppress(BackendError):
        usual = toolchain.compiler("c")
    if usual and usual[:2] != zig:
        triple = toolchain.run([*usual, "-dumpmachine"]).replace("arm64", "aarch64").replace("darwin", "macos")
        if triple.startswith(machine) and system in triple:
            if flags := [word for word in usual if word.startswith("-m")]:
                raise BackendError(f"{flags[0]} in CC could let in instructions that a processor lacks; remove it")
            return [*usual, _BASELINES[machine]]
    if zig is None:
        raise BackendError(
            f"prebuilding needs a C compiler for {system} on {machine}; pip install ziglang, or name yours in CC"
        )
    return [*zig, f"--target={machine}-{_ZIG_SYSTEMS[system]}", "-g0"]
