"""The book's baseline, the adaptive threshold of section 8.3. It works in grey levels from 0 to 255."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import correlate1d

from examples.data_matrix.codes import Picture

_RADIUS = 15
_BINOMIAL = np.array([1, 2, 1]) / 4


def binarised(picture: Picture, smoothed: bool = False) -> Picture:
    """`smoothed` is the improved method of section 8.6, which blurs the rows to weaken vertical lines."""
    levels = 255 * (correlate1d(picture, _BINOMIAL) if smoothed else picture)
    corrected = (levels + 128 - background(levels) / 2).clip(0, 255)  # equation 8.2
    ink, threshold, paper = modes(np.bincount(np.rint(corrected).astype(int).ravel(), minlength=256))
    margin = max(paper - ink, 1) / 10  # equation 8.3
    black, white = max(threshold - margin, 0), min(threshold + margin, 255)
    return np.asarray(((corrected - black) / (white - black)).clip(0, 1))


def background(levels: Picture) -> Picture:
    """Equation 8.1. Four offsets share each distance, which makes this much quicker than SciPy's grey dilation."""
    (height, width), padded, found = levels.shape, np.pad(levels, _RADIUS), levels.copy()
    for down in range(_RADIUS + 1):
        rows = np.maximum(padded[_RADIUS - down :][:height], padded[_RADIUS + down :][:height])
        for across in range(math.isqrt(_RADIUS**2 - down**2) + 1):
            brightest = np.maximum(rows[:, _RADIUS - across :][:, :width], rows[:, _RADIUS + across :][:, :width])
            np.maximum(found, brightest - math.hypot(down, across), out=found)
    return found


def modes(histogram: NDArray[np.intp]) -> tuple[int, int, int]:
    """Ink, threshold and paper: the two peaks and the valley that repeated smoothing leaves. Where it leaves one
    peak, that is all three."""
    smooth = np.pad(histogram.astype(float), 1)
    while len(peaks := np.flatnonzero((smooth[:-2] < smooth[1:-1]) & (smooth[1:-1] >= smooth[2:]))) > 2:
        smooth[1:-1] = np.convolve(smooth, _BINOMIAL, "valid")
    ink, paper = int(peaks[0]), int(peaks[-1])
    return ink, ink + int(smooth[1:-1][ink : paper + 1].argmin()), paper
