"""Removes noise and a random background level from a digit, and restores its contrast (Behnke 2003, section 9.4).

python -m examples.reconstruction.denoise
"""

from argparse import Namespace

from examples.reconstruction import classical, experiment

NOISE: experiment.Degradations = [{"contrast": [0.25, 0.75]}, {"background": 0.25}, {"noise": 0.25}, {"clip": [0, 1]}]
SETTINGS = {"degrade": NOISE, "rate": 0.015, **experiment.settling(12)}


def denoise(options: Namespace) -> None:
    training, test = experiment.digits(options)
    result = experiment.train(options, "denoise", "reconstruction", training, **SETTINGS)
    noisy, clean = experiment.problem(test, NOISE)
    smoothed = classical.total_variation(noisy, experiment.problem(training[: experiment.TUNED_ON], NOISE))
    baselines = {"Input": noisy, "Total variation, tuned on training digits": smoothed}
    experiment.report(options, "denoise", result, noisy, clean, baselines)


if __name__ == "__main__":
    experiment.run(denoise, __doc__, minutes=4)
