"""Some examples, as arrays by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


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


Transform = Callable[[Batch, np.random.Generator], Batch]


def join(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    roles = zip(*batches, strict=True)
    return Batch(*({name: np.concatenate([part[name] for part in parts]) for name in parts[0]} for parts in roles))
