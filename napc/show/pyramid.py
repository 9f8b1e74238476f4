"""The diagram of a network: its layers as a pyramid, and beside each its features with their projections."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch, Polygon

from napc.show import panels
from napc.show.panels import FAINT, INK, RULE, Panel, column, note, row, text
from napc.spec.network import Feature, Layer, Network, Projection, Source

COLOURS = {"forward": "#0969da", "lateral": "#1a7f37", "backward": "#d1570a"}
ARROWS = {"forward": "↑", "lateral": "↔", "backward": "↓"}

_WIDTH, _BAND, _CARDS = 440, 104, 1150  # of the pyramid, of a layer at least, and of a line of cards
_SLANT, _DEPTH = 0.28, 0.2  # of a plate, as shares of its width
_MAX_SHEETS, _MAX_LINES = 6, 16


class _Plate(NamedTuple):
    y: float
    width: float


def draw_pyramid(network: Network, title: str) -> Panel:
    layers = network.layers[::-1]
    bands = [_band(network, layer) for layer in layers]
    heights = np.array([len(band) for band in bands])
    middles = np.cumsum(heights) - heights / 2
    finest = min(layer.scale or math.inf for layer in layers)
    # True to scale, the fifth layer would be a dot.
    widths = [max(250 * (finest / layer.scale) ** 0.6, 36) if layer.scale else 26 for layer in layers]
    plates = {layer.name: _Plate(y, width) for layer, y, width in zip(layers, middles, widths, strict=True)}

    figure = panels.new_figure(_WIDTH, heights.sum())
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-_WIDTH / 2, _WIDTH / 2), ylim=(heights.sum(), 0))
    axes.set_axis_off()
    for layer in layers:
        _draw_plate(axes, network, layer, plates[layer.name])
    links = {
        (network.features[p.sources[0].feature].layer, feature.layer, p.direction): None
        for feature in network.features.values()
        for p in feature.projections
    }
    for source, target, direction in links:
        _draw_link(axes, plates[source], plates[target], direction, list(plates.values()))

    key = [text(f"{ARROWS[direction]} {direction}", colour) for direction, colour in COLOURS.items()]
    key.append(note("A projection's line: its name, sources, window and weights. t-1 reads the step before."))
    body = row([panels.rendered(figure), column(bands, 0)], 0)
    return panels.sheet(title, [], column([row(key, 18, align=1), body], 8))


def layer_heading(layer: Layer, shape: Sequence[int]) -> Panel:
    size = "global" if layer.scale is None else f"{shape[1]}x{shape[0]} cells"
    return column([text(layer.name, size=15, bold=True), note(size)], 2)


def projection_heading(p: Projection) -> Panel:
    return text(f"{ARROWS[p.direction]} {p.name}", COLOURS[p.direction])


def _band(network: Network, layer: Layer) -> Panel:
    heading = panels.widened(layer_heading(layer, layer.shape(network.size)), 110)
    cards = panels.flow((_card(network, network.features[name]) for name in layer.features), 8, _CARDS)
    band = row([heading, cards], 10, align=0.5)
    return panels.widened(band, 0, max(len(band) + 28, _BAND), align=0.5)


def _card(network: Network, feature: Feature) -> Panel:
    roles = _roles(network, feature)
    heading = [text(feature.name.partition(".")[2], bold=True)]
    if feature.count > 1:
        heading.append(note(f"{feature.count} channels"))
    if feature.normalize:
        groups = f" in {feature.normalize.groups} groups" if feature.normalize.groups > 1 else ""
        heading.append(note(f"normalised over {feature.normalize.over}{groups}"))
    if feature.where:
        heading.append(note(f"where {_source(network, feature, feature.where)}"))
    heading += [text(role, size=12) for role in roles]
    lines = [
        [projection_heading(p), text(", ".join(_source(network, feature, s) for s in p.sources)), note(_weights(p))]
        for p in feature.projections
    ]
    content = column([row(heading, 8, align=1), *panels.table(lines, 10)], 2)
    return panels.framed(content, 7, INK if roles else RULE)


def _roles(network: Network, feature: Feature) -> list[str]:
    roles = []
    if feature.input:
        roles.append(f"random {feature.random}" if feature.random else "input")
    if feature.update != "parallel":
        roles.append(f"{feature.update} update")
    return roles + [f'output "{name}"' for name, source in network.outputs.items() if source.feature == feature.name]


def _source(network: Network, reader: Feature, source: Source) -> str:
    words = source.feature.removeprefix(f"{reader.layer}.")
    if source.stop - source.start != network.features[source.feature].count:
        words += f"[{source.start}:{source.stop}]"
    return f"{words} (t-1)" if source.delayed and not source.fresh else words


def _weights(p: Projection) -> str:
    parameter = p.weights.parameter
    if p.pool or parameter is None:
        kind = "maximum" if p.pool else "fixed"
    elif p.weights.positions is not None:
        kind = "tied"
    else:
        kind = "learned" + {"positive": " ≥ 0", "negative": " ≤ 0", None: ""}[parameter.sign]
    parts = [f"{p.window[1]}x{p.window[0]} {kind}"]
    if p.dilation != (1, 1):
        parts.append(f"dilation {p.dilation[1]}x{p.dilation[0]}")
    if p.groups > 1:
        parts.append(f"{p.groups} groups")
    return ", ".join(parts)


def _draw_plate(axes: Axes, network: Network, layer: Layer, plate: _Plate) -> None:
    """A sheet for each channel and a line for each cell, as far as they can be told apart."""
    sheets = min(sum(network.features[name].count for name in layer.features), _MAX_SHEETS)
    across = np.array([1 - _SLANT, 0]) * plate.width
    back = np.array([_SLANT, -_DEPTH]) * plate.width
    for sheet in range(sheets):
        corner = np.array([0, plate.y + 3 * ((sheets - 1) / 2 - sheet)]) - (across + back) / 2
        corners = [corner, corner + across, corner + across + back, corner + back]
        axes.add_patch(Polygon(corners, facecolor="#eef2f6", edgecolor=FAINT, linewidth=0.8))
    for cells, along, over in zip(layer.shape(network.size), (back, across), (across, back), strict=True):
        for share in np.linspace(0, 1, min(cells, int(_MAX_LINES * plate.width / 250) + 1) + 1)[1:-1]:
            start = corner + share * along
            axes.plot(*np.transpose([start, start + over]), color="#b8c2cc", linewidth=0.5)


def _draw_link(axes: Axes, source: _Plate, target: _Plate, direction: str, plates: Sequence[_Plate]) -> None:
    """Forward on the left and backward on the right. One that skips layers bows out to pass them."""
    if source == target:
        y = source.y - _DEPTH * source.width / 2 - 8
        x = _SLANT * source.width / 2
        start, end, bow = (x - 11, y), (x + 11, y), 1.3
    else:
        side = {"forward": -1, "backward": 1, "lateral": -1}[direction]
        down = math.copysign(1, target.y - source.y)
        start = side * (source.width / 2 + 6), source.y + 8 * down
        end = side * (target.width / 2 + 6), target.y - 8 * down
        skips = abs(plates.index(source) - plates.index(target)) > 1
        bow = side * down * min(0.3, (130 if skips else 40) / abs(target.y - source.y))
    axes.add_patch(
        FancyArrowPatch(
            start,
            end,
            arrowstyle="-|>",
            connectionstyle=f"arc3,rad={-bow}",
            mutation_scale=13,
            linewidth=1.6,
            color=COLOURS[direction],
        )
    )
