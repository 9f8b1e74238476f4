"""What the four reconstruction examples share: their options, training, and the report."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from benchmarks.pages import table
from examples import command, mnist
from napc.learn.data.degrade import degrade
from napc.learn.loop import Result

Images = NDArray[np.float32]  # [N, 1, H, W], or [N, T, 1, H, W]
Degradations = Sequence[Mapping[str, Any]]

TESTED, TUNED_ON, SHOWN = 1000, 100, 10  # digits


def run(experiment: Callable[[argparse.Namespace], None], description: str | None, minutes: float) -> None:
    parser = command.parser(description)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--minutes", type=float, default=minutes, help="to train each network (default: %(default)s)")
    length.add_argument("--updates", type=int, help="in place of a time, which makes the run repeatable")
    parser.add_argument("--data", type=Path, help="a folder with MNIST's files (default: download them)")
    command.run(experiment, parser)


def digits(options: argparse.Namespace) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """All the training digits, and the first test digits."""
    return mnist.load("train", "images", options.data), mnist.load("t10k", "images", options.data)[:TESTED]


def problem(stored: NDArray[Any], degradations: Degradations) -> tuple[Images, Images]:
    """The degraded and the clean pictures, the same in every run."""
    clean = (stored[:, None] / (1 if stored.dtype == bool else 255)).astype(np.float32)
    return degrade(clean, degradations, np.random.default_rng(0)), clean


def settling(steps: int) -> dict[str, Any]:
    """Settings that make the result at `steps` a resting point. With the book's linear weights, which end there,
    a well-trained network only passes through its best result, and its error then rises again."""
    trained = 2 * steps
    return {"steps": trained, "step_weights": [min(t, steps) ** 3 for t in range(1, trained + 1)]}


def train(options: argparse.Namespace, name: str, spec: str | Path, stored: NDArray[Any], **settings: Any) -> Result:
    length = {"updates": options.updates} if options.updates else {"minutes": options.minutes}
    return command.train(options, name, spec, targets=stored, **length, **settings)


def error(found: Images, clean: Images) -> float:
    return float(np.square(found - clean).mean(dtype=np.float64))


def outputs(result: Result, degraded: Images, steps: int | None = None, every_step: bool = False) -> Images:
    (output,) = result.net.run({"image": degraded}, steps, every_step).values()
    return np.asarray(output)


def report(
    options: argparse.Namespace,
    name: str,
    result: Result,
    degraded: Images,
    clean: Images,
    baselines: Mapping[str, Images],
) -> None:
    """Prints the errors, draws the picture and, if asked, publishes both and the weights."""
    usual = degraded.shape[1] if degraded.ndim == 5 else result.net.steps
    trained = settling(usual)["steps"]
    if degraded.ndim == 5:  # as in the book, the sequence starts again
        degraded = degrade(degraded, [{"frames": 2 * trained}], np.random.default_rng(0))
    parts = [slice(start, start + 100) for start in range(0, len(clean), 100)]
    squares = [
        np.square(outputs(result, degraded[part], 2 * trained, True) - clean[part, None]).mean(axis=(2, 3, 4))
        for part in parts
    ]
    by_step = np.concatenate(squares).mean(axis=0, dtype=np.float64)
    errors = {title: error(images, clean) for title, images in baselines.items()}

    rows = [[title, f"{value:.5f}"] for title, value in errors.items()]
    rows.append([f"**Pyramid, step {usual}**", f"**{by_step[usual - 1]:.5f}**"])
    for step in (trained, 2 * trained):
        change = f"{by_step[step - 1] / by_step[usual - 1] - 1:+.1%}"
        rows.append([f"Pyramid, step {step}", f"{by_step[step - 1]:.5f} ({change})"])
    text = f"{table(['Method', f'Mean squared error, {len(clean):,} test digits'], rows)}\n\n{command.effort(result)}"
    strips = _strips(degraded[:SHOWN], outputs(result, degraded[:SHOWN], 2 * trained, True), usual)
    strips |= {title: images[:SHOWN] for title, images in list(baselines.items())[1:]} | {"Target": clean[:SHOWN]}
    caption = "Ten test digits over the steps, and the error at each step"
    command.report(options, name, text, _draw(strips, by_step, errors, usual), caption)
    command.ship(options, name)


def _strips(degraded: Images, found: Images, usual: int) -> dict[str, Images]:
    frames = {f"Frame {t}": degraded[:, t - 1] for t in (1, usual)} if degraded.ndim == 5 else {"Input": degraded}
    return frames | {f"Step {t}": found[:, t - 1] for t in (2, usual // 2, usual)}


def _draw(strips: Mapping[str, Images], by_step: NDArray[Any], errors: Mapping[str, float], usual: int) -> Figure:
    figure = Figure((12, 0.6 * len(strips) + 0.2), dpi=100, layout="constrained")
    grid = figure.add_gridspec(len(strips), 2, width_ratios=(3, 2))
    for row, (title, images) in enumerate(strips.items()):
        axes = figure.add_subplot(grid[row, 0], xticks=[], yticks=[])
        axes.imshow(np.hstack(list(images[:, 0])), cmap="gray_r", vmin=0, vmax=1, interpolation="nearest")
        axes.set_ylabel(title.partition(",")[0], rotation=0, ha="right", va="center")
    axes = figure.add_subplot(grid[:, 1], xlabel="step", ylabel="mean squared error", yscale="log")
    axes.plot(range(1, len(by_step) + 1), by_step, marker=".", label="Pyramid")
    for number, (title, value) in enumerate(errors.items(), 1):
        axes.axhline(value, color=f"C{number}", linestyle="--", linewidth=1, label=title.partition(",")[0])
    axes.axvline(usual, color="grey", linestyle=":")
    axes.grid(which="both", alpha=0.2)
    axes.legend(loc="upper right")
    return figure
