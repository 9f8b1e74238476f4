"""How a function wants its weights arranged."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from napc.ir.index import Index, Int, index
from napc.ir.window import Weights

ALIGNMENT = 16  # floats; the widest vector


class Packing(NamedTuple):
    """For tiles of `registers` with `channels_per_vector` channels in each. With `phases`, those column phases lie
    side by side for each register, so that one vector load brings each lane its own weight."""

    registers: int
    channels_per_vector: int = 1
    phases: range | None = None
    taps_first: bool = False  # rows and columns come before C


@dataclass(frozen=True)
class Arrangement:
    """[tile of channels, C, rows, columns, phase rows, phase columns, register in tile]."""

    positions: NDArray[Any]  # of each packed weight among the flat originals, or -1 for a zero
    strides: tuple[int, ...]  # 0 along an axis that broadcasts

    def at(self, *indices: Index) -> Int:
        return sum((index(i) * stride for i, stride in zip(indices, self.strides, strict=True) if stride), Int(0))


@lru_cache(256)
def arrange(shape: tuple[int, ...], packing: Packing) -> Arrangement:
    registers, per_vector, phases, taps_first = packing
    padding = [(0, 0), (0, 0), (0, -shape[2] % (registers * per_vector)), (0, 0), (0, 0), (0, 0)]
    array = np.pad(np.arange(prod(shape), dtype=np.int32).reshape(shape), padding, constant_values=-1)
    array = array.reshape(*shape[:2], -1, registers, per_vector, *shape[3:]).transpose(2, 5, 6, 7, 0, 1, 3, 4)
    if phases is not None:
        array = array.take(phases, axis=5, mode="wrap").swapaxes(5, 6)
    if taps_first:
        array = np.moveaxis(array, 1, 3)
    strides = [prod(array.shape[axis + 1 :]) if array.shape[axis] > 1 else 0 for axis in range(7)]
    tail = -array.size % ALIGNMENT
    if phases is not None:
        strides[5:] = strides[6], strides[5]
    if taps_first:
        strides.insert(1, strides.pop(3))
    if phases is not None or taps_first:
        tail += ALIGNMENT  # which the last load reaches into
    return Arrangement(np.pad(array.ravel(), (0, tail), constant_values=-1), tuple(strides))


class PackedWeights:
    """The weights of one function, one after another."""

    def __init__(self) -> None:
        self.offsets: dict[tuple[Weights, Packing], int] = {}
        self.size = 0

    def offset(self, weights: Weights, packing: Packing, *indices: Index) -> Int:
        arrangement = arrange(weights.array.shape, packing)
        if (weights, packing) not in self.offsets:
            self.offsets[weights, packing] = self.size
            self.size += arrangement.positions.size
        return arrangement.at(*indices) + self.offsets[weights, packing]
