"""Reads the examples of one input, target or mask: pictures, .npy, .npz, IDX, or arrays."""

from __future__ import annotations

import glob
import gzip
import os
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napc.images import is_picture, read_labels, read_planes
from napc_runtime import ArgumentError

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_SCANNED_VALUES = 1 << 22  # at once, so that a mapped file is never in memory as a whole


@dataclass(frozen=True)
class Column:
    what: str  # for messages, such as: target "clean" in digits.npy
    examples: NDArray[Any] | Sequence[NDArray[Any]]  # each [C, H, W] or [T, C, H, W]
    scale: int | None  # of its layer
    white: int = 1  # the stored value that stands for 1
    files: Mapping[str, Path] | None = None  # for pictures, by the names that pair them, in order
    range: tuple[float, float] = (0, 1)  # what 0 and 1 become in a target, which undoes how an output is drawn

    def example(self, number: int) -> str:
        return str(list(self.files.values())[number]) if self.files else f"example {number} of {self.what}"


def read_column(source: Any, role: str, name: str, described: Mapping[str, Any]) -> Column:
    """`role` is input, target or mask, and `described` the network's entry for that input or output."""
    what, files = f'{role} "{name}"', None
    drawn = tuple(described["range"]) if role == "target" else (0, 1)
    if isinstance(source, str | os.PathLike):
        path = os.fspath(source)
        what += f" in {path}"
        channels = 1 if role == "mask" else described["channels"]
        if (files := _picture_files(path)) is None:
            source = _read_array(path, name)
        elif role == "input" or not described["scale"] or not (source := _label_maps(files.values(), channels)):
            pictures, shaded = zip(*(read_planes(file, channels) for file in files.values()), strict=True)
            if drawn != (0, 1) and len(set(shaded)) > 1:
                raise ArgumentError(
                    f"{what} mixes pictures, whose black and white become {list(drawn)}, with floats, which keep "
                    "their values; convert the examples to one kind"
                )
            column = Column(what, pictures, described["scale"], 1, files, drawn if shaded[0] else (0, 1))
            return _checked(column, role, described)
    try:
        # Examples in a list may differ in size.
        is_list = isinstance(source, list | tuple) and len({np.shape(item) for item in source}) > 1
        arrays = [np.asarray(item)[None] for item in source] if is_list else [np.asarray(source)]
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{what} is not an array of numbers in the computer's main memory: {error}") from None
    arrays, white = _scaled([_with_all_axes(array, what, role, described) for array in arrays], what)
    examples = [array[0] for array in arrays] if is_list else arrays[0]
    column = Column(what, examples, described["scale"], white, files, (0, 1) if arrays[0].dtype.kind == "f" else drawn)
    return _checked(column, role, described)


def read_idx(path: Path) -> NDArray[Any]:
    """MNIST's format, plain or gzipped."""
    content = path.read_bytes()
    content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _IDX_TYPES:
        raise ValueError("it is not a picture, a .npy or .npz file, or IDX")
    shape = np.frombuffer(content, ">u4", content[3], offset=4)
    return np.frombuffer(content, _IDX_TYPES[content[2]], offset=4 + shape.nbytes).reshape(shape)


def _picture_files(path: str) -> dict[str, Path] | None:
    """The pictures of a folder by their stems, or of a pattern by what its * stands for. None for an array's file."""
    before, star, after = Path(path).name.partition("*")
    if os.path.isdir(path):  # noqa: PTH112 (unlike Path's, it does not raise on a name that is too long)
        folder, before, after = Path(path), "", ""
    elif star:
        folder = Path(path).parent
    else:
        return {"": Path(path)} if is_picture(Path(path)) and not path.lower().endswith(".npy") else None
    namesakes = defaultdict(list)
    for file in folder.glob(f"{glob.escape(before)}*{glob.escape(after)}"):
        if is_picture(file) and not file.name.startswith(".") and not file.is_dir():
            key = (file.name.removesuffix(after) if Path(f"_{after}").suffix else file.stem).removeprefix(before)
            namesakes[key].append(file)
    # a.png and a.jpg keep their suffixes.
    files = {key + file.suffix * (len(same) > 1): file for key, same in namesakes.items() for file in same}
    if not files:
        raise ArgumentError(f"{path}: there is no picture here; name a folder of PNG, JPEG, TIFF or .npy files")
    return {key: files[key] for key in sorted(files, key=_counting)}


def _label_maps(files: Iterable[Path], channels: int) -> list[NDArray[Any]]:
    """Empty unless all hold class numbers (for one channel, 0 and 1), which as shades would be all but black."""
    maps = []
    for file in files:
        if (labels := read_labels(file, max(channels, 2))) is None:
            return []
        maps.append(labels)
    return maps if any(labels.any() for labels in maps) else []


def _counting(name: str) -> tuple[list[int | str], str]:
    """Sorts 9 before 10, as the rows of an array that goes with the pictures are."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", name))], name


def _read_array(path: str, name: str) -> NDArray[Any]:
    try:
        if archive := re.fullmatch(r"(.*\.npz)(?::(.*))?", path, re.IGNORECASE):
            with Path(archive[1]).open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
                key = archive[2] or (arrays.files[0] if len(arrays) == 1 else name)
                if key not in arrays:
                    raise ValueError(f'it has no array "{key}"; write {archive[1]}:KEY with one of {arrays.files}')
                return np.asarray(arrays[key])
        if path.lower().endswith(".npy"):
            return np.lib.format.open_memmap(path, "r")
        return read_idx(Path(path))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ArgumentError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _with_all_axes(array: NDArray[Any], what: str, role: str, described: Mapping[str, Any]) -> NDArray[Any]:
    if array.dtype.kind not in "fiub" or not array.size:
        raise ArgumentError(f"{what} holds no numbers: its type is {array.dtype} and its shape {list(array.shape)}")
    classes, is_global = described["channels"], described["scale"] is None
    if array.ndim == (1 if is_global else 3):  # no channel axis
        if role != "mask" and classes > 1 and array.dtype.kind in "iu":
            if not 0 <= array.min() <= array.max() < classes:
                found = f"the labels {array.min()} to {array.max()}"
                raise ArgumentError(f"{what} has {found}, and there are {classes} channels; number them from 0")
            array = np.moveaxis(array[..., None] == np.arange(classes), -1, 1)
        else:
            array = array[:, None]
    if is_global and array.ndim in (2, 3):
        array = array[..., None, None]
    if array.ndim not in (4, 5):
        forms = "[N], [N, C] or [N, T, C]" if is_global else "[N, H, W], [N, C, H, W] or [N, T, C, H, W]"
        raise ArgumentError(f"{what} has shape {list(array.shape)}; expected {forms}")
    return array


def _scaled(arrays: list[NDArray[Any]], what: str) -> tuple[list[NDArray[Any]], int]:
    """The arrays, and the value of white in them."""
    if len(types := {array.dtype.name for array in arrays}) > 1:
        raise ArgumentError(f"{what} mixes the types {', '.join(sorted(types))}; convert the examples to one")
    kind = arrays[0].dtype
    if kind.kind in "fb" or all(array.min() >= 0 and array.max() <= 1 for array in arrays):
        return arrays, 1
    if kind.name not in ("uint8", "uint16"):
        raise ArgumentError(f"{what} has type {kind}, whose white is unknown; convert it to floats, uint8 or uint16")
    return arrays, int(np.iinfo(kind).max)


def _checked(column: Column, role: str, described: Mapping[str, Any]) -> Column:
    examples, channels = column.examples, described["channels"]
    first = examples[0].shape
    if first[-3] != channels and (role, first[-3]) != ("mask", 1):
        raise ArgumentError(f"{column.what} has {first[-3]} channels, and needs {channels}; lay it out as [N, C, H, W]")
    if column.scale is None and first[-2:] != (1, 1):
        raise ArgumentError(f"{column.what} has {first[-2]} by {first[-1]} cells, but a global layer has one")
    step = max(1, _SCANNED_VALUES // examples[0].size) if isinstance(examples, np.ndarray) else 1
    for start in range(0, len(examples), step):
        part = np.asarray(examples[start : start + step])
        if part.shape[1:-2] != first[:-2]:
            shapes = f"{list(part.shape[1:])}, and the first {list(first)}"
            raise ArgumentError(f"{column.example(start)} has shape {shapes}; only heights and widths may differ")
        if part.dtype.kind == "f":
            good = np.isfinite(part) & (part >= 0) if role == "mask" else np.isfinite(part)
            if not good.all():
                number = start + int(good.reshape(len(part), -1).all(axis=1).argmin())
                fault = "a NaN, an infinity or a negative weight" if role == "mask" else "a NaN or an infinity"
                raise ArgumentError(f"{column.example(number)} holds {fault}; repair it or leave it out")
            if described.get("is_probability") and not 0 <= part.min() <= part.max() <= 1:
                found = f"the values {part.min():g} to {part.max():g}"
                raise ArgumentError(f"{column.what} has {found}, and its loss needs 0 to 1; scale them")
    return column
