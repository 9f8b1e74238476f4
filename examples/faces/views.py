"""What the network sees of a face: as it is, varied for training, or moving."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.signal.windows import tukey

from examples.faces import blobs
from examples.faces.bioid import HEIGHT, REDUCTION, WIDTH, Faces

Arrays = dict[str, NDArray[np.float32]]

_SHRINK = blobs.CELL // REDUCTION
_FRAME = np.outer(*(tukey(side // blobs.CELL + 2, 8 * blobs.CELL / side)[1:-1] for side in (HEIGHT, WIDTH)))
_CENTRE = np.array([WIDTH - 1, HEIGHT - 1]) / 2
_MARGIN = 24  # pixels that stay between a moved eye and the picture's edge


def inputs(images: NDArray[np.float32]) -> Arrays:
    """48x36 pixels of mean 0 and like contrast, which fades towards the sides because the border wraps."""
    small = sum(images[:, None, y::_SHRINK, x::_SHRINK] for y, x in np.ndindex(_SHRINK, _SHRINK)) / _SHRINK**2
    small = np.sqrt(small)  # many of the faces are dark against a window
    small -= small.mean(axis=(2, 3), keepdims=True)
    return {"image": np.asarray(_FRAME * small / (small.std(axis=(2, 3), keepdims=True) + 0.02), np.float32)}


def batches(faces: Faces, size: int) -> Iterator[tuple[Arrays, Arrays]]:
    random = np.random.default_rng(0)
    while True:
        seen = varied(faces.part(random.integers(len(faces.eyes), size=size)), random)
        yield inputs(seen.images), blobs.targets(seen.eyes)


def varied(faces: Faces, random: np.random.Generator) -> Faces:
    """Mirrored, turned, scaled and moved, with another gamma."""
    images, marks = [], []
    for image, eyes in zip(*faces, strict=True):
        angle, scale, mirror = random.normal(0, 0.1), np.exp(random.uniform(-0.2, 0.2)), random.choice([1, -1])
        turn = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * [mirror, 1]
        turned = (eyes[::mirror] - _CENTRE) @ turn.T + _CENTRE  # in a mirror, the left eye is the right one
        room = _MARGIN - turned.min(axis=0), 2 * _CENTRE - _MARGIN - turned.max(axis=0)
        shift = random.uniform(-32, 32, 2).clip(*room)
        # Pillow maps the new picture to the old one, and measures from a pixel's corner.
        back, middle = np.linalg.inv(turn), (_CENTRE + 0.5) / REDUCTION
        placing = np.column_stack([back, middle - back @ (middle + shift / REDUCTION)]).ravel().tolist()
        source, fill = Image.fromarray(image), float(image.mean())
        moved = source.transform(
            source.size, Image.Transform.AFFINE, placing, Image.Resampling.BILINEAR, fillcolor=fill
        )
        images.append(np.asarray(moved) ** np.float32(np.exp(random.uniform(-0.4, 0.4))))
        marks.append(turned + shift)
    return Faces(np.stack(images), np.stack(marks))


def moving(faces: Faces) -> Iterator[Faces]:
    """As in figure 10.16: one pixel of the original a frame, 40 to the left, 80 to the right and 40 back, wrapped."""
    for shift in np.repeat([-1, 1, 1, -1], 40).cumsum().tolist():
        whole, part = divmod(shift, REDUCTION)
        near, far = (np.roll(faces.images, whole + further, axis=2) for further in (0, 1))
        yield Faces(near + part / REDUCTION * (far - near), faces.eyes + np.array([shift, 0]))
