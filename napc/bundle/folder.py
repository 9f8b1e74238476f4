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

from napc_runtime.bundle import MANIFEST, TABLES, WEIGHTS, Bundle, checksum, file_checksum, source_file
from napc_runtime.errors import ArgumentError, BundleError
from napc_runtime.files import replacing
from napc_runtime.parameters import Parameters


class Written(NamedTuple):
    manifest: Mapping[str, Any]
    set_aside: Mapping[Path, Path]  # where earlier weights and edited files are now, if others took their place


def write_bundle(bundle: Bundle, folder: Path, weights: Path | None = None, overwrite: bool = False) -> Written:
    """Makes `folder`, or replaces the bundle in it whole. The same arguments give the same bytes.

    Only generated files are ever dropped, and edited ones only with `overwrite`. Without `weights`, those already
    in the folder stay in use.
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

        replaced = sorted({*generated, *files})
        kept = [] if overwrite else [name for name in replaced if _is_edited(folder, name, generated, files)]
        if weights and earlier and earlier.exists() and filecmp.cmp(weights, earlier, shallow=False):
            weights = None
        elif weights and earlier:
            kept.append(WEIGHTS)
        aside = {name: _free_name(folder, name) for name in kept}
        place.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".napc-", dir=place.parent) as scratch:
            new = Path(scratch, "new")
            if place.exists():
                _copy_except(place, new, {*replaced} - {*kept})
            for name, other in aside.items():
                (new / name).rename(new / other)
            if weights:
                files[WEIGHTS] = weights.read_bytes()
            _fill(new, files, folder)
            _remove_empty_folders(new, generated)
            if weights:
                shutil.copymode(weights, new / WEIGHTS)  # as private as the original
            _swap(new, place, Path(scratch, "old"))
    except OSError as error:
        raise ArgumentError(f"cannot write the bundle {folder}: {error.strerror or error}") from None
    return Written(manifest, {folder / name: folder / other for name, other in aside.items()})


def check_weights(bundle: Bundle, weights: Path) -> None:
    """Raises `BundleError` unless the file holds exactly this network's parameters."""
    Parameters(bundle.manifest["parameters"], bundle.manifest.get("migrate")).load(weights)


def _contents(bundle: Bundle, trained: bool) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest, and each generated file by its path in the folder."""
    files = dict(bundle.binaries)
    plans = []
    tables = {f"start/{name}": array for name, array in bundle.start.items()}
    for plan in bundle.manifest["plans"]:
        target, name = plan["target"], plan["name"]
        code = bundle.code(target, name)
        plans.append({**plan, **code.plan})
        files |= {path: text.encode() for path, text in code.files.items()}
        tables |= {f"{target}/{name}/{key}": table for key, table in code.tables.items()}
    files[TABLES] = _npz(tables)
    sums = {name: file_checksum(name, content) for name, content in files.items()}
    manifest = {**bundle.manifest, "plans": plans, "trained": trained, "files": sums}
    manifest["checksum"] = checksum(manifest)
    return manifest, {**files, MANIFEST: _json(manifest).encode()}


def _json(manifest: Mapping[str, Any]) -> str:
    """A line for each key, and for each plan."""
    values = {key: json.dumps(value) for key, value in manifest.items() if key != "plans"}
    values["plans"] = "[\n" + ",\n".join(json.dumps(plan, separators=(",", ":")) for plan in manifest["plans"]) + "\n]"
    return "{\n" + ",\n".join(f'"{key}": {values[key]}' for key in manifest) + "\n}\n"


def _npz(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    """As `numpy.savez_compressed`, but at zlib's quickest level, which packs these tables as tightly."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(member, array)
    return content.getvalue()


def _generated_files(folder: Path) -> Mapping[str, str]:
    """The checksums of what an earlier compilation wrote here. Refuses a folder that is neither empty nor a bundle."""
    if not folder.exists() or not any(folder.iterdir()):
        return {}
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        manifest = json.loads(content := (folder / MANIFEST).read_bytes())
        if manifest["plans"] and TABLES in manifest["files"]:
            sums = {name: found for name, found in dict(manifest["files"]).items() if _lies_inside(name)}
            if manifest.pop("checksum", None) == checksum(manifest):
                sums[MANIFEST] = checksum(content)
            return sums
    # Compiling again is the cure for a damaged manifest, so the other files must be enough to tell.
    if (folder / TABLES).exists() and any(folder.glob(source_file("cpu", "run_*"))):
        return {}
    raise ArgumentError(f"{folder} holds other files and is not a bundle; name a new or an empty folder")


def _lies_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def _is_edited(folder: Path, name: str, generated: Mapping[str, str], files: Mapping[str, bytes]) -> bool:
    """Whether something is there that neither the earlier compilation wrote, nor this one would."""
    path = folder / name
    if not path.is_file():
        return os.path.lexists(path)
    unedited = generated.get(name), file_checksum(name, files.get(name, b""))
    return file_checksum(name, path.read_bytes()) not in unedited


def _free_name(folder: Path, name: str) -> str:
    path = Path(name)
    names = (str(path.with_suffix(f".old{n}{path.suffix}")) for n in count(1))
    return next(other for other in names if not os.path.lexists(folder / other))


def _fill(new: Path, files: Mapping[str, bytes], folder: Path) -> None:
    try:
        for name, content in files.items():
            if (new / name).parent.is_symlink():  # a write would go through to the earlier files
                raise ArgumentError(f"{folder / Path(name).parent} is a link; move it away")
            with replacing(new / name) as file:
                file.write(content)
    except ArgumentError as error:
        raise ArgumentError(str(error).replace(str(new), str(folder))) from None


def _remove_empty_folders(new: Path, generated: Collection[str]) -> None:
    """Those that held only files of the earlier compilation, such as prebuilt kernels."""
    for parent in sorted({parent for name in generated for parent in Path(name).parents[:-1]}, reverse=True):
        with suppress(OSError):
            (new / parent).rmdir()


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
