"""A feature's projections: what each reads, through which window, with which weights."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from napc.spec import limits
from napc.spec.algebra import X, walk
from napc.spec.document import Node
from napc.spec.errors import Abandoned, attempt, need
from napc.spec.network import Pair, Projection, Source, Value
from napc.spec.scope import MEAN
from napc.spec.stack import FeatureDraft, LayerDraft, Stack
from napc.spec.transposes import is_transpose, named_projection, transpose
from napc.spec.values import Budget, Written, make_value, read_per_channel, read_value

Direction = Literal["lateral", "forward", "backward"]


@dataclass
class Context:
    """What reading one feature needs to know of the whole network. None stands for a faulty part."""

    stack: Stack
    size: Pair | None
    turns: dict[str, int] | None
    budget: Budget = field(default_factory=Budget)
    tied: bool = False  # some projection has fixed the image size
    projections: dict[str, dict[str, Projection | None]] = field(default_factory=dict)  # by feature, once read


@dataclass(frozen=True)
class _Wiring:
    """A projection without its values, which cannot be made before the whole feature's fan-in is known."""

    sources: tuple[Source, ...]
    direction: Direction
    ratio: Pair
    spans_layer: bool  # between a global layer and one that is not
    window: Pair
    offset: Pair
    channelwise: bool
    channels: int  # that one target channel reads
    weights: Written | Value  # tied ones are complete
    uniform: bool = False
    pools: bool = False

    @property
    def taps(self) -> Pair:
        return (1, 1) if self.uniform else self.window

    @property
    def fan_in(self) -> int:
        return 1 if self.pools else self.channels * math.prod(self.taps)


def read_projections(feature: FeatureDraft, context: Context) -> dict[str, Projection | None]:
    """The projections that exist in this copy of the layer. Tied weights may have asked for them already."""
    if feature.name not in context.projections:
        context.projections[feature.name] = _read(feature, context)
    return context.projections[feature.name]


def _read(feature: FeatureDraft, context: Context) -> dict[str, Projection | None]:
    wirings: dict[str, _Wiring | None] = {}
    nodes: dict[str, Node] = feature.node["projections"].value
    for name, node in nodes.items():
        try:
            if feature.layer.scope.condition(node.get("when", True)) and (w := _wire(node, feature, context)):
                wirings[name] = w
        except Abandoned:
            wirings[name] = None
    fan_in = sum(w.fan_in for w in wirings.values() if w)
    return {name: attempt(_build, name, nodes[name], w, fan_in, feature, context) for name, w in wirings.items()}


def _wire(node: Node, feature: FeatureDraft, context: Context) -> _Wiring | None:
    scope = feature.layer.scope
    found = attempt(_sources, node, feature, context)
    if found == ():
        return None
    if pools := "pool" in node and node["pool"].value == "max":
        _refuse(node, ("weights", "sign"), "a maximum has no weights")
    elif is_transpose(node.get("weights")):
        return _wire_tied(node, need(found), feature, context)
    written = attempt(read_value, node.get("weights", 1 if pools else "learn"), scope, None)
    window = attempt(scope.pair, node["window"], "window", 1, limits.WINDOW) if "window" in node else ()
    offset = attempt(scope.pair, node["offset"], "offset", -limits.OFFSET, limits.OFFSET) if "offset" in node else ()
    sources = need(found)
    source_layer = context.stack.features[sources[0].feature].layer
    direction, ratio = _geometry(node["from"], source_layer, feature.layer, context.size)
    weights = need(written)
    joined, count = sum(s.stop - s.start for s in sources), need(feature.count)
    if pools and not node.get("channelwise", joined == count == 1).value:
        node["pool"].fail("each channel takes the maximum of one source channel; write `channelwise: true`")
    channelwise, channels = _channels(node, weights, joined, count)
    stride = ratio if direction == "forward" else (1, 1)
    taps = _window(node, weights, need(window) or None, stride)
    start = need(offset) or ((stride[0] - taps[0]) // 2, (stride[1] - taps[1]) // 2)
    spans_layer = direction != "lateral" and 0 in (source_layer.scale, feature.layer.scale)
    if pools:
        if max(taps) > limits.POOL:
            cause = f"a maximum over {taps[0]}x{taps[1]} taps passes the limit of {limits.POOL} a side"
            node["pool"].fail(f"{cause}; pool in stages, through a feature in between")
        return _Wiring(sources, direction, ratio, spans_layer, taps, start, True, 1, weights, pools=True)
    uniform = spans_layer and direction == "forward" and not (weights.learned or weights.shape or window or offset)
    return _Wiring(sources, direction, ratio, spans_layer, taps, start, channelwise, channels, weights, uniform)


def _wire_tied(node: Node, sources: tuple[Source, ...], feature: FeatureDraft, context: Context) -> _Wiring:
    _refuse(node, ("window", "offset", "shared", "sign"), "tied weights follow the forward projection")
    written, home, stack = node["weights"], feature.layer, context.stack
    source_layer = stack.features[sources[0].feature].layer
    direction, ratio = _geometry(node["from"], source_layer, home, context.size)
    if direction != "backward":
        written.fail(f"only a backward projection can be tied, and this one is {direction}; read a coarser layer")
    owner, name = named_projection(written, stack, home)
    title = f"{owner.name}.{name}"
    fix = f'name a projection from "{home.name}" to "{source_layer.name}"'
    # Checked before the owner is read: each tie then leads to a coarser layer, and ties form no cycle.
    if need(owner.layer.scale) != source_layer.scale:
        written.fail(f'{title} does not lead to the scale of "{source_layer.name}", which this reads; {fix}')
    if name not in (present := read_projections(owner, context)):
        written.fail(f"{title} is left out of its layer; leave this projection out too, with `when`")
    forward = need(present[name])
    if stack.features[forward.sources[0].feature].layer.scale != home.scale:
        written.fail(f'{title} does not come from the scale of "{home.name}"; {fix}')
    if forward.pool:
        written.fail(f"{title} takes a maximum, and has no weights to transpose; write this projection's own")
    tied = transpose(node, feature, sources, owner, forward, context.budget)
    context.tied |= forward.uniform is not None and MEAN in walk(forward.uniform)
    spans_layer, channels = source_layer.scale == 0, tied.weights.shape[3]
    return _Wiring(
        sources, direction, ratio, spans_layer, tied.window, tied.offset, tied.channelwise, channels, tied.weights
    )


def _refuse(node: Node, keys: tuple[str, ...], cause: str) -> None:
    written = [key for key in keys if key in node]
    for key in written:
        if not node[key].faulty:
            node.report.add(node.key_place(key), f"{cause}; remove `{key}`")
    if written:
        raise Abandoned


def _sources(node: Node, feature: FeatureDraft, context: Context) -> tuple[Source, ...]:
    """Empty where the stack ends."""
    stack, home = context.stack, feature.layer
    items = node["from"].value if isinstance(node["from"].value, list) else [node["from"]]
    if len(items) > limits.SOURCES:
        node["from"].fail(f"this list passes the limit of {limits.SOURCES:,} sources; use channel ranges")
    attempts = [attempt(lambda item: [stack.source(item, home.scope, home)], item) for item in items]
    found = [need(result)[0] for result in attempts]
    if len({source and stack.features[source.feature].layer for source in found}) > 1:
        node["from"].fail("these sources are in different layers; write one projection for each layer")
    return tuple(_timed(node.get("access"), source, feature, context) for source in found if source)


def _timed(access: Node, source: Source, feature: FeatureDraft, context: Context) -> Source:
    """The source, with the step that it is read at."""
    update = feature.node.get("update", "parallel")
    if access.faulty or update.faulty or context.turns is None:
        return source  # already reported, so the network is never used; the other checks can go on
    if source.feature == feature.name and update.value != "parallel":
        return replace(source, delayed=True, fresh=access.value != "buffered")
    is_ready = context.turns.get(source.feature, -1) < context.turns[feature.name]
    if access.value == "direct" and not is_ready:
        fix = "remove `access`" + ("" if source.feature == feature.name else ", or change the update order")
        access.fail(f"{feature.name} cannot read {source.feature} directly, as that is not yet updated; {fix}")
    return replace(source, delayed=access.value == "buffered" or not is_ready)


def _geometry(node: Node, source: LayerDraft, target: LayerDraft, size: Pair | None) -> tuple[Direction, Pair]:
    if need(source.scale) == need(target.scale):
        return "lateral", (1, 1)
    fine, coarse = sorted((source, target), key=lambda layer: layer.scale or math.inf)
    direction: Direction = "forward" if fine is source else "backward"
    if coarse.scale == 0:
        return direction, fine.finish().shape(need(size))
    ratio, remainder = divmod(need(coarse.scale), need(fine.scale))
    if remainder:
        layers = f'"{fine.name}" ({fine.scale}) and "{coarse.name}" ({coarse.scale})'
        node.fail(f"the scales of {layers} do not divide each other; make one a multiple of the other")
    return direction, (ratio, ratio)


def _channels(node: Node, weights: Written, channels: int, count: int) -> tuple[bool, int]:
    """Whether the projection is channelwise, and how many channels each target channel reads."""
    if node.get("channelwise", False).value:
        if channels != count:
            cause = f"`channelwise` needs as many source channels as the feature has, {count}, not {channels}"
            node["channelwise"].fail(f"{cause}; change `count`, slice the source, or remove it")
        return True, 1
    lacks_channel_axes = weights.cells and len(weights.shape) in (0, 2)
    if lacks_channel_axes and count > 1 and channels > 1 and "channelwise" not in node:
        cause = f"these weights have no channel axes, so they could copy the {channels} channels or sum them"
        weights.node.fail(f"{cause}; add `channelwise: true` to copy, or `channelwise: false` to sum")
    return False, channels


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


def _build(
    name: str, node: Node, wiring: _Wiring | None, fan_in: int, feature: FeatureDraft, context: Context
) -> Projection:
    scope, budget, prefix = feature.layer.scope, context.budget, f"{feature.name}.{name}"
    if wiring is None and node.get("when").faulty:
        raise Abandoned  # the projection may not exist, and then nothing in it is an error
    transfer = attempt(scope.transfer, node["transfer"]) if "transfer" in node else X
    gain = attempt(read_per_channel, node.get("gain", 1), scope, 1.0, f"{prefix}.gain", feature.count, budget)
    written_bias = attempt(read_value, node.get("bias", 0), scope, 0.0)
    w, count = need(wiring), need(feature.count)
    phases = w.ratio if not node.get("shared", False).value and w.direction == "backward" else None
    per_channel = {"channels": count}
    bias = attempt(lambda: make_value(need(written_bias), f"{prefix}.bias", per_channel, budget, phases=phases))
    weights, uniform = w.weights, None
    if isinstance(weights, Written):
        axes = per_channel | {"source channels": w.channels, "rows": w.taps[0], "columns": w.taps[1]}
        sign, mean = node.get("sign").value, 1 / math.prod(w.window)
        uniform = weights.cells[0] if w.uniform else None
        weights = make_value(
            weights, f"{prefix}.weights", axes, budget, phases=phases, mean=mean, fan_in=fan_in, sign=sign
        )
    if w.uniform:
        weights = Value(weights.shape, fixed=np.broadcast_to(1.0, weights.shape))
    elif w.spans_layer:
        # Tied weights have phases only if the forward projection has tied the size already.
        has_phases = len(need(bias).shape) > 1 or (len(weights.shape) > 4 and isinstance(w.weights, Written))
        context.tied |= w.direction == "forward" or has_phases
    return Projection(
        name=name,
        sources=w.sources,
        direction=w.direction,
        ratio=w.ratio,
        window=w.window,
        offset=w.offset,
        channelwise=w.channelwise,
        weights=_with_phase_axes(weights, 6),
        bias=_with_phase_axes(need(bias), 3),
        gain=need(gain),
        transfer=need(transfer),
        uniform=uniform,
        pool="max" if w.pools else None,
    )


def _with_phase_axes(value: Value, axes: int) -> Value:
    if len(value.shape) == axes:
        return value
    return Value((1, 1, *value.shape), None if value.fixed is None else value.fixed[None, None], value.parameter)
