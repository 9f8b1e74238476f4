"""Losses of outputs [N, T, C, H, W], for NumPy and CuPy arrays alike: NumPy's functions hand over to CuPy's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_CHANNELS, _CELLS = 2, (3, 4)
_DICE_SMOOTHING = 1  # cells; an empty output of an empty target is then right
_LEAST = 2.0**-24  # the gap below 1 in float32


class Loss(NamedTuple):
    """The functions take an output, its target, and the mask or None. Their caller multiplies by the mask."""

    terms: Callable[[Any, Any, Any], Any]  # one for each cell, and each channel or all
    slope: Callable[[Any, Any, Any], Any]  # their derivative by the output
    of_probabilities: bool  # its targets lie from 0 to 1, whatever the feature's range


def _squared(output: Any, target: Any, mask: Any) -> Any:
    difference = output - target
    difference *= difference
    return difference


def _cross_entropy(output: Any, target: Any, mask: Any) -> Any:
    p = output.clip(_LEAST, 1 - _LEAST)
    return -target * np.log(p) - (1 - target) * np.log1p(-p)


def _cross_entropy_slope(output: Any, target: Any, mask: Any) -> Any:
    # The divisor cancels a sigmoid's derivative, so it is followed much closer to 0 than the logarithm is.
    p = output.clip(0, 1)
    return (p - target) / np.maximum(p * (1 - p), 1e-12)


def _log_softmax(output: Any) -> Any:
    shifted = output - output.max(axis=_CHANNELS, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=_CHANNELS, keepdims=True))


def _softmax_cross_entropy(output: Any, target: Any, mask: Any) -> Any:
    return -(target * _log_softmax(output)).sum(axis=_CHANNELS, keepdims=True)


def _softmax_cross_entropy_slope(output: Any, target: Any, mask: Any) -> Any:
    return np.exp(_log_softmax(output)) * target.sum(axis=_CHANNELS, keepdims=True) - target


def _dice_sums(output: Any, target: Any, mask: Any) -> tuple[Any, Any, Any]:
    """For each example, step and channel: the Dice coefficient's numerator and denominator, and the cells' weight."""
    p, weights = output.clip(0, 1), np.ones_like(output) if mask is None else mask

    def summed(values: Any) -> Any:
        return values.sum(axis=_CELLS, keepdims=True)

    both = 2 * summed(weights * p * target) + _DICE_SMOOTHING
    return both, summed(weights * (p + target)) + _DICE_SMOOTHING, summed(weights)


def _dice(output: Any, target: Any, mask: Any) -> Any:
    """Every cell of a channel has the same term, so that Dice is averaged like the other losses."""
    both, either, _ = _dice_sums(output, target, mask)
    return np.zeros_like(output) + (1 - both / either)


def _dice_slope(output: Any, target: Any, mask: Any) -> Any:
    both, either, cells = _dice_sums(output, target, mask)
    return cells / either * (both / either - 2 * target)


LOSSES = {
    "squared": Loss(_squared, lambda output, target, mask: 2 * (output - target), False),
    "l1": Loss(
        lambda output, target, mask: abs(output - target), lambda output, target, mask: np.sign(output - target), False
    ),
    "cross_entropy": Loss(_cross_entropy, _cross_entropy_slope, True),
    "softmax_cross_entropy": Loss(_softmax_cross_entropy, _softmax_cross_entropy_slope, True),
    "dice": Loss(_dice, _dice_slope, True),
}
