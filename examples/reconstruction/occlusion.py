"""Fills in the part of a digit that a grey square hides (Behnke 2003, section 9.3).

python -m examples.reconstruction.occlusion
"""

from argparse import Namespace

from examples.reconstruction import classical, experiment

GREY = 0.125
SQUARE = {"occlude": {"size": 8, "value": GREY, "positions": 12}}
SETTINGS = {"degrade": [SQUARE], "rate": 0.015, **experiment.settling(12)}


def occlusion(options: Namespace) -> None:
    training, test = experiment.digits(options)
    result = experiment.train(options, "occlusion", "reconstruction", training, **SETTINGS)
    occluded, clean = experiment.problem(test, [SQUARE])
    hidden = occluded == GREY  # no 8-bit pixel has that value
    baselines = {"Input": occluded, "Biharmonic inpainting, given the mask": classical.biharmonic(occluded, hidden)}
    experiment.report(options, "occlusion", result, occluded, clean, baselines)


if __name__ == "__main__":
    experiment.run(occlusion, __doc__, minutes=4)
