"""The spec language in plain NumPy and float64: what every backend has to compute."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from napc.spec.algebra import evaluate
from napc.spec.network import Border, Feature, Network, Pair, Projection, Value

Array = NDArray[np.float64]
Arrays = Mapping[str, NDArray[Any]]


@np.errstate(all="ignore")  # an overflow or a NaN is a result like any other
def run(network: Network, inputs: Arrays, parameters: Arrays, steps: int, size: Pair | None = None) -> dict[str, Array]:
    """Every output after every step, [N, T, C, H, W], from inputs of [N, C, H, W] or [N, T, C, H, W]."""
    size = size or image_size(network, inputs)
    shapes = {layer.name: layer.shape(size) for layer in network.layers}
    batch = len(next(iter(inputs.values())))

    def frames(t: int) -> dict[str, Array]:
        return {
            feature.name: np.asarray(inputs[name][:, t] if inputs[name].ndim == 5 else inputs[name], np.float64)
            for name, feature in network.inputs.items()
        }

    def filled(feature: Feature, activity: Array) -> Array:
        return np.broadcast_to(activity, (batch, feature.count, *shapes[feature.layer]))

    state = frames(0)
    for name in network.order:
        initial = network.features[name].initial
        start = state[initial] if isinstance(initial, str) else _per_channel(initial, parameters)
        state[name] = filled(network.features[name], start)

    history: dict[str, list[Array]] = {name: [] for name in network.outputs}
    for t in range(steps):
        previous, state = state, frames(t)
        for feature in (network.features[name] for name in network.order):
            potentials = {}
            for projection in feature.projections:
                sources = [
                    (
                        (previous if s.delayed else state)[s.feature][:, s.start : s.stop],
                        network.features[s.feature].border,
                    )
                    for s in projection.sources
                ]
                potentials[projection.name] = _potential(projection, sources, shapes[feature.layer], parameters)
            total = evaluate(feature.combine, potentials) + _per_channel(feature.bias, parameters)
            state[feature.name] = filled(feature, evaluate(feature.transfer, {"x": total}))  # equation 4.2
        for name, output in network.outputs.items():
            history[name].append(state[output.feature][:, output.start : output.stop])
    return {name: np.stack(activities, axis=1) for name, activities in history.items()}


def image_size(network: Network, inputs: Arrays) -> Pair:
    """The finest input's shape times its scale, unless the network allows only its usual size."""
    scales = {name: feature.scale for name, feature in network.inputs.items() if feature.scale}
    if network.tied or not scales:
        return network.size
    finest = min(scales, key=scales.__getitem__)
    rows, columns = inputs[finest].shape[-2:]
    return rows * scales[finest], columns * scales[finest]


def _potential(projection: Projection, sources: list[tuple[Array, Border]], shape: Pair, parameters: Arrays) -> Array:
    """Equation 4.1, for a target layer of this shape."""
    weights, window = _array(projection.weights, parameters), projection.window
    source_shape = sources[0][0].shape[-2:]
    if projection.uniform is not None:
        window = source_shape
        weight = evaluate(projection.uniform, {"mean": 1 / (window[0] * window[1])})
        weights = np.broadcast_to(weight * weights, (*weights.shape[:4], *window))

    # Which window each target cell reads. In a backward projection, a block of cells shares one.
    stride = projection.ratio if projection.direction == "forward" else (1, 1)
    block = projection.ratio if projection.direction == "backward" else (1, 1)
    y, x = np.arange(shape[0])[:, None], np.arange(shape[1])
    # A source of one cell may be global, and its block then covers a layer of any size.
    window_y, window_x = (
        np.minimum(y // block[0], source_shape[0] - 1),
        np.minimum(x // block[1], source_shape[1] - 1),
    )

    rows = projection.offset[0] + np.arange(window_y.max() * stride[0] + window[0])
    columns = projection.offset[1] + np.arange(window_x.max() * stride[1] + window[1])
    framed = np.concatenate([_read(array, rows, columns, border) for array, border in sources], axis=1)
    windows = sliding_window_view(framed, window, axis=(2, 3))[:, :, :: stride[0], :: stride[1]]

    # Every window meets the weights of every phase (p, q); each cell then picks its window and its phase.
    if projection.channelwise:
        sums = np.einsum("pqkuv,nkyxuv->nkyxpq", weights[:, :, :, 0], windows)
    else:
        sums = np.einsum("pqkcuv,ncyxuv->nkyxpq", weights, windows)
    sums = sums[:, :, window_y, window_x, y % weights.shape[0], x % weights.shape[1]]
    bias = _array(projection.bias, parameters)
    sums = sums + bias[y % bias.shape[0], x % bias.shape[1]].transpose(2, 0, 1)
    potential: Array = _per_channel(projection.gain, parameters) * evaluate(projection.transfer, {"x": sums})
    return potential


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


def _array(value: Value, parameters: Arrays) -> Array:
    array = parameters[value.parameter.name] if value.parameter else value.fixed
    return np.asarray(array, np.float64).reshape(value.shape)


def _per_channel(value: Value, parameters: Arrays) -> Array:
    return _array(value, parameters)[:, None, None]
