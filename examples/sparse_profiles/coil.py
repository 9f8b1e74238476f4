"""COIL-100 (Nene, Nayar and Murase, Columbia University), and the distortions of Bax, Heidemann and Ritter."""

from __future__ import annotations

import zipfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from napc import ArgumentError

Views = NDArray[np.float32]  # [object, view, row, column], from 0 to 1
OBJECTS, VIEWS, SIZE = 100, 72, 64
SHIFT, SCALING = 5, 0.1
BACKDROP = 0.2  # brighter than the turntable and the cloth behind it
CLUTTER, CLUTTER_SHIFT = 4, 24  # objects in a background, and how far they stray from its centre


def load(path: Path) -> Views:
    """From the folder of objN__DEGREES.png, or an .npz whose `images` are those in grey at half the size."""
    try:
        if path.is_dir():
            names = (f"obj{number + 1}__{5 * view}.png" for number in range(OBJECTS) for view in range(VIEWS))
            pictures = [
                Image.open(path / name).convert("L").resize((SIZE, SIZE), Image.Resampling.BOX) for name in names
            ]
            images = np.reshape(pictures, (OBJECTS, VIEWS, SIZE, SIZE))
        else:
            images = np.load(path)["images"]
        if images.shape != (expected := (OBJECTS, VIEWS, SIZE, SIZE)) or images.dtype != np.uint8:
            raise ValueError(f"`images` is {images.dtype} {list(images.shape)}, not uint8 {list(expected)}")
    except (OSError, ValueError, LookupError, EOFError, zipfile.BadZipFile) as error:
        raise ArgumentError(f"{path}: {error}; pass --data COIL-100's folder of pictures, or an .npz of them") from None
    return images / np.float32(255)


def silhouettes(views: Views) -> Views:
    """1 on the object. COIL-100 has no masks, so an object's dark outer parts count as backdrop."""
    plane = ndimage.generate_binary_structure(2, 1)[None, None]
    return ndimage.binary_fill_holes(views > BACKDROP, plane).astype(np.float32)


def distort(views: Views, masks: Views, rng: np.random.Generator) -> tuple[Views, Views]:
    """Shifts and scales each view at random, and its mask with it."""
    moved = np.empty((2, *views.shape), np.float32)
    for at in np.ndindex(views.shape[:2]):
        step = 1 / rng.uniform(1 - SCALING, 1 + SCALING)
        centre = (SIZE - 1) / 2
        offset = centre - step * (centre + rng.uniform(-SHIFT, SHIFT, 2))
        ndimage.affine_transform(views[at], (step, step), offset, output=moved[0][at], order=1, mode="nearest")
        ndimage.affine_transform(masks[at], (step, step), offset, output=moved[1][at], order=1)
    return moved[0], moved[1]


def clutter(views: Views, masks: Views, others: Views, other_masks: Views, rng: np.random.Generator) -> Views:
    """Puts each view in front of a heap of other objects."""
    margins = [(0, 0), (0, 0), (CLUTTER_SHIFT,) * 2, (CLUTTER_SHIFT,) * 2]
    windows = np.lib.stride_tricks.sliding_window_view
    objects, outlines = (windows(np.pad(part, margins), (SIZE, SIZE), (2, 3)) for part in (others, other_masks))
    result, covered = views, masks
    for _ in range(CLUTTER):
        chosen = tuple(rng.integers(count, size=views.shape[:2]) for count in objects.shape[:4])
        visible = outlines[chosen] * (1 - covered)
        result, covered = result + visible * (objects[chosen] - result), covered + visible
    return result
