"""A layout as users write it: a spec's `layout` section, a file of its own, or a mapping."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import asdict
from math import ceil, prod
from os import PathLike
from pathlib import Path
from typing import Any

from napc.bundle.layout_limits import Keys, faults
from napc.schedule.gpu_machine import MOST_THREADS, TILED_THREADS, WARP
from napc.schedule.layout import LayerLayout, Layout, TargetLayout
from napc.spec.errors import Place, Report, quoted, suggest
from napc.spec.network import Network

LayoutSource = str | PathLike[str] | Mapping[str, Any] | Layout

TARGETS = ("cpu", "cuda")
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
        # A plan that another setting selects is written nowhere.
        reader.report.add(places.get(reader.origins.get(keys, keys), places[keys[:1]]), message)
    if reader.report.errors:
        raise reader.report.error()
    return result


def as_written(layout: Layout) -> dict[str, Any]:
    """The mapping that `load_layout` reads back as this layout."""

    def given(settings: Mapping[str, Any]) -> dict[str, Any]:
        return {k: list(v) if isinstance(v, tuple) else v for k, v in settings.items() if v not in (None, {})}

    def section(own: TargetLayout) -> dict[str, Any]:
        layers = given({name: given(asdict(layer)) for name, layer in own.layers.items()})
        whole = {"plan": own.plan, "threads": own.threads, "history": own.history}
        return given({**whole, **asdict(own.default), "layers": layers})

    sections = {target: section(layout.of(target)) for target in TARGETS}
    return given({"history": layout.history, "memory": layout.memory, **sections})


def _read(source: str | PathLike[str] | Mapping[str, Any]) -> tuple[dict[str, Any], dict[Keys, Place]]:
    # Imported late, so that a network without a layout does not load the parsers.
    from napc.spec.document import from_mapping
    from napc.spec.schema import check_schema
    from napc.spec.yaml_reader import read_yaml

    report = Report()
    if isinstance(source, str | PathLike):
        root = read_yaml(Path(source), report, 'the layout is empty; it needs at least "napc: 1"')
        if isinstance(root.data, dict) and "outputs" in root.data:
            raise report.stop(root.place, "this is a spec, not a layout; a layout file has the keys cpu and cuda")
        if isinstance(root.data, dict) and "napc" not in root.data:
            report.add(root.place, 'the key "napc" is missing; start the file with "napc: 1", its version')
    else:
        root = from_mapping({"layout": source}, report)["layout"]
    check_schema(root, "layout")
    if report.errors:
        raise report.error()
    return root.plain(), root.places()


class _Reader:
    """Turns a mapping that has passed the schema into a `Layout`."""

    def __init__(self, network: Network, places: Mapping[Keys, Place]) -> None:
        self.network, self.places, self.report = network, places, Report()
        self.origins: dict[Keys, Keys] = {}  # where a level's setting is written

    def layout(self, written: Mapping[str, Any]) -> Layout:
        cpu, cuda = (self.target(target, written.get(target, {})) for target in TARGETS)
        return Layout(cpu, cuda, _whole(written.get("history")), self.memory(written.get("memory")))

    def memory(self, written: int | str | None) -> int | None:
        if not isinstance(written, str):
            return _whole(written)
        match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *([a-z]*)", written.lower())
        if match and match[2] in _UNITS:
            return int(float(match[1]) * _UNITS[match[2]])
        units = "write a number and one of kB, MB, GB, KiB, MiB or GiB, as in 512 MB"
        self.report.add(self.places["memory",], f"{quoted(written)} is not an amount of memory; {units}")
        return None

    def target(self, target: str, written: Mapping[str, Any]) -> TargetLayout:
        default, layers = _layer(written), self.layers(target, written.get("layers", {}))
        plan, threads = written.get("plan"), _whole(written.get("threads"))
        # A setting that belongs to one plan selects it, or some calls would go without it.
        if tiles := [prod(layer.tile) for layer in (default, *layers.values()) if layer.tile]:
            plan = plan or "tiled"
            threads = threads or min(max(ceil(max(tiles) / WARP) * WARP, TILED_THREADS), MOST_THREADS)
        if target == "cpu" and any(layer.channel_order == "hwc" for layer in (default, *layers.values())):
            plan = plan or "examples"
        return TargetLayout(plan, threads, default, layers, _whole(written.get("history")))

    def layers(self, target: str, written: Mapping[str, Any]) -> dict[str, LayerLayout]:
        """A level's own settings go before those for all levels."""
        names = [name for layer in self.network.layers for name in (layer.repeat_of, layer.name) if name]
        for name in written:
            if name not in names:
                fix = suggest(name, dict.fromkeys(names))
                self.report.add(self.places[target, "layers", name], f"there is no layer {quoted(name)}; {fix}")
        layers = {}
        for layer in self.network.layers:
            origin = {key: name for name in (layer.repeat_of, layer.name) if name for key in written.get(name, {})}
            self.origins |= {(target, "layers", layer.name, k): (target, "layers", n, k) for k, n in origin.items()}
            if origin:
                layers[layer.name] = _layer({key: written[name][key] for key, name in origin.items()})
        return layers


def _layer(written: Mapping[str, Any]) -> LayerLayout:
    lists: dict[str, Any] = {key: tuple(map(int, written[key])) for key in ("registers", "tile") if key in written}
    return LayerLayout(**lists, channel_order=written.get("channel_order"), fuse=written.get("fuse"))


def _whole(number: float | None) -> int | None:
    """The schema lets 64.0 pass for 64."""
    return None if number is None else int(number)
