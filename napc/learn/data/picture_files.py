"""Finds the pictures that a path stands for, and reads their pages as examples."""

from __future__ import annotations

import glob
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from napc.images import Page, is_picture, open_picture, read_pages
from napc.images.raster import Raster
from napc.learn.data.array_files import read_array
from napc.learn.data.memory import check_memory
from napc_runtime import ArgumentError


class Pictures(NamedTuple):
    files: Mapping[str, Path]  # by the names that pair them, in order

    @property
    def are_arrays(self) -> bool:
        return all(map(_is_array, self.files.values()))

    def page_counts(self) -> list[int]:
        """Of each file. An array [T, C, H, W] has T."""
        counts = []
        for file in self.files.values():
            if _is_array(file):  # of labels, it is no picture that could be opened
                shape = read_array(str(file), "").shape
                counts.append(shape[0] if len(shape) == 4 else 1)
            else:
                with open_picture(file) as picture:
                    counts.append(len(picture.pages))
        return counts

    def places(self, counts: Iterable[int]) -> dict[str, str]:
        """Each page's name for pairing, and its place for messages."""
        found = {}
        for (key, file), count in zip(self.files.items(), counts, strict=True):
            found[key] = str(file) if count == 1 else f"{file}, page 1"
            found |= {f"{key}/{number}": f"{file}, page {number}" for number in range(2, count + 1)}
        return found

    def clips(self, channels: int, what: str) -> list[Page]:
        """Each file as one page of [T, C, H, W]: the frames of an animation, or the pages of a TIFF."""
        _check_memory(self.files.values(), channels, what)
        clips = []
        for file in self.files.values():
            frames = list(read_pages(file, channels))
            if len({frame.planes.shape for frame in frames}) > 1:
                raise ArgumentError(f"{file}: its pages differ in size, so they are no clip; give them one size")
            clips.append(frames[0]._replace(planes=np.stack([frame.planes for frame in frames])))
        return clips

    def rasters(self) -> Iterator[Raster]:
        """What each page stores."""
        for file in self.files.values():
            if _is_array(file):
                array = read_array(str(file), "")
                yield Raster(array[..., None], None, "channels")
                continue
            with open_picture(file) as picture:
                yield from map(picture.decode, range(len(picture.pages)))

    def pages(self, channels: int, what: str) -> list[Page]:
        _check_memory(self.files.values(), channels, what)
        return [page for file in self.files.values() for page in read_pages(file, channels)]


def _check_memory(files: Iterable[Path], channels: int, what: str) -> None:
    pixels = 0
    for file in files:
        with open_picture(file) as picture:
            pixels += sum(page.width * page.height for page in picture.pages)
    check_memory(4 * channels * pixels, what, "use fewer pictures, or one .npy file, which is mapped")


def _is_array(file: Path) -> bool:
    return file.suffix.lower() == ".npy"


def find_pictures(path: str) -> Pictures | None:
    """The pictures of a folder by their stems, or of a pattern by what its * stands for. None for an array's file."""
    before, star, after = Path(path).name.partition("*")
    if os.path.isdir(path):  # noqa: PTH112 (unlike Path's, it does not raise on a name that is too long)
        folder, before, after = Path(path), "", ""
    elif star:
        folder = Path(path).parent
    else:
        return Pictures({"": Path(path)}) if is_picture(Path(path)) and not path.lower().endswith(".npy") else None
    namesakes, passed_over = defaultdict(list), []
    try:
        for file in folder.glob(f"{glob.escape(before)}*{glob.escape(after)}"):
            if is_picture(file) and not file.name.startswith(".") and not file.is_dir():
                if file.exists() and not file.is_file():  # opening a pipe would wait for ever
                    raise ArgumentError(f"{file}: it is a pipe or a device; move it out of the data")
                key = (file.name.removesuffix(after) if Path(f"_{after}").suffix else file.stem).removeprefix(before)
                namesakes[key].append(file)
            elif not file.name.startswith(".") and (file.is_dir() or file.suffix.lower() in ("", ".pdf")):
                passed_over.append(file.name)
    except OSError as error:
        raise ArgumentError(f"{path}: cannot be read: {error.strerror}") from None
    # a.png and a.jpg keep their suffixes.
    files = {key + file.suffix if len(same) > 1 else key: file for key, same in namesakes.items() for file in same}
    if not files:
        raise ArgumentError(f"{path}: there is no picture here; name a folder of PNG, JPEG, TIFF or .npy files")
    if passed_over:
        more = f" and {len(passed_over) - 1:,} more" if len(passed_over) > 1 else ""
        warnings.warn(f"{path}: passed over {min(passed_over)}{more}; only pictures directly in it count", stacklevel=1)
    return Pictures({key: files[key] for key in sorted(files, key=_counting)})


def _counting(name: str) -> tuple[list[int | str], str]:
    """Sorts 9 before 10, as the rows of an array that goes with the pictures are."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", name))], name
