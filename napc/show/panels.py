"""Panels are RGB arrays on white. Text, cells and plots become panels, and panels are joined into sheets."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from PIL import Image, ImageColor, ImageDraw, ImageFont

Panel = NDArray[np.uint8]  # [rows, columns, 3]

INK, FAINT, RULE, NOT_FINITE = "#1f2328", "#656d76", "#d0d7de", "#ff00ff"
_SIGNED, _GREY = colormaps["RdBu_r"], colormaps["gray"]  # each look-up makes a new table


class Scale(NamedTuple):
    """Black to white; or, if `signed`, blue through white to red."""

    low: float
    high: float
    signed: bool = False

    @staticmethod
    def around_zero(values: NDArray[Any], percentile: float = 100) -> Scale:
        sizes = np.abs(values[np.isfinite(values)])
        limit = float(np.percentile(sizes, percentile) or sizes.max() or 1) if sizes.size else 1.0
        return Scale(-limit, limit, signed=True)

    def __str__(self) -> str:
        return f"±{self.high:.2g}" if self.signed else f"{self.low:.3g} to {self.high:.3g}"

    def paint(self, values: NDArray[Any]) -> Panel:
        finite = np.isfinite(values)
        levels = (np.where(finite, values, 0).astype(np.float64) - self.low) / (self.high - self.low)
        panel: Panel = (_SIGNED if self.signed else _GREY)(levels.clip(0, 1), bytes=True)[..., :3]
        panel[~finite] = ImageColor.getrgb(NOT_FINITE)
        return panel


def blank(width: int, height: int, colour: str = "white") -> Panel:
    line = np.full((width, 3), ImageColor.getrgb(colour), np.uint8)
    return np.repeat(line[None], height, axis=0)  # NumPy is slow to broadcast three bytes


@cache
def _font(size: int, bold: bool) -> ImageFont.FreeTypeFont:
    """Matplotlib's own, which is the same everywhere and has arrows."""
    wanted = font_manager.FontProperties(family="DejaVu Sans", weight="bold" if bold else "normal")
    return ImageFont.truetype(font_manager.findfont(wanted), size)


@lru_cache(4096)
def text(words: str, colour: str = INK, size: int = 13, bold: bool = False) -> Panel:
    font = _font(size, bold)
    image = Image.new("RGB", (math.ceil(font.getlength(words)) + 1, sum(font.getmetrics())), "white")
    ImageDraw.Draw(image).text((0, 0), words, colour, font)
    return np.asarray(image)


def note(words: str) -> Panel:
    return text(words, FAINT, 12)


def shrunk(plane: NDArray[Any], side: int) -> NDArray[np.float32]:
    """Averaged down until neither side is longer than `side`."""
    plane = np.array(plane, np.float32)
    if max(plane.shape) <= side:
        return plane
    rows, columns = (max(1, round(extent * side / max(plane.shape))) for extent in plane.shape)
    return np.asarray(Image.fromarray(plane).resize((columns, rows), Image.Resampling.BILINEAR))


def tile(plane: NDArray[Any], scale: Scale, side: int) -> Panel:
    """A plane whose longer side takes `side` pixels, with sharp cells."""
    image = Image.fromarray(scale.paint(shrunk(plane, side)))
    size = [max(1, round(extent * side / max(image.size))) for extent in image.size]
    return np.asarray(image.resize((size[0], size[1]), Image.Resampling.NEAREST))


def mosaic(tiles: Sequence[Panel], columns: int, gap: int = -1) -> Panel:
    """Tiles of one size, each in a thin frame that keeps a white one from vanishing. Neighbours share it at -1."""
    height, width = (extent + 2 for extent in tiles[0].shape[:2])
    panel = blank(columns * (width + gap) - gap, math.ceil(len(tiles) / columns) * (height + gap) - gap)
    for number, one in enumerate(tiles):
        top, left = number // columns * (height + gap), number % columns * (width + gap)
        _paste(panel, framed(one, 0), top, left)
    return panel


def framed(panel: Panel, margin: int, colour: str = RULE, line: int = 1) -> Panel:
    inset = margin + line
    outer = blank(panel.shape[1] + 2 * inset, panel.shape[0] + 2 * inset, colour)
    outer[line:-line, line:-line] = 255
    outer[inset:-inset, inset:-inset] = panel
    return outer


def widened(panel: Panel, width: int = 0, height: int = 0, align: float = 0) -> Panel:
    """At least this large. `align` is the share of the added space that comes before it."""
    outer = blank(max(width, panel.shape[1]), max(height, panel.shape[0]))
    top, left = (int((outer.shape[axis] - panel.shape[axis]) * align) for axis in (0, 1))
    _paste(outer, panel, top, left)
    return outer


def row(panels: Sequence[Panel], gap: int, align: float = 0) -> Panel:
    height, left = max(len(panel) for panel in panels), 0
    joined = blank(sum(panel.shape[1] + gap for panel in panels) - gap, height)
    for panel in panels:
        _paste(joined, panel, int((height - len(panel)) * align), left)
        left += panel.shape[1] + gap
    return joined


def column(panels: Sequence[Panel], gap: int) -> Panel:
    joined, top = blank(max(panel.shape[1] for panel in panels), sum(len(panel) + gap for panel in panels) - gap), 0
    for panel in panels:
        _paste(joined, panel, top, 0)
        top += len(panel) + gap
    return joined


def _paste(onto: Panel, panel: Panel, top: int, left: int) -> None:
    onto[top : top + panel.shape[0], left : left + panel.shape[1]] = panel


def table(rows: Sequence[Sequence[Panel]], gap: int) -> list[Panel]:
    """The rows, each joined so that their columns line up. A row's last panel may run on into later columns."""
    widths: dict[int, int] = {}
    for cells in rows:
        for n, cell in enumerate(cells[:-1]):
            widths[n] = max(widths.get(n, 0), cell.shape[1])
    return [row([widened(cell, widths.get(n, 0)) for n, cell in enumerate(cells)], gap) for cells in rows]


def flow(panels: Iterable[Panel], gap: int, width: int) -> Panel:
    """Side by side, and on in a new line where `width` is used up."""
    lines: list[list[Panel]] = [[]]
    for panel in panels:
        if lines[-1] and sum(p.shape[1] + gap for p in lines[-1]) + panel.shape[1] > width:
            lines.append([])
        lines[-1].append(panel)
    return column([row(line, gap) for line in lines], gap)


def ruled(bands: Sequence[Panel]) -> Panel:
    rule = blank(max(band.shape[1] for band in bands), 1, RULE)
    return column([part for band in bands for part in (rule, band)], 10)


def sheet(title: str, notes: Sequence[str], body: Panel) -> Panel:
    heading = column([text(title, size=19, bold=True), *map(note, notes)], 4)
    return framed(column([heading, body], 14), 20, "white")


def plot(curves: Sequence[tuple[NDArray[Any], str]], width: int, height: int) -> Panel:
    """Values from 0 up, by step, each curve in its colour. A Matplotlib figure for each would take most of `show`."""
    left, top, right, bottom, fine = 50, 8, width - 10, height - 22, 3  # drawn `fine` times as large, for smooth lines
    steps = len(curves[0][0])
    highest = 1.1 * max(float(values[np.isfinite(values)].max(initial=0)) for values, _ in curves) or 1

    def point(step: float, value: float) -> tuple[float, float]:
        return fine * (left + (right - left) * (step - 0.5) / steps), fine * (bottom - (bottom - top) * value / highest)

    image = Image.new("RGB", (fine * width, fine * height), "white")
    draw = ImageDraw.Draw(image)
    draw.line([point(0.5, highest), point(0.5, 0), point(steps + 0.5, 0)], RULE, fine)
    for values, colour in curves:
        points = [point(step, value) for step, value in enumerate(values, 1) if math.isfinite(value)]
        draw.line(points, colour, fine + 1)
        for centre in points if steps <= 40 else ():
            draw.circle(centre, 2 * fine, colour)
    panel = np.array(image.reduce(fine))
    for step in MaxNLocator(5, integer=True, min_n_ticks=1).tick_values(0.5, steps + 0.5):
        if 1 <= step <= steps:
            label = text(f"{step:g}", FAINT, 10)
            middle = round(point(step, 0)[0] / fine)
            _paste(panel, label, bottom + 4, min(middle - label.shape[1] // 2, width - label.shape[1]))
    for value in MaxNLocator(3).tick_values(0, highest):
        if 0 <= value <= highest:
            label = text(f"{value:.3g}", FAINT, 10)[:, : left - 3]
            _paste(panel, label, round(point(1, value)[1] / fine) - len(label) // 2, left - 3 - label.shape[1])
    return panel


def new_figure(width: int, height: int) -> Figure:
    """A point is a pixel. It needs no display, and leaves pyplot's state alone."""
    return Figure((width / 72, height / 72), dpi=72, facecolor="white")


def rendered(figure: Figure) -> Panel:
    pixels, (width, height) = FigureCanvasAgg(figure).print_to_buffer()  # type: ignore[no-untyped-call]
    return np.frombuffer(pixels, np.uint8).reshape(height, width, 4)[..., :3]
