"""Finds the pictures that a path stands for, and reads their pages as examples."""

from __future__ import annotations

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from napc.images import Page, is_picture, open_picture, read_pages
from napc.images.raster import Raster
from napc.learn.data.array_files import read_array
from napc.learn.data.memory import check_memory
from napc_runtime import ArgumentError


class Pictures(NamedTuple):
    files: Mapping[str, Path]  # by the names that pair them, in order

    def places(self) -> dict[str, str]:
        """Each page's name for pairing, and its place for messages."""
        found = {}
        for key, file in self.files.items():
            # An array of labels is no picture that could be opened, and is one page.
            if file.suffix.lower() == ".npy":
                found[key] = str(file)
                continue
            with open_picture(file) as picture:
                found |= {f"{key}/{n}" if n else key: picture.place(n) for n in range(len(picture.pages))}
        return found

    def rasters(self) -> Iterator[Raster]:
        """What each page stores."""
        for file in self.files.values():
            if file.suffix.lower() == ".npy":
                array = read_array(str(file), "")
                yield Raster(array[..., None], None, "channels")
                continue
            with open_picture(file) as picture:
                yield from map(picture.decode, range(len(picture.pages)))

    def read(self, channels: int, what: str) -> list[list[Page]]:
        """Each file's pages."""
        pixels = 0
        for file in self.files.values():
            with open_picture(file) as picture:
                pixels += sum(page.width * page.height for page in picture.pages)
        check_memory(4 * channels * pixels, what, "use fewer pictures, or one .npy file, which is mapped")
        return [list(read_pages(file, channels)) for file in self.files.values()]


def find_pictures(path: str) -> Pictures | None:
    """The pictures of a folder by their stems, or of a pattern by what its * stands for. None for an array's file."""
    before, star, after = Path(path).name.partition("*")
    if os.path.isdir(path):  # noqa: PTH112 (unlike Path's, it does not raise on a name that is too long)
        folder, before, after = Path(path), "", ""
    elif star:
        folder = Path(path).parent
    else:
        return Pictures({"": Path(path)}) if is_picture(Path(path)) and not path.lower().endswith(".npy") else None
    namesakes = defaultdict(list)
    try:
        for file in folder.glob(f"{glob.escape(before)}*{glob.escape(after)}"):
            if is_picture(file) and not file.name.startswith(".") and not file.is_dir():
                if file.exists() and not file.is_file():  # opening a pipe would wait for ever
                    raise ArgumentError(f"{file}: it is a pipe or a device; move it out of the data")
                key = (file.name.removesuffix(after) if Path(f"_{after}").suffix else file.stem).removeprefix(before)
                namesakes[key].append(file)
    except OSError as error:
        raise ArgumentError(f"{path}: cannot be read: {error.strerror}") from None
    # a.png and a.jpg keep their suffixes.
    files = {key + file.suffix if len(same) > 1 else key: file for key, same in namesakes.items() for file in same}
    if not files:
        raise ArgumentError(f"{path}: there is no picture here; name a folder of PNG, JPEG, TIFF or .npy files")
    return Pictures({key: files[key] for key in sorted(files, key=_counting)})


def _counting(name: str) -> tuple[list[int | str], str]:
    """Sorts 9 before 10, as the rows of an array that goes with the pictures are."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", name))], name
