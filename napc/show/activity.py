"""Sheets and animations of a recording: the features' activities, and what each projection adds to them."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from numpy.typing import NDArray

from napc.show import panels
from napc.show.panels import Panel, Scale, column, note, row, text
from napc.show.pyramid import ARROWS, layer_heading
from napc.show.recording import MAX_SIDE, Recording, spread
from napc.spec.network import Feature, Network

_SIDE, _COLUMNS = 112, 12  # of a sheet: pixels for the finest layer, and steps
_WIDTH = 1400
_OUTLIERS = 0.5  # per cent of the cells, which may lie beyond a scale that is fitted to them
_KEY = "Grey runs from black to white over the range given; a range with ± runs from blue through white to red."


class Activities:
    """Draws the features that a recording holds, the coarsest on top. A scale holds for all steps."""

    def __init__(self, network: Network, recording: Recording, title: str) -> None:
        self.network, self.steps, self.traces, self.title = network, recording.steps, recording.traces, title
        shown = {layer: [network.features[n] for n in layer.features if n in self.traces] for layer in network.layers}
        self.layers = {layer: features for layer, features in reversed(shown.items()) if features}
        self.features = [feature for features in self.layers.values() for feature in features]
        self.scales = {feature.name: self._scale(feature) for feature in self.features}
        self._finest = min(layer.scale or math.inf for layer in network.layers)

    def over_steps(self) -> Panel:
        """A row for each feature and a column for each step."""
        frames = [number - 1 for number in spread(len(self.steps), _COLUMNS)]
        rows = [[note(""), *(text(f"step {self.steps[frame]}") for frame in frames)]]
        for feature in self.features:
            planes = self.traces[feature.name].planes
            rows.append([self._label(feature, feature.name)])
            if len(planes) > 1 and (planes == planes[0]).all():
                rows[-1] += [self._cells(feature, 0, _SIDE), note("the same at every step")]
            else:
                rows[-1] += [self._cells(feature, frame, _SIDE) for frame in frames]
        heading, *bands = panels.table(rows, 6)
        return panels.sheet(f"{self.title}: activities", [_KEY], column([heading, panels.ruled(bands)], 4))

    def step_by_step(self) -> Iterator[Panel]:
        """A frame for each step, with a row for each layer."""
        widest = max(len(features) for features in self.layers.values())
        side = max(min(1200 // widest, 800 // len(self.layers), MAX_SIDE), _SIDE)  # to fit a screen
        for frame, step in enumerate(self.steps):
            rows = []
            for layer, features in self.layers.items():
                cells = [
                    column([self._label(f, f.name.partition(".")[2]), self._cells(f, frame, side, wide=True)], 3)
                    for f in features
                ]
                rows.append([layer_heading(layer, self.traces[features[0].name].shape), panels.flow(cells, 12, _WIDTH)])
            yield self._frame(step, "activities", [_KEY], panels.ruled(panels.table(rows, 16)))

    def contributions(self, frames: slice) -> Iterator[Panel]:
        """For each of these frames, a row for each feature: its potentials, its activity, and a plot over steps."""
        parts = {
            feature: {
                f"{ARROWS[p.direction]} {p.name}": name
                for p in feature.projections
                if (name := f"{feature.name}.{p.name}") in self.traces
            }
            for feature in self.features
        }
        plots = {feature: self._plot(list(names.values())) for feature, names in parts.items() if names}
        scales = {name: self._around_zero(name) for names in parts.values() for name in names.values()}
        key = "A feature's activity, then each projection's potential. The plot has their root mean squares by step."
        for frame, step in list(enumerate(self.steps))[frames]:
            rows = []
            for feature in self.features:
                cells = [
                    self._part(feature, frame, text(words, _colour(n)), name, scales[name])
                    for n, (words, name) in enumerate(parts[feature].items())
                ]
                heading = text(_kind(feature), bold=True)
                activity = self._part(feature, frame, heading, feature.name, self.scales[feature.name])
                label = column([text(feature.name, bold=True), plots.get(feature, note(""))], 2)
                rows.append([label, activity, panels.flow(cells or [note("")], 12, _WIDTH + 160)])
            yield self._frame(step, "projections", [key, _KEY], panels.ruled(panels.table(rows, 16)))

    def _frame(self, step: int, subject: str, notes: list[str], body: Panel) -> Panel:
        return panels.sheet(f"{self.title}: {subject} at step {step} of {self.steps[-1]}", notes, body)

    def _scale(self, feature: Feature) -> Scale:
        """The spec's `range`, unless that is the default and would show little of the activity."""
        planes = self.traces[feature.name].planes
        finite = planes[np.isfinite(planes)]
        if feature.range != (0, 1) or not finite.any():
            return Scale(*feature.range)
        low, high = np.percentile(finite, [_OUTLIERS, 100 - _OUTLIERS])
        fitted = self._around_zero(feature.name)
        if low < -0.05 * high:
            return fitted
        return Scale(0, 1) if 0.5 <= high <= 1.1 else Scale(0, float(f"{fitted.high:.2g}"))

    def _around_zero(self, name: str) -> Scale:
        return Scale.around_zero(self.traces[name].planes, 100 - _OUTLIERS)

    def _label(self, feature: Feature, name: str) -> Panel:
        shown = self.traces[feature.name].planes.shape[1]
        lines = [str(self.scales[feature.name])]
        if shown < feature.count:
            lines.append(f"{shown} of {feature.count} channels")
        return column([text(name, bold=True), *map(note, lines)], 1)

    def _part(self, feature: Feature, frame: int, heading: Panel, name: str, scale: Scale) -> Panel:
        planes = self.traces[name].planes[frame]
        return column([row([heading, note(str(scale))], 6, 1), self._mosaic(feature, planes, scale, 160, False)], 3)

    def _cells(self, feature: Feature, frame: int, side: int, wide: bool = False) -> Panel:
        return self._mosaic(feature, self.traces[feature.name].planes[frame], self.scales[feature.name], side, wide)

    def _mosaic(self, feature: Feature, planes: NDArray[np.float32], scale: Scale, side: int, wide: bool) -> Panel:
        """Channels in a column `side` pixels wide, or in a row as high. Many or coarse ones share that side."""
        count, root = len(planes), math.sqrt(len(planes))
        if feature.scale is None:
            per_side, columns = 8, min(8, count)
        else:
            per_side = round(root) if feature.scale == self._finest else math.ceil(root)
            columns = math.ceil(count / per_side) if wide else per_side
        return panels.mosaic([panels.tile(plane, scale, (side - 1) // per_side - 1) for plane in planes], columns)

    def _plot(self, names: list[str]) -> Panel:
        return panels.plot([(self.traces[name].strength, _colour(n)) for n, name in enumerate(names)], 220, 110)


def _kind(feature: Feature) -> str:
    if feature.random:
        return "random"
    return "input" if feature.input else "activity"


def _colour(number: int) -> str:
    return to_hex(colormaps["tab10"](number % 10))
