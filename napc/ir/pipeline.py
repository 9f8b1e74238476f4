"""The passes from a network to the program of one entry point, in order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from napc.ir.backward import differentiate
from napc.ir.compact import complete_regions, flatten_lists, mask_regions
from napc.ir.fuse import Allowed, inline, merge
from napc.ir.hoist import hoist
from napc.ir.index import Int
from napc.ir.lower import Size, lower
from napc.ir.program import FIRST_OUTPUT, Program
from napc.ir.prune import drop_unread, prune
from napc.ir.simplify import simplify
from napc.spec.network import Network

# `run` computes outputs; `gradient` the loss and its gradients. Both can take a state, and return one.
Entry = Literal["run", "gradient"]
ENTRIES: tuple[Entry, ...] = ("run", "gradient")


def passes(
    network: Network, entry: Entry, size: Size, fuse: Allowed, compact: bool = False
) -> Iterator[tuple[str, Program]]:
    """The program after each pass. The last is the one to compile. With `compact`, masked cells are skipped."""
    program = lower(network, size)
    yield "lower", program
    yield "simplify", (program := simplify(program))
    # Before differentiating, so that what is not computed gets no derivative either.
    yield "prune", (program := prune(program, FIRST_OUTPUT if entry == "run" else Int(1)))
    if compact:  # before differentiating, which then gives the regions their backward pass
        yield "mask regions", (program := mask_regions(program))
    has_regions = any(update.mask for update in program.forward)
    if entry == "gradient":
        yield "differentiate", (program := drop_unread(differentiate(program)))
        if has_regions:
            yield "complete regions", (program := complete_regions(program))
    yield "hoist", (program := hoist(program))
    # After hoisting, which leaves features cheap whose windows read only the inputs.
    yield "inline", (program := inline(program, fuse))
    yield "merge", (program := merge(program, fuse))
    if has_regions:
        yield "flatten lists", flatten_lists(program)


def build_program(network: Network, entry: Entry, size: Size, fuse: Allowed, compact: bool = False) -> Program:
    *_, (_, program) = passes(network, entry, size, fuse, compact)
    return program
