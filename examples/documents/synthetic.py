"""Synthetic pages: print, a joined script, a reed pen's strokes, and the textures of old paper."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter, gaussian_filter1d
from scipy.special import expit

from examples.documents.dibco import Page
from examples.fonts import FACES, font

Plane = NDArray[np.float32]
Random = np.random.Generator
Shape = tuple[int, int]

_FINE = 2  # samples along a pixel's side while ink is drawn
_LETTERS = list("eeeeetttaaaooiinnsshhrrddllcumwfgypbvkTASMHW019.,")
_FACES = (*FACES, "STIXGeneralItalic", "DejaVuSerif-Bold", "cmr10")
# Arabic letters that join on both sides, by their isolated forms. The final, initial and medial ones follow each.
_JOINING = (0xFE8F, 0xFE95, *range(0xFE99, 0xFEA9, 4), *range(0xFEB1, 0xFEED, 4), 0xFEF1)
_ENDING = (0xFE8E, 0xFE8E, 0xFEAA, 0xFEAE, 0xFEB0, 0xFEEE)  # final forms of those that join on one side


def printed(shape: Shape, size: int, random: Random) -> Plane:
    """The share of each pixel that lines of random letters cover, at `size` pixels to the em. Some have rules."""
    canvas = Image.new("L", (_FINE * shape[1], _FINE * shape[0]))
    pen, face = ImageDraw.Draw(canvas), font(random.choice(_FACES), _FINE * size)
    is_ruled = random.random() < 0.2
    for top in range(0, canvas.height, int(_FINE * size * random.uniform(1.1, 1.8))):
        words = ("".join(random.choice(_LETTERS, random.integers(2, 9))) for _ in range(shape[1] // (2 * size) + 1))
        pen.text((0, top), " ".join(words), 255, face)
        if is_ruled and random.random() < 0.4:
            pen.line((0, top, canvas.width, top), 255, max(size // 6, 2))
    return _scanned(canvas, random)


def joined(shape: Shape, size: int, random: Random) -> Plane:
    """The same for random Arabic letters, which run from right to left along a heavy line."""
    canvas = Image.new("L", (_FINE * shape[1], _FINE * shape[0]))
    pen, face = ImageDraw.Draw(canvas), font(random.choice(["DejaVuSans", "DejaVuSans-Bold"]), _FINE * size)
    for top in range(0, canvas.height, int(_FINE * size * random.uniform(1.2, 2))):
        right = float(canvas.width)
        while right > 0:
            first, *middle = random.choice(_JOINING, random.integers(1, 5))
            last = random.choice(_ENDING) if random.random() < 0.5 else random.choice(_JOINING) + 1
            for letter in map(chr, [first + 2, *(code + 3 for code in middle), last]):
                right -= face.getlength(letter)
                pen.text((right, top), letter, 255, face)
            right -= size * random.uniform(0.1, 0.8)
    return _scanned(canvas, random)


def penned(shape: Shape, nib: float, random: Random) -> Plane:
    """The same for the curves and dots of a broad pen, whose strokes swell from a hairline to `nib` pixels."""
    canvas = Image.new("L", (_FINE * shape[1], _FINE * shape[0]))
    pen, nib, angle = ImageDraw.Draw(canvas), _FINE * nib, random.uniform(0.6, 1.3)
    edge = nib / 2 * np.array([np.cos(angle), -np.sin(angle)])
    hairline = max(round(nib * random.uniform(0.15, 0.5)), 3)
    for line in np.arange(2 * nib, canvas.height, nib * random.uniform(7, 12)):
        for right in np.arange(0, canvas.width + 4 * nib, nib * random.uniform(3, 5)):
            start = np.array([right, line]) + random.normal(0, nib, 2)
            turns = gaussian_filter1d(random.normal(0, 0.8, random.integers(6, 28)), 2)
            headings = random.choice([np.pi / 2, np.pi, np.pi, 0.8 * np.pi]) + turns.cumsum()
            path = start + 0.4 * nib * np.column_stack([np.cos(headings), np.sin(headings)]).cumsum(axis=0)
            for a, b in pairwise(path):
                pen.polygon(np.concatenate([a - edge, a + edge, b + edge, b - edge]).tolist(), 255)
            pen.line(path.ravel().tolist(), 255, hairline, joint="curve")
            if random.random() < 0.5:
                x, y = start[0], start[1] + random.choice([-3, 3]) * nib
                pen.regular_polygon((float(x), float(y), 0.7 * nib + 1), 4, 45, 255)
    return _scanned(canvas, random)


def _scanned(canvas: Image.Image, random: Random) -> Plane:
    return np.asarray(canvas.rotate(random.normal(0, 1), Image.Resampling.BILINEAR).reduce(_FINE), np.float32) / 255


def clouds(shape: Shape, size: float, random: Random) -> Plane:
    """Smooth noise of deviation about 1, with features of `size` pixels."""
    coarse = random.standard_normal([int(side / size) + 2 for side in shape], np.float32)
    return np.asarray(Image.fromarray(coarse).resize(shape[::-1], Image.Resampling.BICUBIC))


def stain(shape: Shape, size: float, random: Random) -> Plane:
    """From 0 to 1: blots with ragged edges, soft or sharp, and some with the dark rim that drying water leaves."""
    field = sum(clouds(shape, size / 3**octave, random) / 4**octave for octave in range(3)) - random.uniform(0, 1.3)
    inside = expit(field * size / random.choice([1, 3, 10, 25]))
    return np.asarray(inside * (1 - random.uniform(0, 0.5) * expit(field * size / 5 - 2)), np.float32)


def sample(shape: Shape, size: int, seed: int) -> Page:
    """A stained page of print, with its back showing through."""
    random = np.random.default_rng(seed)
    front, back = printed(shape, size, random), printed(shape, size, random)
    light = (1 - 0.75 * gaussian_filter(front, 0.7)) * (1 - 0.25 * gaussian_filter(back[:, ::-1], 2))
    light *= 0.85 - 0.45 * stain(shape, 70, random)
    light += 0.02 * random.standard_normal(shape, np.float32)
    return Page("synthetic", "synthetic", light.clip(0, 1), front > 0.4)
