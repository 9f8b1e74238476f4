"""The tables between the parameters, as users see them, and the kernels' own arrangement of weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napc.ir.index import Index, Int, index
from napc.ir.window import Weights

_ALIGN = 16  # floats; the widest vector


@dataclass(frozen=True)
class Packed:
    """Where weights lie, as [tile of channels, C, rows, columns, phase rows, phase columns, register in tile]."""

    offset: int
    strides: tuple[int, ...]  # 0 along an axis that broadcasts

    def at(self, *indices: Index) -> Int:
        return sum(
            (index(i) * stride for i, stride in zip(indices, self.strides, strict=True) if stride), Int(self.offset)
        )


class Tables:
    def __init__(self, parameters: int) -> None:
        self._parameters = parameters
        self._constants = [np.zeros(1, np.float32)]
        self._gather: list[NDArray[Any]] = []
        self._packed: dict[object, Packed] = {}
        self._sums: list[NDArray[Any]] = []
        self.partials = 0  # how many partial sums the weight_gradients leave

    def pack(self, weights: Weights, registers: int, phases: range | None = None, abreast: int = 1) -> Packed:
        """Arranges weights for tiles of `registers` with `abreast` channels in each. With `phases`, those column
        phases lie side by side for each register, so that one vector load brings each lane its own weight."""
        key, channels = (weights, registers, phases, abreast), registers * abreast
        if key not in self._packed:
            array = self._positions(weights)
            padding = [(0, 0), (0, 0), (0, -array.shape[2] % channels), (0, 0), (0, 0), (0, 0)]
            array = np.pad(array, padding, constant_values=self._parameters)
            array = array.reshape(*array.shape[:2], -1, registers, abreast, *array.shape[3:])
            array = array.transpose(2, 5, 6, 7, 0, 1, 3, 4)
            if phases is not None:
                array = array.take(phases, axis=5, mode="wrap").swapaxes(5, 6)
            strides = [int(np.prod(array.shape[a + 1 :])) * (array.shape[a] > 1) for a in range(7)]
            if phases is not None:
                strides[5:] = strides[6], strides[5]
            self._packed[key] = Packed(sum(map(len, self._gather)), tuple(strides))
            tail = -array.size % _ALIGN + _ALIGN * (phases is not None)
            self._gather.append(np.pad(array.ravel(), (0, tail), constant_values=self._parameters))
        return self._packed[key]

    def _positions(self, weights: Weights) -> NDArray[Any]:
        """Each weight's position in the parameters followed by the constants, the first of which is zero."""
        if weights.learned:
            return np.where(weights.array < 0, self._parameters, weights.array)
        values, positions = np.unique(weights.array, return_inverse=True)
        start = self._parameters + sum(map(len, self._constants))
        with np.errstate(over="ignore"):
            self._constants.append(values.astype(np.float32))
        return start + positions.reshape(weights.array.shape)

    def reserve(self, owners: Sequence[NDArray[Any]], slices: int) -> int:
        """Room for `slices` parts of some sums; its offset. Each array names a parameter for each sum, or -1."""
        offset, size = self.partials, owners[0].size
        for parameters in owners:
            used = np.flatnonzero(parameters >= 0)
            columns = parameters.ravel()[used], offset + used, size, slices
            self._sums.append(np.stack(np.broadcast_arrays(*columns), axis=1))
        self.partials += size * slices
        return offset

    def arrays(self) -> dict[str, NDArray[Any]]:
        """The runtime packs the weights as concatenate(parameters, constants)[gather]. The gradient of
        parameter p adds the rows sum_starts[p] to sum_starts[p + 1] of sum_runs, each (offset, stride, count)
        into the partial sums."""
        gather = np.concatenate([*self._gather, [self._parameters]])
        tables = {"constants": np.concatenate(self._constants), "gather": gather.astype(np.int32)}
        if self._sums:
            sums = np.concatenate(self._sums)
            sums = sums[np.argsort(sums[:, 0], kind="stable")]
            tables["sum_starts"] = np.searchsorted(sums[:, 0], np.arange(self._parameters + 2)).astype(np.int32)
            tables["sum_runs"] = np.ascontiguousarray(sums[:, 1:], np.int32)
        return tables
