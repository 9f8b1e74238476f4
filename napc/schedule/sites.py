"""The names by which a layout refers to a program's operations."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from napc.ir.program import Array, Operation, Program, WeightGradient
from napc.ir.window import Tensor

PassName = Literal["forward", "backward", "weight_gradient"]
PASSES: tuple[PassName, ...] = ("forward", "backward", "weight_gradient")
GRADIENT_OF = "gradient of "


class Site(NamedTuple):
    layer: str
    feature: str  # layer.feature; empty for what belongs to none, such as the loss
    pass_name: PassName
    name: str  # no other operation of the program has it

    @property
    def whole(self) -> str | None:
        """The name of the update that fast convolution has split it from, if any."""
        found = re.fullmatch(r"(.*)(?<! invariant) part( \d+)?", self.name)
        return found[1] if found else None


def sites(program: Program) -> dict[Operation, Site]:
    """A tensor or parameter is named after the feature that it serves, and an operation after the first that it
    stores. The passes' running numbers are left out, since they differ from plan to plan."""
    found, seen = {}, Counter[str]()
    parts: list[Sequence[Operation]] = [program.forward, program.backward, program.weight_gradients]
    for pass_name, operations in zip(PASSES, parts, strict=True):
        for operation in operations:
            name = re.sub(r" \d+\b", "", _name(operation))
            seen[name] += 1
            feature = re.search(r"\w+\.\w+", name)
            unique = name if seen[name] == 1 else f"{name} {seen[name]}"
            found[operation] = Site(operation.grid.layer, feature[0] if feature else "", pass_name, unique)
    return found


def _name(operation: Operation) -> str:
    if isinstance(operation, WeightGradient):
        return GRADIENT_OF + operation.window.weights.name
    name = _place_name(next(iter(operation.stores)))
    return f"initial {name}" if operation.is_start and not name.startswith("initial ") else name


def _place_name(place: Tensor | Array) -> str:
    if isinstance(place, Tensor):
        return place.name
    return f"{place.grid.layer}.{place.name} error" if place.role == "input_gradient" else str(place)
