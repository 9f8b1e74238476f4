"""Binarises faint handwriting with a hierarchy of edges and lines (Behnke 2003, section 4.3.2).

python -m examples.designed.binarization
"""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy import ndimage
from skimage.filters import threshold_otsu

import napc
from benchmarks.pages import table
from examples import command, mnist
from examples.designed import postcodes
from examples.designed.postcodes import Mask, Scans

TESTED, SHOWN = 200, 3  # postcodes
LONG = 6  # times the spec's steps, to see whether the state stays


def iterate(net: napc.Net, picture: Scans) -> tuple[Mask, NDArray[np.float32]]:
    """The ink after each step, and the mean change of the pixels' activities in that step."""
    outputs = net.run({"image": picture}, LONG * net.steps, every_step=True)
    foreground, background = outputs["foreground"][0, :, 0], outputs["background"][0, :, 0]
    change = np.abs(np.diff([foreground, background], axis=1, prepend=np.float32(0))).mean(axis=(0, 2, 3))
    return foreground > background, change


def thresholded(scans: Scans, ink: Mask) -> dict[str, Mask]:
    smoothed = ndimage.gaussian_filter(scans, (0, 1, 1))
    return {
        "Otsu's threshold": np.array([picture <= threshold_otsu(picture) for picture in scans]),
        "Best threshold": np.array(list(map(postcodes.best_threshold, scans, ink))),
        "Best threshold, smoothed": np.array(list(map(postcodes.best_threshold, smoothed, ink))),
    }


def binarization(options: Namespace) -> None:
    rng = np.random.default_rng(0)
    ink = postcodes.write(mnist.load("t10k", "images", options.data)[: TESTED * postcodes.DIGITS], rng)
    scans = postcodes.scan(ink, rng)
    net = napc.compile("handwriting_binarization", threads=options.threads)
    steps = [2, net.steps, LONG * net.steps]
    runs = [(found[np.subtract(steps, 1)], change) for found, change in (iterate(net, picture) for picture in scans)]
    by_step, change = np.stack([run[0] for run in runs], axis=1), np.mean([run[1] for run in runs], axis=0)
    found = thresholded(scans, ink) | {f"Pyramid, step {t}": masks for t, masks in zip(steps, by_step, strict=True)}
    cut = napc.compile("handwriting_binarization", constants={"feedback": 0}, threads=options.threads)
    pixels = cut.run({"image": scans[:, None]})
    found["Pyramid, no feedback"] = pixels["foreground"][:, 0] > pixels["background"][:, 0]

    scores = {title: postcodes.score(masks, ink) for title, masks in found.items()}
    rows = [[title, f"{s.broken:.1%}", f"{s.specks:.1f}", f"{s.f_measure:.3f}"] for title, s in scores.items()]
    text = (
        f"{table([f'Method, on {len(ink)} postcodes', 'Broken digits', 'Specks a postcode', 'F-measure'], rows)}\n\n"
        "The mean change of a pixel's activities is "
        f"{', '.join(f'{change[t - 1]:.1e} in step {t}' for t in steps)}."
    )
    shown = {"Scan": scans} | {title: ~found[title] for title in [*list(found)[:3], f"Pyramid, step {net.steps}"]}
    figure = Figure((9, 4), dpi=90, layout="constrained")
    for axes, (title, pictures) in zip(figure.subplots(len(shown)), shown.items(), strict=True):
        axes.imshow(np.hstack(pictures[:SHOWN, 20:-20]), cmap="gray", interpolation="nearest")
        axes.set(xticks=[], yticks=[])
        axes.set_ylabel(title.replace(", ", ",\n"), rotation=0, ha="right", va="center")
    command.report(options, "binarization", text, figure, "Three synthetic postcodes, and their binarisations")


if __name__ == "__main__":
    parser = command.parser(__doc__)
    parser.add_argument("--data", type=Path, help="a folder with MNIST's files (default: download them)")
    command.run(binarization, parser)
