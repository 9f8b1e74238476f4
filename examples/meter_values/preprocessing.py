"""From a colour region to the 32x16 block (Behnke 2003, section 7.3), and from that to a digit (section 7.5.1)."""

from __future__ import annotations

from math import comb
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

Picture = NDArray[np.floating[Any]]  # ink 1, paper 0

BLOCK, DIGIT = (16, 32), (15, 8)  # rows, columns
_CENTER_SURROUND = np.array([[0, -1, 0], [-1, 12, -1], [0, -1, 0]]) / 8
_NEIGHBOURS = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]])
_FADE = np.outer(*(np.minimum(1, (n / 2 - abs(np.arange(n) - (n - 1) / 2)) / (n / 5)) for n in BLOCK))


def block(region: NDArray[np.uint8]) -> Picture:
    """The window around the point of an RGB region [H, W, 3]."""
    ink = deslanted(_cleaned(_stretched(_red_print(region))))
    row, column = round(_center(ink)[0] + 0.5), _point(ink)
    rows, columns = BLOCK
    padded = np.pad(ink, ((rows // 2,), (columns // 2,)))
    return np.asarray(padded[row : row + rows, column : column + columns] * _FADE, np.float32)


def _red_print(region: NDArray[np.uint8]) -> Picture:
    """The sharpened green component, made lighter where no red is near."""
    red, green, blue = region.transpose(2, 0, 1).astype(float)
    redness = (24 + 2 * red + 0.125 * blue - 2.25 * green).clip(0, 255)  # equation 7.1
    far = ndimage.maximum_filter(redness, 3) < redness.mean() + 8
    return np.asarray(ndimage.correlate(green, _CENTER_SURROUND) + 32 * far)


def _stretched(grey: Picture) -> Picture:
    darkest, lightest = np.sort(grey, axis=None)[[32, 128 + grey.size // 16]]
    return np.where(grey < lightest, 1 - 224 / 255 * ((grey - darkest) / max(lightest - darkest, 1)).clip(0, 1), 0)


def _cleaned(ink: Picture) -> Picture:
    """Removes specks, and weakens the inside of blobs."""
    around = ndimage.correlate((ink > 0).astype(int) + (ink > 0.5), _NEIGHBOURS, mode="constant")
    speck = (around == 0) | ((around == 1) & (ink < 0.75)) | ((around == 2) & (ink < 0.5))
    return np.where(speck, 0, np.where(around > 12 + 4 * ink, ink / 2, ink))


def _center(ink: Picture) -> tuple[float, float]:
    """Of the mass; of the picture, if that is blank."""
    row, column = ndimage.center_of_mass(ink + 1e-9)
    return row, column


def deslanted(ink: Picture) -> Picture:
    """Shifts columns by whole pixels, until the centres of the left and the right half are level."""
    middle = min(max(round(_center(ink)[1]), 1), ink.shape[1] - 1)
    (left_row, left), (right_row, right) = _center(ink[:, :middle]), _center(ink[:, middle:])
    columns = np.arange(ink.shape[1])
    shifts = np.rint((right_row - left_row) / (middle + right - left) * (columns - middle)).astype(int)
    rows = np.arange(len(ink))[:, None] + shifts
    return np.where((rows >= 0) & (rows < len(ink)), ink[rows.clip(0, len(ink) - 1), columns], 0)


def _occupancy(ink: Picture, taps: int) -> Picture:
    """For each column, its ink plus the height of that ink's top. The lowest rows, with the point, add no height."""
    height = (ink.cumsum(axis=0) > 0.5).sum(axis=0)
    binomial = [comb(taps - 1, k) / 2 ** (taps - 1) for k in range(taps)]
    return np.convolve(ink.sum(axis=0) + 0.5 * np.maximum(height - 3, 0), binomial, "same")


def _lowest(occupancy: Picture, first: int, last: int) -> int:
    first = max(first, 0)
    return first + int(occupancy[first : max(last, first) + 1].argmin())


def _point(ink: Picture) -> int:
    """The column of the second gap from the right. Each is sought a digit's width from the last."""
    row = round(_center(ink)[0])
    occupancy = _occupancy(ink[max(row - 6, 0) : row + 7], 9)
    end = int(np.flatnonzero(occupancy >= 0.4 * occupancy.max())[-1])
    gap = _lowest(occupancy, end - 8, end - 4)
    return _lowest(occupancy, gap - 10, gap - 5)


def digit(block: Picture, side: int) -> Picture:
    """The digit left (0) or right (1) of a block's centre, framed tightly and scaled to 8x15."""
    middle = BLOCK[1] // 2
    sums = block[:, middle - 8 : middle + 8].sum(axis=1)
    top, bottom = np.flatnonzero(sums >= sums.max() / 8)[[0, -1]]
    occupancy = _occupancy(block[top : bottom + 1], 5)
    guess = middle + (4 if side else -4)
    center = _lowest(-occupancy, guess - 1, guess + 1)
    left, right = _lowest(occupancy, center - 4, center - 2), _lowest(occupancy, center + 2, center + 4)
    grid = np.meshgrid(np.linspace(top, bottom, DIGIT[0]), np.linspace(left, right, DIGIT[1]), indexing="ij")
    scaled = ndimage.map_coordinates(block, grid, order=1)
    return np.asarray((1.25 * scaled - scaled.mean() / 4).clip(0, 1), np.float32)
