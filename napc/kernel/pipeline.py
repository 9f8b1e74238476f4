"""The passes over a function, in order."""

from __future__ import annotations

from napc.kernel.addresses import hoist_addresses
from napc.kernel.ranges import simplify
from napc.kernel.tree import Function
from napc.kernel.unused import drop_unused


def optimise(function: Function) -> Function:
    """Simplifying comes first, since it makes addresses equal and leaves names unused."""
    return drop_unused(hoist_addresses(simplify(function)))
