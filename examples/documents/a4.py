"""Times `napc run document_binarization` on a synthetic A4 page at 300 dpi, as a whole process.

python -m examples.documents.a4
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.pages import machine, table
from examples import command
from examples.documents.dibco import f_measure
from examples.documents.synthetic import sample
from napc.bench.timing import wall_clock
from napc.images import read_picture, write_picture
from napc_runtime.limits import usable_cores

A4, TWELVE_POINTS = (3508, 2480), 50  # pixels
RUNS = 5  # after the first
COMMAND = "run document_binarization scan.jpg -o clean.png --backend cpu"


def a4(options: argparse.Namespace) -> None:
    page, threads = sample(A4, TWELVE_POINTS, seed=0), options.threads or usable_cores()
    with tempfile.TemporaryDirectory() as folder:
        write_picture(Path(folder, "scan.jpg"), page.image[None].repeat(3, axis=0))
        words = [sys.executable, "-m", "napc.cli", *COMMAND.split(), f"--threads={threads}"]
        environment = os.environ | {"NAPC_CACHE_DIR": str(Path(folder, "cache"))}
        first, *later = (
            wall_clock(lambda: subprocess.run(words, cwd=folder, env=environment, check=True, stdout=subprocess.PIPE))
            for _ in range(1 + RUNS)
        )
        found = read_picture(Path(folder, "clean.png"), 1)[0] < 0.5
    rows = [
        ["The first run, which builds the kernels", f"{first:.2f}"],
        [f"Later runs, median of {RUNS}", f"{statistics.median(later):.2f}"],
    ]
    text = (
        f"{table([f'A colour JPEG of {A4[1]}x{A4[0]} pixels to a PNG', 'Seconds'], rows)}\n\n"
        f"On {machine(threads)}. The result's F-measure is {f_measure(found, page.ink):.1f}."
    )
    command.report(options, "a4", text)


if __name__ == "__main__":
    command.run(a4, command.parser(__doc__))
