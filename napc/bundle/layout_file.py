"""A layout as users write it: a spec's `layout` section, a file of its own, or a mapping."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import fields
from math import ceil, prod
from os import PathLike
from pathlib import Path
from typing import Any

from napc.bundle.layout_limits import Keys, faults
from napc.schedule.cuda.machine import MOST_THREADS, TILED_THREADS, WARP
from napc.schedule.layout import GRADIENT_KEYS, LAYER_KEYS, SCOPES, UPDATE_KEYS, Case, Layout, Settings, TargetLayout
from napc.schedule.sites import GRADIENT_OF, PASSES
from napc.spec.errors import Place, Report, quoted, suggest
from napc.spec.network import Network

LayoutSource = str | PathLike[str] | Mapping[str, Any] | Layout

VERSION = 2  # version 1 has fewer keys, with the same meaning
TARGETS = ("cpu", "cuda")
_SETTINGS = [each.name for each in fields(Settings)]
_PLAN_KEYS = [each.name for each in fields(TargetLayout) if each.name not in ("default", "calls", *SCOPES)]
_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


def load_layout(network: Network, layout: LayoutSource | None = None) -> Layout:
    """The spec's own layout, with each of `history`, `memory`, `cpu` and `cuda` that `layout` has in its place.

    A `Layout` replaces all four. Raises `SpecError` for one that is misspelt or impossible.
    """
    written, places = dict(network.layout), dict(network.layout_places)
    if isinstance(layout, Layout):
        written, places = _read(as_written(layout))
    elif layout is not None:
        given, given_places = _read(layout)
        written |= given
        places = {keys: place for keys, place in places.items() if keys[0] not in given} | given_places
    reader = _Reader(network, places)
    result = reader.layout(written)
    for keys, message in [] if reader.report.errors else faults(network, result):
        reader.fault(reader.origins.get(keys, keys), message)
    if reader.report.errors:
        raise reader.report.error()
    return result


def as_written(layout: Layout) -> dict[str, Any]:
    """The mapping that `load_layout` reads back as this layout."""
    sections = {target: _section(layout.of(target)) for target in TARGETS}
    return _given({"history": layout.history, "memory": layout.memory, **sections})


def settings_as_written(settings: Settings) -> dict[str, Any]:
    return _given({k: settings_as_written(v) if isinstance(v, Settings) else v for k, v in settings.given.items()})


def _section(section: TargetLayout) -> dict[str, Any]:
    written = {key: getattr(section, key) for key in _PLAN_KEYS} | settings_as_written(section.default)
    for scope in SCOPES:
        written[scope] = _given({name: settings_as_written(each) for name, each in getattr(section, scope).items()})
    written["calls"] = [{"when": _when(case), **_section(case.layout)} for case in section.calls]
    return _given(written)


def _when(case: Case) -> dict[str, Any]:
    ranges = {name: least if least == most else (least, most) for name, (least, most) in case.ranges.items()}
    return _given({"gradient": case.gradient, **ranges})


def _given(written: Mapping[str, Any]) -> dict[str, Any]:
    return {k: list(v) if isinstance(v, tuple) else v for k, v in written.items() if v not in (None, {}, [])}


def _read(source: str | PathLike[str] | Mapping[str, Any]) -> tuple[dict[str, Any], dict[Keys, Place]]:
    # Imported late, so that a network without a layout does not load the parsers.
    from napc.spec.document import from_mapping
    from napc.spec.schema import check_schema
    from napc.spec.yaml_reader import read_yaml

    report = Report()
    if isinstance(source, str | PathLike):
        root = read_yaml(Path(source), report, 'the layout is empty; it needs at least "napc: 2"')
        if isinstance(root.data, dict) and "outputs" in root.data:
            raise report.stop(root.place, "this is a spec, not a layout; a layout file has the keys cpu and cuda")
        if isinstance(root.data, dict) and "napc" not in root.data:
            report.add(root.place, 'the key "napc" is missing; start the file with "napc: 2", its version')
    else:
        root = from_mapping({"layout": source}, report)["layout"]
    check_schema(root, "layout")
    if report.errors:
        raise report.error()
    places = root.places()
    for target in (target for target in TARGETS if (target, "calls") in places):
        for number, case in enumerate(root[target]["calls"].data):
            keys = target, "calls", str(number)
            places |= {keys: case.place, **case.places(*keys)}
    return root.plain(), places


class _Reader:
    """Turns a mapping that has passed the schema into a `Layout`."""

    def __init__(self, network: Network, places: Mapping[Keys, Place]) -> None:
        self.network, self.places, self.report = network, places, Report()
        self.origins: dict[Keys, Keys] = {}  # where a level's setting is written

    def fault(self, keys: Keys, message: str) -> None:
        """At the nearest key that is written, which a plan that another setting selects is not."""
        while keys not in self.places:
            keys = keys[:-1]
        self.report.add(self.places[keys], message)

    def layout(self, written: Mapping[str, Any]) -> Layout:
        cpu, cuda = (self.target((target,), written.get(target, {})) for target in TARGETS)
        return Layout(cpu, cuda, _value(written.get("history")), self.memory(written.get("memory")))

    def memory(self, written: int | str | None) -> int | None:
        if not isinstance(written, str):
            return written and int(written)
        match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *([a-z]*)", written.lower())
        if match and match[2] in _UNITS:
            return int(float(match[1]) * _UNITS[match[2]])
        units = "write a number and one of kB, MB, GB, KiB, MiB or GiB, as in 512 MB"
        self.fault(("memory",), f"{quoted(written)} is not an amount of memory; {units}")
        return None

    def target(self, keys: Keys, written: Mapping[str, Any]) -> TargetLayout:
        if "when" in written and len(keys) == 1:
            self.fault((*keys, "when"), '"when" belongs in an item of "calls"; write calls: [{when: ..., ...}]')
        default = self.settings(keys, written, "layer")
        layers, features = self.named(keys, written, "layer"), self.named(keys, written, "feature")
        operations = {
            name: self.settings((*keys, "operations", name), each, _kind_of_operation(name))
            for name, each in written.get("operations", {}).items()
        }
        for name in operations:
            self.check_operation((*keys, "operations", name))
        values = {key: _value(written.get(key)) for key in _PLAN_KEYS}
        # A setting that belongs to one plan selects it, or some calls would go without it.
        scopes = default, *layers.values(), *features.values(), *operations.values()
        everywhere = [scope.in_pass(name) for scope in scopes for name in PASSES]
        if tiles := [prod(each.tile) * (each.channel_tiles or 1) for each in everywhere if each.tile]:
            values["plan"] = values["plan"] or "tiled"
            values["threads"] = values["threads"] or min(
                max(ceil(max(tiles) / WARP) * WARP, TILED_THREADS), MOST_THREADS
            )
        if keys[0] == "cpu" and any(scope.channel_order == "hwc" for scope in scopes):
            values["plan"] = values["plan"] or "examples"
        calls = tuple(self.case((*keys, "calls", str(n)), case) for n, case in enumerate(written.get("calls", ())))
        return TargetLayout(
            **values, default=default, layers=layers, features=features, operations=operations, calls=calls
        )

    def check_operation(self, keys: Keys) -> None:
        """Which operations there are depends on the plan; but nearly all are named after a feature."""
        features, named = self.network.features, re.search(r"(\w+)\.(\w+)", keys[-1])
        if named and named[0] not in features and named[2] not in (*self.network.inputs, "value"):
            self.fault(keys, f"there is no feature {quoted(named[0])}; {suggest(named[0], features)}")
        elif not named and set(re.findall(r"\w+", keys[-1])).isdisjoint((*self.network.outputs, "loss")):
            self.fault(keys, f"there is no operation {quoted(keys[-1])}; napc explain shows their names")

    def case(self, keys: Keys, written: Mapping[str, Any]) -> Case:
        if "when" not in written:
            self.fault(keys, 'the key "when" is missing; say which calls this is for, as in when: {batch: [1, 4]}')
        if "calls" in written:
            self.fault((*keys, "calls"), 'an item of "calls" has no "calls" of its own; list them side by side')
        when = {key: _value(value) for key, value in written.get("when", {}).items()}
        gradient = when.pop("gradient", None)
        ranges = {key: value if isinstance(value, tuple) else (value, value) for key, value in when.items()}
        for key, (least, most) in ranges.items():
            if least > most:
                self.fault((*keys, "when", key), f"no {key} lies from {least} to {most}; write [{most}, {least}]")
        return Case(gradient, ranges, self.target(keys, written))

    def named(self, keys: Keys, section: Mapping[str, Any], kind: str) -> dict[str, Settings]:
        """Of layers or of features. A level's own settings go before those for all levels."""
        keys, written, names = (*keys, f"{kind}s"), section.get(f"{kind}s", {}), {}
        for layer in self.network.layers:
            for name in layer.features if kind == "feature" else (layer.name,):
                for_all_levels = (layer.repeat_of or layer.name) + name.removeprefix(layer.name)
                names[name] = for_all_levels, name
        known = dict.fromkeys(name for pair in names.values() for name in pair)
        for name in (name for name in written if name not in known):
            self.fault((*keys, name), f"there is no {kind} {quoted(name)}; {suggest(name, known)}")
        read = {name: self.settings((*keys, name), specific, kind) for name, specific in written.items()}
        found = {}
        for name, (for_all_levels, _) in names.items():
            general, specific = read.get(for_all_levels, Settings()), read.get(name, Settings())
            passes = {p: getattr(general, p) | getattr(specific, p) for p in PASSES if getattr(general, p)}
            if (merged := general | specific | Settings(**passes)).given:
                found[name] = merged
            prefix = *keys, for_all_levels
            inherited = (
                (place, (*keys, name, *place[len(prefix) :])) for place in self.places if place[: len(prefix)] == prefix
            )
            self.origins |= {level: place for place, level in inherited if level not in self.places}
        return found

    def settings(self, keys: Keys, written: Mapping[str, Any], kind: str) -> Settings:
        """`kind` is layer, feature, update or weight gradient."""
        values = {key: _value(written[key]) for key in _SETTINGS if key in written}
        for key, value in list(values.items()):
            if problem := _misplaced(key, value, kind):
                self.fault((*keys, key), problem)
                del values[key]
            elif key in PASSES:
                values[key] = self.settings((*keys, key), value, "weight gradient" if key == PASSES[2] else "update")
        return Settings(**values)


def _kind_of_operation(name: str) -> str:
    return "weight gradient" if name.startswith(GRADIENT_OF) else "update"


def _misplaced(key: str, value: Any, kind: str) -> str | None:
    is_gradient = kind == "weight gradient"
    if key in LAYER_KEYS and kind != "layer":
        return f'"{key}" holds for whole layers; move it under "layers"'
    if key in PASSES and kind not in ("layer", "feature"):
        return f'these settings are for one pass already; move "{key}" to a feature or a layer'
    if key in GRADIENT_KEYS and not is_gradient:
        return f'"{key}" is for weight gradients; move it under "weight_gradient"'
    if key in UPDATE_KEYS and is_gradient:
        return f'"{key}" is for updates, and not for weight gradients; remove it'
    if key == "registers" and is_gradient and len(value) != 4:
        return "a weight gradient's registers are channels, source channels, rows and columns, as in [4, 2, 1, 3]"
    if key == "registers" and not is_gradient and len(value) != 3:
        return 'an update\'s registers are channels, rows and columns; a list of 4 belongs under "weight_gradient"'
    return None


def _value(written: Any) -> Any:
    """The schema lets 64.0 pass for 64."""
    if isinstance(written, list):
        return tuple(map(_value, written))
    return int(written) if isinstance(written, float) else written
