"""Finds the pictures and videos that a path stands for, and reads their pages as examples."""

from __future__ import annotations

import glob
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from napc.images import Page, is_picture, is_video, open_picture, page_of, read_frames, video_extent
from napc.images.raster import Raster
from napc.learn.data.array_files import read_array
from napc.learn.data.memory import check_memory
from napc.learn.data.spool import Spool, Spooled
from napc_runtime import ArgumentError

_MOST_IN_MEMORY = 1 << 30  # bytes of floats, for one source
_USE_FEWER = "use fewer pictures, or one .npy file, which is mapped"
_USUAL_SAMPLES = 3  # bytes that a pixel is stored in


class Pictures(NamedTuple):
    files: Mapping[str, Path]  # by the names that pair them, in order

    @property
    def are_arrays(self) -> bool:
        return all(map(_is_array, self.files.values()))

    @property
    def have_frames(self) -> bool:
        """Whether any file is a video, or has several pages. An array [T, C, H, W] has T."""
        return any(map(_has_frames, self.files.values()))

    def places(self, counts: Iterable[int]) -> dict[str, str]:
        """Each page's name for pairing, and its place for messages."""
        found = {}
        for (key, file), count in zip(self.files.items(), counts, strict=True):
            found[key] = str(file) if count == 1 else f"{file}, page 1"
            found |= {f"{key}/{number}": f"{file}, page {number}" for number in range(2, count + 1)}
        return found

    def page_counts(self) -> list[int]:
        """Of each picture, as `rasters` gives them."""
        return [1 if _is_array(file) else _extent(file)[0] for file in self.files.values()]

    def rasters(self) -> Iterator[Raster]:
        """What each page stores."""
        for file in self.files.values():
            if _is_array(file):
                yield Raster(read_array(str(file), "")[..., None], None, "channels")
            else:
                yield from (raster for raster, _ in read_frames(file))

    def pages(self, channels: int, what: str) -> list[list[Page]]:
        """Of each file. Few pictures become floats at once; many, and videos, are spooled as they are stored."""
        pixels = sum(_extent(file)[1] for file in self.files.values())
        spool = None
        if any(map(is_video, self.files.values())) or (4 * channels * pixels > _MOST_IN_MEMORY and not self.are_arrays):
            spool = Spool(_USUAL_SAMPLES * pixels, what)
        else:
            check_memory(4 * channels * pixels, what, _USE_FEWER)
        floats = 0

        def page(raster: Raster, place: str) -> Page:
            nonlocal floats
            if spool is None or raster.white is None:  # floats have to be checked, and keep their values
                floats += channels * raster.samples[..., 0].size
                check_memory(4 * floats, what, _USE_FEWER)
                return page_of(raster, channels, place)
            page_of(replace(raster, samples=raster.samples[:1, :1]), channels, place)  # whether the channels fit
            spooled: Any = Spooled(spool, [spool.add(raster)], channels, 3)
            return Page(spooled, True, raster.dpi)

        return [[page(raster, str(file)) for raster, _ in read_frames(file)] for file in self.files.values()]

    def clips(self, channels: int, what: str) -> list[Page]:
        """Each file as one page of [T, C, H, W]: the frames of a video or an animation, or the pages of a TIFF."""
        clips = []
        for file, pages in zip(self.files.values(), self.pages(channels, what), strict=True):
            frames: list[Any] = [page.planes for page in pages]
            if len({frame.shape for frame in frames}) > 1:
                raise ArgumentError(f"{file}: its pages differ in size, so they are no clip; give them one size")
            if all(isinstance(frame, Spooled) for frame in frames):
                clip = replace(frames[0], pages=[frame.pages[0] for frame in frames], ndim=4)
            else:
                clip = np.stack(frames)
            clips.append(pages[0]._replace(planes=clip))
            pages.clear()  # which frees the single frames
        return clips


def _extent(file: Path) -> tuple[int, int]:
    """Its pages, and the pixels of all. For a video, these are its header's estimates."""
    if is_video(file):
        frames, pixels = video_extent(file)
        return frames, frames * pixels
    with open_picture(file) as picture:
        return len(picture.pages), sum(page.width * page.height for page in picture.pages)


def _has_frames(file: Path) -> bool:
    if _is_array(file):  # of labels, it is no picture that could be opened
        shape = read_array(str(file), "").shape
        return len(shape) == 4 and shape[0] > 1
    return is_video(file) or _extent(file)[0] > 1


def _is_data(file: Path) -> bool:
    return is_picture(file) or is_video(file)


def _is_array(file: Path) -> bool:
    return file.suffix.lower() == ".npy"


def find_pictures(path: str, with_videos: bool) -> Pictures | None:
    """The pictures of a folder by their stems, or of a pattern by what its * stands for. None for an array's file.

    Unless `with_videos`, these count only where there is no picture.
    """
    before, star, after = Path(path).name.partition("*")
    if os.path.isdir(path):  # noqa: PTH112 (unlike Path's, it does not raise on a name that is too long)
        folder, before, after = Path(path), "", ""
    elif star:
        folder = Path(path).parent
    else:
        return Pictures({"": Path(path)}) if _is_data(Path(path)) and not path.lower().endswith(".npy") else None
    namesakes, passed_over = defaultdict(list), []
    try:
        entries = [f for f in folder.glob(f"{glob.escape(before)}*{glob.escape(after)}") if not f.name.startswith(".")]
        is_wanted = _is_data if with_videos or not any(map(is_picture, entries)) else is_picture
        for file in entries:
            if is_wanted(file) and not file.is_dir():
                if file.exists() and not file.is_file():  # opening a pipe would wait for ever
                    raise ArgumentError(f"{file}: it is a pipe or a device; move it out of the data")
                key = (file.name.removesuffix(after) if Path(f"_{after}").suffix else file.stem).removeprefix(before)
                namesakes[key].append(file)
            elif file.is_dir() or is_video(file) or file.suffix.lower() in ("", ".pdf"):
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
