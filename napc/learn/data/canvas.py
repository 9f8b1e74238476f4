"""What growing a picture needs: the target in the middle of an empty grid, and an input that marks the centre cell."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from napc.learn.data.memory import check_memory
from napc.learn.data.sources import Column
from napc.spec.network import Pair
from napc_runtime import ArgumentError

_OPAQUE_ENOUGH = 0.1  # the alpha above which a cell lives, in Mordvintsev et al. (2020)


def centre_cell(values: Sequence[float], shape: Sequence[int]) -> NDArray[np.float32]:
    """[C, H, W], zero but for the cell in the middle."""
    planes = np.zeros((len(values), *shape), np.float32)
    planes[:, shape[0] // 2, shape[1] // 2] = values
    return planes


def on_canvas(column: Column, size: Pair, margin: int | None, premultiply: bool) -> Column:
    """`size` and `margin` are in pixels."""
    if column.scale is None or (margin is None and not premultiply):
        return column
    if column.classes or column.examples[0].ndim != 3:
        raise ArgumentError(f"{column.what} holds labels or sequences; `margin` and `premultiply` are for pictures")
    shape = -(-size[0] // column.scale), -(-size[1] // column.scale)
    each = math.prod(column.examples[0].shape) if margin is None else len(column.examples[0]) * shape[0] * shape[1]
    check_memory(4 * each * len(column.examples), column.what, "use fewer pictures")
    examples = []
    for example in column.examples:
        planes = np.asarray(example, np.float32) / np.float32(column.white)
        if premultiply and len(planes) == 4:
            planes[:3] *= planes[3]
        examples.append(planes if margin is None else _fitted(planes, shape, margin // column.scale))
    return replace(column, examples=examples, white=1)


def warn_of_transparent_centres(column: Column) -> None:
    """For targets that grow from a seed in the middle. Where nothing is there, the seed first learns to die."""
    for number, planes in enumerate(column.examples):
        if planes.shape[:-2] == (4,) and planes[3, planes.shape[1] // 2, planes.shape[2] // 2] < _OPAQUE_ENOUGH:
            warnings.warn(
                f"{column.example(number)} is transparent at its centre, where the seed starts, so many runs may "
                "die there; let the subject, or a line from it, cover the centre",
                stacklevel=1,
            )
            return


def _fitted(planes: NDArray[Any], shape: Pair, margin: int) -> NDArray[np.float32]:
    """Centred among zeros, and shrunk if it would reach into the margin."""
    ratio = min(1, *((side - 2 * margin) / own for side, own in zip(shape, planes.shape[1:], strict=True)))
    rows, columns = (max(round(ratio * side), 1) for side in planes.shape[1:])
    top, left = (shape[0] - rows) // 2, (shape[1] - columns) // 2
    canvas = np.zeros((len(planes), *shape), np.float32)
    for plane, place in zip(planes, canvas[:, top : top + rows, left : left + columns], strict=True):
        place[...] = np.asarray(Image.fromarray(plane).resize((columns, rows), Image.Resampling.BOX))
    return canvas
