"""Reads synthetic postage meter values with a flat, a block and a combined classifier (Behnke 2003, chapter 7).

python -m examples.meter_values.recognize
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Mapping
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from benchmarks.pages import machine, table
from examples import command
from examples.meter_values import classifiers
from examples.meter_values.classifiers import Codes, Lessons, substituted
from examples.meter_values.synthetic import Marks, marks
from examples.rejection import lead, reject_curve

TRAINED, VALIDATED, TESTED = 4372, 2000, 10_000  # marks
HIDDEN = (16, 32, 64, 128, 256)  # the flat classifier's sizes, of which the best on validation counts
FLAT, BLOCK, COMBINED = "Flat", "Block (pyramid)", "Combined"
RANDOM = "Block, from random weights in place of Hebbian ones"
ALONE, WITH_CONTEXT = "Digits without context", "Digits with context"
BOOK = {FLAT: "3.18%", BLOCK: "about 2%", COMBINED: "0.91%"}
BOOK |= {ALONE: "left 1.91%, right 7.25%", WITH_CONTEXT: "left 0.36%, right 1.36%"}
REJECTED = (0, 0.01, 0.035)
_SHOWN = 8


def recognize(options: argparse.Namespace) -> None:
    started = time.monotonic()
    options.out.mkdir(parents=True, exist_ok=True)
    print("Rendering the marks", file=sys.stderr)
    lessons = Lessons(marks(TRAINED, seed=0), marks(VALIDATED, seed=1), options)
    test, validation = marks(TESTED, seed=2), lessons.validation

    print("Training the classifiers", file=sys.stderr)
    flats = {hidden: classifiers.flat_classifier(lessons, hidden) for hidden in HIDDEN}
    hidden = min(flats, key=lambda size: substituted(flats[size](validation), validation.digits).sum())
    net = classifiers.block_network(lessons, weights=classifiers.sparse_start(lessons))
    net.save(options.out / "meter_value.safetensors")
    block = partial(classifiers.block_codes, net)
    codes = {FLAT: flats[hidden](test), BLOCK: block(test)}
    codes[RANDOM] = classifiers.block_codes(classifiers.block_network(lessons), test)
    codes[ALONE] = classifiers.digit_classifier(lessons, lambda seen: np.zeros((len(seen.digits), 2, 10)))(test)
    codes[WITH_CONTEXT] = classifiers.digit_classifier(lessons, block)(test)
    codes[COMBINED] = classifiers.combined(codes[BLOCK], codes[WITH_CONTEXT])

    queried = (lead(codes[BLOCK]) < classifiers.QUERIED_BELOW).any(axis=1).mean()
    text = (
        f"{_table(codes, test)}\n\n"
        f"The best flat classifier has {hidden} hidden units. The block classifier passes {queried:.1%} of the marks "
        f"on to a digit classifier\n(the book: 12.2%). Each network is trained for {options.updates:,} updates. "
        f"The whole run takes {time.monotonic() - started:.0f} s on {machine(net.threads)}."
    )
    figure = _draw({title: codes[title] for title in (FLAT, BLOCK, COMBINED)}, test)
    caption = "Synthetic marks with their blocks and readings, and the reject curves"
    command.report(options, "meter_values", text, figure, caption)


def _table(codes: Mapping[str, Codes], test: Marks) -> str:
    rows = []
    for title, found in codes.items():
        curve, sides = reject_curve(found, test.digits), (found.argmax(axis=2) != test.digits).mean(axis=0)
        rates = [*(curve[int(share * len(curve))] for share in REJECTED), *sides]
        rows.append([title, *(f"{rate:.2%}" for rate in rates), BOOK.get(title, "")])
    rejecting = [f"With {share:.1%} rejected" for share in REJECTED[1:]]
    heads = [f"Wrong, of {len(test.digits):,} synthetic marks", *rejecting, "Left digit", "Right digit"]
    return table(["Classifier", *heads, "The book, on real marks"], rows)


def _draw(codes: Mapping[str, Codes], test: Marks) -> Figure:
    figure = Figure((12, 3.6), dpi=80, layout="constrained")
    samples, curves = figure.subfigures(1, 2, width_ratios=(2, 1))
    confidence = lead(codes[COMBINED]).min(axis=1)
    wrong = substituted(codes[COMBINED], test.digits)
    for part, chosen, title in zip(samples.subfigures(2), (~wrong, wrong), ("Read", "Misread"), strict=True):
        part.supylabel(title)
        grid = part.add_gridspec(2, _SHOWN)
        for column, number in enumerate(np.flatnonzero(chosen)[:_SHOWN]):
            region, block = (part.add_subplot(grid[row, column], xticks=[], yticks=[]) for row in (0, 1))
            region.imshow(test.regions[number], interpolation="nearest")
            region.set_title("{}.{}".format(*test.digits[number]), fontsize=10)
            block.imshow(test.blocks[number, 0], cmap="gray_r", vmin=0, vmax=1, interpolation="nearest")
            block.set_xlabel("{}.{} ({:.2f})".format(*codes[COMBINED][number].argmax(axis=1), confidence[number]))
    axes = curves.add_subplot(xlabel="rejected, %", ylabel="wrong among the accepted, %", xlim=(0, 10))
    for title, found in codes.items():
        curve = reject_curve(found, test.digits)
        axes.plot(np.linspace(0, 100, len(curve), endpoint=False), 100 * curve, label=title)
    axes.set_ylim(0)
    axes.grid(alpha=0.2)
    axes.legend()
    return figure


if __name__ == "__main__":
    parser = command.parser(__doc__)
    parser.add_argument("--updates", type=int, default=6000, help="for each network (default: %(default)s)")
    command.run(recognize, parser)
