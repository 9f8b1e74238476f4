"""Joins the pages of a PDF, and renders them: a scan at its own resolution, anything else at 300 dpi."""

from __future__ import annotations

import io
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import pypdfium2 as pdfium
from pypdfium2 import raw

from napc.images.raster import Raster, Resolution, StoredPage

_USUAL_DPI = 300.0
_POINTS_PER_INCH = 72
_INSET = 0.25  # pixels
_PDFIUM = threading.Lock()  # it allows one call at a time, even for different documents


@contextmanager
def pages(file: BinaryIO) -> Iterator[list[StoredPage]]:
    with _PDFIUM:
        document = pdfium.PdfDocument(file)
    try:
        with _PDFIUM:
            document.init_forms()
            stored = [_measure(document, number) for number in range(len(document))]
        yield stored
    finally:
        with _PDFIUM:
            document.close()


def joined(documents: Sequence[BinaryIO]) -> bytes:
    with _PDFIUM, closing(pdfium.PdfDocument.new()) as whole:
        for each in documents:
            with closing(pdfium.PdfDocument(each)) as document:
                whole.import_pages(document)
        whole.save(content := io.BytesIO())
    return content.getvalue()


def _measure(document: Any, number: int) -> StoredPage:
    with closing(document[number]) as page:
        dpi = _resolution(page)
        width, height = (
            max(round(points * density / _POINTS_PER_INCH), 1)
            for points, density in zip(page.get_size(), dpi, strict=True)
        )
    return StoredPage(width, height, partial(_render, document, number, width, height, dpi))


def _resolution(page: Any) -> Resolution:
    """That of the finest large image, if images cover half of the page. Visible text beside them gets 300 at least."""
    area = math.prod(page.get_size())
    images, has_text = [], False
    for item in page.get_objects():
        if item.type == raw.FPDF_PAGEOBJ_IMAGE:
            images.append(_placement(item))
        elif item.type == raw.FPDF_PAGEOBJ_TEXT:
            has_text |= raw.FPDFTextObj_GetTextRenderMode(item) != raw.FPDF_TEXTRENDERMODE_INVISIBLE
    if sum(covered for covered, _ in images) < area / 2:
        return _USUAL_DPI, _USUAL_DPI
    largest = max(covered for covered, _ in images)
    across, down = max((dpi for covered, dpi in images if covered > largest / 4), key=math.prod)
    if has_text and min(across, down) < _USUAL_DPI / 2:  # a slide's background, and no scan with a stamp
        return _USUAL_DPI, _USUAL_DPI
    return (down, across) if page.get_rotation() % 180 else (across, down)


def _placement(image: Any) -> tuple[float, Resolution]:
    """The area that an image covers, and its resolution along the page's axes."""
    matrix, form = image.get_matrix(), image.container
    while form is not None:
        matrix, form = matrix.multiply(form.get_matrix()), form.container
    width, height = math.hypot(matrix.a, matrix.b), math.hypot(matrix.c, matrix.d)
    if not width or not height:
        return 0, (0, 0)
    columns, rows = image.get_px_size()
    across, down = round(_POINTS_PER_INCH * columns / width, 3), round(_POINTS_PER_INCH * rows / height, 3)
    return width * height, (down, across) if abs(matrix.a) < abs(matrix.b) else (across, down)


def _render(document: Any, number: int, width: int, height: int, dpi: Resolution) -> Raster:
    with (
        _PDFIUM,
        closing(document[number]) as page,
        closing(pdfium.PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGR)) as bitmap,
    ):
        bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
        # PDFium rounds an image's edges outwards. Without the inset, an error in the last digit would resample a scan.
        across, down = (width - 2 * _INSET) / page.get_width(), (height - 2 * _INSET) / page.get_height()
        matrix, clip = raw.FS_MATRIX(across, 0, 0, down, _INSET, _INSET), raw.FS_RECTF(0, 0, width, height)
        raw.FPDF_RenderPageBitmapWithMatrix(bitmap, page, matrix, clip, raw.FPDF_ANNOT)
        if document.formenv:
            raw.FPDF_FFLDraw(document.formenv, bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT)
        return Raster(np.asarray(bitmap.to_numpy())[..., ::-1], 255, "rgb", dpi=dpi)
