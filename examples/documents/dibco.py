"""Pages of the DIBCO and H-DIBCO contests (Gatos, Ntirogiannis and Pratikakis), and the contests' F-measure."""

from __future__ import annotations

import re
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
    year: int
    image: NDArray[np.float32]  # [H, W], black 0 and white 1
    ink: NDArray[np.bool_]


def read_pages(folder: Path) -> list[Page]:
    """Every scan below the folder that has a ground truth. The year is taken from a file's or a folder's name."""
    scans: dict[tuple[int, str], Path] = {}
    truths: dict[tuple[int, str], Path] = {}
    for path in sorted(folder.rglob("*")):
        year = _YEAR.search(str(path.relative_to(folder)))
        if year and path.suffix.lower() in Image.registered_extensions():
            name, marked = _TRUTH.subn("", path.stem)
            known = truths if marked else scans
            if (other := known.setdefault((int(year[0]), name), path)) != path:
                raise ArgumentError(f"{other} and {path} have the same year and name; rename or remove one")
    pages = []
    for year, name in sorted(scans.keys() & truths.keys()):
        image, truth = (read_picture(files[year, name], 1)[0] for files in (scans, truths))
        if image.shape != truth.shape:
            raise ArgumentError(f"{truths[year, name]} is not the size of {scans[year, name]}; replace or remove it")
        pages.append(Page(name, year, image, truth < 0.5))
    return pages


def of_years(pages: list[Page], years: tuple[int, ...]) -> list[Page]:
    if chosen := [page for page in pages if page.year in years]:
        return chosen
    raise ArgumentError(
        f"no pages of {' or '.join(map(str, years))}; pass --data a folder with pairs such as "
        f"{years[0]}/H01.bmp and {years[0]}/H01_gt.tiff"
    )


def f_measure(found: NDArray[np.bool_], ink: NDArray[np.bool_]) -> float:
    """The harmonic mean of the ink's precision and recall, in percent."""
    marked = int(found.sum() + ink.sum())
    return 200 * int((found & ink).sum()) / marked if marked else 100
