"""A spec's mapping as YAML, laid out like the shipped ones: a feature on one line where it fits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

_WIDTH = 120


def spec_text(spec: Mapping[str, Any]) -> str:
    return "".join(f"{line}\n" for line in _block(spec, ""))


def _flow(value: Any, width: float = math.inf) -> str:
    text = yaml.safe_dump(value, default_flow_style=True, sort_keys=False, width=width)
    return text.removesuffix("\n...\n").strip().replace("'", '"')  # no name or expression holds a quote or a backslash


def _block(mapping: Mapping[str, Any], indent: str) -> Iterator[str]:
    for key, value in mapping.items():
        start = f"{indent}{_flow(key)}:"
        if key in ("layers", "features") and isinstance(value, list) and isinstance(value[0], dict):
            yield start
            for item in value:
                if key == "features" and len(line := f"{indent}  - {_flow(item)}") <= _WIDTH:
                    yield line
                else:
                    first, *others = _block(item, indent + "    ")
                    yield from (f"{indent}  - {first.lstrip()}", *others)
        elif len(line := f"{start} {_flow(value)}") <= _WIDTH:
            yield line
        elif isinstance(value, dict):
            yield start
            yield from _block(value, indent + "  ")
        else:
            first, *others = _flow(value, max(_WIDTH - len(start) - 24, 40)).splitlines()
            yield from (f"{start} {first}", *(f"{indent}{line}" for line in others))
