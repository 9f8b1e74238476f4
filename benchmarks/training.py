"""Times the training loop against its own `loss_and_grad` calls, and writes the table in docs/training.md.

python -m benchmarks.training [--seconds S] [--threads N] [--dry-run]

The recipes are the examples'. The digits are synthetic, since no time depends on what they show.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import napc
from benchmarks.pages import DOCS, machine, publish, table
from examples.reconstruction import denoise, experiment, occlusion, sequences, super_resolution
from napc_runtime.limits import usable_cores


def measure(spec: str, settings: dict[str, Any], seconds: float, threads: int) -> list[str]:
    calls: list[tuple[float, float]] = []
    loss_and_grad = napc.Net.loss_and_grad

    def timed(*arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = loss_and_grad(*arguments, **options)
        calls.append((start, time.perf_counter()))
        return result

    with patch.object(napc.Net, "loss_and_grad", timed), tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "weights.safetensors")
        napc.train(spec, out=out, minutes=seconds / 60, backend="cpu", threads=threads, **settings)
    # From the end of the first call, which builds the kernels.
    inside, whole = sum(end - start for start, end in calls[1:]), calls[-1][1] - calls[0][1]
    return [*(f"{1e3 * part / (len(calls) - 1):.2f} ms" for part in (inside, whole)), f"{whole / inside - 1:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15, help="for each row")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--dry-run", action="store_true", help="print the table, and leave the page alone")
    given = parser.parse_args()
    random = np.random.default_rng(0)
    digits = {"targets": random.integers(0, 256, (60_000, 28, 28), np.uint8)}
    large = {"targets": random.integers(0, 2, (10_000, 64, 64), bool), **experiment.settling(10)}
    cases = {
        "Occlusion": ("reconstruction", digits | occlusion.SETTINGS),
        "Noise": ("reconstruction", digits | denoise.SETTINGS),
        "Noise, over the spec's 12 steps": ("reconstruction", digits | {"degrade": denoise.NOISE}),
        "Sequences": ("reconstruction", digits | sequences.settings("high")),
        "Super-resolution": ("super_resolution", large | super_resolution.SETTINGS),
    }
    rows = [[title, *measure(*case, given.seconds, given.threads)] for title, case in cases.items()]
    text = table(["Recipe", "`loss_and_grad`", "Whole update", "Extra"], rows)
    text += f"\n\nMeans over {given.seconds:g} s, in batches of 32, on {machine(given.threads)}."
    print(text)
    if not given.dry_run:
        publish(DOCS / "training.md", "loop", text)


if __name__ == "__main__":
    main()
