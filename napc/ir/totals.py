"""Sums and maxima over a whole layer, for a plan that never holds one.

Such a plan goes over the image in several passes. Each adds up the totals whose cells it can compute, and the global
updates between two passes turn them into what the next one reads.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

from napc.ir.index import TRUE
from napc.ir.program import Array, Program, Stores, Update, reads
from napc.ir.reductions import one_cell
from napc.ir.window import SAME, SPREAD, TOTAL, Grid, Tensor, Window, load
from napc.spec.algebra import Expr, rewrite
from napc.spec.network import Network, Pair

Node = TypeVar("Node", bound=Hashable)
_NORMALISING_TOTALS = 2  # the mean, and then the variance


def totals_in_a_row(network: Network) -> int | None:
    """The length of the longest chain of totals, each of which needs the one before.

    None if one needs its own result, from an earlier step.
    """
    sources: dict[str, list[str]] = {}
    own: dict[str, int] = {}
    for name, feature in network.features.items():
        names = [source.feature for source in feature.sources]
        summed = [] if feature.scale else [source for source in names if network.features[source].scale]
        sources[name] = [f"{name} total", *(source for source in names if source not in summed)]
        sources[f"{name} total"], own[f"{name} total"] = summed, int(bool(summed))
        is_normalised = feature.scale and feature.normalize and feature.normalize.over == "cells"
        own[name] = _NORMALISING_TOTALS if is_normalised else 0
    counts = _longest_paths(sources, own)
    return None if counts is None else max(counts.values())


def _longest_paths(sources: Mapping[Node, Iterable[Node]], own: Mapping[Node, int]) -> dict[Node, int] | None:
    """The largest sum of `own` along a path that ends at each node. None if a cycle makes it endless."""
    counts, limit = dict(own), sum(own.values())
    while max(counts.values()) <= limit:
        before = dict(counts)
        for node, its_sources in sources.items():
            counts[node] = own[node] + max((counts[source] for source in its_sources), default=0)
        if counts == before:
            return counts
    return None


def sum_in_passes(program: Program) -> Program:
    """Takes a finished run of any image size. Afterwards no tensor is a single row: an update that `is_total` adds
    each of its cells to a global tensor, and the rest of the way there and back is on one cell."""

    def is_row(grid: Grid) -> bool:
        return grid.scale is not None and grid.rows.value == 1 and not grid.mask

    moved = {tensor: replace(tensor, grid=one_cell(tensor.grid)) for tensor in program.tensors if is_row(tensor.grid)}
    varies = {moved.get(tensor, tensor): condition for tensor, condition in program.varies.items()}
    updates: list[Update] = []

    def change(update: Update, grid: Grid, node: Expr) -> Expr:
        if not isinstance(node, Window) or node.source is None:
            return node
        if node.source in moved:
            return replace(node, source=moved[node.source], axes=(SPREAD, SPREAD) if grid.scale else (SAME, SAME))
        if node.axes[0] != TOTAL or node.source.grid.scale is None:
            return node
        total = Tensor(f"{node.source.name} total {len(updates)}", grid, update.channels)
        varies[total] = program.varies.get(update.tensors[0], TRUE)
        cells = replace(node, axes=(SAME, SAME), maximum=False)
        updates.append(Update(node.source.grid, update.channels, {total: cells}, update.active, maximum=node.maximum))
        return load(total)

    for update in program.forward:
        grid = one_cell(update.grid) if is_row(update.grid) else update.grid
        stores: Stores = {}
        for place, root in update.stores.items():
            target = moved.get(place, place) if isinstance(place, Tensor) else place
            stores[target] = rewrite(root, partial(change, update, grid))
        updates.append(replace(update, grid=grid, stores=stores))
    return replace(program, forward=tuple(updates), varies=varies)


def passes_of(program: Program) -> dict[Update, Pair]:
    """The first and the last pass that needs each update of a layer with many cells. Totals and outputs come as early
    as they can, and what they read is computed again for each."""
    sources: dict[Tensor | Array, list[Tensor | Array]] = {place: [] for u in program.forward for place in u.stores}
    for update in program.forward:
        masks = [update.mask.read.source] if update.mask and update.mask.read.source else []
        for place, root in update.stores.items():
            sources[place] += [tensor for tensor, _ in reads(root)] + masks
    totals = {tensor for update in program.forward if update.is_total for tensor in update.tensors}
    counts = _longest_paths(sources, {place: int(place in totals) for place in sources})
    assert counts is not None

    local = [update for update in program.forward if update.grid.scale]
    writers: dict[Tensor, list[Update]] = {tensor: [] for tensor in program.tensors}
    for update in (update for update in local if not update.is_total):
        for tensor in update.tensors:
            writers[tensor].append(update)
    pending: list[tuple[Update, int]] = []
    for update in local:
        if update.is_total:  # it is added up in the pass before the first that can read it
            pending += [(update, counts[place] - 1) for place in update.stores]
        else:
            pending += [(update, counts[place]) for place in update.stores if isinstance(place, Array)]
    found: dict[Update, Pair] = {}
    while pending:
        update, number = pending.pop()
        first, last = found.get(update, (number, number))
        if update not in found or not first <= number <= last:
            found[update] = min(first, number), max(last, number)
            pending += [(writer, number) for tensor, _ in update.reads for writer in writers[tensor]]
    return found
