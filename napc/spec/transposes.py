"""Tied weights (section 4.3.2): a projection that runs each link of another one the other way."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from napc.spec.document import Node
from napc.spec.errors import need
from napc.spec.network import Source
from napc.spec.stack import FeatureDraft
from napc.spec.values import Budget
from napc.spec.wiring import Tie, Wiring

Indices = NDArray[np.int64]  # -1 stands for none


def transpose(
    node: Node, target: FeatureDraft, sources: tuple[Source, ...], tie: Tie, forward: Wiring, budget: Budget
) -> Wiring:
    """The projection `node`, from `sources` to `target`, given the wiring of the one that `tie` names."""
    title = tie.title
    rows = _forward_targets(node["from"], sources, tie.owner, title)
    columns = _forward_sources(node["weights"], target, forward, title)
    is_diagonal = forward.channelwise and np.array_equal(rows, columns)
    channelwise = node.get("channelwise", is_diagonal).value
    if channelwise and not is_diagonal and (len(rows), len(columns)) != (1, 1):
        node["channelwise"].fail(f"the transpose of {title} does not join each channel k to channel k; remove this")

    lateral = forward.direction == "lateral"
    (top, height), (left, width) = _reversed_window(forward, 0), _reversed_window(forward, 1)
    phases, taps = ((1, 1), (1, 1)) if forward.uniform else (forward.ratio, (height, width))
    shape = (*phases, len(columns), 1 if channelwise else len(rows), *taps)
    budget.spend(node["weights"], shape)
    if forward.uniform:  # one weight for every position
        down = across = np.zeros((1, 1), np.int64)
    else:
        down, across = _reversed_taps(forward, 0, top, height), _reversed_taps(forward, 1, left, width)

    # Each index below lies along its axes of [phase rows, phase columns, K, C, rows, columns].
    c = columns[:, None, None, None]
    k = rows[:, None, None, None] if channelwise else rows[:, None, None]
    v, u = down[:, None, None, None, :, None], across[:, None, None, None, :]
    count = need(tie.owner.count)
    per_group = 1 if forward.channelwise else count // forward.groups
    is_link = (c >= 0) & (v >= 0) & (u >= 0) & (k // per_group == c // forward.channels)
    index = k, c % forward.channels, v, u
    positions = np.ravel_multi_index(index, (count, forward.channels, *forward.taps), mode="clip")
    return Wiring(
        sources=sources,
        direction="lateral" if lateral else "backward",
        ratio=forward.ratio,
        spans_layer=forward.spans_layer,
        window=(height, width),
        offset=(top, left),
        dilation=forward.dilation if lateral else (1, 1),
        channelwise=channelwise,
        channels=shape[3],
        weights=replace(tie, positions=np.where(is_link, positions, -1)),
    )


def _forward_targets(node: Node, sources: tuple[Source, ...], owner: FeatureDraft, title: str) -> Indices:
    """For each channel that the transpose reads, the forward one's target channel."""
    if all(source.feature == owner.name for source in sources):
        return np.concatenate([np.arange(source.start, source.stop) for source in sources])
    if (joined := sum(source.count for source in sources)) != need(owner.count):
        cause = f"the transpose of {title} reads {owner.count} channels, not {joined}"
        node.fail(f"{cause}; read {owner.name}, a slice of it, or as many channels of other features")
    return np.arange(joined)


def _forward_sources(node: Node, target: FeatureDraft, forward: Wiring, title: str) -> Indices:
    """For each channel of the transpose's feature, the forward one's source channel."""
    count = need(target.count)
    places, joined = np.full(count, -1), 0
    for source in forward.sources:
        if source.feature == target.name:
            if places[source.start : source.stop].max() >= 0:
                cause = f"{title} reads a channel of {target.name} twice, so it has two weights for a link"
                node.fail(f"{cause}; list it once")
            places[source.start : source.stop] = joined + np.arange(source.count)
        joined += source.count
    if places.max() >= 0:
        return places
    if joined != count:
        cause = f"{title} does not read {target.name}, and its sources' channels number {joined}, not {count}"
        node.fail(f"{cause}; change `count`, or put this projection in a feature that the forward one reads")
    return np.arange(count)


def _reversed_window(forward: Wiring, axis: int) -> tuple[int, int]:
    """Along one axis, the transpose's offset and its number of taps."""
    ratio, taps, offset = forward.ratio[axis], forward.window[axis], forward.offset[axis]
    last = offset + forward.dilation[axis] * (taps - 1)
    if forward.direction == "lateral":
        return -last, taps
    return -(last // ratio), last // ratio + (ratio - 1 - offset) // ratio + 1


def _reversed_taps(forward: Wiring, axis: int, first: int, taps: int) -> Indices:
    """Along one axis, the forward tap for each [phase, tap] of the transpose.

    The fine cell ratio * y + phase lies phase - offset - ratio * d into the window of the coarse cell y + d.
    """
    ratio, dilation = forward.ratio[axis], forward.dilation[axis]
    distances = first + np.arange(taps) * (dilation if forward.direction == "lateral" else 1)
    tap, between = np.divmod(np.arange(ratio)[:, None] - forward.offset[axis] - ratio * distances, dilation)
    return np.where((tap >= 0) & (tap < forward.window[axis]) & (between == 0), tap, -1)
