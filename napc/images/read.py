"""Opens a picture by its content, and reads its pages."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from napc.images import pillow
from napc.images.colour import planes_of
from napc.images.raster import IS_CAMERA_RAW, MAX_PIXELS, Planes, Raster, Resolution, StoredPage
from napc_runtime.errors import ArgumentError

_COMMON = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".npy"}
# These count as pictures, so that they are reported and not passed over.
_UNREADABLE = {
    *(".heic", ".heif", ".hif", ".jxl", ".jxr", ".exr", ".hdr", ".pam"),
    *(".svg", ".djvu", ".dcm", ".xcf", ".jb2"),
}
_CAMERA_RAW = {".arw", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".srw"}
_VIDEO = {
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".ogv"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".mxf", ".y4m"),
}
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TOO_LARGE = f"napc reads up to {MAX_PIXELS:,} pixels a page; cut it into parts, or reduce its resolution"


class Page(NamedTuple):
    planes: Planes
    has_shades: bool  # from black to white, where floats keep their values
    dpi: Resolution | None


class Picture:
    """An open file of one or more pages. Whatever is wrong with it is an `ArgumentError` that names it."""

    def __init__(self, path: Path, pages: Sequence[StoredPage]) -> None:
        self.path, self.pages = path, pages

    def place(self, number: int) -> str:
        """For messages. `number` counts from 0."""
        return f"{self.path}, page {number + 1}" if len(self.pages) > 1 else str(self.path)

    def decode(self, number: int) -> Raster:
        width, height, decode, _ = self.pages[number]
        if width * height > MAX_PIXELS:
            raise ArgumentError(f"{self.place(number)}: it is {width}x{height}, and {_TOO_LARGE}")
        with reading(self.place(number)):
            return decode()

    def read(self, number: int, channels: int) -> Page:
        return page_of(self.decode(number), channels, self.place(number))


def page_of(raster: Raster, channels: int, place: str) -> Page:
    with reading(place):
        return Page(planes_of(raster, channels), raster.white is not None, raster.dpi)


def is_video(path: Path) -> bool:
    """By its name."""
    return path.suffix.lower() in _VIDEO


def is_picture(path: Path) -> bool:
    """By its name. A PDF does not count, as one beside the pictures of a data set describes them."""
    suffix = path.suffix.lower()
    if suffix in _COMMON or suffix in _UNREADABLE or suffix in _CAMERA_RAW or suffix == ".dng":
        return True
    return Image.registered_extensions().get(suffix) in Image.OPEN and not is_video(path)


@contextmanager
def open_picture(path: Path) -> Iterator[Picture]:
    """Reads the headers alone."""
    with ExitStack() as stack:
        with reading(str(path)):
            file: BinaryIO = stack.enter_context(path.open("rb"))
            pages = _pages(path, file if file.seekable() else io.BytesIO(file.read()), stack)
        yield Picture(path, pages)


def read_picture(path: str | PathLike[str], channels: int) -> Planes:
    """A picture of one page as a viewer shows it on white, from 0 to 1. Floats (.npy, TIFF) keep their values.

    Colour into one channel is luma; grey into three is repeated; four channels are RGBA.
    """
    with open_picture(Path(path)) as picture:
        if len(picture.pages) > 1:
            raise ArgumentError(f"{path}: it has {len(picture.pages)} pages, and one is needed; save each as a file")
        return picture.read(0, channels).planes


def _pages(path: Path, file: BinaryIO, stack: ExitStack) -> Sequence[StoredPage]:
    head = file.read(1024)
    file.seek(0)
    if not head:
        raise ValueError("it is empty")
    if path.suffix.lower() in _CAMERA_RAW:  # some would pass for a TIFF of their previews
        raise ValueError(IS_CAMERA_RAW)
    if is_video(path):
        raise ValueError("it is a video, and a picture is needed; save a frame as one")
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return [_array_page(path)]
    if head.startswith(_TIFF_MAGIC):
        from napc.images import tiff

        return tiff.pages(file)
    if head.startswith(b"%PDF-") or (path.suffix.lower() == ".pdf" and b"%PDF-" in head):
        from napc.images import pdf

        return stack.enter_context(pdf.pages(file))
    return pillow.pages(file)


def _array_page(path: Path) -> StoredPage:
    shape = np.lib.format.open_memmap(path, "r").shape
    if len(shape) < 2 or shape[:-3] not in ((), (1,)) or 0 in shape:
        raise ValueError(f"its shape is {list(shape)}, not one picture: [H, W] or [C, H, W]")

    def decode() -> Raster:
        array = np.asarray(np.lib.format.open_memmap(path, "r"))
        if array.dtype.kind != "f":
            raise ValueError(f"the scale of {array.dtype} values is ambiguous; save floats, such as array / 255")
        samples = np.moveaxis(array.reshape(-1, *shape[-2:]), 0, -1)
        if samples.shape[2] == 3:
            return Raster(samples, None, "rgb")
        return Raster(samples, None, "grey" if samples.shape[2] == 1 else "channels")

    return StoredPage(shape[-1], shape[-2], decode)


def package_for(error: ModuleNotFoundError) -> str | None:
    return "'napc[video]'" if error.name == "av" else error.name


@contextmanager
def reading(place: str) -> Iterator[None]:
    """Within this, whatever goes wrong is an `ArgumentError` that names the place."""
    try:
        yield
    except UnidentifiedImageError:
        raise ArgumentError(f"{place}: not a picture in a known format, such as PNG, JPEG, TIFF or PDF") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ArgumentError(f"{place}: it is too large; {_TOO_LARGE}") from None
    except MemoryError:
        raise ArgumentError(f"{place}: there is too little memory to read it") from None
    except ModuleNotFoundError as error:
        raise ArgumentError(f"{place}: reading it needs a package; pip install {package_for(error)}") from None
    except Exception as error:  # decoders raise all kinds at a damaged file
        reason = getattr(error, "strerror", None) or str(error) or "it is damaged"  # an OSError's text names the file
        raise ArgumentError(f"{place}: cannot be read: {reason}") from None
