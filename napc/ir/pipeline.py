"""The passes from a network to the program of one entry point, in order."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Literal

from napc.ir.backward import differentiate
from napc.ir.compact import complete_regions, flatten_lists, mask_regions
from napc.ir.fuse import Allowed, inline, merge
from napc.ir.hoist import hoist
from napc.ir.lower import Size, lower
from napc.ir.program import Program
from napc.ir.prune import drop_unread, prune
from napc.ir.simplify import simplify
from napc.ir.totals import sum_in_passes
from napc.ir.unshuffle import unshuffle
from napc.ir.zeros import skip_zero_state
from napc.spec.network import Network

# `run` computes outputs; `gradient` the loss and its gradients. Both can take a state, and return one.
Entry = Literal["run", "gradient"]
Pass = Literal["unshuffle", "compact", "totals"]
ENTRIES: tuple[Entry, ...] = ("run", "gradient")


def passes(
    network: Network, entry: Entry, size: Size, fuse: Allowed, optional: Collection[Pass] = ()
) -> Iterator[tuple[str, Program]]:
    """The program after each pass. The last is the one to compile.

    A target asks for the `optional` passes that it gains by.
    """
    program = lower(network, size, "totals" in optional)
    yield "lower", program
    yield "simplify", (program := simplify(program))
    # Before differentiating, so that what is not computed gets no derivative either.
    yield "prune", (program := prune(program))
    # Before differentiating, which then gives these forms their backward pass.
    if "unshuffle" in optional:
        yield "unshuffle", (program := unshuffle(program))
    if "compact" in optional:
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
    # After merging, which looks for windows that are the same.
    yield "skip zero state", (program := skip_zero_state(program))
    if has_regions:
        yield "flatten lists", (program := flatten_lists(program))
    if "totals" in optional:
        yield "sum in passes", sum_in_passes(program)


def build_program(
    network: Network, entry: Entry, size: Size, fuse: Allowed, optional: Collection[Pass] = ()
) -> Program:
    *_, (_, program) = passes(network, entry, size, fuse, optional)
    return program
