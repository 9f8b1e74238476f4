"""Names in generated code. One that comes from a spec always gets a suffix, so that it is no keyword or macro."""

from __future__ import annotations

import re
from functools import lru_cache

from napc.spec.primitives import PRIMITIVES

_LONGEST = 48
# Support functions that a feature's name and a suffix can spell, as `r` and `_tanh` do.
_RESERVED = frozenset({"lane_sum", "start_timer", *(primitive.code for primitive in PRIMITIVES.values())})


@lru_cache(1 << 14)
def identifier(name: str) -> str:
    words = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")[:_LONGEST]
    return words if words[:1].isalpha() else f"feature_{words}".rstrip("_")


@lru_cache(1 << 14)
def without_layer(name: str) -> str:
    """And without the number of a temporary, so that the levels of a repeated layer get the same code."""
    return identifier(re.sub(r" \d+$", "", re.sub(r"\w+\.", "", name, count=1)))


class Names:
    """Hands out names, each once until it is given back."""

    def __init__(self, *taken: str) -> None:
        self.taken = set(taken)

    def new(self, hint: str, avoid: set[str] | frozenset[str] = frozenset()) -> str:
        name, number = hint, 1
        while name in self.taken or name in avoid or name in _RESERVED:
            number += 1
            name = f"{hint}{'_' if hint[-1].isdigit() else ''}{number}"
        self.taken.add(name)
        return name
