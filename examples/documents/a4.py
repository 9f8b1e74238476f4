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
from collections.abc import Sequence
from pathlib import Path

from benchmarks.pages import DOCS, machine, publish, table
from examples.documents.dibco import f_measure
from examples.documents.synthetic import sample
from napc.bench.timing import wall_clock
from napc.images import read_picture, write_picture
from napc_runtime.pool import usable_cores

A4, TWELVE_POINTS = (3508, 2480), 50  # pixels
COMMAND = "run document_binarization scan.jpg -o clean.png --backend cpu"


def measure(runs: int) -> str:
    page = sample(A4, TWELVE_POINTS, seed=0)
    with tempfile.TemporaryDirectory() as folder:
        write_picture(Path(folder, "scan.jpg"), page.image[None].repeat(3, axis=0))
        words = [sys.executable, "-m", "napc.cli", *COMMAND.split()]
        environment = os.environ | {"NAPC_CACHE_DIR": str(Path(folder, "cache"))}
        first, *later = (
            wall_clock(lambda: subprocess.run(words, cwd=folder, env=environment, check=True, stdout=subprocess.PIPE))
            for _ in range(1 + runs)
        )
        found = read_picture(Path(folder, "clean.png"), 1)[0] < 0.5
    rows = [
        ["The first run, which builds the kernels", f"{first:.2f}"],
        [f"Later runs, median of {runs}", f"{statistics.median(later):.2f}"],
    ]
    return (
        f"{table([f'A colour JPEG of {A4[1]}x{A4[0]} pixels to a PNG', 'Seconds'], rows)}\n\n"
        f"On {machine(usable_cores())}. The result's F-measure is {f_measure(found, page.ink):.1f}."
    )


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=5, help="after the first (default: %(default)s)")
    parser.add_argument("--publish", action="store_true", help="also write docs/results.md")
    options = parser.parse_args(words)
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    print(text := measure(options.runs))
    if options.publish:
        publish(DOCS / "results.md", "a4", text)


if __name__ == "__main__":
    main()
