"""Losses of outputs [N, T, C, H, W], for NumPy and CuPy arrays alike: NumPy's functions hand over to CuPy's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_CHANNELS = 2
_LEAST = 2.0**-24  # the gap below 1 in float32


class Loss(NamedTuple):
    terms: Callable[[Any, Any], Any]  # from an output and its target: one for each cell, and each channel or all
    slope: Callable[[Any, Any], Any]  # their derivative by the output


def _squared(output: Any, target: Any) -> Any:
    difference = output - target
    difference *= difference
    return difference


def _cross_entropy(output: Any, target: Any) -> Any:
    p = output.clip(_LEAST, 1 - _LEAST)
    return -target * np.log(p) - (1 - target) * np.log1p(-p)


def _cross_entropy_slope(output: Any, target: Any) -> Any:
    # The divisor cancels a sigmoid's derivative, so it is followed much closer to 0 than the logarithm is.
    p = output.clip(0, 1)
    return (p - target) / np.maximum(p * (1 - p), 1e-12)


def _log_softmax(output: Any) -> Any:
    shifted = output - output.max(axis=_CHANNELS, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=_CHANNELS, keepdims=True))


LOSSES = {
    "squared": Loss(_squared, lambda output, target: 2 * (output - target)),
    "cross_entropy": Loss(_cross_entropy, _cross_entropy_slope),
    "softmax_cross_entropy": Loss(
        lambda output, target: -(target * _log_softmax(output)).sum(axis=_CHANNELS, keepdims=True),
        lambda output, target: np.exp(_log_softmax(output)) * target.sum(axis=_CHANNELS, keepdims=True) - target,
    ),
}


def misclassified(output: Any, target: Any) -> Any:
    """1 for each cell whose most active channel is the wrong one or, with one channel, on the wrong side of 1/2."""
    if output.shape[_CHANNELS] == 1:
        wrong = (output > 0.5) != (target > 0.5)
    else:
        wrong = output.argmax(axis=_CHANNELS, keepdims=True) != target.argmax(axis=_CHANNELS, keepdims=True)
    return wrong.astype(np.float32)
