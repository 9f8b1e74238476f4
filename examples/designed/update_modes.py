"""Runs equation 4.10 on a plateau under the three update modes (Behnke 2003, section 4.3.3, figure 4.19).

python -m examples.designed.update_modes
"""

from __future__ import annotations

from argparse import Namespace

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

import napc
from benchmarks.pages import table
from examples import command

Row = NDArray[np.float32]
TITLES = {
    "buffered": "Buffered (`parallel`)",
    "scan": "Unbuffered (`scan`)",
    "activity": "Activity-driven (`activity`)",
}


def plateau(cells: int = 41, margin: int = 4) -> Row:
    """0.5 at its edges and 0.56 in the middle, with zeros on both sides."""
    return np.pad(0.56 - 0.06 * np.abs(np.linspace(-1, 1, cells - 2 * margin)), margin).astype(np.float32)


def histories(stimulus: Row, threads: int | None = None) -> dict[str, Row]:
    """By mode, [step, cell]. Step 0 is the stimulus."""
    outputs = napc.compile("update_modes", threads=threads).run({"stimulus": stimulus[None]}, every_step=True)
    return {mode: np.vstack([stimulus, steps[0, :, 0, 0]]) for mode, steps in outputs.items()}


def settling_step(history: Row, tolerance: float = 0.01) -> int:
    """From this step on, every cell is within the tolerance of its last value."""
    return int(np.count_nonzero(np.abs(history - history[-1]).max(axis=1) > tolerance))


def asymmetry(history: Row) -> float:
    """The largest difference, at any step, between a cell and its mirror image."""
    return float(np.abs(history - history[:, ::-1]).max())


def update_modes(options: Namespace) -> None:
    by_mode = histories(plateau(), options.threads)
    figure = Figure((10, 2.4), dpi=90, layout="constrained")
    rows = []
    for axes, (mode, history) in zip(figure.subplots(1, 3, sharey=True), by_mode.items(), strict=True):
        image = axes.imshow(history, cmap="gray_r", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
        axes.set(title=TITLES[mode].replace("`", ""), xlabel="cell", yticks=range(0, len(history), 4))
        active = np.flatnonzero(history[-1] > 0.5) - history.shape[1] // 2
        full = np.argmax(history.max(axis=1) == 1)
        cells = f"{active[0]:+} to {active[-1]:+}"
        rows.append([TITLES[mode], str(full), str(settling_step(history)), f"{asymmetry(history):.2f}", cells])
    figure.axes[0].set_ylabel("step")
    figure.colorbar(image, label="activity")
    heads = ["Mode", "First reaches 1 at step", "Settled to 0.01 at step", "Asymmetry", "Active cells, from the middle"]
    command.report(options, "update_modes", table(heads, rows), figure, "The row of cells over the steps, in each mode")


if __name__ == "__main__":
    command.run(update_modes, command.parser(__doc__))
