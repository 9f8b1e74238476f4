"""Decodes the pages of a TIFF."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, RESUNIT

from napc.images import pillow
from napc.images.raster import (
    IS_CAMERA_RAW,
    MAX_PIXELS,
    Raster,
    Resolution,
    StoredPage,
    resolution,
    upright_resolution,
    white_of,
)

# What it logs is either harmless or found again below, and would name no file.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

_MODELS: dict[int, Any] = {
    PHOTOMETRIC.MINISWHITE: ("grey", 1),
    PHOTOMETRIC.MINISBLACK: ("grey", 1),
    PHOTOMETRIC.PALETTE: ("rgb", 1),
    PHOTOMETRIC.RGB: ("rgb", 3),
    PHOTOMETRIC.SEPARATED: ("cmyk", 4),
}
_ALPHAS: dict[int, Any] = {EXTRASAMPLE.ASSOCALPHA: "premultiplied", EXTRASAMPLE.UNASSALPHA: "straight"}
_UNITS_PER_INCH: dict[int, float] = {RESUNIT.INCH: 1, RESUNIT.CENTIMETER: 2.54, RESUNIT.MILLIMETER: 25.4}

# tifffile leaves these colours unconverted, and libtiff, through Pillow, knows more dialects of these compressions.
_LIBTIFF_COLOURS = (PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB)
_LIBTIFF_COMPRESSIONS = (COMPRESSION.CCITTRLE, COMPRESSION.CCITTFAX3, COMPRESSION.CCITTFAX4, COMPRESSION.OJPEG)


def pages(file: BinaryIO) -> list[StoredPage]:
    """Without previews, the smaller levels of a pyramid, and masks."""
    tiff = tifffile.TiffFile(file, name="TIFF")
    chain = [page.aspage() for page in tiff.pages]
    file.seek(tiff.pages.next_page_offset or 0)
    if not chain or any(file.read(tiff.tiff.offsetsize)):
        raise ValueError(f"it is truncated or damaged where page {len(chain) + 1} should start")
    whole = list(_full_size(chain)) or chain[:1]
    if tiff.is_imagej and (promised := (tiff.imagej_metadata or {}).get("images", 1)) > len(chain):
        raise ValueError(f"this ImageJ stack lists {len(chain)} of its {promised} pages; save it as an image sequence")
    return [StoredPage(page.imagewidth, page.imagelength, partial(_decode, file, page)) for page in whole]


def _full_size(chain: list[Any]) -> Iterator[Any]:
    for page in chain:
        if page.is_reduced:  # a DNG starts with its preview, and hangs the picture under that
            yield from (child for child in page.pages or () if not child.is_reduced and not child.is_mask)
        elif not page.is_mask:
            yield page


def _decode(file: BinaryIO, page: Any) -> Raster:
    if page.photometric in (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW):
        raise ValueError(IS_CAMERA_RAW)
    end = max(offset + count for offset, count in zip(page.dataoffsets, page.databytecounts, strict=False))
    if end > page.parent.filehandle.size:
        raise ValueError("it is truncated")
    if page.imagedepth > 1:
        raise ValueError("it is a volume; save its slices as pages")
    if page.size > 5 * MAX_PIXELS:
        raise ValueError(f"it has {page.samplesperpixel:,} samples in each pixel, too many at its size")
    orientation = page.tags.valueof("Orientation")
    for_libtiff = page.photometric in _LIBTIFF_COLOURS or page.compression in _LIBTIFF_COMPRESSIONS
    if for_libtiff and not page.is_subifd:
        with Image.open(file) as image:
            image.seek(page.index)
            raster = pillow.raster_of(image)  # Pillow turns the pixels of a TIFF, but not its resolution
        return replace(raster, dpi=upright_resolution(_resolution(page), orientation))
    return replace(_raster(page), profile=page.iccprofile, dpi=_resolution(page)).upright(orientation)


def _raster(page: Any) -> Raster:
    if page.photometric not in _MODELS:
        name = getattr(page.photometric, "name", page.photometric)
        raise ValueError(f"its colours are stored as {name}; save it as grey, RGB or CMYK")
    model, colours = _MODELS[page.photometric]
    stored = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [separate planes, row, column, interleaved samples]
    samples = stored[0] if len(stored) == 1 else np.moveaxis(stored[..., 0], 0, -1)
    if samples.dtype == bool:
        samples = samples.astype(np.uint8)
    if page.photometric == PHOTOMETRIC.PALETTE:
        entries = page.colormap.T
        largest = 65535 if entries.max() > 255 else 255  # some programs store 8 bits
        return Raster(samples[..., :1], largest, model, palette=entries)
    white = white_of(samples, page.bitspersample if isinstance(page.bitspersample, int) else 8)  # 5-6-5 is scaled
    if page.photometric == PHOTOMETRIC.MINISWHITE and white:
        np.subtract(white, samples[..., 0], out=samples[..., 0])
    if page.extrasamples and (alpha := _ALPHAS.get(page.extrasamples[0])):
        return Raster(samples[..., : colours + 1], white, model, alpha)
    if model == "rgb" and samples.shape[2] == 4 and not page.extrasamples:
        return Raster(samples, white, model, "straight")
    if model == "grey" and samples.shape[2] > 1:
        return Raster(samples, white, "channels")
    return Raster(samples[..., :colours], white, model)


def _resolution(page: Any) -> Resolution | None:
    units = _UNITS_PER_INCH.get(page.resolutionunit, 0)
    try:
        across, down = (page.tags.valueof(tag) for tag in ("XResolution", "YResolution"))
        return resolution(units * across[0] / across[1], units * down[0] / down[1])
    except (TypeError, IndexError, ZeroDivisionError):
        return None
