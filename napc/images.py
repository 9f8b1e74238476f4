"""Picture files to arrays `[channel, row, column]`, and back."""

import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from napc_runtime.errors import ArgumentError
from napc_runtime.files import replacing

Planes = NDArray[np.float32]

_FAULTS = (OSError, ValueError, EOFError, SyntaxError, Image.DecompressionBombError)  # of a file
_LUMA = (299, 587, 114)  # Rec. 601, in thousandths: whole numbers keep grey pixels exact
_SIGNATURE = "napc"  # by which a result is told from an original
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "GIF": {"comment": _SIGNATURE},
    "PNG": {"compress_level": 1, "compress_type": zlib.Z_RLE},  # quick, and small on photographs
    "JPEG": {"quality": 95},
}

# Pillow keeps only the high byte of a 16-bit sample unless the picture is plain grey. Decoding it again as
# if it had the other byte order yields the low byte.
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16([BLN])")
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def is_picture(path: Path) -> bool:
    """By its name. A phone's HEIC files count, so that they are reported as unreadable and not passed over."""
    suffix = path.suffix.lower()
    return suffix in (".npy", ".heic", ".heif") or Image.registered_extensions().get(suffix) in Image.OPEN


def is_original(path: Path) -> bool:
    """Whether this is a picture that napc did not write, as far as its format can tell."""
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file, Image.open(file, formats=("PNG", "JPEG", "TIFF", "GIF", "WEBP")) as image:
            return image.info.get("comment") != _SIGNATURE.encode() and image.getexif().get(Tag.Software) != _SIGNATURE
    except UnidentifiedImageError:
        return False
    except _FAULTS:
        return True


def read_picture(path: str | PathLike[str], channels: int) -> Planes:
    """A picture as a viewer shows it on white, from 0 to 1. Floats (.npy, TIFF) keep their values.

    Colour into one channel is luma; grey into three is repeated.
    """
    return read_planes(Path(path), channels)[0]


def read_planes(path: Path, channels: int) -> tuple[Planes, bool]:
    """As `read_picture`, and whether the file holds shades from black to white, not floats."""
    try:
        samples, white = (_read_array(path), 1) if path.suffix.lower() == ".npy" else _read_image(path)
    except UnidentifiedImageError:
        raise ArgumentError(f"{path}: not a picture in a known format, such as PNG, JPEG or TIFF") from None
    except _FAULTS as error:
        raise ArgumentError(f"{path}: cannot be read: {_reason(error)}") from None
    has_shades = white != 1
    if (len(samples), channels) == (3, 1):
        exact = np.float32 if samples.dtype == np.uint8 else np.float64
        luma = np.zeros(samples.shape[1:], exact)
        for plane, weight in zip(samples, _LUMA, strict=True):
            luma += plane * exact(weight)
        samples, white = luma[None], white * sum(_LUMA)
    elif (len(samples), channels) == (1, 3):
        samples = np.broadcast_to(samples, (3, *samples.shape[1:]))
    elif len(samples) != channels:
        raise ArgumentError(
            f"{path}: the input takes {channels} channels, and this file has {len(samples)}; "
            f"pass a .npy array of shape [{channels}, H, W]"
        )
    planes = np.empty(samples.shape, np.float32)
    np.divide(samples, white, out=planes)
    return planes, has_shades


def read_labels(path: Path, classes: int) -> NDArray[Any] | None:
    """The `[H, W]` numbers of a file that stores one below `classes` for each pixel; for any other, None."""
    with suppress(*_FAULTS), path.open("rb") as file:  # `read_picture` says what is wrong
        if path.suffix.lower() == ".npy":
            numbers = np.lib.format.read_array(file, allow_pickle=False)
        else:
            with Image.open(file) as image:
                # A palette gives its colours wherever they fit the channels.
                if image.mode not in ("L", "I;16") and (image.mode != "P" or classes <= 3):
                    return None
                numbers = _planes(image)[0]
        if numbers.dtype.kind in "iub" and numbers.ndim == 2 and 0 <= numbers.min() <= numbers.max() < classes:
            return numbers.astype(np.uint8 if classes <= 256 else np.int32)
    return None


def _read_array(path: Path) -> NDArray[Any]:
    with path.open("rb") as file:
        array = np.lib.format.read_array(file, allow_pickle=False)
    if array.dtype.kind != "f":
        raise ValueError(f"the scale of {array.dtype} values is ambiguous; save floats, such as array / 255")
    if array.ndim < 2 or array.shape[:-3] not in ((), (1,)) or not array.size:
        raise ValueError(f"its shape is {list(array.shape)}, not one picture: [H, W] or [C, H, W]")
    return array.reshape(-1, *array.shape[-2:])


def _read_image(path: Path) -> tuple[NDArray[Any], int]:
    """One or three opaque, upright planes, and the value of white in them."""
    # Given a name, Pillow maps the file, and then scrambles a grey TIFF that is to be turned.
    with path.open("rb") as file, Image.open(file) as image:
        packing, key = _packing(image), image.info.get("transparency")
        tags = getattr(image, "tag_v2", {})
        separate = tags.get(Tag.PlanarConfiguration) == 2 and len(image.getbands()) > 1
        if separate and 16 in tags.get(Tag.BitsPerSample, ()):
            raise ValueError("16-bit colours in separate planes are not supported; save them interleaved")
        if deep := _DEEP_COLOUR.fullmatch(packing):
            samples, white = _deep_colour(path, *deep.groups()), 65535
        elif image.mode == "F":
            return _planes(image), 1
        elif image.mode.startswith("I"):
            samples, white = _planes(image), 4095 if packing == "I;12" else 65535
            if samples.min() < 0 or samples.max() > white:
                raise ValueError("its integers do not fit 16 bits, so white is unknown; save it with floats")
            # A TIFF may say that zero is white, which Pillow heeds only up to 8 bits.
            if tags.get(Tag.PhotometricInterpretation) == 0:
                samples = white - samples
        else:
            mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * image.has_transparency_data
            samples, white, key = _planes(image if image.mode == mode else image.convert(mode)), 255, None
    if key is not None:  # one colour stands for "transparent"
        samples = np.where((samples == np.reshape(key, (-1, 1, 1))).all(axis=0), white, samples)
    if len(samples) in (2, 4):
        samples = white - (white - samples[:-1]) * (samples[-1] / np.float32(white))
    return samples, white


def _packing(image: ImageFile.ImageFile) -> str:
    """How the file lays out a pixel's bytes: Pillow's "raw mode"."""
    arguments = image.tile[0][3] if image.tile else None
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _deep_colour(path: Path, bands: str, order: str) -> NDArray[Any]:
    def decode(packing: str) -> NDArray[Any]:
        with Image.open(path) as image:
            image.tile = [
                tile._replace(args=(packing, *tile.args[1:]) if isinstance(tile.args, tuple) else packing)
                for tile in image.tile
            ]
            return _planes(image).astype(np.uint16)

    if bands == "LA":  # its four bytes fit one RGBA pixel
        both = decode("RGBA")
        high, low = both[0::2], both[1::2]
    else:
        high, low = decode(f"{bands};16{order}"), decode(f"{bands};16{_OTHER_ORDER[order]}")
    return np.asarray(high << 8 | low)


def _planes(image: Image.Image) -> NDArray[Any]:
    ImageOps.exif_transpose(image, in_place=True)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def write_picture(path: str | PathLike[str], array: ArrayLike, range: tuple[float, float] = (0, 1)) -> None:
    """Write `[C, H, W]` whole or not at all. A .npy file keeps the values; any other draws `range` as
    black to white, with three channels as RGB and other counts side by side."""
    path, planes = Path(path), np.asarray(array, np.float32)
    if planes.ndim != 3 or not planes.size:
        raise ArgumentError(f"{path}: cannot write the shape {list(planes.shape)}; a picture is [C, H, W]")
    suffix = path.suffix.lower()
    kind = Image.registered_extensions().get(suffix, "")
    if suffix != ".npy" and kind not in Image.SAVE:
        raise ArgumentError(f'{path}: cannot write "{suffix}" files; end the name in .png, .jpg, .tif or .npy')
    with _writing(path) as file:
        if suffix == ".npy":
            np.save(file, planes)
        else:
            exif = Image.Exif()
            exif[Tag.Software] = _SIGNATURE
            _draw(planes, *range).save(file, kind, exif=exif, **_SAVE_OPTIONS.get(kind, {}))


def write_animation(path: Path, frames: Sequence[NDArray[np.uint8]]) -> None:
    """Write RGB frames `[H, W, 3]`, whole or not at all, as a GIF that loops and rests on the last."""
    first, *rest = map(Image.fromarray, frames)
    with _writing(path) as file:
        durations = [400] * len(rest) + [2000]
        first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0, **_SAVE_OPTIONS["GIF"])


@contextmanager
def _writing(path: Path) -> Iterator[BinaryIO]:
    try:
        with replacing(path) as file:
            yield file
    except ValueError as error:
        raise ArgumentError(f"{path}: cannot be written: {_reason(error)}") from None


def _draw(planes: Planes, low: float, high: float) -> Image.Image:
    if low == high:
        raise ValueError(f"the range [{low}, {high}] gives black and white the same value")
    with np.errstate(over="ignore"):
        levels = (planes - low) * (255 / (high - low))
    np.fmax(levels, 0, out=levels)  # unlike clip, this makes a NaN black
    pixels = np.minimum(levels, 255, out=levels).round(out=levels).astype(np.uint8)
    return Image.fromarray(pixels.transpose(1, 2, 0) if len(pixels) == 3 else np.hstack(list(pixels)))


def _reason(error: Exception) -> str:
    """An OSError's own text would name the file again, or the scratch file."""
    return getattr(error, "strerror", None) or str(error)
