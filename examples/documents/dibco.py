"""Pages with a ground truth, as in the DIBCO contests (Gatos, Ntirogiannis and Pratikakis), and the F-measure."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from napc import ArgumentError
from napc.images import read_picture

_YEAR = re.compile(r"(?<!\d)20[01]\d(?!\d)")
_TRUTH = re.compile(r"_(est)?gt$", re.IGNORECASE)


class Page(NamedTuple):
    name: str
    collection: str
    image: NDArray[np.float32]  # [H, W], black 0 and white 1
    ink: NDArray[np.bool_]


def read_pages(folder: Path) -> list[Page]:
    """Every scan below the folder that has a ground truth."""
    scans: dict[tuple[str, str], Path] = {}
    truths: dict[tuple[str, str], Path] = {}
    for path in sorted(folder.rglob("*")):
        if path.suffix.lower() in Image.registered_extensions():
            name, marked = _TRUTH.subn("", path.stem)
            known = truths if marked else scans
            if (other := known.setdefault((_collection(path.relative_to(folder)), name), path)) != path:
                raise ArgumentError(f"{other} and {path} have the same collection and name; rename or remove one")
    pages = []
    for key in sorted(scans.keys() & truths.keys()):
        image, truth = (read_picture(files[key], 1)[0] for files in (scans, truths))
        if image.shape != truth.shape:
            raise ArgumentError(f"{truths[key]} is not the size of {scans[key]}; replace or remove it")
        pages.append(Page(key[1], key[0], image, truth < 0.5))
    return pages


def _collection(path: Path) -> str:
    """A contest's year, wherever it stands; else the first word, as in `mcs/1.png` or `mcs_1.png`."""
    year = _YEAR.search(str(path))
    return year[0] if year else re.split(r"[_.]", path.parts[0])[0].lower()


def split(pages: list[Page], held_out: Collection[str]) -> tuple[list[Page], list[Page]]:
    """The pages to train on, and those of the collections that are held out."""
    for name in held_out:
        if not any(page.collection == name for page in pages):
            raise ArgumentError(
                f"no pages of {name}; pass --data a folder with pairs such as {name}/H01.bmp and {name}/H01_gt.tiff"
            )
    training = [page for page in pages if page.collection not in held_out]
    if not training:
        raise ArgumentError(f"all pages are of {' or '.join(held_out)}, and so held out; add others to --data")
    return training, [page for page in pages if page.collection in held_out]


def f_measure(found: NDArray[np.bool_], ink: NDArray[np.bool_]) -> float:
    """The harmonic mean of the ink's precision and recall, in percent."""
    marked = int(found.sum() + ink.sum())
    return 200 * int((found & ink).sum()) / marked if marked else 100
