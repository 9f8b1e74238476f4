"""From a projection's list of sources to few windows. Each window becomes code of its own."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from napc.ir.builder import Builder
from napc.ir.program import total
from napc.ir.window import SAME, Axis, Grid, Tensor, Weights, Window, load, ones
from napc.spec.algebra import Expr

Axes = tuple[Axis, Axis]
Origin = tuple[Tensor, int, bool]  # with the lag, and whether it is fresh

_MAX_WINDOWS = 16  # of one projection, beyond one for each feature that it reads
_MIN_BLOCK = 4  # channels of an update, below which a register tile has few products for each load


@dataclass(frozen=True)
class Channels:
    """A range of a tensor's channels, at this step or the one before."""

    tensor: Tensor
    start: int
    stop: int
    lag: int = 0
    fresh: bool = False

    @property
    def count(self) -> int:
        return self.stop - self.start

    @property
    def origin(self) -> Origin:
        return self.tensor, self.lag, self.fresh


def channelwise_windows(
    builder: Builder, name: str, sources: Sequence[Channels], weights: Weights, axes: Axes
) -> list[Window]:
    sources = _joined(sources)
    if _too_many(len(sources), sources):
        sources = _gathered(builder, name, sources)
    windows, first = [], 0
    for source in sources:
        span = first, first + source.count
        windows.append(Window(source.tensor, weights, axes, source.lag, source.start - first, span, source.fresh))
        first += source.count
    return windows


def dense_windows(
    builder: Builder, name: str, sources: Sequence[Channels], weights: Weights, axes: Axes
) -> list[Window]:
    """Zeros for the channels in between waste products, and a gathered copy more, so each is a last resort."""
    if len(sources) == 1:
        return [Window(sources[0].tensor, weights, axes, sources[0].lag, sources[0].start, fresh=sources[0].fresh)]
    for over_gaps in (False, True):
        runs = _runs(sources, over_gaps)
        if not _too_many(len(runs), sources):
            break
    else:
        runs = _runs(_gathered(builder, name, sources), over_gaps=False)
    return [_window(source, columns, weights, axes) for source, columns in runs]


def grouped_sum(
    builder: Builder, name: str, sources: Sequence[Channels], weights: Weights, axes: Axes, grid: Grid, groups: int
) -> Expr:
    """Blocks of whole groups are computed as dense windows, and then laid side by side."""
    channels, depth = weights.array.shape[2:4]
    size = channels // groups
    together = max(-(-groups // _MAX_WINDOWS), -(-_MIN_BLOCK // size))
    terms: list[Expr] = []
    for first in range(0, groups, together):
        count = min(together, groups - first)
        start, stop = first * size, (first + count) * size
        own = weights.array[:, :, start:stop]
        array = np.full((*own.shape[:3], count * depth, *own.shape[4:]), weights.zero, own.dtype)
        for group in range(count):
            rows = slice(group * size, (group + 1) * size)
            array[:, :, rows, group * depth : (group + 1) * depth] = own[:, :, rows]
        read, title = list(_slice(sources, first * depth, (first + count) * depth)), f"{name}.group{first}"
        value = total(dense_windows(builder, title, read, replace(weights, array=array), axes))
        if count == groups:
            return value
        block = builder.temporary(title, grid, value, stop - start)
        terms.append(replace(load(block), weights=ones(channels), first=-start, span=(start, stop)))
    return total(terms)


def _too_many(windows: int, sources: Sequence[Channels]) -> bool:
    return windows > _MAX_WINDOWS + len({source.origin for source in sources})


def _joined(sources: Sequence[Channels]) -> list[Channels]:
    """With each source that continues the one before as part of it."""
    joined = [sources[0]]
    for source in sources[1:]:
        if (source.origin, source.start) == (joined[-1].origin, joined[-1].stop):
            joined[-1] = replace(joined[-1], stop=source.stop)
        else:
            joined.append(source)
    return joined


def _slice(sources: Sequence[Channels], start: int, stop: int) -> Iterator[Channels]:
    """These of the sources' joined channels."""
    for source in sources:
        low, high = max(start, 0), min(stop, source.count)
        if low < high:
            yield replace(source, start=source.start + low, stop=source.start + high)
        start, stop = start - source.count, stop - source.count


def _runs(sources: Sequence[Channels], over_gaps: bool) -> list[tuple[Channels, list[int]]]:
    """Ranges that cover the sources, each with its channels' places among the joined ones, or -1 for a gap.

    A channel that is read again goes into another range, as two learned weights cannot be added beforehand.
    """
    places: dict[tuple[Origin, int], dict[int, int]] = defaultdict(dict)
    times_read: Counter[tuple[Origin, int]] = Counter()
    joined = ((source.origin, channel) for source in sources for channel in range(source.start, source.stop))
    for place, (origin, channel) in enumerate(joined):
        places[origin, times_read[origin, channel]][channel] = place
        times_read[origin, channel] += 1
    runs = []
    for ((tensor, lag, fresh), _), place_of in places.items():
        starts = [min(place_of)] if over_gaps else sorted(c for c in place_of if c - 1 not in place_of)
        stops = [max(place_of) + 1] if over_gaps else sorted(c + 1 for c in place_of if c + 1 not in place_of)
        for start, stop in zip(starts, stops, strict=True):
            runs.append((Channels(tensor, start, stop, lag, fresh), [place_of.get(c, -1) for c in range(start, stop)]))
    return runs


def _window(source: Channels, places: list[int], weights: Weights, axes: Axes) -> Window:
    array = weights.array
    if places != list(range(array.shape[3])):
        array = array.take(places, axis=3)
        array[:, :, :, np.less(places, 0)] = weights.zero
    return Window(source.tensor, replace(weights, array=array), axes, source.lag, source.start, fresh=source.fresh)


def _gathered(builder: Builder, name: str, sources: Sequence[Channels]) -> list[Channels]:
    """With each long stretch of sources that have one border copied into a tensor, by weights of 0 and 1."""
    gathered: list[Channels] = []
    for (border, fresh), alike in groupby(sources, lambda source: (source.tensor.border, source.fresh)):
        stretch = list(alike)
        if fresh or len(stretch) <= _MAX_WINDOWS:
            gathered += stretch
            continue
        count = sum(source.count for source in stretch)
        picks: dict[Origin, dict[int, int]] = defaultdict(dict)
        joined = ((source.origin, channel) for source in stretch for channel in range(source.start, source.stop))
        for place, (origin, channel) in enumerate(joined):
            picks[origin][place] = channel
        windows = []
        for (tensor, lag, _), channel_at in picks.items():
            channels = np.array(list(channel_at.values()))
            array = np.zeros((1, 1, count, np.ptp(channels) + 1, 1, 1))
            array[0, 0, list(channel_at), channels - channels.min()] = 1
            windows.append(Window(tensor, Weights(array, learned=False), (SAME, SAME), lag, int(channels.min())))
        grid = stretch[0].tensor.grid
        copy = builder.temporary(f"{name}.sources{len(gathered)}", grid, total(windows), count, border)
        gathered.append(Channels(copy, 0, count))
    return gathered
