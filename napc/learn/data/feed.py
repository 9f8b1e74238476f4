"""Decides which examples each update sees.

A data set becomes an endless stream of shuffled, degraded examples, made in blocks that each depend only on the
seed and their number. A batch is a span of that stream. So two numbers resume a run, every rank can make its own
share, and the book's working set (section 6.2.2) is a span that slides slowly and widens.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import islice
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from napc.learn.config import Recipe, by_name
from napc.learn.data.augment import flip_and_turn
from napc.learn.data.batch import Batch, Transform, join
from napc.learn.data.dataset import Dataset, Numbers, missing_inputs, read_dataset
from napc.learn.data.degrade import degrade
from napc.learn.data.memory import check_memory
from napc.learn.randomness import Purpose, generator
from napc.learn.ranks import Ranks, to_host
from napc_runtime import ArgumentError, Net
from napc_runtime.arguments import arrays_of, full_shape

_BLOCK_VALUES = 1 << 18  # enough to hide NumPy's cost for each call, and few enough to stay in a core's cache
_BLOCK_EXAMPLES = 64  # a larger batch is several blocks, so that a rank need not make the others' examples
_GROWN_AT = 0.9  # the part of the run after which the batch has its final size
_GROWTH_UNIT = 32  # two groups of vector lanes
_MOST_HELD_OUT_PATCHES = 1000
_OF_DATASETS = ("epochs", "patch", "frames", "pool")  # keys that `batches` cannot follow


class Draw(NamedTuple):
    batch: Batch  # this rank's share
    span: tuple[int, int]  # where the feed stands afterwards
    examples: int  # on all ranks


class Data(NamedTuple):
    draw: Callable[[tuple[int, int], float], Draw | None]  # from the last span and the progress; None at the end
    validation: list[Batch]
    batch: int  # typical
    epoch: int | None  # examples, if known; a clip counts once for each of its pieces
    example: Callable[[int], Batch] | None  # one by its number in the stream, for a pool
    has_sequences: bool = False  # as far as is known before the first batch


def open_data(
    net: Net,
    recipe: Recipe,
    ranks: Ranks,
    batches: Iterable[Any] | None,
    augment: Transform | None,
    own_degrade: Transform | None,
) -> Data:
    def degraded(batch: Batch, random: np.random.Generator) -> Batch:
        if own_degrade is not None:
            return as_batch(own_degrade(_unshared(batch), random), net, "degrade", recipe)
        inputs = {name: degrade(to_host(batch.inputs[name]), steps, random) for name, steps in recipe.degrade.items()}
        return batch._replace(inputs=batch.inputs | inputs)

    def prepared(batch: Batch, random: np.random.Generator) -> Batch:
        if recipe.augment:
            batch = flip_and_turn(batch, net, recipe, random)
        if augment is not None:
            batch = as_batch(augment(_unshared(batch), random), net, "augment", recipe)
        return degraded(batch, random)

    held = None
    if isinstance(recipe.validation, Mapping):
        held = read_dataset(net, recipe, recipe.validation, own_degrade is not None)
    if batches is not None:
        shaping = [key for key in _OF_DATASETS if getattr(recipe, key)]
        if held is None and recipe.validation:
            shaping.append("validation")
        if shaping:
            raise ArgumentError(f"`batches` are used as they come, so remove `{shaping[0]}`")
        data = Data(_Given(batches, net, prepared, recipe, ranks).draw, [], recipe.batch, None, None)
    else:
        kept = read_dataset(net, recipe, recipe.data, own_degrade is not None)
        if not isinstance(recipe.validation, Mapping):
            kept, held = kept.split(recipe.validation, generator(recipe.seed, Purpose.SPLIT))
        drawn = any(entry["random"] for entry in net.inputs.values())
        changed = recipe.degrade or recipe.augment or augment or own_degrade
        stream = _Stream(
            kept, recipe, prepared, bool(kept.patch or kept.frames or changed or drawn or recipe.pool), ranks
        )
        first = stream.example(0)
        pieces = len(first.pieces(recipe.steps)) if recipe.steps else 1
        if pieces > 1 and (recipe.pool or recipe.fewest_steps):
            raise ArgumentError("a sequence longer than `steps` is trained in pieces; remove `pool` or the range")
        typical = recipe.batch if recipe.pool else stream.typical
        data = Data(stream.draw, [], typical, len(kept.epoch) * pieces, stream.example, first.length is not None)
    return data._replace(validation=_held_out(held, degraded, recipe.seed)) if held else data


def as_batch(item: Any, net: Net, origin: str, recipe: Recipe) -> Batch:
    """What a caller's code gave as a batch, checked."""
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        kind = type(item).__name__
        raise ArgumentError(f"`{origin}` gave a {kind}; a batch is (inputs, targets) or (inputs, targets, masks)")
    roles: list[dict[str, Any]] = []
    for kind, given in zip(("input", "target", "mask"), (*item, None), strict=False):
        known = net.inputs if kind == "input" else net.outputs
        arrays = arrays_of(by_name(given, roles[1] if kind == "mask" else known), kind, known, net.backend)
        roles.append({n: a.reshape(full_shape(a.shape, known[n], f'{kind} "{n}"')) for n, a in arrays.items()})
    batch = Batch(*roles)
    if missing := missing_inputs(net, batch.inputs):
        raise ArgumentError(f'`{origin}` gave a batch without the input "{missing[0]}"')
    if not (batch.targets or recipe.rule) or batch.masks.keys() - batch.targets.keys():
        raise ArgumentError(f"`{origin}` gave a batch without targets, or with a mask for an output that has none")
    if len(counts := {len(array) for arrays in batch for array in arrays.values()}) > 1 or not batch.size:
        raise ArgumentError(f"`{origin}` gave arrays of {sorted(counts)} examples; all need the same number, above 0")
    return batch


class _Stream:
    def __init__(self, dataset: Dataset, recipe: Recipe, prepare: Transform, varied: bool, ranks: Ranks) -> None:
        self._dataset, self._prepare, self._ranks = dataset, prepare, ranks
        self._seed, self._renew = recipe.seed, recipe.renew
        # Showing an example twice in one batch is only of use if it differs each time.
        self._first = recipe.batch if varied else min(recipe.batch, len(dataset.epoch))
        self._final = max(self._first, min(recipe.final_batch or 0, len(dataset.epoch)))
        self.typical = (self._first + self._final) // 2
        # A working set keeps one order, so that a span as long as an epoch holds every example once.
        self._reshuffles = self._renew == 1 and self._first == self._final
        self._order = lru_cache(2)(self._shuffle)
        unit = min(self._first, _BLOCK_EXAMPLES)
        values = _values(dataset, prepare)
        # The blocks, and the batch that is joined from them.
        check_memory(
            2 * 4 * values * self._final // ranks.count, f"a batch of {self._final:,} examples", "lower `batch`"
        )
        self._block_size = unit * max(1, _BLOCK_VALUES // (unit * values))
        self._blocks: dict[int, Batch] = {}

    def draw(self, last: tuple[int, int], progress: float) -> Draw:
        size = self._first * (self._final / self._first) ** min(progress / _GROWN_AT, 1)
        size = min(self._first + ceil((size - self._first) / _GROWTH_UNIT) * _GROWTH_UNIT, self._final)
        start = last[0] + ceil(self._renew * (last[1] - last[0]))
        low, high = (start + bound for bound in self._ranks.share(size))
        step = self._block_size
        numbers = range(low // step, max(high - 1, low) // step + 1)
        self._blocks = {number: self._blocks.get(number) or self._block(number) for number in numbers}
        parts = [block.part(max(low - n * step, 0), high - n * step) for n, block in self._blocks.items()]
        return Draw(join(parts), (start, start + size), size)

    def example(self, number: int) -> Batch:
        epoch, place = divmod(number, len(self._dataset.epoch))
        random = generator(self._seed, Purpose.POOL_EXAMPLE, number)
        return self._prepare(self._dataset.cut(self._order(epoch)[place : place + 1], random), random)

    def _shuffle(self, epoch: int) -> Numbers:
        return generator(self._seed, Purpose.ORDER, epoch).permutation(self._dataset.epoch)

    def _block(self, number: int) -> Batch:
        length, start, stop = len(self._dataset.epoch), number * self._block_size, (number + 1) * self._block_size
        pieces = [
            self._order(epoch * self._reshuffles)[max(start - epoch * length, 0) : stop - epoch * length]
            for epoch in range(start // length, (stop - 1) // length + 1)
        ]
        random = generator(self._seed, Purpose.BLOCK, number)
        block = self._prepare(self._dataset.cut(np.concatenate(pieces), random), random)
        if block.size != self._block_size:
            raise ArgumentError(
                f"`augment` or `degrade` made {block.size} examples of {self._block_size}; keep them all"
            )
        return block


class _Given:
    """A caller's batches, which start again when they end, if they can. A span counts batches."""

    def __init__(self, batches: Iterable[Any], net: Net, prepare: Transform, recipe: Recipe, ranks: Ranks) -> None:
        if not isinstance(batches, Iterable):
            raise ArgumentError(f"`batches` is a {type(batches).__name__}; pass an iterable of (inputs, targets)")
        self._batches, self._net, self._prepare, self._recipe, self._ranks = batches, net, prepare, recipe, ranks
        self._items, self._taken = self._repeated(), 0

    def _repeated(self) -> Iterator[Any]:
        passed = True
        while passed:
            passed = False
            for item in self._batches:
                passed = True
                yield item

    def draw(self, last: tuple[int, int], progress: float) -> Draw | None:
        number = last[1]
        items, self._taken = list(islice(self._items, number - self._taken, number - self._taken + 1)), number + 1
        if not items and not number:
            raise ArgumentError("`batches` is empty; if it is a generator that was used before, make a new one")
        if not items:
            return None
        given = as_batch(items[0], self._net, "batches", self._recipe)
        batch = self._prepare(given, generator(self._recipe.seed, Purpose.BLOCK, number))
        return Draw(batch.part(*self._ranks.share(batch.size)), (number, number + 1), batch.size)


def _held_out(dataset: Dataset, prepare: Transform, seed: int) -> list[Batch]:
    """Cut and degraded once, so that all validations of a run can be compared."""
    random, numbers = generator(seed, Purpose.HELD_OUT), dataset.epoch
    if len(numbers) > (most := max(_MOST_HELD_OUT_PATCHES // (dataset.frames or 1), len(dataset.numbers))):
        numbers = random.choice(numbers, most, replace=False)
    values = _values(dataset, prepare)
    check_memory(4 * values * len(numbers), f"a validation set of {len(numbers):,} examples", "lower `validation`")
    size = max(1, 4 * _BLOCK_VALUES // values)
    size = min(size - size % _GROWTH_UNIT or size, 4 * _BLOCK_EXAMPLES)
    return [prepare(dataset.cut(numbers[at : at + size], random), random) for at in range(0, len(numbers), size)]


def _values(dataset: Dataset, prepare: Transform) -> int:
    """In one prepared example."""
    random = generator(0)
    return sum(
        array.size for role in prepare(dataset.cut(dataset.epoch[:1], random), random) for array in role.values()
    )


def _unshared(batch: Batch) -> Batch:
    """A copy for a caller's function to overwrite: an input may be its own target."""
    return Batch(*({name: array.copy() for name, array in arrays.items()} for arrays in batch))
