"""A feature's projections: their sources, their ties to each other, and their values."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, replace

import numpy as np

from napc.spec import limits
from napc.spec.algebra import X, evaluate, walk
from napc.spec.document import Node
from napc.spec.errors import Abandoned, attempt, need, quoted, suggest
from napc.spec.network import Pair, Projection, Source, Value
from napc.spec.scope import MEAN
from napc.spec.stack import FeatureDraft, LayerDraft, Stack
from napc.spec.transposes import transpose
from napc.spec.values import Budget, Written, make_value, read_per_channel, read_value
from napc.spec.wiring import Link, Tie, Wiring, link_layers, refuse, wire_bilinear, wire_copy, wire_same, wire_written

_TIE = re.compile(r"\s*(transpose|same)\s*\(([^()]*)\)\s*")
_PATH = re.compile(r"(\w+)\.(\w+)\.(\w+)")


@dataclass
class Context:
    """What reading one feature needs to know of the whole network. None stands for a faulty part."""

    stack: Stack
    size: Pair | None
    turns: dict[str, int] | None
    budget: Budget = field(default_factory=Budget)
    fixes_size: bool = False  # some projection allows no other image size
    # By layer.feature.projection, once read: a tie may ask for them early. A wiring is () where it is left out.
    wirings: dict[str, Wiring | tuple[()] | None] = field(default_factory=dict)
    projections: dict[str, Projection | None] = field(default_factory=dict)
    fan_ins: dict[str, int] = field(default_factory=dict)  # by layer.feature
    following: list[str] = field(default_factory=list)  # the projections whose ties are being followed


def read_projections(feature: FeatureDraft, context: Context) -> list[Projection | None]:
    """The projections that exist in this copy of the layer."""
    names = feature.node["projections"].value
    return [_projection(feature, name, context) for name in names if _wiring(feature, name, context) != ()]


def _wiring(feature: FeatureDraft, name: str, context: Context) -> Wiring | tuple[()] | None:
    if (title := f"{feature.name}.{name}") not in context.wirings:
        context.following.append(title)
        context.wirings[title] = attempt(_wire, feature, name, context)
        context.following.pop()
    return context.wirings[title]


def _projection(feature: FeatureDraft, name: str, context: Context) -> Projection | None:
    if (title := f"{feature.name}.{name}") not in context.projections:
        context.projections[title] = attempt(_build, feature, name, context)
    return context.projections[title]


def _fan_in(feature: FeatureDraft, context: Context) -> int:
    if feature.name not in context.fan_ins:
        wirings = [_wiring(feature, name, context) for name in feature.node["projections"].value]
        context.fan_ins[feature.name] = sum(wiring.fan_in for wiring in wirings if wiring)
    return context.fan_ins[feature.name]


def _keys(feature: FeatureDraft, name: str) -> Node:
    """A projection as a mapping, which for a copy has the source alone."""
    node = feature.node["projections"][name]
    return node if isinstance(node.value, dict) else Node({"from": node}, node.place, node.report)


def _wire(feature: FeatureDraft, name: str, context: Context) -> Wiring | tuple[()]:
    node, home, budget = _keys(feature, name), feature.layer, context.budget
    if not home.scope.condition(node.get("when", True)):
        return ()
    sources, link = attempt(_sources, node, feature, context), None
    if sources == ():
        return ()
    if sources:
        source_layer = context.stack.features[sources[0].feature].layer
        link = attempt(link_layers, node["from"], sources, source_layer, home, context.size)
    if not isinstance(feature.node["projections"][name].value, dict):
        return wire_copy(node["from"], need(link), need(feature.count))
    weights = node.get("weights")
    if "pool" not in node and weights.data is not None:
        if isinstance(weights.data, str) and (tie := _TIE.fullmatch(weights.data)):
            return _wire_tied(node, tie[1], _find_tie(weights, tie, context.stack, home), need(link), feature, context)
        word = weights.get("learn").data if isinstance(weights.data, dict) else weights.data
        if word == "bilinear" and word not in home.scope.names:
            return wire_bilinear(node, need(link), need(feature.count), budget)
    return wire_written(node, link, feature, budget)


def _find_tie(weights: Node, call: re.Match[str], stack: Stack, home: LayerDraft) -> Tie:
    """The projection that `transpose(...)` or `same(...)` names, seen from the layer `home`."""
    if (path := _PATH.fullmatch(call[2].strip())) is None:
        weights.fail(f"{quoted(call[2])} is not a projection; write {call[1]}(layer.feature.projection)")
    layer_name, feature_name, name = path.groups()
    if (layer := stack.layer_from(weights, layer_name, home)) is None:
        weights.fail(f'there is no layer {layer_name} "{home.name}"; leave this projection out there with `when`')
    owner = stack.feature(weights, layer, feature_name)
    if name not in (written := {} if owner.is_input else need(owner.node.get("projections").value)):
        weights.fail(f"{owner.name} has no projection {quoted(name)}; {suggest(name, written)}")
    return Tie(owner, name)


def _wire_tied(node: Node, kind: str, tie: Tie, link: Link, feature: FeatureDraft, context: Context) -> Wiring:
    written, home, stack = node["weights"], feature.layer, context.stack
    if kind == "same" and tie.title == context.following[-1] and home.repeat_of:
        # The level that a repeated layer's other levels take their weights from.
        own = Node(node.data | {"weights": Node("learn", written.place, node.report)}, node.place, node.report)
        return wire_written(own, link, feature, context.budget)
    source_layer = stack.features[link.sources[0].feature].layer
    fix = f'name a projection from "{home.name}" to "{source_layer.name}"'
    if kind == "transpose":
        keys = "window", "offset", "dilation", "groups", "shared", "sign"
        refuse(node, keys, "tied weights follow the forward projection")
        if link.direction == "forward":
            written.fail("a transpose cannot read a finer layer; read a coarser layer, or one of this scale")
        if need(tie.owner.layer.scale) != source_layer.scale:
            written.fail(f'{tie.title} does not lead to the scale of "{source_layer.name}", which this reads; {fix}')
    if tie.title in context.following:
        written.fail(f"these weights are tied to themselves, by way of {tie.title}; give one projection its own")
    if len(context.following) > limits.TIES:
        written.fail(f"ties lead to ties past the limit of {limits.TIES}; name the projection that has the weights")
    other = _wiring(tie.owner, tie.name, context)
    if isinstance(other, tuple):
        written.fail(f"{tie.title} is left out of its layer; leave this projection out too, with `when`")
    other = need(other)
    if kind == "transpose" and stack.features[other.sources[0].feature].layer.scale != home.scale:
        written.fail(f'{tie.title} does not come from the scale of "{home.name}"; {fix}')
    if other.pools:
        use = "transpose" if kind == "transpose" else "share"
        written.fail(f"{tie.title} takes a maximum, and has no weights to {use}; write this projection's own")
    if kind == "same":
        return wire_same(node, link, feature, tie, other, context.budget)
    return transpose(node, feature, link.sources, tie, other, context.budget)


def _sources(node: Node, feature: FeatureDraft, context: Context) -> tuple[Source, ...]:
    """Empty where the stack ends."""
    stack, home = context.stack, feature.layer
    items = node["from"].value if isinstance(node["from"].value, list) else [node["from"]]
    if len(items) > limits.SOURCES:
        node["from"].fail(f"this list passes the limit of {limits.SOURCES:,} sources; use channel ranges")
    # Each is wrapped in a list, because None means both an abandoned attempt and the end of the stack.
    attempts = [attempt(lambda item: [stack.source(item, home.scope, home)], item) for item in items]
    found = [need(result)[0] for result in attempts]
    layers = {stack.features[source.feature].layer if source else None for source in found}
    if len(layers) > 1:
        node["from"].fail("these sources are in different layers; write one projection for each layer")
    return tuple(with_delay(node.get("access"), source, feature, context) for source in found if source)


def with_delay(access: Node, source: Source, feature: FeatureDraft, context: Context) -> Source:
    """The source, with the step that it is read at."""
    update = feature.node.get("update", "parallel")
    if access.faulty or update.faulty or context.turns is None:
        return source  # already reported, so the network is never used; the other checks can go on
    if source.feature == feature.name and update.value != "parallel":
        return replace(source, delayed=True, fresh=access.value != "buffered")
    is_ready = context.turns.get(source.feature, -1) < context.turns[feature.name]
    if access.value == "direct" and not is_ready:
        fix = "remove `access`" if source.feature == feature.name else "remove `access`, or change the update order"
        access.fail(f"{feature.name} cannot read {source.feature} directly, as that is not yet updated; {fix}")
    return replace(source, delayed=access.value == "buffered" or not is_ready)


def _build(feature: FeatureDraft, name: str, context: Context) -> Projection:
    scope, budget, prefix = feature.layer.scope, context.budget, f"{feature.name}.{name}"
    node, wiring = _keys(feature, name), _wiring(feature, name, context) or None
    if wiring is None and node.get("when").faulty:
        raise Abandoned  # the projection may not exist, and then nothing in it is an error
    transfer = attempt(scope.transfer, node["transfer"]) if "transfer" in node else X
    gain = attempt(read_per_channel, node.get("gain", 1), scope, 1.0, f"{prefix}.gain", feature.count, budget)
    written_bias = attempt(read_value, node.get("bias", 0), scope, 0.0)
    border = attempt(scope.border, node["border"]) if "border" in node else None
    w, count = need(wiring), need(feature.count)
    phases = w.ratio if not node.get("shared", False).value and w.direction == "backward" else None
    per_channel = {"channels": count}
    bias = attempt(lambda: make_value(need(written_bias), f"{prefix}.bias", per_channel, budget, phases=phases))
    uniform = None
    if isinstance(w.weights, Written):
        axes = per_channel | {"source channels": w.channels, "rows": w.taps[0], "columns": w.taps[1]}
        sign, mean, fan_in = node.get("sign").value, 1 / math.prod(w.window), _fan_in(feature, context)
        uniform = w.weights.cells[0] if w.uniform else None
        weights = make_value(
            w.weights, f"{prefix}.weights", axes, budget, phases=phases, mean=mean, fan_in=fan_in, sign=sign
        )
    else:
        weights = _tied_weights(node["weights"], w, w.weights, context)
    if w.uniform:
        weights = Value(weights.shape, fixed=np.broadcast_to(1.0, weights.shape))
    elif w.spans_layer:
        # Tied weights have phases only if the other projection has fixed the size already.
        has_phases = len(need(bias).shape) > 1 or (len(weights.shape) > 4 and isinstance(w.weights, Written))
        context.fixes_size |= w.direction == "forward" or has_phases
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
        dilation=w.dilation,
        groups=w.groups,
        border=need(border) if "border" in node else w.border,
    )


def _tied_weights(node: Node, wiring: Wiring, tie: Tie, context: Context) -> Value:
    other = need(_projection(tie.owner, tie.name, context))
    weights, places = other.weights, tie.positions
    if places is None:
        if weights.shape[:2] != (1, 1) and (wiring.direction, wiring.ratio) != ("backward", other.ratio):
            cause = f"{tie.title} has weights for {other.ratio[0]}x{other.ratio[1]} phases, and this has not"
            node.fail(f"{cause}; read a coarser layer at that ratio, or make that projection `shared`")
        context.budget.spend(node, weights.shape)
        context.fixes_size |= wiring.spans_layer and weights.shape[:2] != (1, 1)
        return weights
    if weights.fixed is None:
        inner = places if weights.positions is None else weights.positions.flat[places]
        return Value(places.shape, parameter=weights.parameter, positions=np.where(places < 0, -1, inner))
    fixed = weights.fixed.flat[places]
    if other.uniform is not None:
        fixed = fixed * evaluate(other.uniform, {MEAN.name: 1 / math.prod(other.window)})
        context.fixes_size |= MEAN in walk(other.uniform)
    return Value(places.shape, fixed=np.where(places < 0, 0.0, fixed))


def _with_phase_axes(value: Value, axes: int) -> Value:
    if len(value.shape) == axes:
        return value
    return Value((1, 1, *value.shape), None if value.fixed is None else value.fixed[None, None], value.parameter)
