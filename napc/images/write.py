"""Draws planes as pixels, and writes them whole or not at all."""

from __future__ import annotations

import io
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from napc.images import marks
from napc.images.raster import Planes, Resolution, row_bands
from napc.images.read import is_video, package_for
from napc_runtime.errors import ArgumentError
from napc_runtime.files import replacing

Pixels = NDArray[Any]  # [row, column] or [row, column, sample], of bool, uint8 or uint16
AddPage = Callable[[ArrayLike, tuple[float, float], Resolution | None], None]

_COMMON = {".npy": "NPY", ".png": "PNG", ".jpg": "JPEG", ".tif": "TIFF"}  # for these, Pillow loads no other plugin
VIDEO_FORMATS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm", ".avi": "avi"}
_PAGED = ("TIFF", "PDF")
_WITH_ALPHA = ("NPY", "PNG", "TIFF", "WEBP", "AVIF", "JPEG2000", "TGA")
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "GIF": {"comment": marks.NAME},
    "JPEG": {"quality": 95},
    "JPEG2000": {"comment": marks.NAME},
    "PDF": {"producer": marks.NAME, "title": None, "creationDate": None, "modDate": None},
    "TGA": {"id_section": marks.NAME.encode()},
}
_METRES_PER_INCH = 0.0254
_LIBPNG_MAX_SIDE = 1_000_000
_PNG_HEADER_END = 33  # the signature and the chunk IHDR


class Encoding(NamedTuple):
    bits: int | None = None  # 1, 8 or 16; by default 8, but 1 for a black and white page of a TIFF or a PDF
    rgba: bool = False  # four channels are colour and opacity
    premultiplied: bool = False  # they are, and the colours come multiplied by the opacity, which a file's are not
    crf: int | None = None  # a video's constant rate factor; 0 loses nothing

    def for_file(self, path: Path) -> Encoding:
        """A premultiplied picture keeps its opacity where the format has one, and otherwise lies on white."""
        return self._replace(rgba=self.rgba or (self.premultiplied and _format(path) in _WITH_ALPHA))


def has_pages(path: Path) -> bool:
    return _format(path) in _PAGED


def is_animation(path: Path) -> bool:
    return path.suffix.lower() in (".gif", ".webp")


def is_clip(path: Path) -> bool:
    """Whether the format that the name ends in holds frames."""
    return is_animation(path) or is_video(path)


def check_format(path: Path, encoding: Encoding) -> None:
    """Raises unless the format that the name ends in can hold such a picture."""
    kind = _format(path)
    if encoding.bits == 16 and kind not in ("NPY", "PNG", "TIFF"):
        raise ArgumentError(f"{path}: 16 bits need a PNG or a TIFF; end the name in .png or .tif")
    if encoding.rgba and kind not in _WITH_ALPHA:
        raise ArgumentError(f"{path}: this format has no opacity; end the name in .png or .tif")


def write_picture(
    path: str | PathLike[str],
    array: ArrayLike,
    range: tuple[float, float] = (0, 1),
    dpi: Resolution | None = None,
    encoding: Encoding = Encoding(),  # noqa: B008 (it is immutable)
) -> None:
    """Writes `[C, H, W]`. A .npy file keeps the values; any other draws `range` as black to white, with three
    channels as RGB and other counts side by side."""
    with writing_pages(Path(path), encoding) as add_page:
        add_page(array, range, dpi)


@contextmanager
def writing_pages(path: Path, encoding: Encoding) -> Iterator[AddPage]:
    """A function that adds a page, as `write_picture` draws it. Call it once, unless the format `has_pages`."""
    check_format(path, encoding)
    kind = _format(path)
    if kind == "VIDEO":
        raise ArgumentError(f"{path}: this is a picture, and no video; end the name in .png, .jpg or .tif")
    pdf_pages: list[io.BytesIO] = []  # each a document: Pillow reads the whole file again to append to it

    def add_page(array: ArrayLike, range: tuple[float, float], dpi: Resolution | None) -> None:
        planes = np.asarray(array)
        if planes.ndim != 3 or not planes.size:
            raise ArgumentError(f"{path}: cannot write the shape {list(planes.shape)}; a picture is [C, H, W]")
        with encoding_faults(path):
            if kind == "NPY":
                _save_array(file, np.ascontiguousarray(planes, np.float32))
                return
            pixels = draw(planes, range, encoding.for_file(path))
            if pixels.ndim == 2 and (encoding.bits == 1 or (kind in _PAGED and not encoding.bits)):
                pixels = _one_bit(pixels)
            if kind == "PDF":
                pdf_pages.append(io.BytesIO())
            _save(pdf_pages[-1] if pdf_pages else file, kind, pixels, dpi)

    with replacing(path) as file:
        yield add_page
        with encoding_faults(path):
            if len(pdf_pages) == 1:
                file.write(pdf_pages[0].getbuffer())
            elif pdf_pages:
                from napc.images import pdf

                file.write(pdf.joined(pdf_pages))
                marks.mark_pdf(file)


def write_frames(path: Path, frames: Sequence[NDArray[np.uint8]]) -> None:
    """Writes RGB frames `[H, W, 3]`: one in any format, or several as a GIF that loops and rests on the last."""
    kind = _format(path)
    with replacing(path) as file, encoding_faults(path):
        if kind == "NPY":
            _save_array(file, np.ascontiguousarray(frames[0].transpose(2, 0, 1), np.float32))
        elif len(frames) == 1:
            _save(file, kind, frames[0], None)
        else:
            first, *rest = map(Image.fromarray, frames)
            durations = [400] * len(rest) + [2000]
            first.save(file, kind, save_all=True, append_images=rest, duration=durations, loop=0, **_SAVE_OPTIONS[kind])


def _format(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in _COMMON:
        return _COMMON[suffix]
    if suffix in VIDEO_FORMATS:
        return "VIDEO"
    if is_video(path):
        raise ArgumentError(f'{path}: cannot write "{suffix}" videos; end the name in .mp4, .mkv, .mov, .webm or .avi')
    if (kind := Image.registered_extensions().get(suffix, "")) not in Image.SAVE:
        raise ArgumentError(f'{path}: cannot write "{suffix}" files; end the name in .png, .jpg, .tif, .pdf or .npy')
    return kind


@contextmanager
def encoding_faults(path: Path) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ArgumentError(f"cannot write {path}: it needs a package; pip install {package_for(error)}") from None
    except (ArgumentError, MemoryError):
        raise
    except Exception as error:  # encoders raise all kinds at their limits, and at a full disk
        raise ArgumentError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from None


def draw(array: ArrayLike, range: tuple[float, float], encoding: Encoding) -> Pixels:
    planes, (low, high) = np.asarray(array), range
    if len(planes) == 4 and encoding.premultiplied and not encoding.rgba:
        planes = planes[:3] + (high - planes[3].clip(*sorted(range)))
    if low == high:
        raise ValueError(f"the range [{low}, {high}] gives black and white the same value")
    count, height, width = planes.shape
    white = np.uint16(65535) if encoding.bits == 16 else np.uint8(255)
    is_colour = count == 3 or (count == 4 and encoding.rgba)
    pixels = np.empty((height, width, count) if is_colour else (height, count, width), white.dtype)
    as_planes = np.moveaxis(pixels, 2 if is_colour else 1, 0)
    for rows in row_bands(height, width):
        with np.errstate(over="ignore", invalid="ignore"):
            levels = (planes[:, rows] - low) * (int(white) / (high - low))
            if is_colour and count == 4 and encoding.premultiplied:
                levels[:3] *= white / levels[3].clip(0.5, white)
        np.fmax(levels, 0, out=levels)  # unlike clip, this makes a NaN black
        np.minimum(levels, white, out=levels)
        levels = np.where(levels >= white / 2, white, 0) if encoding.bits == 1 else levels.round(out=levels)
        for plane, own in zip(as_planes, levels, strict=True):  # all at once, NumPy would loop over them innermost
            plane[rows] = own
    return pixels if is_colour else pixels.reshape(height, count * width)


def _one_bit(pixels: Pixels) -> Pixels:
    """Booleans, if all are black or white."""
    is_white = pixels == 255
    return is_white if np.count_nonzero(is_white) == np.count_nonzero(pixels) else pixels


def _save(file: BinaryIO, kind: str, pixels: Pixels, dpi: Resolution | None) -> None:
    exif = marks.exif()
    options = {"exif": exif, **_SAVE_OPTIONS.get(kind, {})}
    if dpi:
        options["dpi"] = dpi
    if kind == "TIFF":
        _append_tiff(file, pixels, dpi)
    elif kind == "PDF":
        if pixels.dtype != bool:
            options |= _SAVE_OPTIONS["JPEG"]  # which is how Pillow stores such a page
        Image.fromarray(pixels).save(file, kind, **options)
    elif kind == "PNG" and pixels.dtype != bool and max(pixels.shape) <= _LIBPNG_MAX_SIDE:
        _save_png(file, pixels, exif, dpi)
    elif kind == "PPM":
        Image.fromarray(pixels).save(plain := io.BytesIO(), kind)
        file.writelines((plain.getbuffer()[:2], marks.PNM_COMMENT, plain.getbuffer()[2:]))
    else:
        Image.fromarray(pixels).save(file, kind, **options)
        if kind == "BMP":
            file.seek(marks.BMP_RESERVED.start)
            file.write(marks.NAME.encode())


def _append_tiff(file: BinaryIO, pixels: Pixels, dpi: Resolution | None) -> None:
    """Only tifffile writes 16-bit colour, and only Pillow Group 4."""
    from PIL.TiffImagePlugin import AppendingTiffWriter

    page = io.BytesIO()
    if pixels.dtype == np.uint16:
        import tifffile

        photometric = "rgb" if pixels.ndim == 3 else "minisblack"
        tifffile.imwrite(page, pixels, photometric=photometric, resolution=dpi, software=marks.NAME, metadata=None)
    else:
        options: dict[str, Any] = {"compression": "group4", "strip_size": pixels.size} if pixels.dtype == bool else {}
        Image.fromarray(pixels).save(page, "TIFF", software=marks.NAME, dpi=dpi, **options)
    file.seek(0)
    with AppendingTiffWriter(file) as document:
        document.write(page.getbuffer())
        document.newFrame()


def _save_png(file: BinaryIO, pixels: Pixels, exif: Image.Exif, dpi: Resolution | None) -> None:
    """Pillow writes no 16-bit colour, and tries every filter on each row. imagecodecs writes no metadata."""
    import imagecodecs
    from PIL.PngImagePlugin import putchunk

    strategy, row_filter = imagecodecs.PNG.STRATEGY.RLE, imagecodecs.PNG.FILTER.PAETH  # quick, and small on photographs
    room = 2 * (pixels.nbytes + len(pixels)) + 1024  # its own estimate leaves out the byte that starts each row
    encoded = memoryview(imagecodecs.png_encode(pixels, level=1, strategy=strategy, filter=row_filter, out=room))
    file.write(encoded[:_PNG_HEADER_END])
    putchunk(file, b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0"))
    if dpi:
        putchunk(file, b"pHYs", struct.pack(">IIB", *(round(value / _METRES_PER_INCH) for value in dpi), 1))
    file.write(encoded[_PNG_HEADER_END:])


def _save_array(file: BinaryIO, planes: Planes) -> None:
    """As `numpy.save`, with the longer header that marks napc's files."""
    magic = np.lib.format.magic(1, 0)
    size = marks.NPY_HEADER_SIZE - len(magic) - 2
    header = repr(np.lib.format.header_data_from_array_1_0(planes)).ljust(size - 1) + "\n"
    file.writelines((magic, struct.pack("<H", size), header.encode(), planes.data))
