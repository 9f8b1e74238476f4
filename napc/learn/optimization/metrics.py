"""What may choose the best weights in place of the loss. Each judges the last step, over the whole validation set."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Sums = NDArray[np.float64]
_TINY = 1e-30  # divides in place of 0


class Metric(NamedTuple):
    # From an output, its target and its cells' weights, [N, C or 1, H, W], and the distance from black to white.
    sums: Callable[[NDArray[Any], NDArray[Any], NDArray[Any], float], Sums]
    value: Callable[[Sequence[Sums]], float]  # from each output's, added over the batches and the ranks
    higher_is_better: bool


def _class_counts(output: NDArray[Any], target: NDArray[Any], weights: NDArray[Any], peak: float) -> Sums:
    """[3, class]: the cells that are right, that are found, and that are there. One channel has two classes."""
    channels = output.shape[1]
    found, true = (values[:, 0] > 0.5 if channels == 1 else values.argmax(axis=1) for values in (output, target))
    cells = weights.max(axis=1)
    counted = (true, cells * (found == true)), (found, cells), (true, cells)
    return np.array([np.bincount(classes.ravel(), each.ravel(), max(channels, 2)) for classes, each in counted], float)


def _error_rate(counts: Sequence[Sums]) -> float:
    right, _, cells = sum((each.sum(axis=1) for each in counts), np.zeros(3))
    return float((cells - right) / max(cells, _TINY))


def _f_measure(counts: Sequence[Sums]) -> float:
    """Of two classes, the rarer one counts: ink, whether it is 0 or 1. Of more, all that are found or there."""
    measures = []
    for right, found, true in counts:
        each = np.where(found + true > 0, 2 * right / np.maximum(found + true, _TINY), 1)
        judged = [true.argmin()] if len(true) == 2 else np.flatnonzero(found + true)
        measures.append(each[judged].mean() if len(judged) else 1)
    return float(np.mean(measures))


def _squared_errors(output: NDArray[Any], target: NDArray[Any], weights: NDArray[Any], peak: float) -> Sums:
    weights = np.broadcast_to(weights, output.shape)
    return np.array([(weights * (output - target) ** 2).sum(dtype=float) / peak**2, weights.sum(dtype=float)])


def _psnr(sums: Sequence[Sums]) -> float:
    error, cells = np.sum(sums, axis=0)
    return -10 * math.log10(error / max(cells, _TINY) + _TINY)


METRICS = {
    "error_rate": Metric(_class_counts, _error_rate, higher_is_better=False),
    "f_measure": Metric(_class_counts, _f_measure, higher_is_better=True),
    "psnr": Metric(_squared_errors, _psnr, higher_is_better=True),
}
