"""What all parts of the lowering share: the list of updates, the layers' grids, and the parameters' places."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod

import numpy as np

from napc.ir.index import Int, ceil_div
from napc.ir.program import Array, T, Update
from napc.ir.window import Axis, Grid, Tensor, Weights, Window
from napc.spec.algebra import Const, Expr, call
from napc.spec.network import Border, Network, Pair, Value

Size = tuple[Int, Int]
EVERY_STEP = T >= 1


def parameter_offsets(network: Network) -> dict[str, int]:
    """Where each parameter starts in the vector of all of them."""
    sizes = (prod(parameter.shape) for parameter in network.parameters.values())
    return dict(zip(network.parameters, accumulate(sizes, initial=0), strict=False))


class Builder:
    def __init__(self, network: Network, size: Size) -> None:
        self.size = size
        self.offsets = parameter_offsets(network)
        self.updates: list[Update] = []

    def grid(self, layer: str, scale: int | None) -> Grid:
        rows, columns = (Int(1) if scale is None else ceil_div(side, scale) for side in self.size)
        return Grid(layer, scale, rows, columns)

    def store(self, place: Tensor | Array, value: Expr, active: Int = EVERY_STEP, order: str | None = None) -> None:
        self.updates.append(Update(place.grid, place.channels, {place: value}, active, order=order))

    def temporary(self, name: str, grid: Grid, value: Expr, channels: int, border: Border = 0.0) -> Tensor:
        tensor = Tensor(name, grid, channels, border)
        self.store(tensor, value)
        return tensor

    def weights(self, value: Value) -> Weights:
        if value.parameter is None:
            assert value.fixed is not None
            return Weights(value.fixed, learned=False)
        name = value.parameter.name
        if value.positions is None:
            positions = np.arange(self.offsets[name], self.offsets[name] + prod(value.shape)).reshape(value.shape)
        else:
            positions = np.where(value.positions < 0, -1, value.positions + self.offsets[name])
        return Weights(positions, learned=True, name=name)

    def coefficient(self, value: Value, ratio: Pair = (1, 1)) -> Expr:
        """A bias, gain or initial activity, or one of a feature's own parameters. `ratio` is that of its phases."""
        if value.fixed is not None and value.fixed.min() == value.fixed.max():
            return Const(float(value.fixed.flat[0]))
        weights = self.weights(value)
        shape = (1, 1, *value.shape)[-3:]
        rows, columns = (1, 1) if shape[:2] == (1, 1) else ratio
        weights = replace(weights, array=weights.array.reshape(*shape, 1, 1, 1))
        return Window(None, weights, (Axis(ratio=rows), Axis(ratio=columns)))


def maximum_of(values: Sequence[Expr]) -> Expr:
    """Their maximum. In a tie, the first gets the gradient."""
    half = len(values) // 2
    return call("max", maximum_of(values[:half]), maximum_of(values[half:])) if half else values[0]
