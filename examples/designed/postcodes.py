"""Synthetic scans of postcodes, and how well a binarisation recovers their strokes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from skimage.morphology import skeletonize

Mask = NDArray[np.bool_]
Scans = NDArray[np.float32]
DIGITS, PITCH, HEIGHT = 5, 48, 96
_TOUCHING = np.ones((3, 3), bool)


class Score(NamedTuple):
    broken: float  # the share of digits
    specks: float  # in a postcode
    f_measure: float


def write(digits: NDArray[np.uint8], rng: np.random.Generator) -> Mask:
    """[N, 96, 240]: digits of 28x28, five in a row at twice their size, redrawn with a pen 2 to 4 pixels wide."""
    enlarged = ndimage.zoom(digits, (1, 2, 2), order=1)[:, 4:-4, 4:-4] > 127
    enlarged[:, :, :3] = enlarged[:, :, -3:] = False  # so that neighbours never touch
    lines = np.pad([skeletonize(digit) for digit in enlarged], ((0, 0), ((HEIGHT - PITCH) // 2,) * 2, (0, 0)))
    rows = [np.hstack(code) for code in lines.reshape(-1, DIGITS, HEIGHT, PITCH)]
    pens = [np.ones((width, width), bool) for width in rng.integers(2, 5, len(rows))]
    return np.array([ndimage.binary_dilation(row, pen) for row, pen in zip(rows, pens, strict=True)])


def scan(ink: Mask, rng: np.random.Generator) -> Scans:
    """Dark paper under uneven light, ink that fades along the stroke, an unsharp lens, and noise."""
    count, height, width = ink.shape

    def patches(pixels: int, low: float, high: float) -> NDArray[np.float64]:
        coarse = rng.uniform(low, high, (count, height // pixels, width // pixels))
        return ndimage.zoom(coarse, (1, pixels, pixels), order=1)

    contrast = rng.uniform(0.12, 0.24, (count, 1, 1)) * patches(8, 0.3, 1)
    paper = rng.uniform(0.3, 0.6, (count, 1, 1)) + patches(48, -0.03, 0.03)
    unsharp = ndimage.gaussian_filter(paper - contrast * ink, (0, 0.7, 0.7))
    return (unsharp + rng.normal(0, 0.02, ink.shape)).astype(np.float32)


def best_threshold(picture: Scans, ink: Mask) -> Mask:
    """The global threshold with the highest F-measure, which only the true strokes can tell."""
    order = np.argsort(picture, axis=None)
    f_measures = np.cumsum(ink.ravel()[order]) / (np.arange(1, ink.size + 1) + ink.sum())
    return picture <= picture.ravel()[order[f_measures.argmax()]]


def score(found: Mask, ink: Mask) -> Score:
    """A digit is broken if what is found within a pixel of its strokes has more pieces than they do, or none.
    A speck is a piece that lies wholly farther away."""
    near = ndimage.binary_dilation(ink, _TOUCHING[None])
    boxes = [(n, slice(None), slice(x, x + PITCH)) for n in range(len(ink)) for x in range(0, ink.shape[2], PITCH)]
    on_strokes = found & near
    broken = [not 0 < _pieces(on_strokes[box]) <= _pieces(ink[box]) for box in boxes]
    anchored = ndimage.binary_propagation(on_strokes, _TOUCHING[None], found)
    specks = [_pieces(rest) for rest in found & ~anchored]
    return Score(float(np.mean(broken)), float(np.mean(specks)), 2 * (found & ink).sum() / (found.sum() + ink.sum()))


def _pieces(mask: Mask) -> int:
    return int(ndimage.label(mask, _TOUCHING)[1])
