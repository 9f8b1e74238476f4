"""Fits the gains of handwriting_binarization's pixels and edges, on synthetic postcodes of MNIST's training digits.

python -m examples.designed.fit_gains
"""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import yaml
from numpy.typing import NDArray
from scipy import ndimage
from scipy.special import expit
from skimage.morphology import skeletonize

import napc
from benchmarks.pages import table
from examples import command, mnist
from examples.designed import postcodes
from examples.designed.postcodes import Mask, Scans
from napc.spec import find_spec

SPEC = "handwriting_binarization"
# The projections that are fitted, with the gains that they start from. One gain serves all of a feature's channels.
START = {
    "pixels.foreground.lateral": 2,
    "pixels.foreground.rivals": -0.25,
    "pixels.foreground.backward": 0.25,
    "pixels.foreground.backward_rivals": -0.25,
    "pixels.background.lateral": 3,
    "pixels.background.rivals": -0.5,
    "pixels.background.backward": 0.25,
    "pixels.background.backward_rivals": -0.5,
    "edges.edges.forward": 0.25,
    "edges.edges.forward_rivals": -0.5,
}
POSTCODES, BATCH = 200, 2
RATE, MOMENTUM, SQUARES_KEPT = 0.03, 0.9, 0.99  # of Adam, on the gains' logarithms, so that each keeps its sign
SHARPNESS = 8  # from the lead of foreground over background to the odds of ink
GAP, SPECK = 25, 12  # the weights of a stroke's centre line, and of paper away from all ink; other pixels have 1
SETTLING = 10_000  # the weight of the squared change in the last step
PRIOR = 1e-4  # that of the squared distance of each logarithm from its start


def learning_network(threads: int | None) -> napc.Net:
    spec = yaml.safe_load(find_spec(SPEC).read_bytes())
    features = {(layer["name"], feature["name"]): feature for layer in spec["layers"] for feature in layer["features"]}
    for name, gain in START.items():
        layer, feature, projection = name.split(".")
        features[layer, feature]["projections"][projection]["gain"] = {"learn": gain}
    return napc.compile(spec, threads=threads)


def gradient(net: napc.Net, gains: Mapping[str, float], scans: Scans, ink: Mask) -> NDArray[np.float64]:
    """Of the cross-entropy after the spec's steps and after four times as many, and of the change in the last step."""
    for name, gain in gains.items():
        net.parameters[f"{name}.gain"] = np.full_like(net.parameters[f"{name}.gain"], gain)
    outputs, pullback = net.vjp({"image": scans[:, None]}, 4 * net.steps, every_step=True)
    slopes = {name: np.zeros_like(output) for name, output in outputs.items()}
    near = ndimage.binary_dilation(ink, np.ones((1, 5, 5), bool))
    weights = np.select([np.array(list(map(skeletonize, ink))), near], [GAP, 1], SPECK)
    for step in (net.steps - 1, -1):
        lead = outputs["foreground"][:, step, 0] - outputs["background"][:, step, 0]
        slope = SHARPNESS * weights * (expit(SHARPNESS * lead) - ink)
        slopes["foreground"][:, step, 0] += slope
        slopes["background"][:, step, 0] -= slope
    for name, output in outputs.items():
        slope = 2 * SETTLING * (output[:, -1] - output[:, -2])
        slopes[name][:, -1] += slope
        slopes[name][:, -2] -= slope
    gradients, _ = pullback(slopes)
    return np.array([gradients[f"{name}.gain"].sum() for name in gains], np.float64) / ink.size


def fit(net: napc.Net, scans: Scans, ink: Mask, updates: int) -> dict[str, float]:
    start = np.array(list(START.values()))
    logarithms, mean, mean_square = np.zeros((3, len(START)))
    for update in range(1, updates + 1):
        chosen, gains = (BATCH * update + np.arange(BATCH)) % len(ink), start * np.exp(logarithms)
        slopes = gains * gradient(net, dict(zip(START, gains, strict=True)), scans[chosen], ink[chosen])
        slopes += 2 * PRIOR * logarithms
        mean += (1 - MOMENTUM) * (slopes - mean)
        mean_square += (1 - SQUARES_KEPT) * (slopes**2 - mean_square)
        direction = mean / (1 - MOMENTUM**update) / np.sqrt(mean_square / (1 - SQUARES_KEPT**update))
        logarithms -= RATE * (1 - (update - 1) / updates) * direction
    return dict(zip(START, (start * np.exp(logarithms)).tolist(), strict=True))


def fit_gains(options: Namespace) -> None:
    rng = np.random.default_rng(1)
    ink = postcodes.write(mnist.load("train", "images", options.data)[: POSTCODES * postcodes.DIGITS], rng)
    gains = fit(learning_network(options.threads), postcodes.scan(ink, rng), ink, options.updates)
    rows = [[f"`{name}`", f"{START[name]:g}", f"{gain:.2f}"] for name, gain in gains.items()]
    command.report(options, "gains", table(["Projection", "Starts at", "Fitted gain"], rows))


if __name__ == "__main__":
    parser = command.parser(__doc__)
    parser.add_argument("--data", type=Path, help="a folder with MNIST's files (default: download them)")
    parser.add_argument("--updates", type=int, default=300, help="default: %(default)s")
    command.run(fit_gains, parser)
