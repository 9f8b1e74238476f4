"""Checks the CUDA kernels on a GPU, and times them against PyTorch and JAX: python -m benchmarks.gpu"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.gpu import checks, wheels
from benchmarks.gpu.report import RESULTS, Call, Outcome, Row, judge, report, worst_workload
from benchmarks.gpu.suite import ROOT, Suite, copy_checkout, source_checksum

# Each part, in the order in which they run, with its share of the time.
CHECKS = {
    "photograph": 2,
    "conformance": 8,
    "streams": 2,
    "training": 2,
    "pytorch": 2,
    "export": 2,
    "memcheck": 3,
    "racecheck": 3,
}
TIMINGS = {"speed": 24, "eight": 12, "bfloat16": 12, "threads": 3}
PARTS = CHECKS | TIMINGS | {"profile": 3}
_OVERDRAFT = 2  # times its share that a part may take, as the shares are guesses
_MAX_OF_REST = 0.9  # of the time that is left, unless it is the last part
_PROBE_SECONDS = 300
_GRACE_SECONDS = 3  # between a timing part's own deadline and its end by force
_SHOWN_LINES = 20  # of a failed part's log


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status is 0, 1 if a part failed or is incomplete, or 2 if none could start."""
    options = _parse(arguments)
    deadline, began = time.monotonic() + 60 * options.minutes, datetime.now(UTC)
    options.out.mkdir(parents=True, exist_ok=True)
    archive = options.out / f"napc-gpu-{began:%Y%m%d-%H%M%S}.zip"

    with tempfile.TemporaryDirectory(prefix="napc-gpu-") as folder:
        backend = "cuda-sim" if options.rehearse else "cuda"
        suite = Suite(Path(folder, "checkout"), Path(folder, "results"), backend, options.jobs)
        suite.results.mkdir()
        copy_checkout(suite.copy)
        source = source_checksum(suite.copy)
        if (machine := _start(suite, options)) is None:
            return 2
        print(machine, flush=True)
        call = Call(machine, f"{began:%Y-%m-%d %H:%M:%S}", source, options.rehearse, {}, [])
        for position, part in enumerate(options.parts):
            started = time.monotonic()
            seconds = max(deadline - started, 0) * _share(options.parts[position:])
            print(f"{part:12} ", end="", flush=True)
            call.outcomes[part] = Outcome("timed out", "the command was stopped")
            try:
                call.outcomes[part] = _run(suite, part, seconds, options, call.rows)
            finally:  # after each part, so that a call that is cut short keeps what it has
                _pack(suite, call, archive)
            print(f"{call.outcomes[part]} ({time.monotonic() - started:.0f} s)", flush=True)
            if not call.outcomes[part].is_good:
                print(suite.last_lines(part, _SHOWN_LINES), flush=True)

    print(f"\n{report([call])}\nThis report and each part's log are in {archive}.")
    return int(not all(outcome.is_good for outcome in call.outcomes.values()))


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__.partition(":")[0] + ".")
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; or checks, the default: up to racecheck")
    add("--rehearse", action="store_true", help="with no GPU: on cuda-sim and the CPU, with small workloads")
    add("--minutes", type=float, default=8, help="the time for all parts together (default %(default)s)")
    add("--workload", action="append", default=[], metavar="TEXT", help="only those whose title has TEXT; repeatable")
    add("--peer", action="append", default=[], metavar="NAME", help="time this peer, as in napc bench; repeatable")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes that compile at once")
    add("--wheels", type=Path, default=wheels.FOLDER, metavar="DIR", help="packages that this machine lacks")
    add("--out", type=Path, default=ROOT / "build" / "gpu", metavar="DIR", help="for the archive")
    options = parser.parse_args(arguments)
    named = set(options.parts or ["checks"])
    if unknown := sorted(named - {*PARTS, "checks"}):
        parser.error(f'no part "{unknown[0]}"; choose from checks, {", ".join(PARTS)}')
    options.parts = [part for part in PARTS if part in named or ("checks" in named and part in CHECKS)]
    if "profile" in named and named.isdisjoint(["speed", "eight"]) and not options.workload:
        parser.error("profile takes a --workload, or the one that does worst in the part speed or eight; name one")
    if not (0 < options.minutes < 10_000 and options.jobs > 0):
        parser.error("--minutes and --jobs take a number above 0")
    options.selection = [f"--workload={text}" for text in options.workload]
    options.selection += [f"--peer={name}" for name in options.peer]
    return options


def _start(suite: Suite, options: argparse.Namespace) -> str | None:
    """The card and the versions; or None, once it has said why nothing can run."""
    status, description = 0, suite.results / "machine.txt"
    if carried := wheels.not_installed(options.wheels.resolve()):
        status = suite.execute("start", wheels.unpacking(carried, suite.site), _PROBE_SECONDS)
    if status == 0:
        for lack in wheels.lacking(suite.site, options.rehearse):
            print(f"Not installed: {lack}")
        command = suite.module("speed", "machine", description, *options.selection)
        status = suite.execute("start", command, _PROBE_SECONDS)
    if status == 0:
        return description.read_text(encoding="utf-8")
    cause = "no answer in time" if status is None else suite.last_lines("start", 1) or f"exit status {status}"
    print(f"Cannot start: {cause}", file=sys.stderr)
    if suite.backend == "cuda":
        print("Without a GPU, --rehearse goes through the same steps on the CPU.", file=sys.stderr)
    return None


def _share(parts: Sequence[str]) -> float:
    """Of the time that is left, for the first of these."""
    if len(parts) == 1:
        return 1
    return min(_OVERDRAFT * PARTS[parts[0]] / sum(PARTS[part] for part in parts), _MAX_OF_REST)


def _run(suite: Suite, part: str, seconds: float, options: argparse.Namespace, rows: list[Row]) -> Outcome:
    """Adds what it times to `rows`."""
    suite.log(part).touch()
    if part == "photograph":
        return checks.photograph(suite, seconds)
    if part in CHECKS:
        return checks.tests(suite, part, seconds)
    if part == "profile":
        workload = worst_workload(rows) or next(iter(options.workload), None)
        return checks.profile(suite, workload, seconds) if workload else Outcome("failed", "no workload was timed")
    lines = suite.results / f"{part}.jsonl"
    lines.touch()
    limits = f"--seconds={seconds - _GRACE_SECONDS}", f"--jobs={suite.jobs}"
    status = suite.execute(part, suite.module("speed", part, lines, *limits, *options.selection), seconds)
    found = [json.loads(line) for line in lines.read_text(encoding="utf-8").splitlines()]
    rows += found
    return checks.failure(part, status) or judge(found)


def _pack(suite: Suite, call: Call, archive: Path) -> None:
    (suite.results / RESULTS).write_text(json.dumps(call._asdict()), encoding="utf-8")
    (suite.results / "report.md").write_text(report([call]), encoding="utf-8")
    shutil.move(shutil.make_archive(str(suite.results), "zip", suite.results), archive)
