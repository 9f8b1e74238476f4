"""Normalises the slant and the size of digits (Behnke 2003, section 5.3). Unlike the book's, they stay grey."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIDE, INKED = 32, 24
_WIDEST = 1.6  # times its own aspect that a narrow digit, such as a 1, is stretched


def normalised(digits: NDArray[np.uint8]) -> NDArray[np.float32]:
    """[N, 1, 32, 32], with ink at 1."""
    return np.stack([_upright(digit) for digit in digits])[:, None] / np.float32(255)


def _upright(digit: NDArray[np.uint8]) -> NDArray[np.uint8]:
    rows, columns = np.nonzero(digit >= digit.max() / 2)
    down = rows - rows.mean()
    slant = float(down @ columns / max(down @ down, 1))
    sheared = columns - slant * down
    height = np.ptp(rows) + 1
    along_y, along_x = height / INKED, max(np.ptp(sheared) + 1, height / _WIDEST) / INKED
    # Pillow maps the new picture to the old one, and measures from a pixel's corner.
    top = (rows.min() + rows.max() + 1 - SIDE * along_y) / 2
    left = (sheared.min() + sheared.max() + 1 - SIDE * along_x) / 2 + slant * (top - rows.mean() - 0.5)
    placing = (along_x, slant * along_y, left, 0, along_y, top)
    picture = Image.fromarray(digit).transform((SIDE, SIDE), Image.Transform.AFFINE, placing, Image.Resampling.BILINEAR)
    return np.asarray(picture)
