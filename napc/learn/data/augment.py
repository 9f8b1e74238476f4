"""Flips and turns, which change an example's inputs, targets and masks alike."""

from __future__ import annotations

from typing import Any

import numpy as np

from napc.learn.config import Recipe
from napc.learn.data.batch import Batch
from napc.learn.ranks import to_host
from napc_runtime import ArgumentError, Net


def flip_and_turn(batch: Batch, net: Net, recipe: Recipe, random: np.random.Generator) -> Batch:
    """Each example is flipped with a probability of a half, and turned by 0, 90, 180 or 270 degrees."""
    _check_sizes(batch, net, recipe)
    rows, columns, swapped = np.zeros((3, batch.size), bool)  # which examples are reversed, and then transposed
    if "turn" in recipe.augment:
        quarters = random.integers(4, size=batch.size)
        rows, columns, swapped = quarters >= 2, (quarters == 1) | (quarters == 2), quarters % 2 == 1
    if "flip_left_right" in recipe.augment:
        columns ^= random.random(batch.size) < 0.5
    if "flip_up_down" in recipe.augment:
        rows ^= random.random(batch.size) < 0.5

    def moved(array: Any) -> Any:
        array = to_host(array).copy()
        array[rows] = array[rows][..., ::-1, :]
        array[columns] = array[columns][..., ::-1]
        if swapped.any():
            array[swapped] = array[swapped].swapaxes(-1, -2)
        return array

    return Batch(*({name: moved(array) for name, array in arrays.items()} for arrays in batch))


def _check_sizes(batch: Batch, net: Net, recipe: Recipe) -> None:
    """A coarse cell that overhangs the picture's edge would move to the other side, and shift all its neighbours."""
    sizes = set()  # in pixels
    for arrays, described in ((batch.inputs, net.inputs), (batch.targets, net.outputs)):
        for name, array in arrays.items():
            if scale := described[name]["scale"]:
                if arrays is batch.inputs:
                    scale /= recipe.shrinking(name)  # which is still to come
                sizes.add((array.shape[-2] * scale, array.shape[-1] * scale))
    if len(sizes) > 1:
        raise ArgumentError("`augment` needs whole cells at every scale; set `patch` to a multiple of the coarsest")
    for height, width in sizes:
        if "turn" in recipe.augment and height != width:
            raise ArgumentError(f"`turn` needs square examples, not {height:g} by {width:g}; set `patch` to one number")
