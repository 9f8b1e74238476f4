"""Checks the CUDA kernels on a GPU, and times them against PyTorch and JAX: python -m benchmarks.gpu

This file and gpu_report.py import the standard library alone, so that they can say what else is missing.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from benchmarks.gpu_report import Outcome, report
from benchmarks.pages import publish

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs" / "gpu.md"

# Each part, with its share of the time that is left when it starts.
PARTS = {"conformance": 5, "streams": 2, "memcheck": 2, "racecheck": 2, "speed": 16}
_STREAM_TESTS = Path("tests/backends/test_gpu.py")
_USES_THE_GPU = re.compile(r"(?m)^from plans import .*\b(needs_gpu|GPU_PLANS|BACKENDS)\b")
# The sanitizers slow a kernel down many times over, so they get three small conformance cases.
_SANITIZED_TESTS = ("tests/backends/test_conformance.py", "-k", "borders or ratios or reconstruction")
_SANITIZER_OPTIONS = {"memcheck": ("--report-api-errors", "no"), "racecheck": ()}
_FOLDERS = ("napc", "runtime", "specs", "templates", "tests", "benchmarks")
_OPTIONAL = {"torch": "no PyTorch peers", "jax": "no JAX peer", "xdist": "the tests run one at a time"}
_PROBE_SECONDS = 90
_GRACE_SECONDS = 3  # between the speed part's own deadline and its end by force


@dataclass(frozen=True)
class Suite:
    copy: Path  # of the checkout
    out: Path
    backend: str
    jobs: int

    def execute(self, name: str, command: Sequence[str], seconds: float) -> int | None:
        """The exit status, or None if time ran out. The output goes to NAME.log."""
        environment = {
            "NAPC_CACHE_DIR": str(self.out / "cache"),
            **os.environ,
            "NAPC_TEST_GPU_BACKEND": self.backend,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(self.copy), os.environ.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
        }
        with (self.out / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                command,
                cwd=self.copy,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            # Its workers and compilers too, or they would disturb the parts that follow.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def fresh(self, name: str) -> Path:
        """A file for a part's results, where none of an earlier run can be mistaken for them."""
        (self.out / name).unlink(missing_ok=True)
        return self.out / name


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status is 0, 1 if a part failed, or 2 if none could start."""
    options = _parse(arguments)
    deadline = time.monotonic() + 60 * options.minutes
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    for lack in _lacking(project, options.rehearse):
        print(f"Not installed: {lack}")
    options.out.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory(prefix="napc-gpu-") as folder:
        _copy_checkout(project, Path(folder))
        suite = Suite(Path(folder), options.out.resolve(), "cuda-sim" if options.rehearse else "cuda", options.jobs)
        selection = [f"--workload={text}" for text in options.workload] + [f"--peer={name}" for name in options.peer]
        if (machine := _probe(suite, selection)) is None:
            return 2
        print(machine["description"], flush=True)
        rows: list[dict[str, Any]] = []
        outcomes, parts = {}, [part for part in PARTS if part in (options.parts or PARTS)]
        for position, part in enumerate(parts):
            began = time.monotonic()
            seconds = max(deadline - began, 0) * PARTS[part] / sum(PARTS[later] for later in parts[position:])
            print(f"{part:12} ", end="", flush=True)
            if part == "speed":
                outcomes[part], rows = _speed(suite, seconds, selection)
            else:
                outcomes[part] = _check(suite, part, seconds)
            print(f"{outcomes[part]} ({time.monotonic() - began:.0f} s)", flush=True)

    text = report(machine, {part: outcomes.get(part, Outcome("not run")) for part in PARTS}, rows, options.rehearse)
    (options.out / "report.md").write_text(text, encoding="utf-8")
    print(f"\n{text}\nThis report and each part's log are in {options.out}.")
    statuses = {part: outcome.status for part, outcome in outcomes.items()}
    if statuses.get("speed") == "passed" and "failed" not in statuses.values() and not (options.rehearse or selection):
        publish(DOCS, "gpu", text.strip())
        print(f"{DOCS} now shows it.")
    return int(not {"failed", "timed out"}.isdisjoint(statuses.values()))


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__.partition(":")[0] + ".")
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    add("--rehearse", action="store_true", help="with no GPU: on cuda-sim and the CPU, with small workloads")
    add("--minutes", type=float, default=7.5, help="the time for all parts together (default %(default)s)")
    add("--workload", action="append", default=[], metavar="TEXT", help="time those whose title has TEXT; repeatable")
    add("--peer", action="append", default=[], metavar="NAME", help="time this peer, as in napc bench; repeatable")
    add("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 10), help="processes that compile at once")
    add("--out", type=Path, default=ROOT / "build" / "gpu", metavar="DIR", help="for the report and the logs")
    options = parser.parse_args(arguments)
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f'no part "{unknown[0]}"; choose from {", ".join(PARTS)}')
    if not (0 < options.minutes < 10_000 and options.jobs > 0):
        parser.error("--minutes and --jobs take a number above 0")
    return options


def _lacking(project: dict[str, Any], rehearse: bool) -> list[str]:
    def canonical(name: str) -> str:
        return re.split(r"[^\w.-]", name)[0].lower().replace("_", "-")

    installed = {canonical(distribution.name or "") for distribution in metadata.distributions()}
    needed = [name for name in (*project["project"]["dependencies"], "pytest") if canonical(name) not in installed]
    if not (rehearse or find_spec("cupy")):
        needed += project["project"]["optional-dependencies"]["cuda13"]
    lacking = [f"what napc needs: pip install {' '.join(map(repr, needed))}"] * bool(needed)
    return lacking + [f"{module}, so {effect}" for module, effect in _OPTIONAL.items() if not find_spec(module)]


def _copy_checkout(project: dict[str, Any], copy: Path) -> None:
    """With each package also where an installation would put it, which is what makes it importable."""
    packages = project["tool"]["setuptools"]["package-dir"]
    places = {folder: folder for folder in _FOLDERS} | {name.replace(".", "/"): at for name, at in packages.items()}
    for place, folder in places.items():
        shutil.copytree(ROOT / folder, copy / place, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", copy)


def _speed_command(suite: Suite, *words: str) -> list[str]:
    return [sys.executable, "-m", "benchmarks.gpu_speed", f"--backend={suite.backend}", *words]


def _probe(suite: Suite, selection: list[str]) -> dict[str, Any] | None:
    """The card and the versions; or None, once it has said why nothing can run."""
    results = suite.fresh("machine.json")
    status = suite.execute("machine", _speed_command(suite, "--probe", str(results), *selection), _PROBE_SECONDS)
    if status == 0:
        return dict(json.loads(results.read_text()))
    lines = (suite.out / "machine.log").read_text(errors="replace").strip().splitlines()
    cause = "the device did not answer" if status is None else lines[-1] if lines else f"exit status {status}"
    print(f"Cannot start: {cause}", file=sys.stderr)
    if suite.backend == "cuda":
        print("Without a GPU, --rehearse goes through the same steps on the CPU.", file=sys.stderr)
    return None


def _check(suite: Suite, part: str, seconds: float) -> Outcome:
    tool, note = list[str](), ""
    if part in _SANITIZER_OPTIONS:
        toolkit = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "bin")
        found = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
        if found:
            tool = [found, "--tool", part, "--error-exitcode", "99", *_SANITIZER_OPTIONS[part]]
            tool += ["--require-cuda-init", "no"] * (suite.backend != "cuda")
        elif suite.backend == "cuda":
            return Outcome("skipped", "compute-sanitizer is not installed")
        else:
            note = ", without compute-sanitizer"
        tests = list(_SANITIZED_TESTS)
    else:
        tests = [str(_STREAM_TESTS)] if part == "streams" else _gpu_tests(suite.copy)
        tests += [f"--numprocesses={suite.jobs}"] if suite.jobs > 1 and find_spec("xdist") else []

    results = suite.fresh(f"{part}.xml")
    command = [*tool, sys.executable, "-m", "pytest", "-v", "-m", "gpu", "--continue-on-collection-errors"]
    status = suite.execute(part, [*command, f"--junitxml={results}", *tests], seconds)
    if status is None:
        return Outcome("timed out", f"run this part alone, or see {part}.log")
    if not results.exists():
        return Outcome("failed", f"exit status {status}; see {part}.log")
    counts = next(ElementTree.parse(results).iter("testsuite")).attrib
    failures, skipped = int(counts["failures"]) + int(counts["errors"]), int(counts["skipped"])
    passed = int(counts["tests"]) - failures - skipped
    summary = f"{passed} passed, {failures} failed, {skipped} skipped{note}"
    # On a GPU, tests that all skip have shown nothing.
    if status or (not passed and suite.backend == "cuda"):
        return Outcome("failed", f"{summary}{', but the sanitizer found faults' * (status == 99)}; see {part}.log")
    return Outcome("passed" if passed else "skipped", summary)


def _gpu_tests(copy: Path) -> list[str]:
    """Only these files, since the others import packages that this machine need not have."""
    files = (path.relative_to(copy) for path in sorted(copy.glob("tests/**/test_*.py")))
    return [str(f) for f in files if f != _STREAM_TESTS and _USES_THE_GPU.search((copy / f).read_text("utf-8"))]


def _speed(suite: Suite, seconds: float, selection: list[str]) -> tuple[Outcome, list[dict[str, Any]]]:
    results = suite.fresh("speed.jsonl")
    limits = f"--seconds={seconds - _GRACE_SECONDS}", f"--jobs={suite.jobs}"
    status = suite.execute("speed", _speed_command(suite, str(results), *limits, *selection), seconds)
    rows = [json.loads(line) for line in results.read_text().splitlines()] if results.exists() else []
    timed = sum(not row["failure"] for row in rows)
    summary = f"{timed} of {len(rows)} contenders and workloads timed"
    if status is None:
        return Outcome("timed out", f"{summary}; run this part alone"), rows
    # A peer that cannot run here is no fault of napc's; one that disagrees with it may be.
    if status or any(row["differs"] or (row["contender"] == "napc" and row["failure"]) for row in rows):
        return Outcome("failed", f"{summary}; see speed.log"), rows
    return Outcome("passed", summary), rows


if __name__ == "__main__":
    # Each part is a suite of its own, which only this process can end.
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
