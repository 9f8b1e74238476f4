"""Synthetic damage: what time does to a sheet, what lies around it, and what the scanner adds."""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter, gaussian_filter1d
from scipy.special import expit

from examples.documents.sheets import Sheet, blurred, window
from examples.documents.synthetic import Plane, Random, Shape, clouds, stain

_FIELD = (900, 900)  # of a stored texture
_UNHARMED_SHARE = 0.15  # of the sheets
_BACKS = 8  # recent sheets, one of which shows through


class Damage:
    """The costly textures are made once, and each use cuts a new piece from them."""

    def __init__(self, random: Random, variety: int) -> None:
        self._random = random
        self._stains = [stain(_FIELD, size, random) for size in np.geomspace(25, 300, 2 * variety)]
        self._specks = [self._specked() for _ in range(variety // 2 + 1)]
        self._shades = [expit(2 * clouds(_FIELD, size, random)) for size in (15, 30, 60, 120, 200, 400)]
        blurs = (0, 0.5, 0.8, 1.3, 2.5, (0.6, 4), (4, 0.6))
        grains = [gaussian_filter(random.standard_normal(_FIELD, np.float32), blur) for blur in blurs]
        self._grains = [grain / grain.std() for grain in grains]
        self._backs: deque[Sheet] = deque(maxlen=_BACKS)

    def __call__(self, sheet: Sheet) -> tuple[Plane, Plane]:
        """The scan, and the share of each pixel that is ink."""
        self._backs.append(sheet)
        if self._happens(_UNHARMED_SHARE):
            light, ink = sheet.paper * (1 - sheet.darkness), sheet.ink.copy()
            light *= min(self._random.triangular(0.15, 1.2, 1.2), 1)
            if not sheet.is_real and self._happens(0.5):
                self._add_solids(light, ink)
            return _digitised(light), ink
        sheet = self._rewritten(sheet)
        light, ink = sheet.paper * (1 - sheet.darkness).clip(0), sheet.ink.copy()
        light = self._aged(light, sheet)
        if self._happens(0.1 if sheet.is_real else 0.16):
            self._add_solids(light, ink)
        light *= self._exposure()
        if self._happens(0.25):
            for turns in self._random.permutation(4)[: self._random.integers(1, 4)]:
                self._add_edge(np.rot90(light, turns), np.rot90(ink, turns))
        elif self._happens(0.08):
            turns = int(self._happens(0.3))
            self._add_fold(np.rot90(light, turns), np.rot90(ink, turns))
        return self._scanned(light, sheet), ink

    def _happens(self, chance: float) -> bool:
        return self._random.random() < chance

    def _piece(self, planes: Sequence[Plane], shape: Shape) -> Plane:
        return window(planes[self._random.integers(len(planes))], shape, self._random)

    def _rewritten(self, sheet: Sheet) -> Sheet:
        """With other ink, and in places with none."""
        paper, darkness, ink, contrast, is_real = sheet
        uniform, shape = self._random.uniform, ink.shape
        if self._happens(0.5):  # paler or darker ink
            power = float(np.exp(uniform(-0.9, 0.8)))
            darkness, contrast = 1 - (1 - darkness).clip(1e-3) ** power, 1 - (1 - contrast) ** power
        if self._happens(0.2):  # ink that fades in places
            fading = uniform(0.25, 0.7)
            darkness, contrast = darkness * (1 - fading * self._piece(self._shades, shape)), contrast * (1 - fading / 2)
        if self._happens(0.06):  # lines in a second ink: red, in a grey scan, is paler but as sharp
            top = self._random.integers(shape[0])
            darkness = darkness.copy()
            darkness[top : top + self._random.integers(40, 250)] *= uniform(0.55, 0.8)
        if self._happens(0.3):  # a margin, where whatever else is dark has no ink near it
            darkness, ink = darkness.copy(), ink.copy()
            turns = self._random.integers(4)
            blank = np.s_[: int(np.rot90(ink, turns).shape[0] * uniform(0.2, 0.9))]
            np.rot90(darkness, turns)[blank] = np.rot90(ink, turns)[blank] = 0
        return Sheet(paper, darkness, ink, contrast, is_real)

    def _aged(self, light: Plane, sheet: Sheet) -> Plane:
        uniform, shape, contrast = self._random.uniform, light.shape, sheet.contrast
        if self._happens(0.45):
            back = 1 - self._random.triangular(0.1, 0.6, 0.9) * contrast * self._back(sheet)
            # It darkens the front's ink too, or is hidden behind it.
            light = light * back if self._happens(0.5) else np.minimum(light, (0.3 * light + 0.7 * sheet.paper) * back)
        if self._happens(0.35):
            floor = uniform(0.5, 0.95) * (1 - contrast) * sheet.paper if self._happens(0.4) else 0  # spares the ink
            light -= (light - floor).clip(0) * uniform(0.1, 0.65) * self._piece(self._stains, shape)
        if self._happens(0.15):
            light *= 1 - uniform(0.2, 0.7) * contrast * self._piece(self._specks, shape)
        if self._happens(0.06):  # faint ruling
            lines = np.arange(shape[0])[:, None] + uniform(-0.02, 0.02) * np.arange(shape[1], dtype=np.float32)
            light *= 1 - uniform(0.1, 0.35) * contrast * (1.5 - np.abs(lines % uniform(35, 110) - 2)).clip(0, 1)
        if self._happens(0.1):  # tape, or a pasted slip of other paper
            top, left = self._random.integers(shape) - 100
            rows, columns = self._random.integers(130, 500, 2)
            light[max(top, 0) : top + rows, max(left, 0) : left + columns] *= uniform(0.5, 1.3)
        if self._happens(0.25):  # uneven light
            light *= 1 - uniform(0.2, 0.7) * self._piece(self._shades[-2:], shape)
        if self._happens(0.5 if sheet.is_real else 0.85):  # the paper's texture
            strength = 0.16 * uniform(0.2, 1) ** 2 * contrast
            light *= 1 + strength * (self._piece(self._grains, shape) + 0.5 * self._piece(self._grains, shape))
        return light

    def _back(self, front: Sheet) -> Plane:
        """From 0 to 1: mirrored writing, which shows through softly or has bled through in patches."""
        random, shape = self._random, front.ink.shape
        sheet = self._backs[-1 if self._happens(0.5) else random.integers(len(self._backs))]
        writing = sheet.darkness * sheet.ink * (0.8 / max(sheet.contrast, 0.05))
        mirrored = writing.T if self._happens(0.1) else writing[:, ::-1]
        writing = np.roll(window(mirrored, shape, random), random.integers(shape), (0, 1))
        if self._happens(0.4):  # as sharp as the front, so that only its paleness and its slant give it away
            back = blurred(writing, random.uniform(0.4, 1)) * random.uniform(0.8, 1.1)
        else:
            back = blurred(writing, random.uniform(0.8, 3.5)) * random.uniform(1.1, 1.8)
        if self._happens(0.5):
            back *= 1 + random.uniform(0.05, 0.3) * self._piece(self._grains[2:5], shape)
        unevenness = random.uniform(0, 0.6)
        return back.clip(0, 1) * (1 - unevenness * self._piece(self._shades, shape))

    def _specked(self) -> Plane:
        """From 0 to 1: foxing, dirt, fibres and cracks."""
        random, canvas = self._random, Image.new("L", _FIELD)
        pen = ImageDraw.Draw(canvas)
        for _ in range(random.integers(30, 500)):
            pen.circle(random.uniform(0, _FIELD[0], 2).tolist(), random.lognormal(0.5, 0.7), int(random.integers(256)))
        for _ in range(random.integers(25)):
            moves = random.normal(random.normal(0, 4, 2), 3, (random.integers(3, 40), 2))
            path = random.uniform(0, _FIELD[0], 2) + moves.cumsum(axis=0)
            pen.line(path.ravel().tolist(), int(random.integers(200)))
        return blurred(np.asarray(canvas, np.float32) / 255, random.uniform(0.7, 2.5))

    def _exposure(self) -> float:
        """The paper's light. A quarter of the sheets are dark."""
        return self._random.uniform(0.15, 0.5) if self._happens(0.25) else self._random.uniform(0.5, 1.05)

    def _add_solids(self, light: Plane, ink: Plane) -> None:
        """Bars, boxes and discs of ink, some with the writing left blank in them. Only pure black may be cut off."""
        random, sides = self._random, np.array(light.shape[::-1])
        level = 0 if self._happens(0.3) else random.uniform(0, 0.42)
        margin, largest = (-150, 3000) if level == 0 else (24, 800)
        canvas = Image.new("L", sides.tolist())
        pen = ImageDraw.Draw(canvas)
        for _ in range(random.integers(1, 3)):
            size = np.minimum(np.exp(random.triangular(*np.log([15, 350, largest]), 2)), sides - 2 * margin)
            corner = margin + random.random(2) * (sides - 2 * margin - size)
            draw = pen.ellipse if self._happens(0.25) else pen.rectangle
            draw([*corner, *(corner + size)], 255)
        if self._happens(0.4):
            canvas = canvas.rotate(random.uniform(-2, 2), Image.Resampling.BILINEAR)
        solid = np.asarray(canvas, np.float32) / 255
        if self._happens(0.5):
            solid = blurred(solid, random.uniform(0.5, 1.2))
        filling = 1 - ink if self._happens(0.2) else 1
        light += solid * (1 + (level - 1) * filling - light)
        ink += solid * (filling - ink)

    def _distances(self, shape: Shape, column: float) -> Plane:
        """Of each pixel, to the right of a slightly slanted and perhaps ragged line."""
        random = self._random
        ragged = gaussian_filter1d(random.standard_normal(shape[0]), random.uniform(2, 30))
        line = column + random.normal(0, 0.015) * np.arange(shape[0]) + random.exponential(1.5) * ragged / ragged.std()
        return np.asarray(np.arange(shape[1], dtype=np.float32) - line.astype(np.float32)[:, None])

    def _add_edge(self, light: Plane, ink: Plane) -> None:
        """At the left: the sheet's worn edge, the edges of the sheets below it, and then the cover or the scanner."""
        random, paper = self._random, float(np.median(light[::8, ::8]))
        width = np.exp(random.uniform(np.log(6), np.log(0.45 * light.shape[1])))
        light, ink = light[:, : int(width) + 100], ink[:, : int(width) + 100]
        beyond = random.uniform(0.7, 1) if self._happens(0.25) else 0.025 + 0.7 * paper * random.random() ** 2.5
        if self._happens(0.25):  # as straight and crisp as a solid, so that only its place tells them apart
            light[:, : int(width)], ink[:, : int(width)] = beyond, 0
            return
        distances = self._distances(light.shape, width)
        light *= 1 - random.uniform(0, 0.6) * np.exp(-distances.clip(0) / random.uniform(2, 25))
        profile = np.full(512, beyond)
        if self._happens(0.6):
            stripes = gaussian_filter1d(random.standard_normal(512), random.uniform(0.7, 4))
            stripes = paper * (random.uniform(0.4, 1) + random.uniform(0.05, 0.25) * stripes / stripes.std())
            thickness = random.integers(5, 120)
            profile[:thickness] = stripes[:thickness].clip(0.03)
        if self._happens(0.5):  # the sheet's shadow
            profile[: random.integers(2, 12)] *= random.uniform(0.2, 0.7)
        outside = np.interp(-distances, np.arange(512), gaussian_filter1d(profile, 1)).astype(np.float32)
        outside *= 1 + random.uniform(0, 0.12) * self._piece(self._grains, light.shape)
        outside *= 1 - random.uniform(0, 0.4) * self._piece(self._shades, light.shape)
        covered = (0.5 - distances / random.uniform(1, 5)).clip(0, 1)
        light += covered * (outside - light)
        ink *= 1 - covered

    def _add_fold(self, light: Plane, ink: Plane) -> None:
        """A crease, or the gutter between two pages."""
        random = self._random
        distances = np.abs(self._distances(light.shape, random.uniform(0, light.shape[1])))
        valley = random.uniform(0.3, 0.95) * np.exp(-distances / np.exp(random.uniform(0.7, 3.7)))
        light *= 1 - valley * (1 - 0.4 * self._piece(self._shades, light.shape))
        ink *= valley < 0.75

    def _scanned(self, light: Plane, sheet: Sheet) -> Plane:
        uniform, paper = self._random.uniform, float(np.median(light[::8, ::8]))
        if self._happens(0.15):  # a soft focus, so that blur alone does not mark a stroke as showing through
            light = blurred(light, uniform(0.5, 1.3 if sheet.is_real else 0.8))
        if self._happens(0.5):
            light = light + uniform(0, 0.06) * sheet.contrast * paper * self._piece(self._grains[:3], light.shape)
        if self._happens(0.25):
            file = io.BytesIO()
            picture = Image.fromarray((255 * light + 0.5).clip(0, 255).astype(np.uint8))
            picture.save(file, "jpeg", quality=int(uniform(35, 90)))
            return np.asarray(Image.open(file)) / np.float32(255)
        return _digitised(light)


def _digitised(light: Plane) -> Plane:
    return np.asarray(np.rint(255 * light.clip(0, 1)) / 255, np.float32)
