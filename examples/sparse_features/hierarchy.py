"""Learns a hierarchy of sparse features without labels, and classifies digits by it (Behnke 2003, chapter 5).

python -m examples.sparse_features.hierarchy
"""

from __future__ import annotations

import time
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

import napc
from benchmarks import pages
from examples import command, mnist
from examples.rejection import reject_curve
from examples.sparse_features.digits import SIDE, normalised
from napc.learn.rules.hebbian import Hebbian
from napc.learn.rules.unsupervised import showing
from napc.spec import load_network

Array = NDArray[np.float32]

NAME = "sparse_features"
REJECTED = {0: "1.49%", 0.0252: "0.55%", 0.079: "0.21%"}  # shares, with the book's errors
_STUDIED, _CHUNK = 2000, 1000  # digits
_FEATURES_SHOWN, _STIMULI_SHOWN = 16, 4


def codes(net: napc.Net, images: Array, layers: Mapping[str, Any]) -> dict[str, Array]:
    parts = [net.run({"image": images[start : start + _CHUNK]}) for start in range(0, len(images), _CHUNK)]
    return {name: np.concatenate([part[name] for part in parts]) for name in layers}


def contests(net: napc.Net, images: Array) -> dict[str, Array]:
    """For each learned layer, [N, C, H, W]: the winner's activity in the hypercolumns that learn, and 0 elsewhere."""
    network = load_network(NAME)
    rules = {layer: Hebbian(network, network.features[f"{layer}.excitatory"]) for layer in net.outputs}
    watched = showing(network, [name for rule in rules.values() for name in rule.reads])
    activities = napc.compile(watched, "cpu", net.parameters, threads=net.threads).run({"image": images})
    winners = {}
    for layer, rule in rules.items():
        cells = activities[f"{layer}.excitatory"]
        winners[layer] = cells * (cells == cells.max(axis=1, keepdims=True)) * rule.contests(activities)[:, None]
    return winners


def hierarchy(options: Namespace) -> None:
    started = time.monotonic()
    training, test = (normalised(mnist.load(part, "images", options.data)) for part in ("train", "t10k"))
    labels, truth = (mnist.load(part, "labels", options.data) for part in ("train", "t10k"))
    net = command.train(options, NAME, NAME, training, updates=options.updates).net
    upper = load_network("digit_classifier").inputs
    settings = {"updates": options.updates and 2 * options.updates, "validation": 0.05}
    top = command.train(
        options, "digit_classifier", "digit_classifier", codes(net, training, upper), labels, **settings
    )
    curve = reject_curve(top.net.run(codes(net, test, upper))["scores"][:, None, :, 0, 0], truth[:, None])
    errors = [[f"{share:.2%}", f"{curve[int(share * len(curve))]:.2%}", book] for share, book in REJECTED.items()]

    winners, fairness = contests(net, test[:_STUDIED]), []
    for layer, won in winners.items():
        shares = (won > 0).sum(axis=(0, 2, 3)) / max((won > 0).sum(), 1) * won.shape[1]
        spread = f"{shares.min():.2f}", f"{np.median(shares):.2f}", f"{shares.max():.2f}"
        fairness.append([layer, str(won.shape[1]), *spread, f"{won.sum() / max((won > 0).sum(), 1):.2f}"])
    heads = ["Layer", "Features", "Fewest wins, in fair shares", "Median", "Most", "Winners' mean activity"]
    text = (
        f"{pages.table([f'Rejected, of {len(test):,} test digits', 'Wrong among the rest', 'The book'], errors)}\n\n"
        f"{pages.table(heads, fairness)}\n\n"
        f"Wins are counted on {len(test[:_STUDIED]):,} test digits. The whole run takes "
        f"{time.monotonic() - started:.0f} s on {pages.machine(net.threads)}."
    )
    caption = "The best stimuli of each layer's first features, one feature a column, and the reject curve"
    command.report(options, NAME, text, _draw(winners, test[:_STUDIED, 0], curve), caption)


def _best_stimuli(won: Array, images: Array) -> Array:
    """A mosaic of the parts of the digits under the strongest winners, with a cell's neighbours around it."""
    cell = SIDE // won.shape[-1]
    margin = min(cell + 1, (SIDE - cell) // 3)
    padded, columns = np.pad(images, ((0, 0), (margin, margin), (margin, margin))), []
    for plane in won.swapaxes(0, 1)[:_FEATURES_SHOWN]:
        best = zip(*np.unravel_index(np.argsort(-plane, axis=None)[:_STIMULI_SHOWN], plane.shape), strict=True)
        parts = (padded[n, y * cell :, x * cell :][: cell + 2 * margin, : cell + 2 * margin] for n, y, x in best)
        columns.append(np.vstack([np.pad(part, ((0, 1), (0, 1)), constant_values=0.25) for part in parts]))
    return np.hstack(columns)


def _draw(winners: Mapping[str, Array], images: Array, curve: NDArray[np.float64]) -> Figure:
    figure = Figure((11, 4.6), dpi=100, layout="constrained")
    *panels, rejecting = figure.subplots(3, 2).ravel()
    for axes, (layer, won) in zip(panels, winners.items(), strict=True):
        axes.imshow(_best_stimuli(won, images), cmap="gray_r", vmin=0, vmax=1, interpolation="nearest")
        axes.set(xticks=[], yticks=[], ylabel=layer)
    rejecting.plot(np.linspace(0, 100, len(curve), endpoint=False), 100 * curve)
    rejecting.set(xlabel="rejected, %", ylabel="wrong, %", xlim=(0, 10), ylim=(0, None))
    rejecting.grid(alpha=0.2)
    return figure


if __name__ == "__main__":
    parser = command.parser(__doc__)
    parser.add_argument("--data", type=Path, help="a folder with MNIST's files (default: download them)")
    parser.add_argument("--updates", type=int, help="of the features, and twice that of the classifier")
    command.run(hierarchy, parser)
