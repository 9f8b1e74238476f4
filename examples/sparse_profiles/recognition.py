"""Recognises COIL-100 objects with random and with learned profiles: both experiments of Bax, Heidemann and Ritter.

python -m examples.sparse_profiles.recognition --data coil-100
"""

from __future__ import annotations

import sys
import time
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

import napc
from benchmarks import pages
from examples import command
from examples.sparse_profiles import coil
from examples.sparse_profiles.coil import Views
from napc.learn.rules.profiles import Profiles
from napc.spec import load_network

Rates = NDArray[np.float64]  # [seed, without and with clutter, count of views]
Encoder = Callable[[Views], NDArray[np.float32]]

NAME = "sparse_profiles"
VIEW_COUNTS, USUAL = (1, 2, 4, 8, 15, 24, 36), 15
SPARSENESS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
PIXELS, RANDOM, LEARNED = "Pixels", "Random profiles", "Learned profiles"
STRICT = "Random profiles, with gamma2 at 0.97"
_DATASETS = ("Shifted and scaled", "Also cluttered")


class Trial(NamedTuple):
    training: Views
    tests: tuple[Views, Views]  # without and with clutter


def trial(views: Views, seed: int, validate: bool = False) -> Trial:
    """The first half of the objects is recognised, and the second is clutter. Validation splits the training views."""
    random, masks, known = np.random.default_rng(seed), coil.silhouettes(views), len(views) // 2
    step = 4 if validate else 2
    moved = coil.distort(views[:known, step // 2 :: step], masks[:known, step // 2 :: step], random)
    return Trial(views[:known, ::step], (moved[0], coil.clutter(*moved, views[known:], masks[known:], random)))


def recognised(encode: Encoder, data: Trial, counts: Sequence[int]) -> NDArray[np.float64]:
    """The shares of test views whose nearest neighbour, among so many evenly spaced views, is of the same object."""
    objects, views = data.training.shape[:2]
    stored, rates = encode(data.training), []
    for test in data.tests:
        # The squared distance, without the test view's own length.
        distances = (np.square(stored).sum(axis=1) - 2 * encode(test) @ stored.T).reshape(objects, -1, objects, views)
        nearest = (distances[..., np.arange(n) * views // n].min(axis=3).argmin(axis=2) for n in counts)
        rates.append([(found == np.arange(objects)[:, None]).mean() for found in nearest])
    return np.array(rates)


def encoder(net: napc.Net) -> Encoder:
    def encode(views: Views) -> NDArray[np.float32]:
        code = net.run({"image": views.reshape(-1, 1, *views.shape[2:])})["code"]
        return np.asarray(code.reshape(len(code), -1))

    return encode


def random_profiles(options: Namespace, seed: int, **constants: float) -> Encoder:
    """Those that learning starts from: uniform, and of length 1."""
    network = load_network(NAME, constants)
    net = napc.compile(network, "cpu", seed=seed, threads=options.threads)
    Profiles(network, network.features["parts.simple"]).start(net.parameters)
    return encoder(net)


def learned_profiles(options: Namespace, data: Trial, seed: int, **settings: Any) -> Encoder:
    images = data.training.reshape(-1, *data.training.shape[2:])
    return encoder(command.train(options, None, NAME, images, seed=seed, backend="cpu", **settings).net)


def recognition(options: Namespace) -> None:
    if options.seeds < 2:
        raise napc.ArgumentError("--seeds must be at least 2, to tell a difference from chance")
    started, views = time.monotonic(), coil.load(options.data)
    runs: dict[Any, list[Any]] = {}
    for seed in range(options.seeds):
        print(f"Seed {seed + 1} of {options.seeds}", file=sys.stderr)
        data = trial(views, seed)
        first = {
            PIXELS: lambda views: views.reshape(-1, coil.SIZE**2),
            RANDOM: random_profiles(options, seed),
            STRICT: random_profiles(options, seed, gamma2=0.97),
            LEARNED: learned_profiles(options, data, seed),
        }
        for title, encode in first.items():
            runs.setdefault(title, []).append(recognised(encode, data, VIEW_COUNTS))
        for factor in "WH":
            for wanted in SPARSENESS:
                encode = learned_profiles(options, data, seed, rule={"nmf": {f"{factor.lower()}_sparseness": wanted}})
                runs.setdefault((factor, wanted), []).append(recognised(encode, data, VIEW_COUNTS))
    rates = {key: 100 * np.array(found) for key, found in runs.items()}
    text = (
        f"{_table(rates)}\n\nMeans over {options.seeds} seeds, with their standard errors; a seed draws the "
        f"distortions and the starting profiles.\nThe whole run takes {time.monotonic() - started:.0f} s on "
        f"{pages.machine(napc.compile(NAME, 'cpu', threads=options.threads).threads)}."
    )
    command.report(options, NAME, text, _draw(rates), "Recognition by the number of views, and by sparseness")


def _spread(values: NDArray[np.float64]) -> tuple[Any, Any]:
    return values.mean(axis=0), values.std(axis=0, ddof=1) / np.sqrt(len(values))


def _table(rates: Mapping[Any, Rates]) -> str:
    usual = {key: found[..., VIEW_COUNTS.index(USUAL)] for key, found in rates.items()}
    rows = [
        [title, *map("{:.1f} ± {:.1f}".format, *_spread(usual[title]))] for title in (PIXELS, RANDOM, LEARNED, STRICT)
    ]
    gains = {"Learned minus random": usual[LEARNED] - usual[RANDOM]}
    for factor in "WH":
        middle = np.mean([usual[factor, wanted] for wanted in SPARSENESS if 0.4 <= wanted <= 0.6], axis=0)
        gains[f"Sparseness 0.4 to 0.6 on {factor}, minus none"] = middle - usual[LEARNED]
    rows += [[title, *map("{:+.1f} ± {:.1f}".format, *_spread(gain))] for title, gain in gains.items()]
    return pages.table([f"Recognised from {USUAL} views, %", *_DATASETS], rows)


def _draw(rates: Mapping[Any, Rates]) -> Figure:
    figure = Figure((10, 6), dpi=90, layout="constrained")
    usual = VIEW_COUNTS.index(USUAL)
    for dataset, (above, below) in enumerate(figure.subplots(2, 2).T):
        for title in (PIXELS, RANDOM, LEARNED):
            above.errorbar(VIEW_COUNTS, *_spread(rates[title][:, dataset]), label=title)
        above.set(title=_DATASETS[dataset], xlabel="training views", ylabel="recognised, %")
        for factor in "WH":
            found = np.stack([rates[factor, wanted][:, dataset, usual] for wanted in SPARSENESS], axis=1)
            below.errorbar(SPARSENESS, *_spread(found), label=f"On {factor}")
        below.axhline(rates[LEARNED][:, dataset, usual].mean(), color="grey", linestyle=":", label="None")
        below.set(xlabel="sparseness", ylabel=f"recognised from {USUAL} views, %")
    for axes in figure.axes[::2]:
        axes.legend()
    return figure


if __name__ == "__main__":
    parser = command.parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of COIL-100's pictures")
    parser.add_argument("--seeds", type=int, default=5, help="default: %(default)s")
    command.run(recognition, parser)
