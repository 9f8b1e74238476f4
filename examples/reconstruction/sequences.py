"""Reconstructs a digit from 16 noisy frames with a moving occluder, at three noise levels (Behnke 2003, section 9.5).
For each level it trains two networks: one sees the sequence, and one a single frame.

python -m examples.reconstruction.sequences
"""

from argparse import Namespace
from typing import Any

from examples.reconstruction import classical, experiment
from examples.reconstruction.occlusion import SQUARE

FRAMES = 16
LEVELS = {"low": (0.125, 0.125), "medium": (0.25, 0.25), "high": (0.25, 0.5)}  # of the background and the noise


def degradations(level: str, moving: bool = True) -> list[dict[str, Any]]:
    background, noise = LEVELS[level]
    still: list[dict[str, Any]] = [{"contrast": [0.25, 0.75]}, {"background": background}]
    return [*still, *[{"frames": FRAMES}] * moving, SQUARE, {"noise": noise}, {"clip": [0, 1]}]


def settings(level: str) -> dict[str, Any]:
    settling = experiment.settling(FRAMES)
    return {"degrade": [*degradations(level), {"frames": settling["steps"]}], **settling}


def sequences(options: Namespace) -> None:
    training, test = experiment.digits(options)
    for level in LEVELS:
        name, moving, still = f"sequence_{level}", degradations(level), degradations(level, moving=False)
        result = experiment.train(options, name, "reconstruction", training, **settings(level))
        single = experiment.train(options, f"single_frame_{level}", "reconstruction", training, degrade=still)
        frames, clean = experiment.problem(test, moving)
        tuning, wanted = experiment.problem(training[: experiment.TUNED_ON], moving)
        baselines = {
            "Input, last frame": frames[:, -1],
            "Mean of the frames, with total variation tuned on training digits": classical.total_variation(
                frames.mean(axis=1), (tuning.mean(axis=1), wanted)
            ),
            "Single frame, the same network trained on those for as long": experiment.outputs(single, frames[:, -1]),
        }
        experiment.report(options, name, result, frames, clean, baselines)


if __name__ == "__main__":
    experiment.run(sequences, __doc__, minutes=1)
