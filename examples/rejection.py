"""Rejecting a classifier's doubtful answers."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def lead(scores: NDArray[Any]) -> NDArray[Any]:
    """By how much the most active class leads, along the last axis."""
    ranked = np.sort(scores)
    return ranked[..., -1] - ranked[..., -2]


def reject_curve(scores: NDArray[Any], truth: NDArray[Any]) -> NDArray[np.float64]:
    """At index k, the share of wrong examples among those left when the k with the smallest lead are rejected.
    `scores` is [example, digit, class] and `truth` [example, digit]; an example is as good as its worst digit."""
    wrong = (scores.argmax(axis=2) != truth).any(axis=1)[np.argsort(-lead(scores).min(axis=1), kind="stable")]
    return (wrong.cumsum() / np.arange(1, len(wrong) + 1))[::-1]
