"""Picture and video files to arrays `[channel, row, column]`, and back.

Pillow, tifffile, imagecodecs, PDFium and PyAV decode a file to a `Raster`, and `colour.py` makes planes of that. The
last four are imported only for a file that needs them.
"""

from napc.images.clips import read_frames, video_extent, writing_clip
from napc.images.marks import written_by_napc
from napc.images.raster import USUAL_RATE, Resolution, Timing
from napc.images.read import (
    Page,
    Picture,
    is_picture,
    is_video,
    open_picture,
    page_of,
    read_picture,
)
from napc.images.write import Encoding, check_format, has_pages, is_clip, write_frames, write_picture, writing_pages

__all__ = [
    "USUAL_RATE",
    "Encoding",
    "Page",
    "Picture",
    "Resolution",
    "Timing",
    "check_format",
    "has_pages",
    "is_clip",
    "is_picture",
    "is_video",
    "open_picture",
    "page_of",
    "read_frames",
    "read_picture",
    "video_extent",
    "write_frames",
    "write_picture",
    "writing_clip",
    "writing_pages",
    "written_by_napc",
]
