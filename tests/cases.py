"""The conformance cases: specs with inputs, and the results of a separate implementation."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from napc.spec import find_spec

FOLDER = Path(__file__).parent / "conformance"
NAMES = sorted(path.stem for path in FOLDER.glob("*.npz"))


@dataclass(frozen=True)
class Case:
    spec: Path
    inputs: dict
    targets: dict
    parameters: dict
    outputs: dict  # after every step, [N, T, C, H, W]
    loss: float | None  # with linear step weights; None where nothing is learned
    gradients: dict


def load_case(name):
    with np.load(FOLDER / f"{name}.npz") as file:
        arrays = dict(file)

    def group(kind):
        return {key.removeprefix(f"{kind}/"): a for key, a in arrays.items() if key.startswith(f"{kind}/")}

    own_spec = FOLDER / f"{name}.yaml"
    return Case(
        spec=own_spec if own_spec.exists() else find_spec(name),
        inputs=group("input"),
        targets=group("target"),
        parameters=group("parameter"),
        outputs=group("output"),
        loss=float(arrays["loss"]) if "loss" in arrays else None,
        gradients=group("gradient"),
    )


def relative_error(actual, expected):
    """The L2 error over the L2 norm; the absolute error where the expected array is all zeros."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1.0))
