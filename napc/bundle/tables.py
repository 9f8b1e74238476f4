"""The tables between the parameters, as users see them, and the kernels' own arrangement of weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napc.ir.window import Weights
from napc.kernel.module import Module, PartialSums
from napc.kernel.packing import Packing, arrange

Tables = dict[str, NDArray[Any]]


def tables_of(module: Module) -> Tables:
    parameters = module.schedule.program.parameters
    sums = _sums(module.partial_sums, parameters) if module.partial_sums else {}
    return {**_gather(module.weights, parameters), **sums}


def _gather(packed: Sequence[tuple[Weights, Packing]], parameters: int) -> Tables:
    """The runtime packs the weights as concatenate(parameters, constants)[gather]. The first constant is zero."""
    constants, gather, end = [np.zeros(1)], [], parameters + 1
    for weights, packing in packed:
        positions = weights.array.ravel()
        if not weights.learned:
            values, positions = np.unique(positions, return_inverse=True)
            constants.append(values)
            positions, end = positions + end, end + len(values)
        gather.append(np.append(positions, -1)[arrange(weights.array.shape, packing).positions])
    joined = np.concatenate([*gather, [-1]])
    with np.errstate(over="ignore"):
        return {
            "constants": np.concatenate(constants).astype(np.float32),
            "gather": np.where(joined < 0, parameters, joined).astype(np.int32),
        }


def _sums(partial_sums: Sequence[PartialSums], parameters: int) -> Tables:
    """The gradient of parameter p adds the rows sum_starts[p] to sum_starts[p + 1] of sum_runs, each
    (offset, stride, count) into the partial sums."""
    each = [(weights, sums) for sums in partial_sums for weights in sums.weights]
    owner = np.concatenate([np.append(weights.array, -1)[sums.owners] for weights, sums in each])
    sizes = np.array([sums.owners.size for _, sums in each])
    runs = np.repeat([(sums.offset, sums.owners.size, sums.slices) for _, sums in each], sizes, axis=0)
    runs[:, 0] += np.arange(len(runs)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    order = np.argsort(owner, kind="stable")[(owner < 0).sum() :]
    starts = np.searchsorted(owner[order], np.arange(parameters + 2))
    return {"sum_starts": starts.astype(np.int32), "sum_runs": runs[order].astype(np.int32)}
