"""The spec language in plain NumPy and float64: what every backend has to compute."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from napc.spec.algebra import evaluate
from napc.spec.network import (
    SEED_PER_EXAMPLE,
    SEED_PER_STEP,
    Border,
    Feature,
    Network,
    Normalize,
    Pair,
    Projection,
    Source,
    Value,
)

Array = NDArray[np.float64]
Arrays = Mapping[str, NDArray[Any]]


@np.errstate(all="ignore")  # an overflow or a NaN is a result like any other
def run(
    network: Network,
    inputs: Arrays,
    parameters: Arrays,
    steps: int,
    size: Pair | None = None,
    *,
    seed: int = 0,
    state: dict[str, Array] | None = None,
) -> dict[str, Array]:
    """Every output after every step, [N, T, C, H, W], from inputs of [N, C, H, W] or [N, T, C, H, W].

    `state` has activities before step 1, by layer.feature, and is left holding all those after the last step.
    """
    size = size or image_size(network, inputs)
    batch = len(next(iter(inputs.values())))
    shapes = {
        name: (batch, network.features[name].count, *layer.shape(size))
        for layer in network.layers
        for name in layer.features
    }

    def frames(t: int) -> dict[str, Array]:
        clamped = {}
        for name, feature in (network.inputs | network.random_inputs).items():
            if name in inputs:
                frame = inputs[name][:, max(t - 1, 0)] if inputs[name].ndim == 5 else inputs[name]
                clamped[feature.name] = np.asarray(frame, np.float64)
            else:
                clamped[feature.name] = draw(feature, seed, t, shapes[feature.name])
        return clamped

    now = frames(0)
    computed = [network.features[name] for name in network.order]
    for feature in computed:
        initial = feature.initial
        start = now[initial] if isinstance(initial, str) else _per_channel(initial, parameters)
        now[feature.name] = np.broadcast_to(start, shapes[feature.name])
    now |= {name: np.asarray(activity, np.float64) for name, activity in (state or {}).items()}

    def read(source: Source) -> Array:
        return (previous if source.delayed else now)[source.feature][:, source.start : source.stop]

    history: dict[str, list[Array]] = {name: [] for name in network.outputs}
    for t in range(1, steps + 1):
        previous, now = now, frames(t)
        for feature in computed:
            shape = shapes[feature.name]
            windows = {
                p: windows_of(p, [(read(s), network.features[s.feature].border) for s in p.sources], shape[2:])
                for p in feature.projections
            }
            mask = read(feature.where) if feature.where else np.ones((batch, 1, *shape[2:]))
            if feature.update == "parallel":
                potentials = {p.name: _potential(p, seen, shape[2:], parameters) for p, seen in windows.items()}
                now[feature.name] = _activity(feature, potentials, mask, parameters)
            else:
                now[feature.name] = _in_order(feature, windows, previous[feature.name], mask, parameters)
        for name, output in network.outputs.items():
            history[name].append(read(output))
    if state is not None:
        state |= now
    return {name: np.stack(activities, axis=1) for name, activities in history.items()}


def draw(feature: Feature, seed: int, step: int, shape: tuple[int, ...]) -> Array:
    """A random feature's activity, [N, C, H, W]."""
    first = _uniform(seed, feature.stream, step, shape)
    if feature.random == "uniform":
        return first
    second = _uniform(seed, feature.stream + 1, step, shape)
    normal: Array = np.sqrt(-2 * np.log(1 - first)) * np.cos(2 * np.pi * second)  # Box and Muller
    return normal


def _uniform(seed: int, stream: int, step: int, shape: tuple[int, ...]) -> Array:
    """Multiples of 2^-24 in [0, 1): a hash of the counters, one after the other, in 32-bit arithmetic."""
    example, channel, row, column = np.indices(shape, np.uint32, sparse=True)
    turn = (seed + SEED_PER_STEP * step) % 2**32 + SEED_PER_EXAMPLE * example
    key: NDArray[Any] = np.array([stream], np.uint32)
    for counter in (channel, row, turn, column):
        bits = key + (counter + 1) * 0x9E3779B9
        bits = (bits ^ bits >> 16) * 0x21F0AAAD
        bits = (bits ^ bits >> 15 ^ key) * 0x735A2D97
        key = bits ^ bits >> 15
    return np.asarray((key >> 8) / 2**24)


def image_size(network: Network, inputs: Arrays) -> Pair:
    """The finest input's shape times its scale, unless the network allows only its usual size."""
    if network.tied or network.finest_input is None:
        return network.size
    name, scale = network.finest_input
    rows, columns = inputs[name].shape[-2:]
    return rows * scale, columns * scale


def _activity(feature: Feature, potentials: Arrays, mask: Array, parameters: Arrays) -> Array:
    """Equation 4.2, for the cells of a mask of [N, 1, H, W]."""
    shape = len(mask), feature.count, *mask.shape[2:]
    own = {name: np.broadcast_to(_per_channel(value, parameters), shape) for name, value in feature.parameters.items()}
    total = evaluate(feature.combine, {**potentials, **own}) + _per_channel(feature.bias, parameters)
    total = np.broadcast_to(total, shape)
    if feature.normalize:
        total = _normalized(total, feature.normalize)
    return np.broadcast_to(np.where(mask == 0, 0.0, evaluate(feature.transfer, {"x": total, **own})), shape)


def _normalized(total: Array, how: Normalize) -> Array:
    batch, count, height, width = total.shape
    groups = total.reshape(batch, how.groups, count // how.groups, height, width)
    axes = (2, 3, 4) if how.over == "cells" else (2,)
    deviation = np.sqrt(groups.var(axes, keepdims=True) + how.epsilon)
    return np.reshape((groups - groups.mean(axes, keepdims=True)) / deviation, total.shape)


def _in_order(
    feature: Feature, windows: Mapping[Projection, Array], before: Array, mask: Array, parameters: Arrays
) -> Array:
    """Section 4.3.3: one cell of each example at a time. `windows` show the feature as it was `before`."""
    batch, _, height, width = before.shape
    activity, n = before.copy(), np.arange(batch)
    precedence = -before if feature.update == "activity" else np.zeros(before.shape)
    turns = np.argsort(precedence.reshape(batch, height * width), kind="stable")  # a NaN comes last
    recurrent = [p for p in windows if any(source.fresh for source in p.sources)]
    others = {p.name: _potential(p, windows[p], (height, width), parameters) for p in windows if p not in recurrent}
    for y, x in zip(*np.divmod(turns.T, width), strict=True):
        potentials = {name: potential[n, :, y, x, None, None] for name, potential in others.items()}
        for p in recurrent:
            rows = y[:, None, None] + p.offset[0] + p.dilation[0] * np.arange(p.window[0])[:, None]
            columns = x[:, None, None] + p.offset[1] + p.dilation[1] * np.arange(p.window[1])
            now = activity[n[:, None, None], 0, rows % height, columns % width]
            inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)  # the border stays as it was
            is_fresh = np.array([source.fresh for source in p.sources for _ in range(source.count)])
            seen = np.where(is_fresh[:, None, None] & inside[:, None], now[:, None], windows[p][n, :, y, x])
            potentials[p.name] = _potential(p, seen[:, :, None, None], (1, 1), parameters)
        activity[n, 0, y, x] = _activity(feature, potentials, mask[n, :, y, x, None, None], parameters).ravel()
    return activity


def windows_of(projection: Projection, sources: list[tuple[NDArray[Any], Border]], shape: Pair) -> Array:
    """What a target layer of this shape reads: [N, C, rows, columns, a window's row, its column]."""
    source_shape = sources[0][0].shape[-2:]
    window = projection.window if projection.uniform is None else source_shape
    stride = projection.stride
    # In a backward projection, the block of cells below a source cell shares one window.
    count = source_shape if projection.direction == "backward" else shape
    down, across = projection.dilation
    span = down * (window[0] - 1) + 1, across * (window[1] - 1) + 1
    rows, columns = (projection.offset[a] + np.arange((count[a] - 1) * stride[a] + span[a]) for a in (0, 1))
    own = projection.border
    padded = np.concatenate([_read(a, rows, columns, border if own is None else own) for a, border in sources], axis=1)
    return sliding_window_view(padded, span, axis=(2, 3))[:, :, :: stride[0], :: stride[1], ::down, ::across]


def _potential(projection: Projection, windows: Array, shape: Pair, parameters: Arrays) -> Array:
    """Equation 4.1, for a target layer of this shape."""
    weights = array_of(projection.weights, parameters)
    if projection.uniform is not None:
        rows, columns = windows.shape[4:]
        weight = evaluate(projection.uniform, {"mean": 1 / (rows * columns)})
        weights = np.broadcast_to(weight * weights, (*weights.shape[:4], rows, columns))

    # Every window meets the weights of every phase (p, q); each cell then picks its window and its phase.
    if projection.pool:
        sums = windows.max(axis=(4, 5), keepdims=True)
    elif projection.channelwise:
        sums = np.einsum("pqkuv,nkyxuv->nkyxpq", weights[:, :, :, 0], windows)
    else:
        groups = zip(np.split(weights, projection.groups, 2), np.split(windows, projection.groups, 1), strict=True)
        sums = np.concatenate([np.einsum("pqkcuv,ncyxuv->nkyxpq", *group) for group in groups], axis=1)
    block = projection.ratio if projection.direction == "backward" else (1, 1)
    y, x = np.arange(shape[0])[:, None], np.arange(shape[1])
    # A source of one cell may be global, and its block then covers a layer of any size.
    window_y, window_x = (np.minimum(at // block[a], windows.shape[2 + a] - 1) for a, at in enumerate((y, x)))
    sums = sums[:, :, window_y, window_x, y % weights.shape[0], x % weights.shape[1]]
    bias = array_of(projection.bias, parameters)
    sums = sums + bias[y % bias.shape[0], x % bias.shape[1]].transpose(2, 0, 1)
    potential = _per_channel(projection.gain, parameters) * evaluate(projection.transfer, {"x": sums})
    return np.broadcast_to(potential, sums.shape)


def _read(array: Array, rows: NDArray[np.int64], columns: NDArray[np.int64], border: Border) -> Array:
    """The cells of [N, C, H, W] at these rows and columns, which may lie outside it."""
    height, width = array.shape[-2:]
    values = array[:, :, _copied(rows, height, border)[:, None], _copied(columns, width, border)]
    distance = np.abs(rows - rows.clip(0, height - 1))[:, None] + np.abs(columns - columns.clip(0, width - 1))
    if border == "fade":
        values = values * 0.5**distance
    return values if isinstance(border, str) else np.where(distance == 0, values, border)


def _copied(indices: NDArray[np.int64], length: int, border: Border) -> NDArray[np.int64]:
    """The index inside an axis whose value each of `indices` takes."""
    if not isinstance(border, str) or border in ("edge", "fade"):
        return indices.clip(0, length - 1)
    margin = int(np.abs(indices).max())
    return np.pad(np.arange(length), margin, border)[indices + margin]


def array_of(value: Value, parameters: Arrays) -> Array:
    """Its numbers, in its own shape, whether fixed, learned or tied."""
    array = np.asarray(parameters[value.parameter.name] if value.parameter else value.fixed, np.float64)
    if value.positions is not None:
        return np.where(value.positions < 0, 0.0, array.ravel()[value.positions])
    return array.reshape(value.shape)


def _per_channel(value: Value, parameters: Arrays) -> Array:
    return array_of(value, parameters)[:, None, None]
