"""Trains the document binariser on DIBCO 2009 to 2011, and compares it with Otsu's and Sauvola's thresholds.

python -m examples.documents.binarize --data FOLDER

Get the pages and their ground truth from the contests' organisers, and unpack each year into a folder named after it.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from skimage.filters import threshold_otsu, threshold_sauvola

import napc
from benchmarks.pages import table
from examples import command
from examples.documents import synthetic
from examples.documents.dibco import Page, f_measure, of_years, read_pages
from examples.documents.synthetic import Plane

Method = Callable[[Plane], NDArray[np.bool_]]  # from a scan to its ink

SPEC = "document_binarization"
TRAINING_YEARS, TEST_YEARS = (2009, 2010, 2011), (2012, 2014)
PATCH, BATCH = (96, 96), 16
UPDATES, VALIDATION_UPDATES = 16_000, 2000
SAUVOLA = list(product((25, 51, 101), (0.1, 0.2)))  # window and k


def otsu(image: Plane) -> NDArray[np.bool_]:
    return np.asarray(image <= threshold_otsu(image))


def sauvola(image: Plane, window: int, k: float) -> NDArray[np.bool_]:
    return np.asarray(image <= threshold_sauvola(image, window, k, r=0.5))


def score(method: Method, pages: Sequence[Page]) -> float:
    return float(np.mean([f_measure(method(page.image), page.ink) for page in pages]))


def binarize(options: argparse.Namespace) -> None:
    pages = read_pages(options.data)
    training = of_years(pages, TRAINING_YEARS)
    if options.validate:
        judged = training[2::4]
        if not judged:
            raise napc.ArgumentError("--validate holds out every fourth page from the third; add pages to --data")
        del training[2::4]
    else:
        judged = of_years(pages, TEST_YEARS)
    name = f"{SPEC}_validation" if options.validate else SPEC
    updates = options.updates or (VALIDATION_UPDATES if options.validate else UPDATES)
    batches = synthetic.batches(training, PATCH, BATCH)
    result = command.train(options, name, SPEC, batches=batches, constants={"sharpness": 1, "lean": 0}, updates=updates)
    net = napc.compile(SPEC, weights=result.net.parameters, threads=options.threads)

    # The baseline may choose its settings on the judged pages themselves, which can only flatter it.
    window, k = max(SAUVOLA, key=lambda setting: score(lambda image: sauvola(image, *setting), judged))
    methods: dict[str, Method] = {
        "Otsu": otsu,
        f"Sauvola, window {window}, k {k}": partial(sauvola, window=window, k=k),
        "Pyramid": lambda image: net.run({"image": image})["page"][0, 0] < 0.5,
    }
    text = f"{_table(methods, judged)}\n\nFrom {len(training)} pages. {command.effort(result)}"
    if options.validate:
        command.report(options, name, text)
        return
    figure = _draw(methods, synthetic.sample((300, 420), 38, seed=1))
    command.report(options, name, text, figure, "A synthetic page, and what each method makes of it")
    command.ship(options, name)


def _table(methods: Mapping[str, Method], pages: list[Page]) -> str:
    groups = {str(year): of_years(pages, (year,)) for year in sorted({page.year for page in pages})} | {"All": pages}
    heads = [f"{title} ({len(group)} page{'s' * (len(group) > 1)})" for title, group in groups.items()]
    rows = [[title, *(f"{score(method, group):.1f}" for group in groups.values())] for title, method in methods.items()]
    return table(["Mean F-measure", *heads], rows)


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
    parser.add_argument("--validate", action="store_true", help="judge on held-out pages of the training years")
    parser.add_argument("--updates", type=int, help=f"default: {UPDATES}, or {VALIDATION_UPDATES} with --validate")
    command.run(binarize, parser)
