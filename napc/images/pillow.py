"""Decodes PNG, JPEG and whatever else Pillow knows."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile
from PIL.ExifTags import Base as Tag

from napc.images.raster import MAX_PIXELS, Raster, StoredPage, resolution, white_of

# Pillow has one limit for the whole process, and it would refuse large scans. napc checks its own before decoding.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)

_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF", "FLI", "DCX")  # the frames of others are layers, previews or depth maps
# In milliseconds. Browsers show a GIF's frame for the default delay if its own is short.
_SHORT_DELAY, _DEFAULT_DELAY = 10, 100


def pages(file: BinaryIO) -> list[StoredPage]:
    with Image.open(file) as image:
        count = getattr(image, "n_frames", 1) if image.format in _ANIMATED else 1
        size = image.size
    if count == 1:
        return [StoredPage(*size, partial(_decode_still, file))]
    animation = Image.open(file)  # shared, as each frame is drawn over the one before

    def decode_frame(frame: int) -> Raster:
        animation.seek(frame)
        raster = raster_of(animation)  # a WebP tells the duration once it has decoded the frame
        milliseconds = animation.info.get("duration") or 0
        if animation.format == "GIF" and milliseconds <= _SHORT_DELAY:
            milliseconds = _DEFAULT_DELAY
        return replace(raster, seconds=Fraction(milliseconds / 1000).limit_denominator())

    return [StoredPage(*size, partial(decode_frame, frame), is_frame=True) for frame in range(count)]


def raster_of(image: Image.Image) -> Raster:
    if image.mode == "P":
        entries = image.crop((0, 0, 256, 1))  # keeps the palette and its transparency, which Pillow then applies
        entries.frombytes(bytes(range(256)))
        palette = np.asarray(entries.convert("RGBA" if image.has_transparency_data else "RGB"))[0]
        raster = replace(_from_bands(palette[None], 255), samples=np.asarray(image)[..., None], palette=palette)
    elif image.mode == "CMYK":
        raster = Raster(np.asarray(image), 255, "cmyk")
    elif image.mode == "1":
        raster = _from_bands(np.asarray(image).astype(np.uint8), 1)
    elif image.mode.startswith(("F", "I")):
        samples = np.asarray(image)
        raster = _from_bands(samples, white_of(samples, 8 * samples.itemsize))
    else:
        mode = "L" if image.mode in ("L", "LA") else "RGB"
        if image.has_transparency_data:
            mode += "A"
        raster = _from_bands(np.asarray(image if image.mode == mode else image.convert(mode)), 255)
    return _with_metadata(raster, image)


def _decode_still(file: BinaryIO) -> Raster:
    """Pillow drops the low byte of 16-bit colour, and misses the transparent shade in grey of other depths than 8."""
    with Image.open(file) as image:
        if image.format == "PNG":
            file.seek(24)  # in the chunk IHDR
            bits, colour_type = file.read(2)
            is_grey = colour_type == 0
            if (bits == 16 and not is_grey) or (bits != 8 and is_grey and "transparency" in image.info):
                import imagecodecs

                file.seek(0)
                samples = imagecodecs.png_decode(file.read())
                return _with_metadata(_from_bands(samples, np.iinfo(samples.dtype).max), image)
        if image.format == "PPM" and image.mode == "RGB" and image.tile[0].codec_name == "ppm":
            return _decode_ppm(file, image)
        return raster_of(image)


def _decode_ppm(file: BinaryIO, image: ImageFile.ImageFile) -> Raster:
    """One whose white is not 255, as scanners write for 48-bit colour."""
    header: Any = image.tile[0]
    white = header.args[-1]
    file.seek(header.offset)
    samples = np.frombuffer(file.read(), ">u2" if white > 255 else "u1", 3 * image.height * image.width)
    return Raster(samples.reshape(image.height, image.width, 3), white, "rgb")


def _from_bands(samples: NDArray[Any], white: int | None) -> Raster:
    samples = np.atleast_3d(samples)
    bands = samples.shape[2]
    return Raster(samples, white, "grey" if bands < 3 else "rgb", "straight" if bands in (2, 4) else None)


def _with_metadata(raster: Raster, image: Image.Image) -> Raster:
    orientation = None
    with suppress(Exception):  # a viewer shows a picture whose EXIF data is damaged
        orientation = image.getexif().get(Tag.Orientation)
    dpi = resolution(*image.info.get("dpi", (0, 0)))
    return replace(raster, profile=image.info.get("icc_profile"), dpi=dpi).upright(orientation)
