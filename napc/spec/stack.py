"""The stack of layers: repeats expanded and every feature declared, so that names can be looked up."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import cast

from napc.spec import limits
from napc.spec.algebra import Const
from napc.spec.document import Node
from napc.spec.errors import Abandoned, attempt, listing, need, quoted, suggest
from napc.spec.network import Layer, Source
from napc.spec.scope import Scope

_SOURCE = re.compile(r"(?:(\w+)\.)?(\w+) *(?:\[(?!\])([^:\[\]]*)(?::([^:\[\]]*))?\])?")


@dataclass(eq=False)
class LayerDraft:
    """A layer whose features have names, but no projections yet."""

    node: Node
    scope: Scope
    index: int
    name: str | None = None  # None if the layer could not be read
    repeat_of: str | None = None
    scale: int | None = None  # 0 is global; None if it could not be read
    features: dict[str, FeatureDraft] = field(default_factory=dict)
    complete: bool = False  # every feature has been declared

    def finish(self) -> Layer:
        names = tuple(feature.name for feature in self.features.values())
        return Layer(need(self.name), need(self.scale) or None, names, self.repeat_of)


@dataclass(eq=False)
class FeatureDraft:
    node: Node
    layer: LayerDraft
    name: str  # layer.feature
    input: str | None  # the name of the input that it is clamped to; a random feature has one too
    count: int | None  # None if it could not be read

    @property
    def is_input(self) -> bool:
        return self.input is not None


class Stack:
    def __init__(self, node: Node, scope: Scope) -> None:
        self.layers: list[LayerDraft] = []
        self.by_name: dict[str, LayerDraft] = {}
        self.features: dict[str, FeatureDraft] = {}  # by layer.feature
        self.inputs: dict[str, FeatureDraft] = {}
        self.projection_count = 0
        for written in node.value:
            try:
                self._expand(written, scope)
            except Abandoned:
                self.layers.append(LayerDraft(written, scope, len(self.layers)))
        self.complete = all(layer.complete for layer in self.layers)
        if self.complete and all("random" in feature.node for feature in self.inputs.values()):
            node.report.add(node.place, "the network has no input; add a feature like {name: image, input: true}")

    def _expand(self, node: Node, scope: Scope) -> None:
        name = node["name"].value
        if name in ("below", "above"):
            node["name"].fail(f'a layer cannot be named "{name}", which sources use; rename it')
        repeated = "repeat" in node
        copies = scope.integer(node["repeat"], "repeat", 1, limits.REPEAT) if repeated else 1
        first_scale = attempt(self._first_scale, node, scope, copies)
        for level in range(copies):
            _check_limit(node, len(self.layers) + 1, limits.LAYERS, "layers")
            scale = None if first_scale is None else first_scale << level
            layer = LayerDraft(node, scope, len(self.layers), name, scale=scale)
            if repeated:
                layer.name, layer.repeat_of = f"{name}{level}", name
                layer.scope = scope.with_names({"level": Const(float(level))})
            if self.by_name.setdefault(need(layer.name), layer) is not layer:
                node["name"].fail(f'there is already a layer "{layer.name}"; rename one of them')
            self.layers.append(layer)
            if not node["features"].faulty:
                declared = [attempt(self._declare, feature, layer) for feature in node["features"].value]
                layer.complete = None not in declared

    def _first_scale(self, node: Node, scope: Scope, copies: int) -> int:
        if "scale" in node:
            if scope.word(node["scale"], "scale", ("global",)):
                return 0
            scale = scope.integer(node["scale"], "scale", 1, limits.SCALE)
        else:
            scale = 2 * need(self.layers[-1].scale) if self.layers else 1
        if scale == 0:
            node.get("scale").fail("a layer above a global one has no default scale; add `scale`")
        if scale << (copies - 1) > limits.SCALE:
            node.get("repeat").fail(f"the scale doubles past the limit of {limits.SCALE:,}; use fewer layers")
        return scale

    def _declare(self, node: Node, layer: LayerDraft) -> FeatureDraft:
        name = node["name"].value
        if name in layer.features:
            node["name"].fail(f'layer "{layer.name}" already has a feature "{name}"; rename one of them')
        count = attempt(layer.scope.integer, node.get("count", 1), "count", 1, limits.COUNT)
        input_name = name if node.get("input", False).value or "random" in node else None
        if "random" in node and layer.repeat_of:
            input_name = name + need(layer.name).removeprefix(layer.repeat_of)
        feature = FeatureDraft(node, layer, f"{layer.name}.{name}", input_name, count)
        if input_name and (other := self.inputs.setdefault(input_name, feature)) is not feature:
            fix = "move it out of the repeated layer" if other.node is node else "rename one of them"
            node["name"].fail(f'there is already an input "{input_name}", {other.name}; {fix}')
        layer.features[name] = self.features[feature.name] = feature
        if isinstance(projections := node.get("projections").data, dict):
            self.projection_count += len(projections)
        _check_limit(node, len(self.features), limits.FEATURES, "features")
        _check_limit(node, self.projection_count, limits.PROJECTIONS, "projections")
        return feature

    def layer(self, node: Node, name: str) -> LayerDraft:
        if name in self.by_name:
            return self.by_name[name]
        if any(layer.name is None for layer in self.layers):
            raise Abandoned
        if copies := [need(layer.name) for layer in self.layers if layer.repeat_of == name]:
            node.fail(f'layer "{name}" is repeated; name one of its copies: {listing(copies)}')
        node.fail(f"there is no layer {quoted(name)}; {suggest(name, [*self.by_name, 'below', 'above'])}")

    def layer_from(self, node: Node, name: str, home: LayerDraft | None) -> LayerDraft | None:
        """A layer by name, or the one `below` or `above` `home`. None where a repeated layer's stack ends."""
        if name not in ("below", "above"):
            return self.layer(node, name)
        if home is None:
            node.fail(f"an output has no layer {name} it; name one of {listing(list(self.by_name))}")
        index = home.index + (1 if name == "above" else -1)
        if 0 <= index < len(self.layers):
            return self.layers[index]
        if home.repeat_of is None:
            node.fail(f'there is no layer {name} "{home.name}"; remove this projection')
        return None

    def feature(self, node: Node, layer: LayerDraft, name: str) -> FeatureDraft:
        if name in layer.features:
            return layer.features[name]
        if not layer.complete:
            raise Abandoned
        elsewhere = [other.features[name].name for other in self.layers if name in other.features]
        fix = f'did you mean "{elsewhere[0]}"?' if len(elsewhere) == 1 else suggest(name, layer.features)
        node.fail(f'layer "{layer.name}" has no feature {quoted(name)}; {fix}')

    def source(self, node: Node, scope: Scope, home: LayerDraft | None) -> Source | None:
        """The channels that a node names, seen from `home`. None where a repeated layer's stack ends."""
        match = _SOURCE.fullmatch(node.value.strip())
        if match is None or not (match[1] or home):
            forms = "feature, layer.feature, below.feature or above.feature" if home else "layer.feature"
            fix = f"write {forms}, with an optional [i] or [i:j]"
            if home and re.search(r"[<>=*]", node.value):
                fix = "compute that in a feature of its own, and name the feature"
            elif home and re.search(r"[\w\]] ?[,+] ?[A-Za-z_]", node.value):
                fix = "join sources in a list, as in [a, b]"
            node.fail(f"{quoted(node.value)} is not a source; {fix}")
        layer_name, name, first, last = match.groups()
        if (layer := self.layer_from(node, layer_name, home) if layer_name else home) is None:
            return None
        feature = self.feature(node, layer, name)
        count = need(feature.count)
        if first is None:
            return Source(feature.name, 0, count)
        start = cast(Const, scope.parse(node, first.strip() or "0")).value
        stop = start + 1 if last is None else cast(Const, scope.parse(node, last.strip() or str(count))).value
        if not (start.is_integer() and stop.is_integer() and 0 <= start < stop <= count):
            cause = f"{quoted(node.value)} is not within the channels of {feature.name}, which has {count}"
            node.fail(f"{cause}; write [i] with 0 <= i < {count}, or [i:j] with 0 <= i < j <= {count}")
        return Source(feature.name, int(start), int(stop))

    def update_order(self, node: Node) -> dict[str, int]:
        """Each computed feature's turn within a step. `node` is the spec's `order`, or empty."""
        computed = [name for name, feature in self.features.items() if not feature.is_input]
        if node.value is None:
            return {name: turn for turn, name in enumerate(computed)}
        turns: dict[str, int] = {}
        entries = [attempt(self._take_turns, entry, turns) for entry in node.value]
        if None in entries or not self.complete:
            raise Abandoned
        if missing := [name for name in computed if name not in turns]:
            node.fail(f"`order` leaves out {listing(missing)}; name each computed feature once")
        return turns

    def _take_turns(self, node: Node, turns: dict[str, int]) -> list[str]:
        layer_name, dot, feature_name = node.value.partition(".")
        layer = self.layer(node, layer_name)
        features = [self.feature(node, layer, feature_name)] if dot else list(layer.features.values())
        names = [feature.name for feature in features if not feature.is_input]
        if dot and not names:
            node.fail(f"{node.value} is an input, which is never updated; remove it from `order`")
        for name in names:
            if name in turns:
                node.fail(f"`order` names {name} a second time; name each computed feature once")
            turns[name] = len(turns)
        return names


def _check_limit(node: Node, count: int, limit: int, things: str) -> None:
    if count > limit:
        cause = f"with its repeats, the network passes the limit of {limit:,} {things}"
        raise node.report.stop(node.place, f"{cause}; use fewer, with more channels each")
