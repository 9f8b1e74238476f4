"""Tied weights (section 4.3.2): a backward projection that runs each link of a forward one the other way."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from napc.spec.algebra import evaluate
from napc.spec.document import Node
from napc.spec.errors import need, quoted, suggest
from napc.spec.network import Pair, Projection, Source, Value
from napc.spec.scope import MEAN
from napc.spec.stack import FeatureDraft, LayerDraft, Stack
from napc.spec.values import Budget

Indices = NDArray[np.int64]  # -1 stands for none

_CALL = re.compile(r"\s*transpose\s*\(\s*([^()]*?)\s*\)\s*")
_PATH = re.compile(r"(\w+)\.(\w+)\.(\w+)")


@dataclass(frozen=True)
class Transposed:
    window: Pair
    offset: Pair
    channelwise: bool
    weights: Value


def is_transpose(weights: Node) -> bool:
    return isinstance(weights.data, str) and _CALL.fullmatch(weights.data) is not None


def named_projection(weights: Node, stack: Stack, home: LayerDraft) -> tuple[FeatureDraft, str]:
    """The feature and the projection of it that `transpose(...)` names, seen from the layer `home`."""
    argument = need(_CALL.fullmatch(weights.value))[1]
    if (path := _PATH.fullmatch(argument)) is None:
        weights.fail(f"{quoted(argument)} is not a projection; write transpose(layer.feature.projection)")
    layer_name, feature_name, name = path.groups()
    if (layer := stack.layer_from(weights, layer_name, home)) is None:
        weights.fail(f'there is no layer {layer_name} "{home.name}"; leave this projection out there with `when`')
    owner = stack.feature(weights, layer, feature_name)
    if name not in (written := {} if owner.is_input else need(owner.node.get("projections").value)):
        weights.fail(f"{owner.name} has no projection {quoted(name)}; {suggest(name, written)}")
    return owner, name


def transpose(
    node: Node,
    target: FeatureDraft,
    sources: tuple[Source, ...],
    owner: FeatureDraft,
    forward: Projection,
    budget: Budget,
) -> Transposed:
    """What the projection `node`, from `sources` to `target`, takes from the projection `forward` of `owner`."""
    title = f"{owner.name}.{forward.name}"
    rows = _forward_targets(node["from"], sources, owner, title)
    columns = _forward_sources(node["weights"], target, forward, title)
    pairs_off = forward.channelwise and np.array_equal(rows, columns)
    channelwise = node.get("channelwise", pairs_off).value
    if channelwise and not pairs_off and (len(rows), len(columns)) != (1, 1):
        node["channelwise"].fail(f"the transpose of {title} does not join each channel k to channel k; remove this")

    (top, down), (left, across) = map(_reverse, forward.ratio, forward.window, forward.offset)
    offset, window = (top, left), (down.shape[1], across.shape[1])
    if forward.uniform is not None:  # one weight for every position
        down = across = np.zeros((1, 1), np.int64)
    shape = len(down), len(across), len(columns), 1 if channelwise else len(rows), *window
    budget.spend(node["weights"], shape)

    # Each index below lies along its axes of [phase rows, phase columns, K, C, rows, columns].
    c = columns[:, None, None, None]
    k = rows[:, None, None, None] if channelwise else rows[:, None, None]
    v, u = down[:, None, None, None, :, None], across[:, None, None, None, :]
    is_link = (c >= 0) & (v >= 0) & (u >= 0) & (k == c if forward.channelwise else True)
    index = k, 0 if forward.channelwise else c, v, u
    if forward.weights.fixed is None:
        positions = np.ravel_multi_index(index, forward.weights.shape[2:], mode="clip")
        weights = Value(shape, parameter=forward.weights.parameter, positions=np.where(is_link, positions, -1))
    else:
        fixed = forward.weights.fixed[0, 0][index]
        if forward.uniform is not None:
            fixed = fixed * evaluate(forward.uniform, {MEAN.name: 1 / (forward.window[0] * forward.window[1])})
        weights = Value(shape, fixed=np.where(is_link, fixed, 0.0))
    return Transposed(window, offset, channelwise, weights)


def _channels(sources: tuple[Source, ...]) -> list[tuple[str, int]]:
    return [(source.feature, channel) for source in sources for channel in range(source.start, source.stop)]


def _forward_targets(node: Node, sources: tuple[Source, ...], owner: FeatureDraft, title: str) -> Indices:
    """For each channel that the backward projection reads, the forward one's target channel."""
    channels = _channels(sources)
    if all(feature == owner.name for feature, _ in channels):
        return np.array([channel for _, channel in channels])
    if len(channels) != need(owner.count):
        cause = f"the transpose of {title} reads {owner.count} channels, not {len(channels)}"
        node.fail(f"{cause}; read {owner.name}, a slice of it, or as many channels of other features")
    return np.arange(len(channels))


def _forward_sources(node: Node, target: FeatureDraft, forward: Projection, title: str) -> Indices:
    """For each channel of the backward projection's feature, the forward one's source channel."""
    channels, count = _channels(forward.sources), need(target.count)
    own = [(channel, place) for place, (feature, channel) in enumerate(channels) if feature == target.name]
    if not own:
        if len(channels) != count:
            cause = (
                f"{title} does not read {target.name}, and its sources' channels number {len(channels)}, not {count}"
            )
            node.fail(f"{cause}; change `count`, or put this projection in a feature that the forward one reads")
        return np.arange(count)
    if len(places := dict(own)) < len(own):
        node.fail(f"{title} reads a channel of {target.name} twice, so it has two weights for a link; list it once")
    return np.array([places.get(channel, -1) for channel in range(count)])


def _reverse(ratio: int, taps: int, offset: int) -> tuple[int, Indices]:
    """Along one axis: the backward window's offset, and the forward tap for each of its [phase, tap]s.

    The fine cell ratio * y + phase is tap phase - offset - ratio * d of the coarse cell y + d.
    """
    distances = np.arange(-((offset + taps - 1) // ratio), (ratio - 1 - offset) // ratio + 1)
    tap = np.arange(ratio)[:, None] - offset - ratio * distances
    return int(distances[0]), np.where((tap >= 0) & (tap < taps), tap, -1)
