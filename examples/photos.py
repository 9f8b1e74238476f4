"""The photographs that come with scikit-image, and how a restoration of them is judged."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

Planes = NDArray[np.float32]  # [..., 3, H, W], from 0 to 1

_FOLDER = Path(str(files("skimage") / "data"))
TRAINING = [
    _FOLDER / name
    for name in ("astronaut.png", "camera.png", "grass.png", "ihc.png", "motorcycle_left.png", "rocket.jpg")
]
TEST = [_FOLDER / name for name in ("chelsea.png", "coffee.png")]


def noisy(clean: Planes, deviation: float, random: np.random.Generator) -> Planes:
    return np.clip(clean + np.float32(deviation) * random.standard_normal(clean.shape, np.float32), 0, 1)


def psnr(found: Planes, clean: Planes) -> float:
    return float(-10 * np.log10(np.mean((found.clip(0, 1) - clean) ** 2)))


def side_by_side(pictures: Mapping[str, Planes]) -> Figure:
    figure = Figure((2.1 * len(pictures), 2.3), dpi=90, layout="constrained")
    for axes, (title, planes) in zip(figure.subplots(1, len(pictures)), pictures.items(), strict=True):
        axes.imshow(planes.clip(0, 1).transpose(1, 2, 0), interpolation="nearest")
        axes.set_title(title.partition(",")[0], fontsize=10)
        axes.set_axis_off()
    return figure
