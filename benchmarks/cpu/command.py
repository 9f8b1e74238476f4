"""Measures napc on the CPU, beside PyTorch, JAX, ONNX Runtime, OpenVINO and Halide: python -m benchmarks.cpu"""

from __future__ import annotations

import argparse
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from benchmarks.cpu import growth, latency, speed
from benchmarks.cpu.report import conditions
from benchmarks.cpu.suite import Suite
from benchmarks.pages import DOCS, publish
from benchmarks.workloads import TEN, UNTUNED
from napc.bench import PEERS
from napc.bench.peers import choose
from napc_runtime.limits import usable_cores

PAGE = DOCS / "benchmarks.md"


class Part(NamedTuple):
    measure: Callable[[Suite], Iterator[str]]
    packages: tuple[str, ...] = ()  # of its peers


def _models() -> ModuleType:
    """Imported late, since the other parts work without PyTorch."""
    return import_module("benchmarks.cpu.models")


# The peers of a PyTorch model, each with its package.
_ENGINES = {
    "eager": "torch",
    "channels-last": "torch",
    "compile": "torch",
    "onnx": "onnxruntime",
    "openvino": "openvino",
}
_INSTALL = {"openvino": "--no-deps openvino, which leaves out the package that reports its usage"}
_PRECISIONS = ("float32", "bfloat16")
_MODEL_PARTS = ("eight", "others")
PARTS = {
    "ten": Part(speed.ten, ("torch", "jax")),
    "halide": Part(speed.halide, ("halide",)),
    "untuned": Part(speed.untuned, ("torch", "jax")),
    "eight": Part(lambda suite: _models().eight(suite), ("torch", "onnxruntime", "openvino")),
    "others": Part(lambda suite: _models().others(suite), ("torch", "onnxruntime", "openvino")),
    "threads": Part(speed.threads),
    "avx2": Part(speed.avx2, ("torch", "jax")),
    "cold": Part(latency.cold),
    "latency": Part(latency.latency),
    "commands": Part(latency.commands),
    "memory": Part(growth.memory, ("torch",)),
    "limit": Part(growth.limit),
    "scaling": Part(growth.scaling),
}
_CASES = [*TEN, *UNTUNED, growth.LONG, *(case for series in growth.SERIES for case in series)]


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status is 1 if a part or a peer failed; the other parts still run."""
    parser = _parser()
    options = parser.parse_args(arguments)
    parts = [name for name in PARTS if name in options.only] or (["ten"] if options.napc_only else list(PARTS))
    named = [word for word in options.only if word in PEERS or word in _ENGINES]
    words = [word for word in options.only if word not in PARTS and word not in named]
    peers, engines = [], []
    if not options.napc_only:
        frameworks = [name for name, peer in PEERS.items() if peer in choose(None, "cpu", gradient=True)]
        peers = [name for name in PEERS if name in named] if named else frameworks
        engines = [name for name in _ENGINES if name in named or not named]

    for word in words:
        if not any(word in title for title in _titles()):
            parser.error(f'"{word}" is no part, no peer and in no title, such as "{TEN[4].title}"')
    if options.write and (words or named or options.napc_only or options.precision):
        parser.error("--write replaces whole tables, so it takes all workloads, peers and precisions; name only parts")
    if options.rounds < 1:
        parser.error("--rounds takes a number above 0")
    if options.weights and not any(options.weights.glob("*.safetensors")):
        parser.error(f"{options.weights} is no folder with files NAME.safetensors")
    if not set(parts).isdisjoint(_MODEL_PARTS):
        for package in dict.fromkeys(["torch", *(_ENGINES[name] for name in engines)]):
            if not find_spec(package):
                install = _INSTALL.get(package, package)
                parser.error(f"{package} is missing; name other parts or peers, or run: pip install {install}")

    chart = PAGE.parent / "images" / "benchmarks.png" if options.write else None
    precisions = [options.precision] if options.precision else _PRECISIONS
    suite = Suite(
        options.threads, options.seconds, peers, words, chart, engines, precisions, options.rounds, options.weights
    )
    succeeded = [_run(name, suite, options.write) for name in parts]
    return int(not all(succeeded) or bool(suite.failures))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.cpu", description=__doc__.partition(":")[0] + ".")
    add = parser.add_argument
    add(
        "--only",
        nargs="+",
        action="extend",
        default=[],
        metavar="WORD",
        help=f"parts ({', '.join(PARTS)}), peers (as in napc bench, and openvino), or text from workloads' titles",
    )
    add("--napc-only", action="store_true", help="no peers; unless parts are named, only ten")
    add("--threads", type=int, default=usable_cores(), help="for all contenders")
    add("--seconds", type=float, default=0.5, help="of timed calls, for each figure")
    add("--write", action="store_true", help=f"update the parts' tables in docs/{PAGE.name}")
    add = parser.add_argument_group(f"PyTorch models (the parts {' and '.join(_MODEL_PARTS)})").add_argument
    add("--rounds", type=int, default=5, help="in which the contenders take turns (default %(default)s)")
    add("--precision", choices=_PRECISIONS, help="only this one, for eight")
    add("--weights", type=Path, metavar="DIR", help="a folder whose files NAME.safetensors replace seeded weights")
    return parser


def _titles() -> Iterator[str]:
    yield from (case.title for case in _CASES)
    if find_spec("torch"):
        yield from (task.title for task in (*_models().EIGHT, *_models().OTHERS))


def _run(name: str, suite: Suite, write: bool) -> bool:
    part = PARTS[name]
    try:
        blocks = list(part.measure(suite))
    except Exception:  # whatever stops one part must not cost the others
        print(f"The part {name} failed:\n{traceback.format_exc()}", file=sys.stderr)
        return False
    if blocks:
        present = {"halide", *(PEERS[peer].library for peer in suite.peers), *map(_ENGINES.get, suite.engines)}
        packages = [package for package in part.packages if package in present]
        text = "\n\n".join([*blocks, conditions(name, suite.threads, packages)])
        print(f"## {name}\n\n{text}\n", flush=True)
        if write:
            publish(PAGE, name, text)
    return True
