"""Which files of a folder are pictures, and what a picture's header says."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import NamedTuple

from napc.images import is_picture, is_video, open_picture, video_extent
from napc_runtime import ArgumentError

# What lies beside pictures, and is passed over without a word.
_NO_PICTURES = {".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".xmp", ".yaml", ".yml", ".log", ".ini", ".db", ".py"}
_MAX_NAMED = 5  # in a warning


class Extent(NamedTuple):
    pages: int
    pixels: int  # of the largest page
    moves: bool = False  # the pages are the frames of a video or an animation


def names_a_picture(path: Path) -> bool:
    return path.suffix.lower() == ".pdf" or is_picture(path) or is_video(path)


def extent_of(path: Path, exact: bool = False) -> Extent | None:
    """None for what is no picture, and for a pipe, which can be read only once. Unless `exact`, the count of a video's
    frames is its header's, which may be off."""
    if not os.path.isfile(path):
        return None
    try:
        if is_video(path):
            return Extent(*video_extent(path, exact), moves=True)
        with open_picture(path) as picture:
            pages = picture.pages
            return Extent(len(pages), max(page.width * page.height for page in pages), pages[0].is_frame)
    except ArgumentError:
        return None


def pictures_in(folder: Path, results: Path, prefer_videos: bool = False) -> list[Path]:
    """Those that lie directly in it, by name or by content; or its videos, if it has no picture or they are preferred.
    One warning names whatever else could hold a picture."""
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise ArgumentError(f"{folder}: cannot be read: {error.strerror}") from None
    pictures, passed_over = [], []
    for entry in entries:
        is_folder = os.path.isdir(entry)
        if entry.name.startswith("."):
            if extent_of(entry):
                passed_over.append(f"{entry.name} (hidden)")
        elif is_folder:
            if not Path(os.path.realpath(results)).is_relative_to(os.path.realpath(entry)):
                passed_over.append(f"{entry.name} (a folder)")
        elif os.path.exists(entry) and not os.path.isfile(entry):
            passed_over.append(f"{entry.name} (a pipe or a device)")
        elif names_a_picture(entry) or extent_of(entry):
            pictures.append(entry)
        elif entry.suffix.lower() not in _NO_PICTURES:
            passed_over.append(f"{entry.name} (no known format)")
    videos = [entry for entry in pictures if is_video(entry)]
    stills = [entry for entry in pictures if not is_video(entry)]
    if videos and (prefer_videos or not stills):
        pictures, passed_over = videos, passed_over + [f"{entry.name} (no video)" for entry in stills]
    else:
        pictures, passed_over = stills, passed_over + [f"{entry.name} (a video)" for entry in videos]
    if passed_over:
        more = len(passed_over) - _MAX_NAMED
        named = ", ".join(passed_over[:_MAX_NAMED]) + (f" and {more:,} more" if more > 0 else "")
        warnings.warn(f"{folder}: passed over {named}", stacklevel=1)
    if not pictures:
        raise ArgumentError(f"{folder}: no picture lies directly in this folder")
    return pictures
