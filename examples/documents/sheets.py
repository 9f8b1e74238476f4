"""What is written on a sheet before any damage: a part of a real page at some resolution, or a synthetic one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter
from scipy.ndimage import gaussian_filter

from examples.documents import synthetic
from examples.documents.dibco import Page
from examples.documents.synthetic import Plane, Random, Shape

LARGEST = (512, 768)  # of a sheet
SMALLEST = 192  # side
ALIGN = 16  # the coarsest layer's scale
_SYNTHETIC_SHARE, _BLANK_SHARE = 0.25, 0.04
_CONTEST_WEIGHT = 1.5  # other collections draw their strokes' outlines by other rules, and so count less
_SCALES = (0.4, 1, 2.2)  # the least, the most likely and the largest
_PAPER_CELL = 16  # pixels


class Sheet(NamedTuple):
    paper: Plane  # its light, smooth and about 1
    darkness: Plane  # the share of that light that is missing
    ink: Plane  # the share of a pixel that is ink
    contrast: float  # the darkness of typical ink
    is_real: bool


def blurred(plane: Plane, sigma: float) -> Plane:
    """For values from 0 to 1. Several times as fast as SciPy's filter."""
    picture = Image.fromarray((255 * plane + 0.5).clip(0, 255).astype(np.uint8))
    return np.asarray(picture.filter(ImageFilter.GaussianBlur(sigma))) / np.float32(255)


class _Scan:
    def __init__(self, page: Page) -> None:
        self._image = Image.fromarray(np.rint(255 * page.image).astype(np.uint8))
        self._ink = Image.fromarray(page.ink).convert("L")
        bare = (~page.ink).astype(np.float32)
        light, area = (
            gaussian_filter(np.asarray(Image.fromarray(plane).reduce(_PAPER_CELL)), 1.5)
            for plane in (page.image * bare, bare)
        )
        paper = 255 * (light + 0.002) / (area + 0.002) + 1
        self._paper, self._level = Image.fromarray(paper), float(np.median(paper))
        rows, columns = np.nonzero(page.ink)
        darkness = 1 - 255 * page.image[rows, columns] / paper[rows // _PAPER_CELL, columns // _PAPER_CELL]
        self._contrast = float(np.quantile(darkness, 0.6)) if len(darkness) else 0.5

    def part(self, random: Random) -> Sheet:
        sides = np.array(self._image.size)
        scale = max(np.exp(random.triangular(*np.log(_SCALES))), (SMALLEST + 1) / sides.min())
        size = np.minimum(sides * scale, LARGEST[::-1]).astype(int) // ALIGN * ALIGN
        corner = random.random(2) * (sides - size / scale)
        box = np.concatenate([corner, np.minimum(corner + size / scale, sides)])

        def cut(picture: Image.Image, cell: int, method: Image.Resampling) -> Plane:
            return np.asarray(picture.resize(size.tolist(), method, tuple(box / cell)), np.float32)

        paper = cut(self._paper, _PAPER_CELL, Image.Resampling.BILINEAR)
        darkness = 1 - cut(self._image, 1, Image.Resampling.BICUBIC) / paper
        ink = cut(self._ink, 1, Image.Resampling.BILINEAR) / 255
        return Sheet(paper / self._level, darkness, ink, self._contrast, is_real=True)


class Sheets:
    """An endless supply."""

    def __init__(self, pages: Sequence[Page], random: Random, variety: int) -> None:
        """`variety` is the number of synthetic pages in each script."""
        self._random, self._scans = random, [_Scan(page) for page in pages]
        weights = np.array([_CONTEST_WEIGHT if page.collection.isdigit() else 1 for page in pages])
        self._chances = weights / weights.sum()
        self._writings = [
            *(synthetic.printed(LARGEST, round(size), random) for size in np.geomspace(14, 130, 2 * variety)),
            *(synthetic.printed(LARGEST, round(size), random) for size in np.geomspace(150, 420, variety // 5)),
            *(synthetic.joined(LARGEST, round(size), random) for size in np.geomspace(18, 160, variety)),
            *(synthetic.penned(LARGEST, nib, random) for nib in np.geomspace(2.5, 45, variety)),
        ]
        self._pressures = [synthetic.clouds(LARGEST, size, random) for size in np.geomspace(2, 40, 8)]

    def draw(self) -> Sheet:
        random = self._random
        if random.random() < _BLANK_SHARE:
            nothing = np.zeros(LARGEST, np.float32)
            return Sheet(1 - nothing, nothing, nothing, random.uniform(0, 0.3), is_real=False)
        if random.random() > _SYNTHETIC_SHARE:
            scan: _Scan = self._scans[random.choice(len(self._scans), p=self._chances)]
            return scan.part(random)
        ink = self._writings[random.integers(len(self._writings))]
        pressure = self._pressures[random.integers(len(self._pressures))]
        contrast = min(random.uniform(0.4, 1.1), 1)
        darkness = (contrast * ink * (1 + random.uniform(-0.15, 0.15) * pressure)).clip(0, 1)
        if random.random() < 0.85:
            darkness = blurred(darkness, random.uniform(0.3, 0.9))
        # The contests count a stroke's outline as ink, and a hairline must not break.
        return Sheet(np.ones(LARGEST, np.float32), darkness, (2.5 * ink - 0.5).clip(0, 1), contrast, is_real=False)


def window(plane: Plane, shape: Shape, random: Random) -> Plane:
    """A random part. A plane that is too small is mirrored."""
    if (missing := np.subtract(shape, plane.shape).clip(0)).any():
        plane = np.pad(plane, [(0, side) for side in missing], "symmetric")
    top, left = random.integers(np.subtract(plane.shape, shape) + 1)
    return plane[top : top + shape[0], left : left + shape[1]]
