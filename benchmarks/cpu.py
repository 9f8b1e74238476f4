"""Measures napc on the CPU, beside PyTorch, JAX and Halide: python -m benchmarks.cpu"""

from __future__ import annotations

import argparse
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from benchmarks import cpu_commands, cpu_growth, cpu_latency, cpu_speed
from benchmarks.cpu_report import conditions
from benchmarks.cpu_suite import Suite
from benchmarks.pages import DOCS, publish
from benchmarks.workloads import TEN, UNTUNED
from napc.bench import PEERS
from napc.bench.peers import choose
from napc_runtime.pool import usable_cores

PAGE = DOCS / "benchmarks.md"


class Part(NamedTuple):
    measure: Callable[[Suite], Iterator[str]]
    rivals: tuple[str, ...] = ()  # packages


PARTS = {
    "ten": Part(cpu_speed.ten, ("torch", "jax")),
    "halide": Part(cpu_speed.halide, ("halide",)),
    "untuned": Part(cpu_speed.untuned, ("torch", "jax")),
    "threads": Part(cpu_speed.threads),
    "avx2": Part(cpu_speed.avx2, ("torch", "jax")),
    "cold": Part(cpu_latency.cold),
    "latency": Part(cpu_latency.latency),
    "commands": Part(cpu_commands.commands),
    "memory": Part(cpu_growth.memory, ("torch",)),
    "limit": Part(cpu_growth.limit),
    "scaling": Part(cpu_growth.scaling),
}
_CASES = [*TEN, *UNTUNED, cpu_growth.LONG, *(case for series in cpu_growth.SERIES for case in series)]


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status is 1 if a part or a peer failed; the other parts still run."""
    parser = argparse.ArgumentParser("python -m benchmarks.cpu", description=__doc__.partition(":")[0] + ".")
    parser.add_argument(
        "--only",
        nargs="+",
        action="extend",
        default=[],
        metavar="WORD",
        help=f"parts ({', '.join(PARTS)}), peers (as in napc bench), or text from workloads' titles",
    )
    parser.add_argument("--napc-only", action="store_true", help="no peers; unless parts are named, only ten")
    parser.add_argument("--threads", type=int, default=usable_cores(), help="for all contenders")
    parser.add_argument("--seconds", type=float, default=0.5, help="of timed calls, for each figure")
    parser.add_argument("--write", action="store_true", help=f"update the parts' tables in docs/{PAGE.name}")
    options = parser.parse_args(arguments)

    parts = [name for name in PARTS if name in options.only] or (["ten"] if options.napc_only else list(PARTS))
    named = [name for name in PEERS if name in options.only]
    frameworks = [name for name, peer in PEERS.items() if peer in choose(None, "cpu", gradient=True)]
    peers = [] if options.napc_only else named or frameworks
    words = [word for word in options.only if word not in PARTS and word not in PEERS]
    for word in words:
        if not any(word in case.title for case in _CASES):
            parser.error(f'"{word}" is no part, no peer and in no title, such as "{TEN[4].title}"')
    if options.write and (words or named or options.napc_only):
        parser.error("--write replaces whole tables, so it takes all workloads and peers; name only parts")

    chart = PAGE.parent / "images" / "benchmarks.png" if options.write else None
    suite = Suite(options.threads, options.seconds, peers, words, chart)
    succeeded = [_run(name, suite, options.write) for name in parts]
    return int(not all(succeeded) or any(row.failure for c in suite.comparisons.values() for row in c.peers))


def _run(name: str, suite: Suite, write: bool) -> bool:
    part = PARTS[name]
    try:
        blocks = list(part.measure(suite))
    except Exception:  # whatever stops one part must not cost the others
        print(f"The part {name} failed:\n{traceback.format_exc()}", file=sys.stderr)
        return False
    if blocks:
        present = {"halide", *(PEERS[peer].library for peer in suite.peers)}
        rivals = [package for package in part.rivals if package in present]
        text = "\n\n".join([*blocks, conditions(name, suite.threads, rivals)])
        print(f"## {name}\n\n{text}\n", flush=True)
        if write:
            publish(PAGE, name, text)
    return True


if __name__ == "__main__":
    sys.exit(main())
