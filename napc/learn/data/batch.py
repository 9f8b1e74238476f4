"""Some examples, as arrays by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from napc_runtime import ArgumentError


class Batch(NamedTuple):
    """Arrays are float32, [N, C, H, W] or [N, T, C, H, W]. A mask has its target's name, and one channel or all."""

    inputs: dict[str, Any]
    targets: dict[str, Any]
    masks: dict[str, Any]

    @property
    def size(self) -> int:
        return len(next(iter(self.inputs.values() or self.targets.values())))

    def part(self, start: int, stop: int) -> Batch:
        return Batch(*({name: array[start:stop] for name, array in arrays.items()} for arrays in self))

    @property
    def length(self) -> int | None:
        """The frames of its sequences, if it has any."""
        return next((array.shape[1] for arrays in self for array in arrays.values() if array.ndim == 5), None)

    def pieces(self, steps: int) -> list[Batch]:
        """Its sequences, cut into pieces of that many frames."""
        length = self.length
        if length is None or length <= steps:
            return [self]
        if len({array.shape[1] for arrays in self for array in arrays.values() if array.ndim == 5}) > 1:
            raise ArgumentError("the inputs, targets and masks are sequences of different lengths; give them one")
        if length % steps:
            raise ArgumentError(
                f"sequences of {length} frames do not divide into pieces of {steps} steps; set `frames` to a multiple"
            )

        def piece(arrays: dict[str, Any], start: int) -> dict[str, Any]:
            return {name: a[:, start : start + steps] if a.ndim == 5 else a for name, a in arrays.items()}

        return [Batch(*(piece(arrays, start) for arrays in self)) for start in range(0, length, steps)]


Transform = Callable[[Batch, np.random.Generator], Batch]


def join(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    roles = zip(*batches, strict=True)
    return Batch(*({name: np.concatenate([part[name] for part in parts]) for name in parts[0]} for parts in roles))
