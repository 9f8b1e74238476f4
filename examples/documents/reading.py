"""Counts Tesseract's errors on synthetic scans of print, from 150 to 600 dpi, before and after binarising.

python -m examples.documents.reading

It needs the `tesseract` command, with its English model.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import textwrap
from difflib import SequenceMatcher
from io import BytesIO

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

import napc
from benchmarks.pages import table
from examples import command
from examples.documents.patches import SPEC
from examples.documents.synthetic import Plane, Random, stain
from examples.fonts import font

RESOLUTIONS = (150, 200, 300, 600)  # dpi
STYLES = (
    ("STIXGeneral", 10),
    ("DejaVuSans", 8),
    ("DejaVuSerif", 9),
    ("STIXGeneralItalic", 11),
    ("DejaVuSans-Bold", 14),
)
TEXT = (
    "On 14 March 1907 the harbour office received 86 crates of paper, ink and sealing wax. Two clerks checked every "
    "bill against the ledger, and found that nine of the crates were damp. The manager, Mr. Quincy Fairbrother, wrote "
    "to the shipping firm at once; he asked for a refund of 235 marks, and for better packing in the following year."
)
_LINE = 56  # characters
_PRINTER = 1200  # dpi


def _printed(face: str, points: int) -> Image.Image:
    size = points * _PRINTER // 72
    lines, typeface = textwrap.wrap(TEXT, _LINE), font(face, size)
    width = max(typeface.getlength(line) for line in lines)
    sheet = Image.new("L", (int(width) + 4 * size, int(size * (4 + 1.3 * len(lines)))))
    for number, line in enumerate(lines):
        ImageDraw.Draw(sheet).text((2 * size, size * (2 + 1.3 * number)), line, 255, typeface)
    return sheet


def _scans(sheet: Image.Image, dpi: int, random: Random) -> dict[str, Plane]:
    ink = np.asarray(sheet.reduce(_PRINTER // dpi), np.float32) / 255
    light = 0.9 - 0.75 * gaussian_filter(ink, 0.6)
    back = gaussian_filter(np.roll(ink[:, ::-1], dpi // 15, axis=0), dpi / 150)
    aged = light * (1 - 0.3 * back) * (0.9 - 0.4 * stain(ink.shape, dpi / 3, random))
    noise = 0.015 * random.standard_normal(ink.shape, np.float32)
    return {"Clean": 1 - ink, "Scanned": (light + noise).clip(0, 1), "Stained": (aged + noise).clip(0, 1)}


def wrong_characters(found: str, text: str) -> int:
    """How many are replaced, missing or added. All white space counts as one blank."""
    changes = SequenceMatcher(None, " ".join(found.split()), text, autojunk=False).get_opcodes()
    return sum(max(stop - start, end - begin) for kind, start, stop, begin, end in changes if kind != "equal")


def _errors(picture: Plane, dpi: int) -> int:
    file = BytesIO()
    Image.fromarray(np.rint(255 * picture).astype(np.uint8)).save(file, "ppm")
    words = ["tesseract", "stdin", "stdout", "--psm", "6", "--dpi", str(dpi)]
    environment = os.environ | {"OMP_THREAD_LIMIT": "1"}
    done = subprocess.run(words, input=file.getvalue(), env=environment, capture_output=True, check=True)
    return wrong_characters(done.stdout.decode(), TEXT)


def reading(options: argparse.Namespace) -> None:
    net = napc.compile(SPEC, weights=options.weights, threads=options.threads)
    random, sheets = np.random.default_rng(0), [_printed(*style) for style in STYLES]
    errors: dict[str, dict[int, list[tuple[int, int]]]] = {}
    for dpi in RESOLUTIONS:
        for sheet in sheets:
            for kind, scan in _scans(sheet, dpi, random).items():
                page = net.run({"image": scan})["page"][0, 0]
                errors.setdefault(kind, {}).setdefault(dpi, []).append((_errors(scan, dpi), _errors(page, dpi)))
    rows = [
        [kind, *("{} to {}".format(*np.sum(pairs, axis=0)) for pairs in by_dpi.values())]
        for kind, by_dpi in errors.items()
    ]
    heads = [f"Wrong characters of {len(TEXT) * len(STYLES):,}, before and after", *(f"{d} dpi" for d in RESOLUTIONS)]
    command.report(options, "reading", table(heads, rows))


if __name__ == "__main__":
    parser = command.parser(__doc__)
    parser.add_argument("--weights", help="default: the shipped ones")
    command.run(reading, parser)
