"""Writes a bundle as the folder that `napc_runtime.bundle.read_bundle` reads."""

from __future__ import annotations

import filecmp
import io
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from napc_runtime.bundle import MANIFEST, TABLES, WEIGHTS, Bundle, checksum, source_file
from napc_runtime.errors import ArgumentError, BundleError
from napc_runtime.parameters import Parameters


class Written(NamedTuple):
    manifest: Mapping[str, Any]
    set_aside: Path | None  # where the folder's earlier weights are now, if others took their place


def write_bundle(bundle: Bundle, folder: Path, weights: Path | None = None) -> Written:
    """Makes `folder`, or replaces the bundle in it whole. The same arguments give the same bytes.

    Only generated files are ever dropped. Without `weights`, those already in the folder stay in use.
    """
    try:
        place = folder.resolve()
        generated = _generated_files(folder)
        if Path.cwd().is_relative_to(place):
            raise ArgumentError(f"{folder} is in use as the current folder; write the bundle to another")
        earlier = folder / WEIGHTS if os.path.lexists(folder / WEIGHTS) else None
        if weights:
            check_weights(bundle, weights)
        elif earlier:
            try:
                check_weights(bundle, earlier)
            except BundleError as error:
                raise BundleError(f"{error}; move that file away, or pass --weights") from None
        manifest, files = _contents(bundle, trained=bool(weights or earlier))

        aside = None
        if weights and earlier and earlier.exists() and filecmp.cmp(weights, earlier, shallow=False):
            weights = None
        elif weights and earlier:
            names = (earlier.with_suffix(f".old{n}.safetensors") for n in count(1))
            aside = next(name for name in names if not os.path.lexists(name))
        place.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".napc-", dir=place.parent) as scratch:
            new = Path(scratch, "new")
            if place.exists():
                _copy_except(place, new, {*generated, *files})
            if aside:
                (new / WEIGHTS).rename(new / aside.name)
            if weights:
                new.mkdir(exist_ok=True)
                shutil.copy(weights, new / WEIGHTS)  # as private as the original
            for name, content in files.items():
                (new / name).parent.mkdir(parents=True, exist_ok=True)
                (new / name).write_bytes(content)
            _swap(new, place, Path(scratch, "old"))
    except OSError as error:
        raise ArgumentError(f"cannot write the bundle {folder}: {error.strerror or error}") from None
    return Written(manifest, aside)


def check_weights(bundle: Bundle, weights: Path) -> None:
    """Raises `BundleError` unless the file holds exactly this network's parameters."""
    Parameters(bundle.manifest["parameters"]).load(weights)


def _contents(bundle: Bundle, trained: bool) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest, and each generated file by its path in the folder."""
    files, plans = {}, []
    tables = {f"start/{name}": array for name, array in bundle.start.items()}
    for plan in bundle.manifest["plans"]:
        target, name = plan["target"], plan["name"]
        code = bundle.code(target, name)
        plans.append({**plan, **code.plan})
        files[source_file(target, name)] = code.source.encode()
        tables |= {f"{target}/{name}/{key}": table for key, table in code.tables.items()}
    files[TABLES] = _npz(tables)
    sums = {name: checksum(content) for name, content in files.items()}
    manifest = {**bundle.manifest, "plans": plans, "trained": trained, "files": sums}
    manifest["checksum"] = checksum(manifest)
    return manifest, {**files, MANIFEST: (json.dumps(manifest, indent=1) + "\n").encode()}


def _npz(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    """As `numpy.savez_compressed`, but at zlib's quickest level, which packs these tables as tightly."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(member, array)
    return content.getvalue()


def _generated_files(folder: Path) -> Collection[str]:
    """What an earlier compilation wrote here. Refuses a folder that is neither empty nor a bundle."""
    if not folder.exists() or not any(folder.iterdir()):
        return ()
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["plans"] and TABLES in manifest["files"]:
            return [*map(str, manifest["files"])]
    # Compiling again is the cure for a damaged manifest, so the other files must be enough to tell.
    if (folder / TABLES).exists() and any(folder.glob(source_file("cpu", "run_*"))):
        return ()
    raise ArgumentError(f"{folder} holds other files and is not a bundle; name a new or an empty folder")


def _copy_except(source: Path, copy: Path, left: Collection[str]) -> None:
    def ignored(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name).relative_to(source).as_posix() in left]

    def keep(file: str, to: str) -> None:
        """As the same file, since a program may have it open."""
        try:
            os.link(file, to)
        except OSError:  # some file systems have no links
            shutil.copy2(file, to)

    shutil.copytree(source, copy, symlinks=True, ignore=ignored, copy_function=keep)


def _swap(new: Path, place: Path, old: Path) -> None:
    """A folder cannot be renamed onto a full one, so that one steps aside, and returns if this fails."""
    try:
        if place.exists():
            place.rename(old)
        new.rename(place)
    finally:
        if old.exists() and not place.exists():
            old.rename(place)
