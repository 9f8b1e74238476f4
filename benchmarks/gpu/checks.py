"""The parts that time nothing: a first picture, the tests marked `gpu`, the sanitizers and the profile."""

from __future__ import annotations

import os
import re
import shutil
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.gpu.report import Outcome
from benchmarks.gpu.suite import Suite

_USES_THE_GPU = re.compile(r"(?m)^from plans import (\([^)]*|.*)\b(needs_gpu|GPU_PLANS|BACKENDS)\b")
# The files of each part's tests, by the start of their paths. `conformance` has all others.
_TESTS = {
    "photograph": ("tests/layouts/test_gpu_photograph",),
    "streams": ("tests/backends/test_gpu", "tests/runtime/"),
    "training": ("tests/learn/",),
    "pytorch": ("tests/embedding/test_torch", "tests/embedding/test_gpu_module"),
    "export": ("tests/embedding/test_gpu_export",),
}
# The sanitizers slow a kernel down many times over, so they get three small conformance cases.
_SANITIZED_TESTS = ("tests/backends/test_conformance.py", "-k", "borders or ratios or reconstruction")
_SANITIZER_OPTIONS = {"memcheck": ("--report-api-errors", "no"), "racecheck": ()}
_SANITIZER_STATUS = 99
# The second launch of each kernel, since the first step often has less to do. The clocks are left alone.
_PROFILER_OPTIONS = ("--set", "full", "--kernel-id", ":::2", "--profile-from-start", "off", "--clock-control", "none")
_LARGEST_PROFILE = 12 << 20  # bytes; an archive stays under 16 MiB


def failure(part: str, status: int | None) -> Outcome | None:
    if status is None:
        return Outcome("timed out", f"run this part alone, or see {part}.log")
    return Outcome("failed", f"exit status {status}; see {part}.log") if status else None


def photograph(suite: Suite, seconds: float) -> Outcome:
    """Leaves the photograph and the pictures made of it in the archive."""
    folder = suite.copy / "photograph"
    outcome = tests(suite, "photograph", seconds, f"--basetemp={folder}")
    for picture in folder.glob("*/*.png"):
        shutil.copy(picture, suite.results)
    return outcome


def tests(suite: Suite, part: str, seconds: float, *options: str) -> Outcome:
    command, note, results = list[object](), "", suite.results / f"{part}.xml"
    if part in _SANITIZER_OPTIONS:
        if sanitizer := _tool("compute-sanitizer"):
            command = [sanitizer, "--tool", part, "--error-exitcode", _SANITIZER_STATUS, *_SANITIZER_OPTIONS[part]]
            if suite.backend != "cuda":
                command += ["--require-cuda-init", "no"]
        elif suite.backend == "cuda":
            return Outcome("skipped", "compute-sanitizer is not installed")
        else:
            note = ", without compute-sanitizer"
        chosen = list(_SANITIZED_TESTS)
    elif not (chosen := test_files(suite.copy, part)):
        return Outcome("failed", "no file has its tests")
    elif part == "conformance" and suite.jobs > 1 and find_spec("xdist"):
        chosen.append(f"--numprocesses={suite.jobs}")

    command += [sys.executable, "-m", "pytest", "-v", "-m", "gpu", "--continue-on-collection-errors"]
    status = suite.execute(part, [*command, f"--junitxml={results}", *options, *chosen], seconds)
    if not results.exists() or status is None:
        return failure(part, status) or Outcome("failed", f"pytest left no results; see {part}.log")
    counts = next(ElementTree.parse(results).iter("testsuite")).attrib
    failures, skipped = int(counts["failures"]) + int(counts["errors"]), int(counts["skipped"])
    passed = int(counts["tests"]) - failures - skipped
    summary = f"{passed} passed, {failures} failed, {skipped} skipped{note}"
    if status == _SANITIZER_STATUS:
        summary += ", but the sanitizer found faults"
    # On a GPU, tests that all skip have shown nothing.
    if status or failures or (not passed and suite.backend == "cuda"):
        return Outcome("failed", f"{summary}; see {part}.log")
    return Outcome("passed" if passed else "skipped", summary)


def test_files(copy: Path, part: str) -> list[str]:
    """Only files with tests for a GPU, since the others import packages that this machine need not have."""
    paths = (path for path in sorted(copy.glob("tests/**/test_*.py")) if _USES_THE_GPU.search(path.read_text("utf-8")))
    files = [str(path.relative_to(copy)) for path in paths]
    if part in _TESTS:
        return [file for file in files if file.startswith(_TESTS[part])]
    return [file for file in files if not any(map(file.startswith, _TESTS.values()))]


def profile(suite: Suite, workload: str, seconds: float) -> Outcome:
    """Leaves Nsight Compute's report as profile.txt and, unless it is too large, as profile.ncu-rep."""
    profiler, deadline = _tool("ncu"), time.monotonic() + seconds
    command, report = suite.module("profiled", workload), suite.results / "profile.ncu-rep"
    if profiler:
        command = [profiler, *_PROFILER_OPTIONS, "--export", report, *command]
    elif suite.backend == "cuda":
        return Outcome("skipped", "ncu is not installed")
    outcome = failure("profile", suite.execute("profile", command, seconds))
    if report.exists():
        printing = [profiler, "--import", report, "--page", "details", "--log-file", report.with_suffix(".txt")]
        outcome = failure("profile", suite.execute("profile", printing, deadline - time.monotonic())) or outcome
        if report.stat().st_size > _LARGEST_PROFILE:
            report.unlink()
        return outcome or Outcome("passed", f"{workload}; see profile.txt")
    if suite.backend == "cuda":
        return outcome or Outcome("failed", "no kernel was profiled; see profile.log")
    return outcome or Outcome("passed", f"{workload}, with no kernel to profile")


def _tool(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "bin"))
