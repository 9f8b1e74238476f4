"""What a projection reads, and through which window: all of it but its values."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from napc.spec import limits
from napc.spec.algebra import ONE, ZERO
from napc.spec.document import Node
from napc.spec.errors import Abandoned, attempt, need
from napc.spec.network import Border, Direction, Pair, Source, layer_shape
from napc.spec.stack import FeatureDraft, LayerDraft
from napc.spec.stencils import bilinear
from napc.spec.values import Budget, Written, read_value


@dataclass(frozen=True, eq=False)
class Tie:
    """Weights that are those of the projection `name` of `owner`."""

    owner: FeatureDraft
    name: str
    positions: NDArray[np.int64] | None = None  # of a transpose: each one's place in those, or -1 for a zero

    @property
    def title(self) -> str:
        return f"{self.owner.name}.{self.name}"


@dataclass(frozen=True)
class Link:
    """A projection's sources, and how their layer lies to its own."""

    sources: tuple[Source, ...]
    direction: Direction
    ratio: Pair
    spans_layer: bool  # between a global layer and one that is not

    @property
    def joined(self) -> int:
        return sum(source.count for source in self.sources)

    @property
    def stride(self) -> Pair:
        return self.ratio if self.direction == "forward" else (1, 1)


@dataclass(frozen=True)
class Wiring(Link):
    """A projection without its values, which cannot be made before the whole feature's fan-in is known."""

    window: Pair
    offset: Pair
    channelwise: bool
    channels: int  # that one target channel reads
    weights: Written | Tie
    dilation: Pair = (1, 1)
    groups: int = 1
    uniform: bool = False
    pools: bool = False
    border: Border | None = None  # unless the projection writes one

    @property
    def taps(self) -> Pair:
        return (1, 1) if self.uniform else self.window

    @property
    def fan_in(self) -> int:
        return 1 if self.pools else self.channels * math.prod(self.taps)


def link_layers(
    node: Node, sources: tuple[Source, ...], source: LayerDraft, target: LayerDraft, size: Pair | None
) -> Link:
    if need(source.scale) == need(target.scale):
        return Link(sources, "lateral", (1, 1), False)
    fine, coarse = sorted((source, target), key=lambda layer: layer.scale or math.inf)
    direction: Direction = "forward" if fine is source else "backward"
    if coarse.scale == 0:
        return Link(sources, direction, layer_shape(need(size), fine.scale), True)
    ratio, remainder = divmod(need(coarse.scale), need(fine.scale))
    if remainder:
        layers = f'"{fine.name}" ({fine.scale}) and "{coarse.name}" ({coarse.scale})'
        node.fail(f"the scales of {layers} do not divide each other; make one a multiple of the other")
    return Link(sources, direction, (ratio, ratio), False)


def refuse(node: Node, keys: tuple[str, ...], cause: str) -> None:
    written = [key for key in keys if key in node]
    for key in written:
        if not node[key].faulty:
            node.report.add(node.key_place(key), f"{cause}; remove `{key}`")
    if written:
        raise Abandoned


def wire_copy(node: Node, link: Link, count: int) -> Wiring:
    """`NAME: SOURCE`, whose `node` is the source."""
    if link.direction == "forward":
        node.fail("a copy cannot read a finer layer; write {from: ..., channelwise: true} with `weights` or `pool`")
    if link.joined not in (1, count):
        cause = f"a copy needs as many source channels as the feature has, {count}, or one, not {link.joined}"
        node.fail(f"{cause}; change `count`, slice the source, or write {{from: ...}} for learned weights")
    channelwise, weights = link.joined > 1, Written(node, False, (ONE,))
    return Wiring(**vars(link), window=(1, 1), offset=(0, 0), channelwise=channelwise, channels=1, weights=weights)


def wire_bilinear(node: Node, link: Link, count: int, budget: Budget) -> Wiring:
    refuse(node, ("window", "offset", "dilation", "groups", "shared"), "bilinear weights bring their own window")
    written = node["weights"]
    if link.direction != "backward" or link.spans_layer:
        written.fail("bilinear weights enlarge a layer; read a coarser one that is not global")
    if link.joined != count or not node.get("channelwise", True).value:
        cause = f"bilinear weights are channelwise, and need as many source channels as the feature has, {count}"
        written.fail(f"{cause}; change `count` or slice the source, and leave out `channelwise`")
    budget.spend(written, (*link.ratio, 3, 3))
    weights = Written(written, isinstance(written.value, dict), (), numbers=bilinear(link.ratio[0]))
    return Wiring(
        **vars(link), window=(3, 3), offset=(-1, -1), channelwise=True, channels=1, weights=weights, border="edge"
    )


def wire_same(node: Node, link: Link, feature: FeatureDraft, tie: Tie, other: Wiring, budget: Budget) -> Wiring:
    """The window and the channels are the other projection's. Where the window lies is this one's own."""
    if tie.owner.node["projections"][tie.name] is not node:  # in a repeated layer, these are also that one's keys
        refuse(node, ("window", "groups", "channelwise", "shared", "sign"), f"the weights are those of {tie.title}")
    if other.uniform:
        node["weights"].fail(f"{tie.title} has one weight for a whole layer; write that number here")
    count, joined = need(tie.owner.count), other.joined
    if (need(feature.count), link.joined) != (count, joined):
        cause = f"{tie.title} leads from {joined} channels to {count}, and this from {link.joined} to {feature.count}"
        node["weights"].fail(f"{cause}; change `count` or the sources")
    wiring = replace(other, **vars(link), weights=tie)
    return _with_offset_and_dilation(node, wiring, feature, budget)


def wire_written(node: Node, link: Link | None, feature: FeatureDraft, budget: Budget) -> Wiring:
    """A projection with weights of its own, or a maximum. Its keys are checked even without a `link`."""
    scope = feature.layer.scope
    if pools := "pool" in node and node["pool"].value == "max":
        refuse(node, ("weights", "sign", "groups"), "a maximum has no weights")
    written = attempt(read_value, node.get("weights", 1 if pools else "learn"), scope, None)
    window = attempt(scope.pair, node["window"], "window", 1, limits.WINDOW) if "window" in node else ()
    attempt(_offset_and_dilation, node, feature)
    link, weights, count = need(link), need(written), need(feature.count)
    if pools and not node.get("channelwise", link.joined == count == 1).value:
        node["pool"].fail("each channel takes the maximum of one source channel; write `channelwise: true`")
    channelwise, groups = _channels(node, weights, link.joined, feature)
    taps = _window(node, weights, need(window) or None, link.stride)
    placed = any(key in node for key in ("window", "offset", "dilation"))
    uniform = link.spans_layer and link.direction == "forward" and not (weights.learned or weights.shape or placed)
    if pools and not uniform and max(taps) > limits.POOL:
        cause = f"a maximum over {taps[0]}x{taps[1]} taps passes the limit of {limits.POOL} a side"
        node["pool"].fail(f"{cause}; pool in stages, through a feature in between")
    wiring = Wiring(
        **vars(link),
        window=taps,
        offset=(0, 0),
        channelwise=channelwise or pools,
        channels=1 if channelwise else link.joined // groups,
        weights=weights,
        groups=groups,
        uniform=uniform,
        pools=pools,
    )
    return _with_offset_and_dilation(node, wiring, feature, budget)


def _offset_and_dilation(node: Node, feature: FeatureDraft) -> tuple[Pair | None, Pair]:
    scope = feature.layer.scope
    dilation = attempt(scope.pair, node["dilation"], "dilation", 1, limits.WINDOW) if "dilation" in node else (1, 1)
    offset = scope.pair(node["offset"], "offset", -limits.OFFSET, limits.OFFSET) if "offset" in node else None
    return offset, need(dilation)


def _with_offset_and_dilation(node: Node, wiring: Wiring, feature: FeatureDraft, budget: Budget) -> Wiring:
    offset, dilation = _offset_and_dilation(node, feature)
    down, across = (apart if taps > 1 else 1 for taps, apart in zip(wiring.window, dilation, strict=True))
    rows, columns = down * (wiring.window[0] - 1) + 1, across * (wiring.window[1] - 1) + 1
    if (down, across) != (1, 1):
        if max(rows, columns) > limits.OFFSET:
            cause = f"this window spans {rows:,}x{columns:,} cells, which passes the limit of {limits.OFFSET:,} a side"
            node["dilation"].fail(f"{cause}; use a smaller dilation")
        if wiring.direction != "lateral" and not wiring.pools:  # its adjoint has a weight for each cell of the span
            budget.spend(node["dilation"], (need(feature.count), wiring.channels, rows, columns))
    centred = (wiring.stride[0] - rows) // 2, (wiring.stride[1] - columns) // 2
    return replace(wiring, offset=offset or centred, dilation=(down, across))


def _channels(node: Node, weights: Written, joined: int, feature: FeatureDraft) -> tuple[bool, int]:
    """Whether the projection is channelwise, and if not, its groups."""
    count = need(feature.count)
    if node.get("channelwise", False).value:
        refuse(node, ("groups",), "`channelwise` makes each channel a group")
        if joined != count:
            cause = f"`channelwise` needs as many source channels as the feature has, {count}, not {joined}"
            node["channelwise"].fail(f"{cause}; change `count`, slice the source, or remove it")
        return True, 1
    groups = feature.layer.scope.integer(node["groups"], "groups", 1, limits.COUNT) if "groups" in node else 1
    if count % groups or joined % groups:
        cause = f"{groups} groups do not divide both the {joined} source channels and the feature's {count}"
        node["groups"].fail(f"{cause}; use a divisor of {math.gcd(joined, count)}")
    is_zero = all(cell == ZERO for cell in weights.cells)
    if len(weights.shape) in (0, 2) and not is_zero and min(count, joined) > groups and "channelwise" not in node:
        cause = f"these weights have no channel axes, so they could copy the {joined} channels or sum them"
        weights.node.fail(f"{cause}; add `channelwise: true` to copy, or `channelwise: false` to sum")
    return (True, 1) if 1 < groups == count == joined else (False, groups)


def _window(node: Node, weights: Written, window: Pair | None, stride: Pair) -> Pair:
    if len(weights.list_shape) == 1:
        cause = "a flat list of weights could be a row, a column or channels"
        if weights.stencil_shape:
            weights.node.fail(f"{cause}; write [[a], [b]] for two target channels, or [[a, b]] for two sources")
        weights.node.fail(f"{cause}; write [[a, b]] for a row, [[a], [b]] for a column, [[[a]], [[b]]] for sources")
    if not weights.shape:
        return window or stride
    rows, columns = weights.shape[-2:]
    if window and window != (rows, columns):
        cause = f"the window is {window[0]}x{window[1]}, but the weights are {rows}x{columns}"
        node["window"].fail(f"{cause}; remove `window`, or make them agree")
    return rows, columns
