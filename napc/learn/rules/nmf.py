"""Non-negative matrix factorisation with Hoyer's sparseness constraints (2004).

The problem is Hoyer's; the solver is not his projected gradient. It replaces one column of W or row of H at a time
by its exact optimum, so it needs no step size and the error never rises.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
_TINY = 1e-12  # a component that fits nothing keeps this much, so that it can come back


def sparseness(vectors: NDArray[Any]) -> Array:
    """Hoyer's measure along the last axis: 0 where all entries are equal, 1 where only one is not zero."""
    root = math.sqrt(vectors.shape[-1])
    return np.asarray((root - np.abs(vectors).sum(axis=-1) / np.linalg.norm(vectors, axis=-1)) / (root - 1))


def project(vector: Array, wanted: float) -> Array:
    """The nearest non-negative vector of length 1 and this sparseness, which lies strictly between 0 and 1.

    That is a multiple of max(vector - level, 0), so it remains to find how many entries lie above the level.
    """
    size = len(vector)
    total = math.sqrt(size) - wanted * (math.sqrt(size) - 1)  # of the result's entries
    order, counts = np.argsort(-vector), np.arange(1, size + 1)
    # No level separates equal entries, so a faint slope does.
    values = (vector[order] - vector[order[0]]) / (np.ptp(vector) or 1) - _TINY * counts
    means = np.cumsum(values) / counts
    variances = np.cumsum(values**2) / counts - means**2
    # With the level at the next entry, is the sum of the first `count` already large enough for their length?
    heights = means[:-1] - values[1:]
    enough = counts[:-1] * heights**2 >= total**2 * (variances[:-1] + heights**2)
    count = max(int(np.argmax(np.append(enough, True))) + 1, 2)
    centred = values[:count] - means[count - 1]
    result = np.zeros(size)
    result[order[:count]] = total / count + centred * math.sqrt(max(1 - total**2 / count, 0) / (centred @ centred))
    return np.maximum(result, 0)


def improve(rows: Array, others: Array, data: Array, wanted: float | None) -> None:
    """Lowers |data - others.T @ rows| by one sweep over `rows`, in place."""
    gram, correlations = others @ others.T, others @ data
    for k, row in enumerate(rows):
        best = row + (correlations[k] - gram[k] @ rows) / gram[k, k]
        if wanted is None:
            row[:] = np.maximum(best, 0) if best.max() > _TINY else _TINY
        else:
            direction = project(best, wanted)
            row[:] = max(direction @ best, _TINY) * direction


def factorise(
    data: NDArray[Any],
    start: NDArray[Any],
    sweeps: int,
    w_sparseness: float | None = None,
    h_sparseness: float | None = None,
) -> tuple[Array, Array]:
    """W and H, both non-negative, with data [D, N] near W @ H, from a positive W [D, rank]. W's columns have length 1.

    A sparseness holds for each column of W, or each row of H; None leaves that factor free.
    """
    scale = float(np.abs(data).max()) or 1
    target = np.asarray(data, np.float64) / scale
    columns = np.array(start.T, np.float64, order="C")
    # Equal shares, so that the first component does not take everything and leave the others empty.
    rows = columns @ target / np.square(columns).sum()
    for _ in range(sweeps):
        improve(rows, columns, target, h_sparseness)
        improve(columns, rows, target.T, w_sparseness)
        lengths = np.linalg.norm(columns, axis=1, keepdims=True)
        columns /= lengths
        rows *= lengths
    return columns.T, rows * scale
