"""The front end's driver: text, tree, schema, constants, stack, features, network."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import Any, cast

from napc.names import name_from_stem
from napc.spec import limits
from napc.spec.algebra import Const
from napc.spec.document import Node, from_mapping
from napc.spec.errors import Report, attempt, need
from napc.spec.features import read_feature
from napc.spec.network import Feature, Network, Pair, Source
from napc.spec.parameters import read_migration
from napc.spec.projections import Context
from napc.spec.reach import first_steps
from napc.spec.schema import check_schema
from napc.spec.scope import Scope, read_constants
from napc.spec.shipped import find_spec
from napc.spec.stack import Stack
from napc.spec.yaml_reader import decoded, parse_yaml, read_file


def load(source: str | PathLike[str] | Mapping[str, Any], constants: Mapping[str, float]) -> Network:
    report = Report()
    if isinstance(source, Mapping):
        root, name = from_mapping(source, report), "network"
        text = json.dumps(root.plain())
    else:
        path = find_spec(source)
        data = read_file(path, report)
        root, name = parse_yaml(data, str(path), report), name_from_stem(path.stem)
        text = decoded(data)
    check_schema(root)
    network = attempt(_read_network, root, name, constants, text)
    if report.errors:
        raise report.error()
    return need(network)


def _read_network(root: Node, default_name: str, constants: Mapping[str, float], text: str) -> Network:
    scope = read_constants(root.get("constants", {}), constants)
    size = attempt(_size, root["size"], scope)
    steps = attempt(scope.integer, root["steps"], "steps", 1, limits.STEPS)
    border = attempt(scope.border, root["border"]) if "border" in root else 0.0
    stack = Stack(root["layers"], scope)
    context = Context(stack, size, attempt(stack.update_order, root.get("order")))
    attempts: dict[str, Feature | None] = {}
    for layer in stack.by_name.values():
        inner = attempt(layer.scope.border, layer.node["border"]) if "border" in layer.node else border
        attempts |= {f.name: attempt(read_feature, f, inner, context) for f in layer.features.values()}
    outputs = _outputs(root["outputs"], stack, scope)
    features = {name: need(feature) for name, feature in attempts.items()}
    _warn_of_unreached(root["outputs"], outputs, features, need(steps))
    network = Network(
        name=root.get("name", default_name).value,
        size=need(size),
        tied=context.fixes_size,
        steps=need(steps),
        layers=tuple(layer.finish() for layer in stack.layers),
        features=features,
        order=tuple(need(context.turns)),
        outputs=outputs,
        train=root.get("train", {}).plain(),
        train_places=root.get("train", {}).places(),
        layout=root.get("layout", {}).plain(),
        layout_places=root.get("layout", {}).places(),
        warnings=tuple(root.report.warnings),
        precision=root.get("precision", "float32").value,
        text=text,
        constants={name: cast(Const, scope.names[name]).value for name in constants if scope.names.get(name)},
    )
    return replace(network, migrate=read_migration(root["migrate"], network)) if "migrate" in root else network


def _size(node: Node, scope: Scope) -> Pair:
    height, width = (attempt(scope.integer, node[key], key, 1, limits.SIZE) for key in ("height", "width"))
    return need(height), need(width)


def _outputs(node: Node, stack: Stack, scope: Scope) -> dict[str, Source]:
    attempts = {name: attempt(stack.source, entry, scope, None) for name, entry in node.value.items()}
    return {name: need(source) for name, source in attempts.items()}


def _warn_of_unreached(node: Node, outputs: Mapping[str, Source], features: Mapping[str, Feature], steps: int) -> None:
    reached = first_steps(features)
    for name, source in outputs.items():
        cause, place = f'no input reaches output "{name}"', node[name].place
        if source.feature not in reached:
            node.report.warn(place, f"{cause}; add a projection that leads from an input to {source.feature}")
        elif (needed := reached[source.feature]) > steps:
            fix = f"it takes {needed} steps, so raise `steps` or change `order`"
            node.report.warn(place, f"{cause} by step {steps}; {fix}")
