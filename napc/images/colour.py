"""From a raster to what a viewer shows, as float planes. It works on bands of rows, and so needs no second copy."""

from __future__ import annotations

import io
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from napc.images.raster import Planes, Raster, row_bands

Samples = NDArray[Any]  # [row, column, sample]

_LUMA = (299, 587, 114)  # Rec. 601, in thousandths: whole numbers keep grey pixels exact
_MODES = {"grey": "L", "rgb": "RGB", "cmyk": "CMYK"}
_SPACES = {"grey": b"GRAY", "rgb": b"RGB ", "cmyk": b"CMYK"}  # as bytes 16 to 20 of a profile name them


def planes_of(raster: Raster, channels: int) -> Planes:
    """Four channels are RGBA. For fewer the picture lies on white, and colour into one is luma."""
    height, width, stored = raster.samples.shape
    if raster.model == "channels":
        fits = channels == stored
    else:
        fits = channels in (1, 3) or (channels == 4 and (raster.model != "grey" or raster.alpha is not None))
    if not fits:
        raise ValueError(
            f"the input takes {channels} channels, and this file has {stored}; "
            f"pass a .npy array of shape [{channels}, H, W]"
        )
    planes = np.empty((channels, height, width), np.float32)
    for rows in row_bands(height, width):
        _convert(raster, raster.samples[rows], planes[:, rows])
    return planes


def _convert(raster: Raster, samples: Samples, out: Planes) -> None:
    white = raster.white or 1
    if raster.palette is not None:
        samples = raster.palette[samples[..., 0]]
    opacity = None
    if raster.alpha:
        samples, opacity = samples[..., :-1], samples[..., -1] / np.float32(white)
        if raster.alpha == "premultiplied":
            samples = samples / np.where(opacity > 0, opacity, 1)[..., None]
    if raster.white and raster.profile and (transform := _to_srgb(raster.profile, raster.model, white > 255)):
        full = np.uint16(65535) if white > 255 else np.uint8(255)
        if samples.dtype != full.dtype or white != full:
            samples = (samples * np.float32(full / white)).round().clip(0, full).astype(full.dtype)
        samples, white = transform(np.ascontiguousarray(samples)), int(full)
    elif raster.model == "cmyk":
        samples = (white - samples[..., :3]) * (1 - samples[..., 3:] / np.float32(white))

    colours = np.moveaxis(samples, -1, 0)
    if raster.model != "channels" and len(out) == 4:
        out[3] = 1 if opacity is None else opacity
        out = out[:3]
    elif opacity is not None:
        colours = white - (white - colours) * opacity
    if (len(colours), len(out)) == (3, 1):
        exact = np.float32 if white == 255 else np.float64
        colours = np.asarray(sum(plane * exact(weight) for plane, weight in zip(colours, _LUMA, strict=True)))
        white *= sum(_LUMA)
    np.divide(colours, white, out=out, dtype=np.result_type(colours, np.float32))


@lru_cache(8)
def _to_srgb(profile: bytes, model: str, deep: bool) -> Callable[[Samples], Samples] | None:
    """None where a viewer would change nothing: the profile is sRGB's, damaged, or for another colour model."""
    from PIL import ImageCms

    if profile[16:20] != _SPACES.get(model):
        return None
    # The tables with which LittleCMS speeds up a transform are too coarse for dark shades of grey, and for 16 bits.
    flags = ImageCms.Flags.NOOPTIMIZE if model == "grey" else ImageCms.Flags.NONE
    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, _MODES[model], "RGB", flags=flags)
    except ImageCms.PyCMSError:
        return None

    def convert(samples: Samples) -> Samples:
        return np.asarray(transform.apply(Image.frombytes(_MODES[model], samples.shape[1::-1], samples.tobytes())))

    def convert_deep(samples: Samples) -> Samples:
        import imagecodecs

        return imagecodecs.cms_transform(
            samples[..., 0] if model == "grey" else samples,
            profile,
            imagecodecs.cms_profile("srgb"),
            colorspace="gray" if model == "grey" else model,
            outcolorspace="rgb",
            flags=imagecodecs.CMS.FLAGS.NOOPTIMIZE,
        )

    # Cameras embed many variants of sRGB. They are told by their effect, and cost neither time nor rounding.
    if model != "cmyk":
        levels = np.arange(0, 256, 15, dtype=np.uint8)
        probe = np.stack(np.meshgrid(*[levels] * len(_MODES[model])), -1).reshape(1, -1, len(_MODES[model]))
        if np.abs(convert(probe).astype(int) - probe).max() <= 1:
            return None
    chosen = convert_deep if deep else convert
    if model != "grey":
        return chosen
    shades = np.arange(65536, dtype=np.uint16) if deep else np.arange(256, dtype=np.uint8)
    table = chosen(shades.reshape(1, -1, 1))[0, :, 1]
    return lambda samples: table[samples]
