"""Synthetic Data Matrix codes: written by zxing-cpp, printed, scanned, degraded as in section 8.4, and read again."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import zxingcpp
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import gaussian_filter

Picture = NDArray[np.float32]  # [H, W], from 0 to 1

SIDE = 216
_FINE = 2  # samples along a pixel's side while the code is printed
_POSTAL_DIGITS = (228, 288, 348)  # these fill symbols of 40, 44 and 48 cells a side
_MOST_NOISE, _CONTRAST = 24 / 255, (0.1, 0.6)


class Code(NamedTuple):
    content: bytes
    scan: Picture
    cells: Picture  # what was meant to be printed: ink 0, paper 1
    ink: float
    paper: float


def scanned(random: np.random.Generator, postal: bool = True) -> Code:
    """A postal code is nearly upright and fills the picture. Others have any angle and cells of 3.4 to 8 pixels."""
    content = "".join(map(str, random.integers(10, size=random.choice(_POSTAL_DIGITS))))
    barcode = zxingcpp.create_barcode(content, zxingcpp.BarcodeFormat.DataMatrix, force_square=True)
    symbol = Image.fromarray(np.asarray(barcode.to_image(add_quiet_zones=False)))
    pitch = random.uniform(172, 186) / symbol.width if postal else np.exp(random.uniform(np.log(3.4), np.log(8)))
    angle = np.radians(random.uniform(-1, 1) * (4 if postal else 180))
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) / (pitch * _FINE)
    origin = symbol.width / 2 - turn @ (_FINE * (SIDE / 2 + random.uniform(-3, 3, 2)))
    placing = np.column_stack([turn, origin]).ravel().tolist()
    fine = symbol.transform((_FINE * SIDE,) * 2, Image.Transform.AFFINE, placing, fillcolor=255)
    cells = np.asarray(fine.reduce(_FINE), np.float32) / 255

    def grain(sigma: float) -> Picture:
        values = gaussian_filter(random.standard_normal((SIDE, SIDE), np.float32), sigma)
        return np.asarray(values / values.std())

    # Ink spreads or falls short along a ragged edge, and covers unevenly. Then the optics blur it.
    covered = (0.5 + 3 * (random.uniform(0.42, 0.58) - gaussian_filter(cells, 0.7) + 0.04 * grain(1))).clip(0, 1)
    covered = gaussian_filter(covered * (1 - 0.1 * np.abs(grain(1.5))), random.uniform(0.5, 0.9))
    ink, paper = random.uniform(0.05, 0.3), random.uniform(0.6, 0.95)
    return Code(content.encode(), _digitised(paper + (ink - paper) * covered + 0.01 * grain(0.6)), cells, ink, paper)


def degraded(code: Code, strength: float, random: np.random.Generator, most_lines: int = 18) -> Picture:
    """Vertical lines, a background level, low contrast and noise. The strength scales all but the contrast: the book
    uses 1 for its high-contrast codes and 1/2 for those in red ink. At 0 the scan stays as it is."""
    if not strength:
        return code.scan
    picture, places = code.scan.copy(), np.arange(SIDE)
    for _ in range(random.integers(round(most_lines * strength), endpoint=True)):
        (row, column), width, length = random.integers(SIDE, size=2), random.integers(1, 3), random.uniform(21, 121)
        line = picture[:, column : column + width]
        share = (1 - np.abs(places - row) / (length / 2)).clip(0)[:, None]
        line += share * (random.choice([code.ink, code.paper]) - line)
    for along in (places, places[:, None]):
        wave = np.sin(2 * np.pi * (along / random.uniform(63, 1420) + random.random()))
        picture += random.uniform(0, strength) * (code.paper - code.ink) / 2 * wave
    contrast, middle = random.uniform(*_CONTRAST), (code.ink + code.paper) / 2
    noise = strength * _MOST_NOISE * contrast / _CONTRAST[1] * random.uniform(-1, 1, picture.shape)
    return _digitised(middle + contrast * (picture - middle) + noise)


def readable(picture: Picture, content: bytes) -> bool:
    """Whether zxing-cpp, with its default settings, finds exactly this content."""
    found = zxingcpp.read_barcodes(grey_levels(picture), zxingcpp.BarcodeFormat.DataMatrix)
    return any(barcode.bytes == content for barcode in found)


def grey_levels(picture: NDArray[Any]) -> NDArray[np.uint8]:
    return np.asarray(np.rint(255 * picture.clip(0, 1)), np.uint8)


def _digitised(picture: NDArray[Any]) -> Picture:
    return grey_levels(picture) / np.float32(255)
