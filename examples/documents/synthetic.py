"""Synthetic print, and the synthetic damage that turns a few pages into endless training patches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter
from scipy.special import expit

from examples.documents.dibco import Page
from examples.fonts import FACES, font

Plane = NDArray[np.float32]
Random = np.random.Generator

_SCALES = (0.6, 0.75, 0.9, 1, 1, 1.15, 1.35, 1.7)
_LETTERS = list("eeeeetttaaaooiinnsshhrrddllcumwfgypbvkTASMHW019.,")
_PRINTED_SHARE = 0.2  # of the patches
_FIELD = 512  # the side of a stored stain, unless the patches are larger


class Sheet(NamedTuple):
    light: Plane  # 1 on typical paper
    ink: Plane  # the share of a pixel that is ink
    contrast: float  # of typical ink


def printed(shape: tuple[int, int], size: int, random: Random) -> Sheet:
    """Lines of random letters, `size` pixels to the em, as a scanner sees them."""
    canvas = Image.new("L", (2 * shape[1], 2 * shape[0]))
    pen, face = ImageDraw.Draw(canvas), font(random.choice([*FACES, "STIXGeneralItalic"]), 2 * size)
    for top in range(0, canvas.height, int(2 * size * random.uniform(1.1, 1.8))):
        words = ("".join(random.choice(_LETTERS, random.integers(2, 9))) for _ in range(shape[1] // (2 * size) + 1))
        pen.text((0, top), " ".join(words), 255, face)
    ink = np.asarray(canvas.rotate(random.normal(0, 1), Image.Resampling.BILINEAR).reduce(2), np.float32) / 255
    contrast, blur = random.uniform(0.5, 1), random.uniform(0.3, min(0.3 + size / 40, 1.3))
    pressure = (1 + random.uniform(0, 0.15) * _clouds(shape, random.uniform(2, 12), random)).clip(0, 1 / contrast)
    return Sheet(1 - contrast * gaussian_filter(ink * pressure, blur), (ink > 0.4).astype(np.float32), contrast)


def _rescaled(page: Page, scale: float) -> Sheet:
    size = (round(page.image.shape[1] * scale), round(page.image.shape[0] * scale))
    light, ink = (
        np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.BICUBIC))
        for plane in (page.image / np.median(page.image), page.ink.astype(np.float32))
    )
    return Sheet(light.clip(0), ink.clip(0, 1), 1 - float(np.median(light[ink > 0.5])))


def _clouds(shape: tuple[int, int], size: float, random: Random) -> Plane:
    """Smooth noise of deviation about 1, with features of `size` pixels."""
    coarse = random.standard_normal([int(side / size) + 2 for side in shape], np.float32)
    return np.asarray(Image.fromarray(coarse).resize(shape[::-1], Image.Resampling.BICUBIC))


def _stain(shape: tuple[int, int], random: Random) -> Plane:
    """From 0 to 1: blots with ragged edges, soft or sharp, and some with the dark rim that drying water leaves."""
    size = random.uniform(25, 120)
    field = sum(_clouds(shape, size / 3**octave, random) / 4**octave for octave in range(3)) - random.uniform(0, 1)
    inside = expit(field * size / random.choice([1, 3, 10, 25]))
    return np.asarray(inside * (1 - random.uniform(0, 0.5) * expit(field * size / 5 - 2)), np.float32)


class Damage:
    """Harms parts of sheets. The costly textures are made once, and each use cuts a new piece from them."""

    def __init__(self, backs: Sequence[Sheet], shape: tuple[int, int], random: Random) -> None:
        self._shape, self._random = shape, random
        field = (max(_FIELD, shape[0]), max(_FIELD, shape[1]))
        self._stains = [_stain(field, random) for _ in range(24)]
        self._shades = [expit(2 * _clouds(field, size, random)) for size in (15, 30, 60, 120)]
        grains = [gaussian_filter(random.standard_normal(field, np.float32), blur) for blur in (0, 0.5, 0.8, 1.3)]
        self._grains = [grain / grain.std() for grain in grains]
        self._backs = [gaussian_filter(back.ink[:, ::-1], random.uniform(1, 3)) for back in backs]

    def _piece(self, planes: Sequence[Plane]) -> Plane:
        plane = planes[self._random.integers(len(planes))]
        return plane[_window(plane, self._shape, self._random)]

    def __call__(self, light: Plane, contrast: float) -> Plane:
        chance, uniform = self._random.random, self._random.uniform
        if chance() < 0.5:  # paler or darker ink
            power = uniform(0.4, 1.8)
            light, contrast = light**power, 1 - (1 - contrast) ** power
        if chance() < 0.2:  # a soft focus, so that blur alone does not mark a stroke as showing through
            light = gaussian_filter(light, uniform(0.5, 1.3))
        if chance() < 0.45:  # ink that fades in places
            light = 1 - (1 - light) * (1 - uniform(0.3, 0.85) * self._piece(self._shades))
        if chance() < 0.35:  # the back of the sheet shows through
            back = self._piece(self._backs) * (0.5 + 0.5 * self._piece(self._shades))
            light = light * (1 - uniform(0.15, 0.7) * contrast * back)
        if chance() < 0.35:
            light = light * (1 - uniform(0.1, 0.6) * self._piece(self._stains))
        if chance() < 0.5:
            light = light + uniform(0, 0.09) * contrast * self._piece(self._grains)
        return (light * uniform(0.45, 1.05)).clip(0, 1)


def _window(plane: Plane, shape: tuple[int, int], random: Random) -> tuple[slice, ...]:
    starts = (random.integers(side - part + 1) for side, part in zip(plane.shape, shape, strict=True))
    return tuple(slice(start, start + part) for start, part in zip(starts, shape, strict=True))


def batches(pages: Sequence[Page], shape: tuple[int, int], count: int) -> Iterator[tuple[Any, Any]]:
    """Endless damaged patches [count, 1, H, W] and their clean pages, the same in every run."""
    random = np.random.default_rng(0)
    written = [_rescaled(page, max(scale, *np.divide(shape, page.image.shape))) for page in pages for scale in _SCALES]
    prints = [printed((3 * shape[0], 5 * shape[1]), round(size), random) for size in np.geomspace(16, 130, 32)]
    blank = Sheet(np.ones(shape, np.float32), np.zeros(shape, np.float32), 0.25)
    damage = Damage([*written[::3], *prints[::2]], shape, random)
    while True:
        images, clean = np.empty((2, count, 1, *shape), np.float32)
        for number in range(count):
            sheets = [*prints, *[blank] * 4] if random.random() < _PRINTED_SHARE else written
            sheet = sheets[random.integers(len(sheets))]
            window = _window(sheet.light, shape, random)
            light, ink = sheet.light[window], sheet.ink[window]
            if random.random() < 0.15:  # a page that was scanned sideways
                light, ink = np.rot90(light), np.rot90(ink)
            if random.random() < 0.3:
                light, ink = light[::-1, ::-1], ink[::-1, ::-1]
            images[number, 0], clean[number, 0] = damage(light, sheet.contrast), 1 - ink
        yield images, clean


def sample(shape: tuple[int, int], size: int, seed: int) -> Page:
    """A printed page with show-through, stains and grain."""
    random = np.random.default_rng(seed)
    front, back = printed(shape, size, random), printed(shape, size, random)
    light = front.light * (1 - 0.35 * front.contrast * gaussian_filter(back.ink[:, ::-1], 2))
    light *= 0.85 - 0.45 * _stain(shape, random)
    light += 0.02 * random.standard_normal(shape, np.float32)
    return Page("synthetic", 0, light.clip(0, 1), front.ink > 0.5)
