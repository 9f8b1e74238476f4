"""Picture files to arrays `[channel, row, column]`, and back.

Pillow, tifffile, imagecodecs and PDFium decode a file to a `Raster`, and `colour.py` makes planes of that. The last
three are imported only for a file that needs them.
"""

from napc.images.marks import written_by_napc
from napc.images.raster import MOST_PIXELS, Resolution
from napc.images.read import (
    Page,
    Picture,
    is_picture,
    open_picture,
    read_pages,
    read_picture,
    read_planes,
)
from napc.images.write import Encoding, check_format, has_pages, write_frames, write_picture, writing_pages

__all__ = [
    "MOST_PIXELS",
    "Encoding",
    "Page",
    "Picture",
    "Resolution",
    "check_format",
    "has_pages",
    "is_picture",
    "open_picture",
    "read_pages",
    "read_picture",
    "read_planes",
    "write_frames",
    "write_picture",
    "writing_pages",
    "written_by_napc",
]
