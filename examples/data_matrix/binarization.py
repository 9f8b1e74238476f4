"""Binarises degraded Data Matrix codes, and counts those that zxing-cpp then reads (Behnke 2003, chapter 8).

python -m examples.data_matrix.binarization
"""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.ndimage import morphological_gradient

import napc
from benchmarks import pages
from examples import command
from examples.data_matrix import camera, codes, threshold
from examples.data_matrix.codes import Picture
from napc.images import read_picture

NAME = "data_matrix"
TRAINED_ON, TESTED = 1000, 500
PATCH = 48
SETTINGS = {"rate": 0.015, "validation": 0, "loss": "cross_entropy", "step_weights": "quadratic"}
_GAIN = 6  # training is far quicker on an input that is centred and enlarged
_TRAINING_LINES = 150  # at most. With the usual few, removing them counts for too little of the loss
_PHOTOGRAPHS_PER_CODE, _PHOTOGRAPH_SIDE = 3, 80  # in training
_INK_WEIGHT = 3  # in the loss on scans: a gap in the solid border loses a code, and a dark speck does not
_EDGE_WEIGHT, _BARE_WEIGHT = 0.5, 0.1  # on photographs, where a bare surface alone does not show if it is dark or light
_NEAR_AN_EDGE = 13  # pixels across
_TRAINING_STRENGTHS = (0, 0.25, 0.5, 1, 1)
_STRENGTHS = {"Scans": 0, "Degraded by a quarter": 0.25, "By half": 0.5, "Fully": 1}
_TRAINING_SEED, _TEST_SEED, _VALIDATION_SEED = 2, 3, 4
_PYRAMID = "**Pyramid**"


class Problem(NamedTuple):
    picture: Picture
    content: bytes


class Outcome(NamedTuple):
    read: NDArray[np.bool_]
    confidence: NDArray[np.float64]


def confidence(output: Picture) -> float:
    """Equation 8.4, averaged over the picture."""
    return float(np.mean(1 - 4 * np.minimum(output, 1 - output) ** 2))


def photographs(folder: Path) -> list[Problem]:
    """As in the test samples of ZXing and zxing-cpp: beside each picture, its content in a .txt or .bin file."""
    files = sorted(folder.iterdir())
    contents = {path.stem: path for path in files if path.suffix in (".txt", ".bin")}
    pictures = [path for path in files if path.stem in contents and path.suffix in (".png", ".jpg", ".webp")]
    if not pictures:
        raise napc.ArgumentError(f"{folder}: no picture has its content beside it; name them as a.png and a.txt")
    return [Problem(read_picture(path, channels=1)[0], contents[path.stem].read_bytes()) for path in pictures]


def binarization(options: Namespace) -> None:
    real = {"Real photographs": photographs(options.data)} if options.data else {}
    net = napc.compile(NAME, weights=options.weights, threads=options.threads) if options.weights else _train(options)
    methods: dict[str, Callable[[Picture], Picture]] = {
        "zxing-cpp alone": lambda picture: picture,
        "Adaptive threshold": threshold.binarised,
        "Adaptive threshold, rows smoothed": partial(threshold.binarised, smoothed=True),
        _PYRAMID: lambda picture: net.run({"image": picture})["binary"][0, 0],
    }
    random = np.random.default_rng(_VALIDATION_SEED if options.validate else _TEST_SEED)
    fresh = [codes.scanned(random) for _ in range(TESTED)]
    synthetic = {
        title: [Problem(codes.degraded(code, strength, random), code.content) for code in fresh]
        for title, strength in _STRENGTHS.items()
    }
    taken = (camera.photographed(random) for _ in range(TESTED))
    sets = synthetic | {"Synthetic photographs": [Problem(p.picture, p.content) for p in taken]} | real
    outcomes = {name: [_judge(method, problems) for problems in sets.values()] for name, method in methods.items()}

    rows = [[name, *(f"{o.read.sum()} ({o.read.mean():.1%})" for o in row)] for name, row in outcomes.items()]
    rows.append(["The pyramid's mean confidence", *(f"{o.confidence.mean():.3f}" for o in outcomes[_PYRAMID])])
    heads = ["Codes read", *(f"{title}, of {len(problems)}" for title, problems in sets.items())]
    shown = [problem.picture for problem in synthetic["Fully"][:3]]
    figure = _draw(shown, methods, dict(zip(synthetic, outcomes[_PYRAMID], strict=False)))
    caption = "The first three fully degraded synthetic codes, their binarisations, and the pyramid's confidence"
    command.report(options, NAME, pages.table(heads, rows), figure, caption)
    if not options.weights:
        command.ship(options, NAME)


def _train(options: Namespace) -> napc.Net:
    random, inputs, targets, masks = np.random.default_rng(_TRAINING_SEED), [], [], []
    # A reader finds a code by its outline, so the upright ones are cut down to that.
    sides = [np.s_[:PATCH], np.s_[-PATCH:], np.s_[:, :PATCH], np.s_[:, -PATCH:]]
    for number in range(TRAINED_ON):
        code = codes.scanned(random, postal=number % 4 > 0)
        picture = codes.degraded(code, random.choice(_TRAINING_STRENGTHS), random, _TRAINING_LINES)
        for part in sides if number % 4 else [np.s_[: codes.SIDE // 2, : codes.SIDE // 2]]:
            inputs.append(_GAIN * (picture[part] - 0.5))
            targets.append(code.cells[part])
            masks.append(_INK_WEIGHT + (1 - _INK_WEIGHT) * code.cells[part])
        for _ in range(_PHOTOGRAPHS_PER_CODE):
            photograph = camera.photographed(random, _PHOTOGRAPH_SIDE)
            inputs.append(_GAIN * (photograph.picture - 0.5))
            targets.append(photograph.cells)
            edges = morphological_gradient(photograph.cells, _NEAR_AN_EDGE)
            masks.append(_BARE_WEIGHT + (_EDGE_WEIGHT - _BARE_WEIGHT) * edges)
    settings = SETTINGS | {"patch": PATCH, "masks": masks, "updates": options.updates}
    result = command.train(options, NAME, NAME, inputs, targets, **settings)
    # The input projection takes over the centring and the gain, so that the network reads plain pictures.
    weights = result.net.parameters["pixels.state.input.weights"]
    weights *= _GAIN
    result.net.parameters["pixels.state.bias"] -= 0.5 * weights.sum(axis=(1, 2, 3))
    result.net.save(options.out / f"{NAME}.safetensors")
    return result.net


def _judge(method: Callable[[Picture], Picture], problems: Sequence[Problem]) -> Outcome:
    outputs = ((method(picture), content) for picture, content in problems)
    read, sure = zip(
        *((codes.readable(output, content), confidence(output)) for output, content in outputs), strict=True
    )
    return Outcome(np.array(read), np.array(sure))


def _draw(
    pictures: Sequence[Picture], methods: Mapping[str, Callable[[Picture], Picture]], outcomes: Mapping[str, Outcome]
) -> Figure:
    figure = Figure((11, 6.6), dpi=100, layout="constrained")
    grid = figure.add_gridspec(len(pictures), 4, width_ratios=(1, 1, 1, 1.6))
    for row, picture in enumerate(pictures):
        panels = {"Input": picture} | {name: methods[name](picture) for name in list(methods)[2:4]}
        for column, (title, panel) in enumerate(panels.items()):
            axes = figure.add_subplot(grid[row, column], xticks=[], yticks=[])
            axes.imshow(panel, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
            axes.set_title("" if row else title.strip("*"), fontsize=9)
    axes = figure.add_subplot(grid[:, 3], xlabel="codes, from the least confident", ylabel="confidence")
    for title, (read, sure) in outcomes.items():
        order = sure.argsort()
        axes.plot(sure[order], label=title)
        (unread,) = axes.plot(np.flatnonzero(~read[order]), sure[order][~read[order]], "kx")
    unread.set_label("Not read")
    axes.legend(loc="lower right")
    return figure


if __name__ == "__main__":
    parser = command.parser(__doc__)
    parser.add_argument("--updates", type=int, default=50_000, help="default: %(default)s")
    parser.add_argument("--weights", help="judge these weights, a file or data_matrix, and train none")
    parser.add_argument(
        "--validate", action="store_true", help="judge on other codes than the test's, to choose settings"
    )
    parser.add_argument("--data", type=Path, help="a folder of photographs, each with its content in a .txt or .bin")
    command.run(binarization, parser)
