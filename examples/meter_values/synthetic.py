"""Synthetic meter values, which stand in for the private Swedish Post images (Behnke 2003, section 7.2)."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

from examples.fonts import FACES, font
from examples.meter_values.preprocessing import Picture, block

# Table 7.1: how many of 5,471 marks have each value, in öre. The rest have other values.
COUNTS = {460: 3176, 440: 534, 920: 522, 390: 341, 410: 319, 380: 98, 880: 91, 700: 82}
COUNTS |= {350: 78, 600: 64, 820: 42, 500: 19, 1300: 18, 1200: 16, 780: 14, 800: 14}
MARKS = 5471
HEIGHT, WIDTH = 24, 48  # of a region of interest
WEAR = 0.7  # scales the faults of print and camera, so that a flat classifier errs about as often as the book's
_FINE = 3  # the print is drawn at this many times the camera's resolution
_ABSORBED = np.array([0.08, 1, 0.6])  # of red, green and blue light, by the red ink


class Marks(NamedTuple):
    regions: NDArray[np.uint8]  # [N, HEIGHT, WIDTH, 3]
    blocks: Picture  # [N, 1, 16, 32]: the regions preprocessed, with ink at 1
    digits: NDArray[np.int64]  # [N, 2]: left and right of the point


def marks(count: int, seed: int) -> Marks:
    random = np.random.default_rng(seed)
    values = draw_values(count, random)
    regions = np.stack([_photographed(_printed(value, random), random) for value in values.tolist()])
    blocks = np.stack([block(region) for region in regions])[:, None]
    return Marks(regions, blocks, np.stack([values // 100 % 10, values // 10 % 10], axis=1))


def draw_values(count: int, random: np.random.Generator) -> NDArray[np.int64]:
    rare = [value for value in range(300, 2000, 10) if value not in COUNTS]
    shares = [*COUNTS.values(), *[(MARKS - sum(COUNTS.values())) / len(rare)] * len(rare)]
    return random.choice([*COUNTS, *rare], count, p=np.divide(shares, MARKS))


@cache
def _glyph(character: str, face: str, width: int, height: int) -> Image.Image:
    """Narrowed as a meter's type wheel is, and thickened so that its lines stay about a pixel wide."""
    large = Image.new("L", (96, 96))
    ImageDraw.Draw(large).text((16, 8), character, 255, font(face, 60), stroke_width=0 if "Bol" in face else 1)
    return large.crop(large.getbbox()).resize((width * 2 // 3 if character == "1" else width, height))


def _printed(value: int, random: np.random.Generator) -> Picture:
    """The share of each pixel that ink covers."""
    face = FACES[random.integers(len(FACES))]
    width, height, space, gap = (
        int(_FINE * random.uniform(*r)) for r in ((4.7, 5.7), (10, 12), (1.7, 2.3), (1.3, 2.7))
    )
    stamp = Image.new("L", (_FINE * WIDTH, _FINE * HEIGHT))
    pen, top = ImageDraw.Draw(stamp), (stamp.height - height) // 2
    right = stamp.width - int(_FINE * random.uniform(3, 8))
    text = f"{value:03}".rjust(random.integers(3, 6), random.choice(["0", "≡"]))
    for place, character in enumerate(reversed(text)):
        if place == 2:
            if random.random() < 0.6:
                pen.circle((right + (space - gap) / 2, top + height - 2), 2, 255)
            right -= gap
        glyph = _glyph(character, face if character.isdigit() else "DejaVuSans", width, height)
        stamp.paste(glyph, (right - (width + glyph.width) // 2, top + random.integers(-1, 2)))
        right -= width + space
    if random.random() < 0.05:  # the mark's frame reaches into the region
        row = random.choice([top - 3 * _FINE, top + height + 3 * _FINE])
        pen.line([(random.uniform(0, stamp.width), row), (random.uniform(0, stamp.width), row)], 255, _FINE)
    shift = tuple(_FINE * random.uniform(-2, 2, 2))
    stamp = stamp.rotate(random.normal(0, 3), Image.Resampling.BILINEAR, translate=shift).reduce(_FINE)
    pressure = 1 + WEAR * random.uniform(0.1, 0.4) * _clouds(1.5, random)
    return np.asarray(np.asarray(stamp) / 255 * pressure).clip(0, 1)


def _photographed(ink: Picture, random: np.random.Generator) -> NDArray[np.uint8]:
    ink = gaussian_filter(ink, random.uniform(0.3, 0.7)) * random.uniform(0.25, 0.7)
    paper = random.uniform(130, 235) * random.uniform(0.96, 1.04, 3) * (1 + 0.02 * WEAR * _clouds(1, random))[..., None]
    light = paper * (1 - ink[..., None] * _ABSORBED) + random.normal(0, WEAR * random.uniform(2, 6), paper.shape)
    # The camera has half as many red and blue rows as green ones.
    light[..., ::2] = ((light[::2, :, ::2] + light[1::2, :, ::2]) / 2).repeat(2, axis=0)
    return np.asarray(light.clip(0, 255), np.uint8)


def _clouds(size: float, random: np.random.Generator) -> Picture:
    field = gaussian_filter(random.normal(size=(HEIGHT, WIDTH)), size, mode="wrap")
    return np.asarray(field / field.std())
