"""How a result is told from an original: each format carries napc's name where it has room for one."""

from __future__ import annotations

from pathlib import Path
from typing import BinaryIO

from PIL import Image
from PIL.ExifTags import Base as Tag

from napc.images.read import is_video

NAME = "napc"
PNM_COMMENT = b"\n# napc"  # after the two bytes that name the format
BMP_RESERVED = slice(6, 10)  # four bytes that the format leaves to applications
# A .npy header has room for nothing but padding. NumPy's own takes 128 bytes, and this is a multiple of 64 too.
NPY_HEADER_SIZE = 448


def exif() -> Image.Exif:
    tags = Image.Exif()
    tags[Tag.Software] = NAME
    return tags


def mark_pdf(file: BinaryIO) -> None:
    """PDFium writes no metadata, so this appends it."""
    from PIL.PdfParser import PdfParser

    file.flush()
    with PdfParser(f=file, mode="r+b") as document:
        document.start_writing()
        document.info.Producer = NAME
        document.write_xref_and_trailer()


def written_by_napc(path: Path) -> bool:
    if is_video(path):
        from napc.images import video

        with video.opened(path) as container:
            return any((key.lower(), value) == ("comment", NAME) for key, value in container.metadata.items())
    with path.open("rb") as file:
        head = file.read(NPY_HEADER_SIZE)
        if head.startswith(b"\x93NUMPY"):
            return head.endswith(b" " * (NPY_HEADER_SIZE - 128) + b"\n")
        if head.startswith(b"BM"):
            return head[BMP_RESERVED] == NAME.encode()
        if head.startswith(b"P") and head[2:].startswith(PNM_COMMENT + b"\n"):
            return True
        if head.startswith(b"%PDF-"):
            from PIL.PdfParser import PdfParser

            with PdfParser(f=file, mode="rb") as document:
                return bool(document.info.Producer == NAME)
        with Image.open(file) as image:
            comments = image.info.get("comment"), image.info.get("id_section")
            return NAME.encode() in comments or image.getexif().get(Tag.Software) == NAME
