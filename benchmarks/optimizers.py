"""Compares the optimizers by the loss that they reach on the same number of examples, for docs/training.md.

python -m benchmarks.optimizers [--data MNIST_FOLDER] [--examples N] [--threads N] [--dry-run]
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import napc
from benchmarks.pages import DOCS, publish, table
from examples import mnist
from examples.reconstruction import occlusion, super_resolution

# Each with its batch, as a mean over the run, and the rates to try.
CONTENDERS: dict[str, tuple[dict[str, Any], float, list[float]]] = {
    "adam": ({"batch": 32}, 32, [0.01, 0.03, 0.1]),
    "momentum": ({"batch": 32}, 32, [1, 3, 10]),
    "rprop": ({"batch": 32, "final_batch": 128}, 90, [0.01]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with MNIST's files (default: download them)")
    parser.add_argument("--examples", type=int, default=320_000, help="for each run; by default, a default run's")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--dry-run", action="store_true", help="print the table, and leave the page alone")
    given = parser.parse_args()
    digits = mnist.load("train", "images", given.data)
    tasks = [
        ("reconstruction", digits, [occlusion.SQUARE]),
        ("super_resolution", super_resolution.binarised(digits[:5000]), super_resolution.SHRINK),
    ]
    rows = []
    for optimizer, (batches, mean_batch, rates) in CONTENDERS.items():
        for rate in rates:
            settings = {"optimizer": optimizer, "rate": rate, "updates": round(given.examples / mean_batch), **batches}
            settings |= {"validation": 256, "threads": given.threads, "progress": False}
            results = [napc.train(spec, targets=data, degrade=degrade, **settings) for spec, data, degrade in tasks]
            losses = (f"{result.best.last_step_loss:.5f}" for result in results)
            rows.append([optimizer, f"{rate:g}", f"{results[0].history[-1].examples:,}", *losses])
    text = table(["Optimizer", "Rate", "Examples", "Occlusion", "Super-resolution"], rows)
    text += f"\n\nMeasured by `python -m benchmarks.optimizers --examples {given.examples}`."
    print(text)
    if not given.dry_run:
        publish(DOCS / "training.md", "optimizers", text)


if __name__ == "__main__":
    main()
