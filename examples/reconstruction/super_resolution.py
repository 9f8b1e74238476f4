"""Makes a sharp 64x64 digit of a 16x16 one, with 235 parameters (Behnke 2003, section 9.2), and trains the book's
feed-forward counterpart beside it. MNIST, enlarged and binarised, stands in for the book's NIST digits.

python -m examples.reconstruction.super_resolution
"""

from argparse import Namespace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from examples.reconstruction import classical, experiment

SIDE, TRAINED_ON = 64, 10_000
SHRINK = [{"shrink": 4}]
SETTINGS = {"degrade": SHRINK, "validation": 0.02}


def binarised(digits: NDArray[np.uint8]) -> NDArray[np.bool_]:
    return classical.enlarged(digits[:, None].astype(np.float32) / 255, SIDE)[:, 0] > 0.5


def super_resolution(options: Namespace) -> None:
    training, test = (binarised(digits[:TRAINED_ON]) for digits in experiment.digits(options))
    name, counterpart = "super_resolution", Path(__file__).with_name("feed_forward.yaml")
    result = experiment.train(options, name, name, training, **SETTINGS, **experiment.settling(10))
    feed_forward = experiment.train(options, "feed_forward", counterpart, training, **SETTINGS)
    small, sharp = experiment.problem(test, SHRINK)
    baselines = {
        "Input, each pixel repeated": classical.enlarged(small, SIDE, Image.Resampling.NEAREST),
        "Bicubic": classical.enlarged(small, SIDE),
        "Feed-forward, with 3x3 windows, trained for as long": experiment.outputs(feed_forward, small),
    }
    experiment.report(options, name, result, small, sharp, baselines)


if __name__ == "__main__":
    experiment.run(super_resolution, __doc__, minutes=1.5)
