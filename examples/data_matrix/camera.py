"""Synthetic photographs of codes: of any size and angle, in perspective, out of focus, and dark or light."""

from __future__ import annotations

from io import BytesIO
from typing import NamedTuple

import numpy as np
import zxingcpp
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

from examples.data_matrix.codes import Picture, grey_levels
from examples.fonts import FACES, font

_CELL = 8  # samples along a cell's side on the label
_MARGIN = 12  # cells around the symbol, with other print in them
_FINE = 2  # samples along a pixel's side
_PITCHES = (2.3, 4.5, 16)  # pixels from one cell to the next: the least, the most likely and the most
_LARGEST = 260  # pixels along the symbol


class Photograph(NamedTuple):
    content: bytes
    picture: Picture
    cells: Picture  # what was meant to be printed, dark 0 and light 1


def photographed(random: np.random.Generator, side: int | None = None) -> Photograph:
    """A whole code, or with `side` a square part of one."""
    content = "".join(map(str, random.integers(10, size=int(np.exp(random.uniform(1.5, 5.5))))))
    barcode = zxingcpp.create_barcode(content, zxingcpp.BarcodeFormat.DataMatrix, force_square=random.random() < 0.8)
    symbol = np.asarray(barcode.to_image(add_quiet_zones=False)) < 128
    pitch = min(np.exp(random.triangular(*np.log(_PITCHES))), _LARGEST / max(symbol.shape))
    meant, printed = _label(symbol, random)
    aim = np.array(meant.size) / 2
    if side:  # some parts miss the symbol, so that a bare surface is known too
        aim += random.uniform(-0.5, 0.5, 2) * _CELL * (np.array(symbol.shape[::-1]) + side / pitch)
    side = side or int(pitch * (1.6 * max(symbol.shape) + 6))
    view = _view(aim, _FINE * side, _CELL / (_FINE * pitch), _FINE * pitch * max(symbol.shape), random)

    def seen(label: Image.Image) -> Picture:
        fine = label.transform((_FINE * side,) * 2, Image.Transform.PERSPECTIVE, view, Image.Resampling.BILINEAR)
        return 1 - np.asarray(fine.reduce(_FINE), np.float32) / 255

    cells, picture = seen(meant), seen(printed)
    if random.random() < 0.25:  # light on dark
        cells, picture = 1 - cells, 1 - picture
    return Photograph(content.encode(), _exposed(picture, pitch, random), cells)


def _label(symbol: NDArray[np.bool_], random: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    """The ink as it was meant, and as it was printed: spread, starved, or in dots."""
    rows, columns = symbol.shape
    around = Image.new("L", (_CELL * (columns + 2 * _MARGIN), _CELL * (rows + 2 * _MARGIN)))
    pen, quiet = ImageDraw.Draw(around), _CELL * (_MARGIN - random.uniform(1.2, 5))
    for _ in range(random.integers(8)):
        x, y = random.random(2) * around.size
        if random.random() < 0.7:
            face = font(random.choice(FACES), _CELL * int(random.integers(3, 9)))
            pen.text((x, y), "".join(random.choice(list("0123456789ABEHLNOST"), 9)), 255, face, "mm")
        else:
            width, height = _CELL * np.exp(random.uniform(-0.5, 3.5, 2))
            pen.rectangle((x - width, y - height, x + width, y + height), 255)
    pen.rectangle((quiet, quiet, around.width - quiet, around.height - quiet), 0)

    mark = square = np.ones((_CELL, _CELL), np.float32)
    if random.random() < 0.12:
        distances = np.hypot(*(np.indices(square.shape) - (_CELL - 1) / 2))
        mark = (_CELL * random.uniform(0.42, 0.58) + 0.5 - distances).clip(0, 1)
    meant, printed = (np.kron(np.pad(symbol, _MARGIN), cell) + np.asarray(around) / 255 for cell in (square, mark))
    if mark is square:
        printed = 0.5 + 3 * (gaussian_filter(printed, 1.3) - random.uniform(0.3, 0.7))
    return Image.fromarray(grey_levels(meant)), Image.fromarray(grey_levels(printed))


def _view(aim: NDArray[np.float64], side: int, zoom: float, extent: float, random: np.random.Generator) -> list[float]:
    """Pillow's coefficients, from the picture to the label. `extent` is the symbol's size in the picture."""
    angle = (
        random.uniform(0, 2 * np.pi) if random.random() < 0.5 else random.normal(random.integers(4) * np.pi / 2, 0.06)
    )
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    tilt = random.uniform(0, 1)
    centring, camera, placing = np.eye(3), np.eye(3), np.eye(3)
    centring[:2, 2], placing[:2, 2] = -side / 2, aim
    camera[:2, :2] = zoom * turn @ (np.eye(2) + random.uniform(-0.15, 0.15, (2, 2)) * tilt)
    camera[2, :2] = random.uniform(-0.2, 0.2, 2) * tilt / max(extent, side / 2)
    matrix = placing @ camera @ centring
    return [float(value) for value in (matrix / matrix[2, 2]).ravel()[:8]]


def _exposed(picture: Picture, pitch: float, random: np.random.Generator) -> Picture:
    def noise(sigma: float) -> Picture:
        values = gaussian_filter(random.standard_normal(picture.shape, np.float32), sigma)
        return np.asarray(values / values.std())

    picture = gaussian_filter(picture, pitch * random.uniform(0.03, 0.42) * random.uniform(0.7, 1.15, 2))
    contrast = random.uniform(0.15, 1)
    picture = random.uniform(0, 1 - contrast) + contrast * picture ** random.uniform(0.6, 1.3)
    rows, columns = np.indices(picture.shape) / max(len(picture), 150) - 0.5
    picture *= 1 + random.normal(0, 0.3) * rows + random.normal(0, 0.3) * columns  # uneven light
    picture += contrast * random.uniform(0, 0.3) ** 2 * noise(random.uniform(1, 6))  # the surface's texture
    picture += contrast * random.uniform(0, 0.3) ** 2 * noise(random.uniform(0, 0.8))
    if random.random() < 0.3:  # the camera sharpens
        picture += random.uniform(0.3, 1.5) * (picture - gaussian_filter(picture, random.uniform(0.8, 2)))
    file = BytesIO()
    Image.fromarray(grey_levels(picture)).save(file, "jpeg", quality=int(random.integers(40, 101)))
    return np.asarray(Image.open(file)) / np.float32(255)
