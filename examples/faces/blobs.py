"""From eye positions to blobs (section 10.2), and back (section 10.4). Positions are those of `bioid.Faces`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from examples.faces.bioid import HEIGHT, WIDTH

CELL = 8  # pixels of the original along a cell of the finest layer
FOUND = 0.25  # a face is found if d_eye is below this
# For each output: pixels along its cells, and its blobs' deviation as a share of the distance between the eyes.
_OUTPUTS = {"eyes": (CELL, 0.16), "eyes_half": (2 * CELL, 0.26), "eyes_quarter": (4 * CELL, 0.42)}
_WINDOW, _LEAST_ACTIVITY = 7, 3  # l of equation 10.1, and a_min of equation 10.3


class Located(NamedTuple):
    eyes: NDArray[np.float64]
    confidence: NDArray[np.float64]


def targets(eyes: NDArray[np.float64]) -> dict[str, NDArray[np.float32]]:
    def blobs(cell: int, share: float) -> NDArray[np.float32]:
        sigma = share * _apart(eyes)[:, None, None]
        across, down = (
            np.exp(-0.5 * ((_centres(np.arange(side // cell), cell) - eyes[..., axis, None]) / sigma) ** 2)
            for axis, side in enumerate((WIDTH, HEIGHT))
        )
        return np.asarray(down[..., :, None] * across[..., None, :], np.float32)

    return {name: blobs(*output) for name, output in _OUTPUTS.items()}


def locate(activities: NDArray[np.float32]) -> Located:
    """Segments the strongest blob of each eye in the finest output, [N, 2, H, W]."""
    flat = activities.reshape(*activities.shape[:2], -1).astype(float) + 1e-30  # a blank output has a position too
    rows, columns = np.divmod(np.arange(flat.shape[-1]), activities.shape[-1])
    peak = flat.argmax(axis=-1, keepdims=True)
    down, across = np.abs(rows - rows[peak]), np.abs(columns - columns[peak])
    threshold = 0.5 * flat.max(axis=-1, keepdims=True) * np.hypot(down, across) / _WINDOW  # equation 10.1
    blob = flat * ((np.maximum(down, across) <= _WINDOW // 2) & (flat > threshold))
    mass = blob.sum(axis=-1)
    eyes = _centres(blob @ np.column_stack([columns, rows]) / mass[..., None], CELL)
    each = mass / flat.sum(axis=-1) * np.minimum(mass / _LEAST_ACTIVITY, 1)  # equation 10.3
    # The book lowers the confidence of a tilted pair without saying how. This is the cosine of the tilt.
    upright = (eyes[:, 0, 0] - eyes[:, 1, 0]).clip(0) / _apart(eyes).clip(1)
    return Located(eyes, each.prod(axis=1) * upright)


def eye_error(found: NDArray[np.float64], marked: NDArray[np.float64]) -> NDArray[np.float64]:
    """d_eye of equation 10.2."""
    return np.asarray(np.linalg.norm(found - marked, axis=-1).max(axis=-1) / _apart(marked))


def _apart(eyes: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(np.linalg.norm(eyes[:, 0] - eyes[:, 1], axis=-1))


def _centres(cells: NDArray[Any], cell: int) -> NDArray[np.float64]:
    return np.asarray((cells + 0.5) * cell - 0.5)
