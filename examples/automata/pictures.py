"""Three synthetic pictures for the automaton to grow, as RGBA of 160x160 pixels."""

from __future__ import annotations

import math
from collections.abc import Callable

from PIL import Image, ImageDraw

_SIDE = 160


def _fish(pen: ImageDraw.ImageDraw) -> None:
    pen.polygon([(104, 80), (158, 40), (146, 80), (158, 120)], "#d9480f")
    pen.polygon([(44, 48), (84, 12), (104, 56)], "#d9480f")
    pen.polygon([(56, 112), (88, 146), (96, 106)], "#d9480f")
    pen.ellipse((2, 38, 126, 122), "#ff922b")
    pen.arc((0, 40, 64, 120), -62, 62, "white", 11)
    pen.arc((44, 48, 100, 112), -62, 62, "white", 11)
    pen.circle((28, 70), 11, "white")
    pen.circle((26, 70), 6, "#212529")


def _flower(pen: ImageDraw.ImageDraw) -> None:
    pen.line([(80, 70), (80, 159)], "#2b8a3e", 12)
    pen.polygon([(80, 152), (96, 120), (136, 110), (120, 144)], "#40c057")
    pen.polygon([(80, 156), (64, 130), (30, 124), (44, 150)], "#40c057")
    for petal in range(5):
        angle = 2 * math.pi * petal / 5
        pen.circle((80 + 34 * math.sin(angle), 58 - 34 * math.cos(angle)), 23, "#e64980")
    pen.circle((80, 58), 19, "#ffd43b")


def _ladybird(pen: ImageDraw.ImageDraw) -> None:
    for left, right in ((50, 66), (96, 96), (144, 122)):
        pen.line([(6, left), (50, right), (110, right), (154, left)], "#343a40", 8)
    pen.circle((80, 32), 28, "#212529")
    pen.ellipse((24, 34, 136, 158), "#e03131")
    pen.line([(80, 34), (80, 158)], "#212529", 6)
    for side in (-1, 1):
        pen.circle((80 + 12 * side, 18), 6, "white")
        for x, y, radius in ((24, 68, 10), (36, 100, 11), (20, 130, 9)):
            pen.circle((80 + x * side, y), radius, "#212529")


DRAWINGS: dict[str, Callable[[ImageDraw.ImageDraw], None]] = {"fish": _fish, "flower": _flower, "ladybird": _ladybird}


def drawn(name: str) -> Image.Image:
    picture = Image.new("RGBA", (_SIDE, _SIDE))
    DRAWINGS[name](ImageDraw.Draw(picture))
    return picture
