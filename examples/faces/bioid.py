"""The BioID Face Database (Jesorsky, Kirchberg and Frischholz 2001), at a quarter of its resolution."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from napc import ArgumentError
from napc.images import read_picture

HEIGHT, WIDTH = 288, 384  # the published pictures are two rows short of this
REDUCTION = 4
_TRAINING_SHARE, _VALIDATION_SHARE = 1000 / 1521, 0.2


class Faces(NamedTuple):
    images: NDArray[np.float32]  # [N, 72, 96], from 0 to 1
    eyes: NDArray[np.float64]  # [N, 2, 2]: the person's left and right eye, as (x, y) in pixels of the original

    def part(self, which: Any) -> Faces:
        return Faces(self.images[which], self.eyes[which])


def load(path: Path) -> Faces:
    """From the published folder of .pgm and .eye files, or an .npz of reduced `images` (uint8) and `eyes` [N, 4]."""
    try:
        images, eyes = _published(path) if path.is_dir() else _packed(path)
        if images.shape != (len(eyes), HEIGHT // REDUCTION, WIDTH // REDUCTION) or eyes.shape[1:] != (4,):
            raise ValueError(f"it holds images of the shape {list(images.shape)} and eyes of {list(eyes.shape)}")
    except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
        reason = getattr(error, "strerror", None) or error
        raise ArgumentError(f"{path}: {reason}; pass --data the folder of BioID's .pgm and .eye files") from None
    return Faces(images / np.float32(255), eyes.reshape(-1, 2, 2).astype(float))


def split(faces: Faces, validating: bool) -> tuple[Faces, Faces]:
    """The book's 1,000 for training and 521 for testing; or, for trying settings, 800 and 200 of those 1,000."""
    order = np.random.default_rng(0).permutation(len(faces.eyes))
    training, held_out = np.split(order, [round(_TRAINING_SHARE * len(order))])
    if validating:
        held_out, training = np.split(training, [round(_VALIDATION_SHARE * len(training))])
    if not len(held_out):
        raise ArgumentError(f"{len(order)} faces are too few to hold some out; pass --data all of BioID")
    return faces.part(training), faces.part(held_out)


def _published(folder: Path) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    if not (paths := sorted(folder.glob("*.pgm"))):
        raise ValueError("it holds no .pgm file")
    if unmarked := [path.name for path in paths if not path.with_suffix(".eye").exists()]:
        raise ValueError(f"{unmarked[0]} has no .eye file")
    return np.stack([_reduced(path) for path in paths]), np.stack([np.loadtxt(p.with_suffix(".eye")) for p in paths])


def _packed(path: Path) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
        return arrays["images"], arrays["eyes"]


def _reduced(path: Path) -> NDArray[np.uint8]:
    (picture,) = read_picture(path, channels=1)
    if picture.shape != (HEIGHT - 2, WIDTH):
        raise ValueError(f"{path.name} is not {WIDTH}x{HEIGHT - 2} pixels")
    levels = np.rint(255 * np.pad(picture, ((0, 2), (0, 0)), "edge"))
    return np.asarray(np.rint(levels.reshape(-1, REDUCTION, WIDTH // REDUCTION, REDUCTION).mean(axis=(1, 3))), np.uint8)
