"""Moves signals through a hierarchy of shift-invariant features (Behnke 2003, section 4.3.4, figure 4.21).

python -m examples.designed.invariant_features
"""

from __future__ import annotations

from argparse import Namespace

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.ndimage import correlate1d

import napc
from benchmarks.pages import table
from examples import command

Array = NDArray[np.float32]
PIXELS, CELLS, PATTERNS = 64, 16, 200
_LOW_PASS = np.array([1, 7, 21, 35, 35, 21, 7, 1]) / 128
PATHS = ["LLL", "HLL", "LHL", "HHL", "LLH", "HLH", "LHH", "HHH"]  # low or high, from the first layer up


def moving_patterns(count: int, rng: np.random.Generator) -> Array:
    """[pattern, shift, cell]: one to four bars on a ring of 64 pixels, at every shift. Table 4.2's low-pass filter
    halves them twice, to 16 cells."""
    patterns = np.zeros((count, PIXELS), np.float32)
    for pattern in patterns:
        for start, stop in np.sort(rng.choice(PIXELS, 2 * rng.integers(1, 5), replace=False)).reshape(-1, 2):
            pattern[start:stop] = 1
    shifted = np.stack([np.roll(patterns, shift, axis=1) for shift in range(PIXELS)], axis=1)
    while shifted.shape[2] > CELLS:
        shifted = correlate1d(shifted, _LOW_PASS, mode="wrap")[:, :, ::2]
    return shifted


def top_features(signals: Array, threads: int | None = None, smoothing: float = 1) -> Array:
    """[pattern, shift, feature, cell]"""
    net = napc.compile("invariant_features", constants={"smoothing": smoothing}, threads=threads)
    outputs = net.run({"signal": signals.reshape(-1, 1, 1, CELLS)})
    return np.concatenate([outputs["low"], outputs["high"]], axis=1).reshape(*signals.shape[:2], len(PATHS), -1)


def variation(values: Array) -> tuple[float, float]:
    """The standard deviation of [pattern, shift, ...] under shifts, and that of its mean between patterns."""
    return float(np.sqrt(values.var(axis=1).mean())), float(np.sqrt(values.mean(axis=1).var(axis=0).mean()))


def invariant_features(options: Namespace) -> None:
    signals = moving_patterns(PATTERNS, np.random.default_rng(0))
    top = top_features(signals, options.threads)
    parts = {"Input cells": signals, "**All eight top features**": top}
    parts["All eight, with the energy not smoothed, as in the book"] = top_features(signals, options.threads, 0)
    parts |= {path: top[:, :, feature] for feature, path in enumerate(PATHS)}
    spreads = {title: variation(values) for title, values in parts.items()}
    rows = [[title, f"{a:.4f}", f"{b:.4f}", f"{b / a:.1f}"] for title, (a, b) in spreads.items()]
    text = table(["Standard deviation of", "Under shifts", "Between patterns", "Ratio"], rows)

    figure = Figure((10, 4), dpi=90, layout="constrained")
    grid = figure.subplots(2, 4, sharex=True, sharey="row")
    for number, (above, below) in enumerate(grid.T):
        above.imshow(signals[number].T, cmap="gray_r", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
        above.set_title(f"Pattern {number + 1}")
        below.plot(top[number, :, :, 0], label=PATHS)
        below.set_xlabel("shift, pixels")
    grid[0, 0].set_ylabel("input cell")
    grid[1, 0].set_ylabel("top features, first cell")
    figure.legend(*grid[1, 0].get_legend_handles_labels(), loc="outside right lower")
    command.report(options, "invariant_features", text, figure, "Four moving patterns and their top features")


if __name__ == "__main__":
    command.run(invariant_features, command.parser(__doc__))
