"""The parts that time what a user waits for before and around the kernels: builds, whole commands, and one call."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from PIL import Image

import napc
from benchmarks.cpu.suite import Suite, in_fresh_process, own_contender
from benchmarks.pages import table
from benchmarks.workloads import TEN, Case
from napc.bench.table import figure
from napc.bench.timing import median_seconds, wall_clock

_COMMANDS = (
    "check net.yaml",
    "train net.yaml --target pictures --degrade noise=0.1 --updates 20 --batch 16 --overwrite",
    "run net.yaml pictures/0.png --weights net.safetensors -o out.png",
    "run net.yaml pictures --weights net.safetensors -o results",
    "show net.yaml -o pyramid.png",
    "show net.yaml patch.png --weights net.safetensors -o shown.png",
    "explain net.yaml --target cpu",
    "compile net.yaml",
    "export net.yaml --format c",
    "export net.yaml --format onnx --weights net.safetensors",
)
_LAYERS, _PICTURES = 4, 4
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


def commands(suite: Suite) -> Iterator[str]:
    tasks = {"8 features, 64x48": (8, (48, 64)), "200 features, 1920x1080": (200, (1080, 1920))}
    columns = [list(_command_times(*task, suite.threads)) for task in tasks.values()]
    rows = ([f"`napc {line}`", *times] for line, *times in zip(_COMMANDS, *columns, strict=True))
    yield table(["Seconds, the first time / again", *tasks], rows)


def _chain(features: int) -> dict[str, Any]:
    """Four layers that share so many features. Each reads the one before it, and the first its neighbour layers."""
    last, layers = f"f{features // _LAYERS - 1}", []
    for level in range(_LAYERS):
        first = {"forward": {"from": f"below.{last}" if level else "image", "window": 4 if level else 3}}
        if level < _LAYERS - 1:
            first["backward"] = {"from": f"above.{last}"}
        sources = [first, *({"lateral": {"from": f"f{n}", "window": 3}} for n in range(features // _LAYERS - 1))]
        own = [{"name": f"f{n}", "count": 2, "transfer": "tanh", "projections": p} for n, p in enumerate(sources)]
        layers.append({"name": f"l{level}", "features": own})
    layers[0]["features"].insert(0, {"name": "image", "input": True})
    size = {"height": 32, "width": 32}
    return {"napc": 1, "size": size, "steps": 6, "layers": layers, "outputs": {"out": f"l0.{last}[0]"}}


def _command_times(features: int, size: tuple[int, int], threads: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "net.yaml").write_text(yaml.safe_dump(_chain(features), sort_keys=False))
        (folder / "pictures").mkdir()
        for number, noise in enumerate(np.random.default_rng(0).integers(256, size=(_PICTURES, *size), dtype=np.uint8)):
            Image.fromarray(noise).save(folder / f"pictures/{number}.png")
        Image.fromarray(noise[:32, :32]).save(folder / "patch.png")
        process = {"cwd": folder, "env": os.environ | {"NAPC_CACHE_DIR": str(folder / "cache")}, "capture_output": True}
        for line in _COMMANDS:
            words = [sys.executable, "-m", "napc.cli", *line.split()]
            if line.startswith(("train", "run")):
                words += ["--backend=cpu", f"--threads={threads}"]
            waits = [wall_clock(lambda words=words: subprocess.run(words, check=True, **process)) for _ in range(2)]
            yield " / ".join(map(figure, waits))
