"""Synthetic digits, which stand in for MNIST."""

import numpy as np
from PIL import Image, ImageDraw


def drawn_digits():
    """Fifteen strokes of 28x28: rings, sevens and slashes, in turn."""
    digits = []
    for n in range(15):
        picture = Image.new("L", (28, 28))
        pen, left = ImageDraw.Draw(picture), 6 + n // 3
        if n % 3:
            pen.line([(left, 5), (20, 5), (left, 23)][n % 3 - 1 :], 255, 3)
        else:
            pen.ellipse((left, 4, 22, 23), outline=255, width=3)
        digits.append(picture)
    return np.array(digits)
