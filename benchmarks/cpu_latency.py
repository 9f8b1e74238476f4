"""The part of benchmarks/cpu.py that times what a user waits for before and around the kernels."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import napc
from benchmarks.cpu_suite import Suite, in_fresh_process, own_contender
from benchmarks.pages import table
from benchmarks.workloads import TEN, Case
from napc.bench.table import figure
from napc.bench.timing import median_seconds, wall_clock

_ONE_CELL = {
    "napc": 1,
    "name": "one_cell",
    "size": {"height": 1, "width": 1},
    "steps": 1,
    "layers": [
        {
            "name": "only",
            "features": [{"name": "x", "input": True}, {"name": "y", "projections": {"p": {"from": "x"}}}],
        }
    ],
    "outputs": {"y": "only.y"},
}


def cold(suite: Suite) -> Iterator[str]:
    rows = []
    for case in suite.select(TEN):
        with tempfile.TemporaryDirectory() as cache:
            waits = [in_fresh_process(_first_result, case, suite.threads, NAPC_CACHE_DIR=cache) for _ in range(2)]
        rows.append([case.title, *map(figure, waits)])
    if rows:
        yield table(["From the spec to the first result", "Empty cache, s", "Warm cache, s"], rows)


def latency(suite: Suite) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        noise = np.random.default_rng(0).integers(256, size=(240, 320), dtype=np.uint8)
        Image.fromarray(noise).save(Path(folder, "320x240.png"))

        def command(line: str) -> list[str]:
            words = [sys.executable, "-m", "napc.cli", *line.split()]
            seconds = median_seconds(
                lambda: subprocess.run(words, cwd=folder, check=True, stdout=subprocess.DEVNULL), 4 * suite.budget
            )
            return [f"`napc {line}`, the whole process", f"{figure(seconds)} s"]

        rows = [command("run contrast_norm 320x240.png -o out.png --backend cpu"), command("check contrast_norm")]
    net, inputs = napc.compile(_ONE_CELL, "cpu", threads=suite.threads), {"x": np.ones((1, 1, 1, 1), np.float32)}
    overhead = median_seconds(lambda: net.run(inputs), suite.budget)
    yield table(["With a warm cache", "Median"], [*rows, ["`net.run` of one cell", f"{figure(overhead * 1e6)} µs"]])


def _first_result(case: Case, threads: int) -> float:
    return wall_clock(lambda: own_contender(case, threads).call())
