"""Trains the document binariser on whole pages, and compares it with Otsu's and Sauvola's thresholds.

python -m examples.documents.binarize --data FOLDER

Get the pages and their ground truth from their makers, and unpack each collection into a folder of its own: 2009 to
2014 for the DIBCO contests, bickley for the Bickley diary, and mcs for the Monk Cuper Set.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby, product
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from skimage.filters import threshold_otsu, threshold_sauvola

import napc
from benchmarks.pages import table
from examples import command
from examples.documents import patches, synthetic
from examples.documents.dibco import Page, f_measure, read_pages, split
from examples.documents.patches import SPEC
from examples.documents.synthetic import Plane

Method = Callable[[Plane], NDArray[np.bool_]]  # from a scan to its ink

TEST, VALIDATION = ("2014",), ("2013", "mcs")  # the collections that are held out
UPDATES, VALIDATION_UPDATES = 48_000, 8000
SETTINGS = {"optimizer": "muon", "rate": 0.004, "loss": "cross_entropy", "batch": patches.BATCH}
_LESS_LEAN = 0.3  # these weights want half of the spec's `lean`, which suits those that migrate
SAUVOLA = list(product((25, 51, 101), (0.1, 0.2)))  # window and k


def otsu(image: Plane) -> NDArray[np.bool_]:
    return np.asarray(image <= threshold_otsu(image))


def sauvola(image: Plane, window: int, k: float) -> NDArray[np.bool_]:
    return np.asarray(image <= threshold_sauvola(image, window, k, r=0.5))


def score(method: Method, pages: Sequence[Page]) -> float:
    return float(np.mean([f_measure(method(page.image), page.ink) for page in pages]))


def binarize(options: argparse.Namespace) -> None:
    training, judged = split(read_pages(options.data), VALIDATION if options.validate else TEST)
    name = f"{SPEC}_validation" if options.validate else SPEC
    updates = options.updates or (VALIDATION_UPDATES if options.validate else UPDATES)
    settings = SETTINGS | {"updates": updates, "resume": options.resume, "overwrite": not options.resume}
    result = command.train(options, name, patches.learned_part(), batches=patches.batches(training), **settings)
    result.net.parameters["pixels.page.bias"] += _LESS_LEAN
    result.net.save(options.out / f"{name}.safetensors")
    net = napc.compile(SPEC, weights=result.net.parameters, threads=options.threads)

    # The baseline may choose its settings on the judged pages themselves, which can only flatter it.
    window, k = max(SAUVOLA, key=lambda setting: score(lambda image: sauvola(image, *setting), judged))
    methods: dict[str, Method] = {
        "Otsu": otsu,
        f"Sauvola, window {window}, k {k}": partial(sauvola, window=window, k=k),
        "Pyramid": lambda image: net.run({"image": image})["page"][0, 0] < 0.5,
    }
    text = f"{_table(methods, judged)}\n\nFrom {len(training)} pages"
    if options.validate:
        command.report(options, name, f"{text}, in {updates:,} updates.")
        return
    text += f". {command.effort(result)}"
    figure = _draw(methods, synthetic.sample((300, 420), 38, seed=1))
    command.report(options, name, text, figure, "A synthetic page, and what each method makes of it")
    command.ship(options, name)


def _table(methods: Mapping[str, Method], pages: list[Page]) -> str:
    groups = {name: list(group) for name, group in groupby(pages, lambda page: page.collection)}
    heads = [f"{name}, mean of {len(group)}" for name, group in groups.items()]
    rows = [[title, *(f"{score(method, group):.1f}" for group in groups.values())] for title, method in methods.items()]
    return table(["F-measure", *heads], rows)


def _draw(methods: Mapping[str, Method], page: Page) -> Figure:
    figure = Figure((12, 2.5), dpi=100, layout="constrained")
    panels = {"Synthetic scan": page.image} | {title: ~method(page.image) for title, method in methods.items()}
    for number, (title, image) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), number, xticks=[], yticks=[], title=title.partition(",")[0])
        axes.imshow(image, cmap="gray", vmin=0, vmax=1)
    return figure


if __name__ == "__main__":
    parser = command.parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with scans NAME.* and truths NAME_gt.*")
    parser.add_argument("--validate", action="store_true", help="hold out 2013 and mcs in place of 2014")
    parser.add_argument("--resume", action="store_true", help="go on with the run in --out")
    parser.add_argument("--updates", type=int, help=f"default: {UPDATES}, or {VALIDATION_UPDATES} with --validate")
    command.run(binarize, parser)
