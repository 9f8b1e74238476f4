"""Tells class labels from shades. Read as shades, labels are all but black, and a network would learn just that."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napc.images.raster import Raster
from napc.learn.data.spool import Spooled
from napc_runtime import ArgumentError

Examples = NDArray[Any] | Sequence[NDArray[Any]]

IGNORED = 255  # the label of a cell that does not count
_FEW_VALUES, _DARK = 32, 1 / 8  # at most so many values, and all but white below this shade, are not a picture
_STRAY_SHARE = 0.1  # of the cells labelled 1; more ignored ones than this, in maps without a 1, may well be white
_SCANNED_VALUES = 1 << 22  # at once, so that a mapped file is never in memory as a whole


def parts(examples: Examples, spooled: bool = True) -> Iterator[tuple[int, NDArray[Any]]]:
    """A few examples, or a few frames of one, at a time; with the number of the first example."""
    step = _SCANNED_VALUES // examples[0].size if isinstance(examples, np.ndarray) else 0
    for start in range(0, len(examples), step or 1):
        if step:
            yield start, np.asarray(examples[start : start + step])
            continue
        example = examples[start]
        if isinstance(example, Spooled):
            for page in example.pages if spooled else ():
                yield start, np.asarray(replace(example, pages=[page]))[None]
            continue
        frames = max(1, _SCANNED_VALUES // example[0].size) if example.ndim == 4 else len(example)
        for frame in range(0, len(example), frames):
            yield start, example[None, frame : frame + frames]


def label_maps(rasters: Iterable[Raster], channels: int, one_class_each: bool, what: str) -> list[NDArray[Any]]:
    """The `[H, W]` labels of each page, or none if they are pictures. `one_class_each` is the softmax's demand."""
    classes = max(channels, 2)
    may_be_pictures = channels in (1, 3, 4) and not one_class_each
    pages, colours = [], set()
    for raster in rasters:
        if raster.samples.shape[2:] != (1,) or raster.samples.dtype.kind not in "iub" or not raster.samples.size:
            return []
        numbers = np.array(raster.samples[..., 0])
        if len(used := np.unique(numbers)) > classes + 1 and may_be_pictures:
            return []
        palette = None
        if raster.palette is not None:
            palette = raster.palette.take(np.arange(int(used[-1]) + 1), axis=0, mode="clip")
            palette = palette.astype(int) * 255 // (raster.white or 255)  # a TIFF's has 16 bits
            palette = palette[:, :3] if raster.model == "rgb" else palette[:, :1].repeat(3, axis=1)
            colours |= {(number, tuple(palette[number].tolist())) for number in used.tolist()}
        pages.append((numbers, palette))

    if colours and channels in (1, 3):
        if channels == 3 and all(sorted(colour) == [0, 0, 255] for _, colour in colours):
            return []  # pure red, green and blue are the three channels already
        if may_be_pictures and all(len(set(colour)) == 1 for _, colour in colours):  # greys, in any order
            pages = [(numbers if palette is None else palette[numbers, 0], None) for numbers, palette in pages]
        elif may_be_pictures and not _is_legend(colours, channels, what):
            return []
    maps = [numbers for numbers, _ in pages]
    kind = np.uint8 if all(0 <= numbers.min() <= numbers.max() <= IGNORED for numbers in maps) else np.int64
    maps = [numbers.astype(kind, copy=False) for numbers in maps]
    if not may_be_pictures:
        return maps  # `are_labels` says what is wrong with them
    values = _few_values(maps, classes + 1) or set()
    return maps if values - {0, IGNORED} and values <= {*range(classes), IGNORED} else []


def _is_legend(colours: set[tuple[int, tuple[int, ...]]], channels: int, what: str) -> bool:
    """Whether each number of the palettes has one colour throughout, as a class has."""
    legend = dict(colours)
    if len(legend) < len(colours):
        return False
    if channels == 1 and legend.keys() == {0, 1} and sum(legend[0]) > sum(legend[1]):
        raise ArgumentError(
            f"{what} has a palette whose colour 0 is the brighter, so its numbers and its shades say the opposite; "
            "save it as grey pictures"
        )
    return True


def are_labels(examples: Examples, channels: int, role: str, what: str) -> tuple[bool, bool]:
    """For integers with one to a cell: whether they are labels, and whether some cells are to be ignored."""
    if role == "mask":
        return False, False
    if channels == 1:
        if role != "target" or _few_values(examples, 3) not in ({1, IGNORED}, {0, 1, IGNORED}):
            return False, False
        ones = sum(int((example == 1).sum()) for example in examples)
        if sum(int((each == IGNORED).sum()) for each in examples if not (each == 1).any()) > _STRAY_SHARE * ones:
            raise ArgumentError(
                f"{what} has examples of 0 and 1, and others of 0 and {IGNORED}, which may be white or ignored; "
                "give all objects one value, and mark what to ignore with --mask"
            )
        return True, True
    values: set[int] = set()
    for _, part in parts(examples):
        values |= set(np.unique(part).tolist())
        if len(values) > max(channels, IGNORED) + 1:
            break
    ignores = role == "target" and channels <= IGNORED and IGNORED in values
    labels = values - {IGNORED} if ignores else values
    if ignores and labels <= {0}:
        raise ArgumentError(
            f"{what} holds only 0 and {IGNORED}, and {IGNORED} marks cells to ignore; number the classes from 0"
        )
    if not 0 <= min(labels) <= max(labels) < channels:
        found = f"the labels {min(labels)} to {max(labels)}"
        raise ArgumentError(f"{what} has {found}, and there are {channels} channels; number them from 0")
    return True, ignores


def one_hot(labels: NDArray[Any], channels: int) -> NDArray[np.float32]:
    """From [..., 1, H, W]. One channel is that of class 1."""
    classes = np.arange(channels) if channels > 1 else np.array([1])
    return np.asarray(labels == classes[:, None, None], np.float32)


def check_shades(examples: Examples, white: int, what: str) -> None:
    """Refuses what was not found to be labels, and yet cannot be meant as shades."""
    greys = (_few_values(examples, _FEW_VALUES) or set()) - {0, white}
    if greys and max(greys) < _DARK * white:
        raise ArgumentError(
            f"{what} has only a few, all but black shades, like labels that do not fit the output's channels; save "
            "labels from 0 as grey or palette pictures, one class for each channel, and other values as floats"
        )


def _few_values(examples: Examples, most: int) -> set[Any] | None:
    """None as soon as there are more than `most`."""
    values: set[Any] = set()
    for _, part in parts(examples):
        values |= set(np.unique(part)[: most + 1].tolist())
        if len(values) > most:
            return None
    return values
