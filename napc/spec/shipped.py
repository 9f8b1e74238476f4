"""Finds a spec by its path, or by its name among those that come with napc."""

from __future__ import annotations

import os
from importlib import import_module
from pathlib import Path

from napc.spec.errors import Place, SpecError, closest, listing


def find_spec(name_or_path: str | os.PathLike[str]) -> Path:
    """The file that a user means: their own if there is one, else the shipped spec of that bare name."""
    name = os.fspath(name_or_path)
    # Unlike Path's, these tests do not raise on a name that is too long or a folder that is closed.
    exists, is_folder = os.access(name, os.F_OK), os.path.isdir(name)  # noqa: PTH112
    if exists and not is_folder:
        return Path(name)
    folder = Path(import_module("napc.specs").__path__[0])
    shipped = {path.stem: path for path in sorted(folder.glob("*.yaml"))}
    if name in shipped:
        return shipped[name]
    if is_folder:
        raise SpecError(f"{Place(name)}: this is a folder; name a spec's YAML file")
    if match := closest(Path(name).stem, shipped):
        raise SpecError(f'{Place(name)}: no such file; did you mean the shipped spec "{match}"?')
    raise SpecError(
        f"{Place(name)}: no such file; check the path, or name a shipped spec: {listing(list(shipped))}"
    )
