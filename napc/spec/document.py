"""A spec as a tree of plain values, each of which knows where it was written."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from napc.spec import limits
from napc.spec.errors import Abandoned, Place, Report, quoted

TOO_DEEP = f"this is nested deeper than the limit of {limits.NESTING} levels; flatten it"
TOO_MANY = f"the spec expands past the limit of {limits.NODES:,} values; load large arrays from a weights file"


@dataclass(eq=False, slots=True)
class Node:
    """A scalar, a list of nodes, or a dict of nodes by text. An alias is the same node as its anchor."""

    data: Any
    place: Place
    report: Report
    key_places: dict[str, Place] | None = None
    # A fault was reported here. Reading the node again, for another copy of a layer say, reports nothing.
    faulty: bool = False

    @property
    def value(self) -> Any:
        if self.faulty:
            raise Abandoned
        return self.data

    def __contains__(self, key: str) -> bool:
        return key in self.value

    def __getitem__(self, key: str) -> Node:
        node: Node = self.value[key]
        return node

    def get(self, key: str, default: Any = None) -> Node:
        """The entry of a mapping, or its default as if it were written at the mapping."""
        return self[key] if key in self else Node(default, self.place, self.report)

    def key_place(self, key: str) -> Place:
        return self.key_places.get(key, self.place) if self.key_places else self.get(key).place

    def fail(self, message: str) -> NoReturn:
        if not self.faulty:
            self.report.add(self.place, message)
        self.faulty = True
        raise Abandoned

    def plain(self) -> Any:
        if isinstance(self.data, dict):
            return {key: node.plain() for key, node in self.data.items()}
        return [node.plain() for node in self.data] if isinstance(self.data, list) else self.data

    def places(self, *keys: str) -> dict[tuple[str, ...], Place]:
        """Where each entry of nested mappings is written, by the keys that lead to it."""
        found: dict[tuple[str, ...], Place] = {}
        for key, node in self.data.items() if isinstance(self.data, dict) else ():
            found |= {(*keys, key): self.key_place(key), **node.places(*keys, key)}
        return found


def describe(value: Any) -> str:
    """A plain value, for "must be ..., not ..."."""
    match value:
        case None:
            return "empty"
        case bool():
            return str(value).lower()
        case str():
            return quoted(value)
        case list():
            return f"a list of {len(value)}" if value else "an empty list"
        case dict():
            return "a mapping" if value else "an empty mapping"
    return f"{value:.12g}"


def scalar_node(value: Any, place: Place, report: Report) -> Node:
    if isinstance(value, int | float) and not abs(value) <= limits.NUMBER:
        report.add(place, f"this number is not finite in float32; write one within +-{limits.NUMBER:.2g}")
        return Node(0, place, report, faulty=True)
    return Node(value, place, report)


def from_mapping(spec: Mapping[str, Any], report: Report) -> Node:
    """The tree of a spec that was built in Python. Tuples and NumPy arrays count as lists."""
    nodes = 0

    def convert(value: Any, path: str, depth: int) -> Node:
        nonlocal nodes
        place = Place(path or "spec")
        nodes += 1
        if nodes + (value.size if isinstance(value, np.ndarray) else 0) > limits.NODES:
            raise report.stop(place, TOO_MANY)
        if depth > limits.NESTING:
            raise report.stop(place, TOO_DEEP)
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if isinstance(value, Mapping):
            entries = {}
            for key, item in value.items():
                if not isinstance(key, str):
                    raise report.stop(place, f"the key {key!r} is not text; put it in quotes")
                step = key if key.isidentifier() else quoted(key)
                entries[key] = convert(item, f"{path}.{step}" if path else step, depth + 1)
            return Node(entries, place, report)
        if isinstance(value, list | tuple):
            return Node([convert(v, f"{path}[{i}]", depth + 1) for i, v in enumerate(value)], place, report)
        if value is None or isinstance(value, str | int | float | os.PathLike):
            return scalar_node(os.fspath(value) if isinstance(value, os.PathLike) else value, place, report)
        report.add(place, f"a spec cannot hold a {type(value).__name__}; use numbers, text, lists and dicts")
        return Node(None, place, report, faulty=True)

    return convert(spec, "", 0)
