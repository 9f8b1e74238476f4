"""Finds the eyes in the BioID pictures, rejects doubtful results, and tracks moving faces (Behnke 2003, chapter 10).

python -m examples.faces.localization --data BioID-FaceDatabase-V1.2
"""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

import napc
from benchmarks import pages
from examples import command
from examples.faces import bioid, blobs, views
from examples.faces.bioid import Faces
from napc_runtime import Net

NAME = "face_localization"
SETTINGS = {"rate": 0.003, "activity": {"strength": 1e-4}}
_BATCH = 16
_REJECTED = 0.031  # the share that the book rejects

Values = NDArray[np.float64]


def judge(net: Net, faces: Faces, steps: int | None = None) -> tuple[Values, Values]:
    """d_eye and the confidence of each face."""
    found = blobs.locate(net.run(views.inputs(faces.images), steps)["eyes"])
    return blobs.eye_error(found.eyes, faces.eyes), found.confidence


def track(net: Net, faces: Faces) -> Values:
    """d_eye, [frames, faces]. Each frame is one step, so the blobs have to follow."""
    stream, errors = net.stream(), []
    for frame in views.moving(faces):
        found = blobs.locate(stream.step(views.inputs(frame.images))["eyes"])
        errors.append(blobs.eye_error(found.eyes, frame.eyes))
    return np.stack(errors)


def localization(options: Namespace) -> None:
    training, held_out = bioid.split(bioid.load(options.data), options.validate)
    if options.weights:
        net, origin = napc.compile(NAME, weights=options.weights, threads=options.threads), ""
    else:
        batches = views.batches(training, _BATCH)
        result = command.train(options, NAME, NAME, batches=batches, updates=options.updates, **SETTINGS)
        net, origin = result.net, f"\n\n{command.effort(result)}"
    (trained, _), (errors, confidence) = judge(net, training), judge(net, held_out)
    (later, _), tracked = judge(net, held_out, 2 * net.steps), track(net, held_out)
    by_confidence, rejected = errors[confidence.argsort()], round(_REJECTED * len(errors))

    def row(title: str, found: Values, book: str = "") -> list[str]:
        hits = found < blobs.FOUND
        return [title, f"{hits.sum():,} of {hits.size:,} ({hits.mean():.1%})", f"{found.mean():.3f}", book]

    kind = "Validation" if options.validate else "Test"
    rows = [
        row("Training faces", trained, "100%"),
        row(f"**{kind} faces**", errors, "98.5%"),
        row(f"Without the {rejected} least confident", by_confidence[rejected:], "all but one; mean 0.06"),
        row(f"After {2 * net.steps} steps in place of {net.steps}", later),
        row(f"Moving, each frame after the first {net.steps}", tracked[net.steps :], "about 0.075, on one face"),
    ]
    text = pages.table(["", f"Found (d_eye < {blobs.FOUND})", "Mean d_eye", "The book"], rows) + origin
    figure = _draw({"Training": trained, kind: errors}, by_confidence, tracked)
    command.report(options, NAME, text, figure, "The share of faces found, the effect of rejecting, and tracking")


def _draw(sets: dict[str, Values], by_confidence: Values, tracked: Values) -> Figure:
    figure = Figure((12, 3.4), dpi=100, layout="constrained")
    found, rejecting, moving = figure.subplots(1, 3)
    for title, errors in sets.items():
        found.ecdf(errors, label=title)
    found.axvline(blobs.FOUND, color="grey", linestyle=":")
    found.set(xlabel="d_eye", ylabel="share of faces below it", xlim=(0, 0.3))
    found.legend(loc="lower right")
    missed = (by_confidence >= blobs.FOUND)[::-1].cumsum()[::-1]
    rejecting.step(100 * np.arange(len(missed)) / len(missed), missed, where="post")
    rejecting.set(xlabel="least confident faces rejected, %", ylabel="mislocalisations left", xlim=(0, 10))
    rejecting.yaxis.get_major_locator().set_params(integer=True)
    frames, (low, median, high) = np.arange(len(tracked)) + 1, np.percentile(tracked, [10, 50, 90], axis=1)
    moving.plot(frames, median, label="Median")
    moving.fill_between(frames, low, high, alpha=0.2, label="10th to 90th percentile")
    moving.set(xlabel="frame; the motion turns at 40 and 120", ylabel="d_eye", ylim=(0, 0.3))
    moving.legend(loc="upper right")
    return figure


if __name__ == "__main__":
    parser = command.parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of BioID's .pgm and .eye files")
    parser.add_argument("--updates", type=int, default=12_000, help="default: %(default)s")
    parser.add_argument("--weights", help="judge these weights, and train none")
    parser.add_argument("--validate", action="store_true", help="judge on a fifth of the training faces, held out")
    command.run(localization, parser)
