"""Finds a spec or weights by path, or by name among those that come with napc."""

from __future__ import annotations

import os
from importlib import import_module
from pathlib import Path

from napc.spec.errors import Place, SpecError, closest, listing

_WEIGHTS = "weights/*.safetensors"


def find_spec(name_or_path: str | os.PathLike[str]) -> Path:
    """The file that a user means: their own if there is one, else the shipped spec of that bare name."""
    return _find(os.fspath(name_or_path), "*.yaml", "spec", "a spec's YAML file", SpecError)


def find_weights(name_or_path: str | os.PathLike[str]) -> Path:
    """Likewise for a weights file."""
    from napc_runtime import BundleError  # checking a spec never pays for this import

    return _find(os.fspath(name_or_path), _WEIGHTS, "weights file", "a .safetensors file", BundleError)


def shipped_weights(spec: str | os.PathLike[str]) -> Path | None:
    """The weights that come with a shipped spec under its own name. A user's spec of that name has none."""
    path = find_spec(spec).resolve()
    return _shipped(_WEIGHTS).get(path.stem) if path.parent == _folder().resolve() else None


def _folder() -> Path:
    return Path(import_module("napc.specs").__path__[0])


def _shipped(pattern: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted(_folder().glob(pattern))}


def _find(name: str, pattern: str, kind: str, file: str, error: type[Exception]) -> Path:
    # Unlike Path's, these tests do not raise on a name that is too long or a folder that is closed.
    exists, is_folder = os.access(name, os.F_OK), os.path.isdir(name)  # noqa: PTH112
    if exists and not is_folder:
        return Path(name)
    if name in (shipped := _shipped(pattern)):
        return shipped[name]
    if is_folder:
        raise error(f"{Place(name)}: this is a folder; name {file}")
    if match := closest(Path(name).stem, shipped):
        raise error(f'{Place(name)}: no such file; did you mean the shipped {kind} "{match}"?')
    raise error(f"{Place(name)}: no such file; check the path, or name a shipped {kind}: {listing(list(shipped))}")
