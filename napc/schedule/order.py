"""When each update runs, and so how many steps of each tensor have to exist at once.

Every order has one form: update u runs step t at the time delay[u] + period * t. In order, a time is
one update; in waves, it is one launch or barrier; in a sweep, it is a row of pixels.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import ceil, gcd

from napc.ir.program import Read, Update
from napc.ir.window import Tensor, Window
from napc.spec.network import Pair

Edge = tuple[Update, Update, Tensor | None, int, Pair]  # writer, reader, tensor, lag in steps, (ahead, behind)
# How long after a write its reader may start, and how long after the reader's start it still reads.
Distance = Callable[[Update, Update, Read], Pair]


@dataclass(frozen=True)
class Order:
    delay: Mapping[Update, int]
    period: int
    depth: Mapping[Tensor, int]
    lives: Mapping[Tensor, Pair]  # the delay at which it is first written, and that until which it is read

    @property
    def lead(self) -> int:
        """By how many periods the last update trails the first."""
        return max(self.delay.values(), default=0) // self.period

    def waves(self) -> list[list[Update]]:
        """The updates that run together, at each time of a period."""
        waves = defaultdict(list)
        for update, delay in self.delay.items():
            waves[delay % self.period].append(update)
        return [waves[residue] for residue in sorted(waves)]


def in_order(updates: Sequence[Update]) -> Order:
    """The updates of a masked region take turns on a few rows at a time, and so count as simultaneous."""
    first: dict[object, int] = {}
    delay = {update: first.setdefault(update.mask or update, place) for place, update in enumerate(updates)}
    return _finish(updates, list(_edges(updates, lambda *_: (1, 0))), delay, max(len(updates), 1))


def in_waves(updates: Sequence[Update], forward: bool, groups: Sequence[Sequence[Update]] = ()) -> Order:
    """Each update as early as its sources allow, so that upper layers finish a step beside lower ones that
    have begun the next. The updates of a group share their blocks, and so their wave."""
    leader = {update: group[0] for group in groups for update in group}

    def distance(writer: Update, reader: Update, _: Read) -> Pair:
        return (0 if writer in leader and leader[writer] is leader.get(reader) else 1), 0

    edges = [*_edges(updates, distance), *(edge for group in groups for edge in _together(pairwise(group)))]
    delay, period = _earliest(updates, edges)
    for start in (update for update in reversed(updates) if update.is_start and forward):
        # Step 0 need not be a wave of its own if it can run beside the first wave of step 1.
        readers = [delay[reader] + period * lag - 1 for writer, reader, _, lag, _ in edges if writer is start]
        delay[start] = max(delay[start], min([period, *readers]))
    return _finish(updates, edges, delay, period)


def in_sweep(updates: Sequence[Update], tile_rows: Mapping[Update, int]) -> Order:
    """Several steps move down a large image together, each a few rows behind the one before, so that they
    find its results in the cache. An update has then done the whole tiles above its time.

    Every cell must depend on nearby rows of these updates alone.
    """

    def distance(writer: Update, reader: Update, read: Read) -> Pair:
        assert isinstance(read, Window) and writer.grid.scale and reader.grid.scale
        if writer.grid.mask:
            return 0, 0
        axis, scale, reader_scale = read.axes[0], writer.grid.scale, reader.grid.scale
        before, after = read.reach(reader.grid)[0]
        coarser = max(scale - reader_scale, 0)
        # The halo above the first row copies the rows below it, and the one below copies those above.
        ahead = max((axis.offset + axis.span - axis.stride) * scale + coarser, (before + 1) * scale - reader_scale, 0)
        behind = max(before, after + 1 if after else 0) * scale + coarser
        # Both finish whole tiles, whose edges meet at the multiples of `common`.
        written, height = scale * tile_rows[writer], reader_scale * tile_rows[reader]
        common = gcd(written, height)
        return ceil(ahead / common) * common + written - common, behind + height - 1

    in_one_region = ((a, b) for a, b in pairwise(updates) if a.mask and a.mask == b.mask)
    edges = [*_edges(updates, distance), *_together(in_one_region)]
    swept, ordered = _finish(updates, edges, *_earliest(updates, edges)), in_order(updates)
    depth = {tensor: max(steps, ordered.depth[tensor]) for tensor, steps in swept.depth.items()}
    # A writer has yet to finish the tile that it is in, and may read its own last step there.
    lives = dict(swept.lives)
    for update in updates:
        end = swept.delay[update] + tile_rows[update] * (update.grid.scale or 1)
        lives |= {tensor: (lives[tensor][0], max(lives[tensor][1], end)) for tensor in update.tensors}
    return replace(swept, depth=depth, lives=lives)


def spread(updates: Sequence[Update], along: int) -> Pair:
    """How many pixels down (0) or across (1) a cell can affect others, at most: so many, and so many more each step."""

    def distance(writer: Update, reader: Update, read: Read) -> Pair:
        assert isinstance(read, Window) and writer.grid.scale and reader.grid.scale
        axis, scale = read.axes[along], writer.grid.scale
        reach = max(-axis.offset, axis.offset + axis.span - axis.stride, 0)
        return reach * scale + max(scale - reader.grid.scale, 0), 0

    delay, period = _earliest(updates, list(_edges(updates, distance)))
    return max(delay.values(), default=0), period


def _together(pairs: Iterable[tuple[Update, Update]]) -> Iterator[Edge]:
    """Edges both ways, which give each pair the same delay."""
    for pair in pairs:
        yield from ((a, b, None, 0, (0, 0)) for a, b in (pair, pair[::-1]))


def _edges(updates: Sequence[Update], distance: Distance) -> Iterator[Edge]:
    writers: dict[object, list[Update]] = defaultdict(list)
    for update in updates:
        for place in update.stores:
            writers[place].append(update)
    for reader in updates:
        for tensor, read in reader.reads:
            for writer in writers.get(tensor, ()):
                if writer.is_start and not reader.is_start and read.lag == 0:
                    continue
                if writer is reader and isinstance(read, Window) and read.is_aligned:
                    yield writer, reader, None, abs(read.lag), (1, 0)  # a cell is read, then overwritten
                else:
                    yield writer, reader, tensor, abs(read.lag), distance(writer, reader, read)
        for place in reader.stores:
            if not isinstance(place, Tensor) and place.accumulates:
                yield from ((writer, reader, None, 1, (1, 0)) for writer in writers[place])


def _earliest(updates: Sequence[Update], edges: list[Edge]) -> tuple[dict[Update, int], int]:
    """The shortest period at which every read comes after its write, and the least delays for it."""
    longest = len(updates) * max((ahead for *_, (ahead, _) in edges), default=0)

    def solve(period: int) -> dict[Update, int] | None:
        delay = dict.fromkeys(updates, 0)
        for _ in range(len(updates) + 1):
            has_converged = True
            for writer, reader, _, lag, (ahead, _) in edges:
                if (needed := delay[writer] + ahead - period * lag) > delay[reader]:
                    delay[reader], has_converged = needed, False
            if has_converged:
                return delay
            if max(delay.values()) > longest:  # only a cycle that grows for ever gets that far
                break
        return None

    low, high = 0, 1
    while (delay := solve(high)) is None:
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        if (found := solve(middle)) is None:
            low = middle
        else:
            delay, high = found, middle
    return delay, high


def _finish(updates: Sequence[Update], edges: list[Edge], delay: dict[Update, int], period: int) -> Order:
    depth = {tensor: 1 for update in updates for tensor in update.tensors}
    first, last = dict[Tensor, int](), dict[Tensor, int]()
    for update in updates:
        for stored in update.tensors:
            first[stored] = min(first.get(stored, delay[update]), delay[update])
            last[stored] = max(last.get(stored, 0), delay[update])
    for writer, reader, tensor, lag, (_, behind) in edges:
        if tensor is None:
            continue
        last[tensor] = max(last[tensor], delay[reader] + behind)
        if not (writer.is_start or (reader.is_start and lag)):  # nothing follows step 0 going back
            lifetime = delay[reader] + period * lag + behind - delay[writer]
            depth[tensor] = max(depth[tensor], lifetime // period + 1)
    return Order(delay, period, depth, {tensor: (first[tensor], last[tensor]) for tensor in depth})
