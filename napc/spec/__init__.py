"""The front end: a YAML spec, or the same thing as a mapping, becomes a checked `Network`."""

from __future__ import annotations

from collections.abc import Mapping
from os import PathLike
from typing import Any

from napc.spec.errors import SpecError
from napc.spec.network import Network
from napc.spec.parameters import initial_parameters
from napc.spec.shipped import find_spec, find_weights, shipped_weights

__all__ = [
    "Network",
    "SpecError",
    "find_spec",
    "find_weights",
    "initial_parameters",
    "load_network",
    "shipped_weights",
]


def load_network(
    source: str | PathLike[str] | Mapping[str, Any], constants: Mapping[str, float] | None = None
) -> Network:
    """Reads and checks a spec: a file, a shipped spec's name or a mapping. `constants` override its own.

    Raises `SpecError` with every error that does not follow from another.
    """
    # Imported late, so that the stages that only take a Network do not load the parsers.
    from napc.spec.load import load

    return load(source, constants or {})
