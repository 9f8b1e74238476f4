"""Reads the examples of one input, target or mask: pictures, .npy, .npz, IDX, or arrays."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napc.learn.data.array_files import read_array
from napc.learn.data.labels import Examples, are_labels, check_shades, label_maps, parts
from napc.learn.data.picture_files import Pictures, find_pictures
from napc_runtime import ArgumentError

_LARGEST = np.finfo(np.float32).max


@dataclass(frozen=True)
class Slot:
    """What the examples are for."""

    role: str  # input, target or mask
    name: str
    channels: int
    scale: int | None  # of its layer
    range: tuple[float, float] = (0, 1)  # what black and white become, which undoes how an output is drawn
    of_probabilities: bool = False
    one_class_each: bool = False
    may_be_labels: bool = True
    of_clips: bool = False  # a file's pages are the frames of one example


@dataclass(frozen=True)
class Column:
    what: str  # for messages, such as: target "clean" in digits.npy
    examples: Examples  # each [C, H, W] or [T, C, H, W]
    scale: int | None
    white: int = 1  # the stored value that stands for 1
    files: Mapping[str, str] | None = None  # for pictures: their places, by the names that pair them, in order
    range: tuple[float, float] = (0, 1)  # what 0 and 1 become
    classes: int | None = None  # for labels, which are stored as one channel: the channels that they stand for
    ignores: bool = False  # some of the labels are IGNORED

    def example(self, number: int) -> str:
        return list(self.files.values())[number] if self.files else f"example {number} of {self.what}"


def read_column(source: Any, slot: Slot) -> Column:
    what = f'{slot.role} "{slot.name}"'
    if not isinstance(source, str | os.PathLike):
        return _checked(_of_arrays(source, slot, what), slot)
    path = os.fspath(source)
    what += f" in {path}"
    if (pictures := find_pictures(path, slot.of_clips)) is None:
        return _checked(_of_arrays(read_array(path, slot.name), slot, what), slot)
    return _checked(_of_pictures(pictures, slot, what), slot)


def _of_pictures(pictures: Pictures, slot: Slot, what: str) -> Column:
    channels = 1 if slot.role == "mask" else slot.channels
    of_clips, may_be_labels = slot.of_clips and pictures.have_frames, slot.may_be_labels and slot.scale is not None
    places = pictures.places([1] * len(pictures.files))
    if of_clips and pictures.are_arrays:
        mapped = [read_array(str(file), slot.name) for file in pictures.files.values()]
        return replace(_of_arrays(mapped, slot, what, stacked=False), files=places)
    if may_be_labels and not of_clips and (maps := label_maps(pictures.rasters(), channels, slot.one_class_each, what)):
        return replace(_of_arrays(maps, slot, what), files=pictures.places(pictures.page_counts()))
    if of_clips:
        pages = pictures.clips(channels, what)
    else:
        by_file = pictures.pages(channels, what)
        pages, places = [page for own in by_file for page in own], pictures.places(map(len, by_file))
    shaded, examples = {page.has_shades for page in pages}, [page.planes for page in pages]
    if slot.range != (0, 1) and len(shaded) > 1:
        raise ArgumentError(
            f"{what} mixes pictures, whose black and white become {list(slot.range)}, with floats, which keep "
            "their values; convert the examples to one kind"
        )
    if may_be_labels and shaded == {True}:
        check_shades(examples, 1, what)
    return Column(what, examples, slot.scale, 1, places, slot.range if True in shaded else (0, 1))


def _of_arrays(source: Any, slot: Slot, what: str, stacked: bool = True) -> Column:
    """Without `stacked`, a list's examples stay apart even if they are alike, and so stay mapped."""
    try:
        # Examples in a list may differ in size.
        is_list = isinstance(source, list | tuple) and (not stacked or len({np.shape(item) for item in source}) > 1)
        given = [np.asarray(item)[None] for item in source] if is_list else [np.asarray(source)]
    except (RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{what} is not an array of numbers in the computer's main memory: {error}") from None
    arrays = [_with_all_axes(array, what, slot) for array in given]
    if len(types := {array.dtype.name for array in arrays}) > 1:
        raise ArgumentError(f"{what} mixes the types {', '.join(sorted(types))}; convert the examples to one")
    examples, kind = [array[0] for array in arrays] if is_list else arrays[0], arrays[0].dtype
    column = Column(what, examples, slot.scale, range=(0, 1) if kind.kind == "f" else slot.range)
    if kind.kind in "fb":
        return column
    if slot.channels == 1 or all(array.ndim == (1 if slot.scale is None else 3) for array in given):
        labelled, ignores = are_labels(examples, slot.channels, slot.role, what)
        if labelled:
            return replace(column, classes=slot.channels, ignores=ignores)
    if all(array.min() >= 0 and array.max() <= 1 for array in arrays):
        return column
    if kind.name not in ("uint8", "uint16"):
        raise ArgumentError(f"{what} has type {kind}, whose white is unknown; convert it to floats, uint8 or uint16")
    white = int(np.iinfo(kind).max)
    if slot.may_be_labels:
        check_shades(examples, white, what)
    return replace(column, white=white)


def _with_all_axes(array: NDArray[Any], what: str, slot: Slot) -> NDArray[Any]:
    if array.dtype.kind not in "fiub" or not array.size:
        raise ArgumentError(f"{what} holds no numbers: its type is {array.dtype} and its shape {list(array.shape)}")
    is_global = slot.scale is None
    if array.ndim == (1 if is_global else 3):  # no channel axis
        array = array[:, None]
    if is_global and array.ndim in (2, 3):
        array = array[..., None, None]
    if array.ndim not in (4, 5):
        forms = "[N], [N, C] or [N, T, C]" if is_global else "[N, H, W], [N, C, H, W] or [N, T, C, H, W]"
        raise ArgumentError(f"{what} has shape {list(array.shape)}; expected {forms}")
    return array


def _checked(column: Column, slot: Slot) -> Column:
    first = column.examples[0].shape
    if first[-3] != slot.channels and not (first[-3] == 1 and (column.classes or slot.role == "mask")):
        found = f"{first[-3]} channels, and needs {slot.channels}"
        raise ArgumentError(f"{column.what} has {found}; lay it out as [N, C, H, W]")
    if column.scale is None and first[-2:] != (1, 1):
        raise ArgumentError(f"{column.what} has {first[-2]} by {first[-1]} cells, but a global layer has one")
    shared = slice(-3, -2) if slot.of_clips else slice(None, -2)  # the axes in which all examples are alike
    for number, example in enumerate(() if isinstance(column.examples, np.ndarray) else column.examples):
        if example.ndim != len(first) or example.shape[shared] != first[shared]:
            raise ArgumentError(
                f"{column.example(number)} has shape {list(example.shape)}, and the first {list(first)}; "
                "only heights and widths may differ, and with `frames` set, lengths"
            )
    for start, part in parts(column.examples, spooled=False):  # which are shades from 0 to 1
        if part.dtype.kind == "f":
            good = np.isfinite(part) if part.itemsize <= 4 else abs(part) <= _LARGEST
            if slot.role == "mask":
                good &= part >= 0
            if not good.all():
                number = start + int(good.reshape(len(part), -1).all(axis=1).argmin())
                fault = "a NaN, an infinity or a negative weight" if slot.role == "mask" else "a NaN or an infinity"
                raise ArgumentError(f"{column.example(number)} holds {fault}; repair it or leave it out")
            if slot.of_probabilities and not 0 <= part.min() <= part.max() <= 1:
                found = f"the values {part.min():g} to {part.max():g}"
                raise ArgumentError(f"{column.what} has {found}, and its loss needs 0 to 1; scale them")
    return column
