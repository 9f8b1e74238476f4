"""The sheet of a network's weights: for each projection, a window for each target and source channel."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napc.reference import array_of
from napc.show import panels
from napc.show.panels import Panel, Scale, column, note, text
from napc.show.pyramid import projection_heading
from napc.spec.network import Network, Projection

_MAX_CHANNELS = 32  # of the target, and of the sources
_BLOCK, _WIDTH = 420, 1500  # pixels that a projection aims to stay within, and a line of them
_KEY = [
    "A row for each channel of the feature, a column for each source channel it reads. Blue is negative, red positive.",
    "A backward projection is drawn from its source: the target cells that one source cell feeds.",
]


def draw_weights(
    network: Network, parameters: Mapping[str, NDArray[Any]], features: Collection[str], title: str
) -> Panel:
    rows = []
    for layer in reversed(network.layers):
        for feature in (network.features[name] for name in layer.features if name in features):
            blocks = [_projection(p, parameters) for p in feature.projections]
            if (bias := array_of(feature.bias, parameters)).any():
                blocks.append(column([text("bias"), _windows(bias.reshape(-1, 1, 1, 1))], 2))
            for name, value in feature.parameters.items():
                blocks.append(column([text(name), _windows(array_of(value, parameters).reshape(-1, 1, 1, 1))], 2))
            if blocks:
                rows.append([text(feature.name, bold=True), panels.flow(blocks, 20, _WIDTH)])
    body = panels.ruled(panels.table(rows, 20)) if rows else note("An input has no weights.")
    return panels.sheet(f"{title}: weights", _KEY, body)


def _projection(p: Projection, parameters: Mapping[str, NDArray[Any]]) -> Panel:
    if p.pool or p.uniform is not None:
        drawn = note("the window's maximum" if p.pool else f"{p.uniform} for every cell")
    else:
        drawn = _windows(footprints(p, parameters))
    return column([projection_heading(p), drawn], 2)


def footprints(p: Projection, parameters: Mapping[str, NDArray[Any]]) -> NDArray[np.float64]:
    """[K, C, rows, columns] on the finer layer's cells. A backward projection's phases are interleaved."""
    weights = array_of(p.weights, parameters)
    if p.direction == "backward":
        weights = weights[..., ::-1, ::-1]  # a later tap reads this source cell from an earlier target cell
    phase_rows, phase_columns, count, channels, rows, columns = weights.shape
    return weights.transpose(2, 3, 4, 0, 5, 1).reshape(count, channels, rows * phase_rows, columns * phase_columns)


def _windows(weights: NDArray[np.float64]) -> Panel:
    count, channels, rows, columns = weights.shape
    if (weights == weights.flat[0]).all():
        value = f"{weights.flat[0]:.3g}"
        return note(f"{value} on {columns}x{rows} cells" if rows * columns > 1 else value)
    shown, scale = weights[:_MAX_CHANNELS, :_MAX_CHANNELS], Scale.around_zero(weights)
    cells, room = max(rows, columns), max(_BLOCK // max(shown.shape[:2]), 24)
    side = cells * min(room // cells, 9 if cells > 1 else 14) or room  # whole pixels for a weight, if they fit
    tiles = [panels.tile(window, scale, side) for windows in shown for window in windows]
    cut = f", {len(shown)} by {shown.shape[1]} of {count} by {channels} channels" if shown.size < weights.size else ""
    return column([note(f"{scale}{cut}"), panels.mosaic(tiles, shown.shape[1], 3 if cells > 1 else -1)], 2)
