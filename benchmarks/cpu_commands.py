"""The part of benchmarks/cpu.py that times each command as a whole process, on a small and a large task."""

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

from benchmarks.cpu_suite import Suite
from benchmarks.pages import table
from napc.bench.table import figure
from napc.bench.timing import wall_clock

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


def chain(features: int) -> dict[str, Any]:
    """Four layers that share so many features. Each reads the one before it, and the first its neighbour layers."""
    last, layers = f"f{features // _LAYERS - 1}", []
    for level in range(_LAYERS):
        first = {"forward": {"from": f"below.{last}" if level else "image", "window": 4 if level else 3}}
        first |= {"backward": {"from": f"above.{last}"}} if level < _LAYERS - 1 else {}
        sources = [first, *({"lateral": {"from": f"f{n}", "window": 3}} for n in range(features // _LAYERS - 1))]
        own = [{"name": f"f{n}", "count": 2, "transfer": "tanh", "projections": p} for n, p in enumerate(sources)]
        layers.append({"name": f"l{level}", "features": [{"name": "image", "input": True}] * (level == 0) + own})
    size = {"height": 32, "width": 32}
    return {"napc": 1, "size": size, "steps": 6, "layers": layers, "outputs": {"out": f"l0.{last}[0]"}}


def commands(suite: Suite) -> Iterator[str]:
    tasks = {"8 features, 64x48": (8, (48, 64)), "200 features, 1920x1080": (200, (1080, 1920))}
    columns = [list(_times(*task, suite.threads)) for task in tasks.values()]
    rows = ([f"`napc {line}`", *times] for line, *times in zip(_COMMANDS, *columns, strict=True))
    yield table(["Seconds, the first time / again", *tasks], rows)


def _times(features: int, size: tuple[int, int], threads: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "net.yaml").write_text(yaml.safe_dump(chain(features), sort_keys=False))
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
