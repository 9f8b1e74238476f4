"""Where each update's steps start from: the initial activities, the piece of a clip before, or a pool of states.

All that a rollout hands to the next is in `State.carried`, whole on every rank. So a checkpoint holds it, and any
number of ranks can resume.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from napc.learn.config import Recipe
from napc.learn.data.batch import Batch, join
from napc.learn.data.feed import Data, Draw
from napc.learn.data.memory import check_memory
from napc.learn.optimization.objective import Call, Objective
from napc.learn.randomness import Purpose, feature_seed, generator
from napc.learn.ranks import Ranks, to_host
from napc.learn.state import State
from napc.spec import Network
from napc_runtime import ArgumentError, Net
from napc_runtime.arguments import Shape, sizes_of

Arrays = dict[str, NDArray[Any]]  # activities by layer.feature; other names have no dot

_UNUSED = -1  # in place of an example's number, for a place in the pool
_DISC_CENTRES, _DISC_RADII = (-0.5, 0.5), (0.1, 0.4)  # where a layer spans -1 to 1, as in Mordvintsev et al. (2020)
_POOL_COPIES = 3  # writing a checkpoint makes two


class Rollout(NamedTuple):
    draw: Draw
    call: Call
    carry: Callable[[Mapping[str, Any]], Arrays]  # from this rank's last activities to what the next one finds


class Rollouts:
    """Each starts from the initial activities, unless a sequence is longer than the steps: then it is trained in
    pieces, an update each, and a piece starts where the one before it ended (truncated BPTT)."""

    def __init__(
        self, network: Network, net: Net, recipe: Recipe, data: Data, objective: Objective, ranks: Ranks
    ) -> None:
        self._network, self._net, self._recipe = network, net, recipe
        self._data, self._objective, self._ranks = data, objective, ranks
        self._clip: Draw | None = None  # whose pieces are being trained

    def next(self, state: State, progress: float) -> Rollout | None:
        """None at the end of the data. It changes nothing in `state`, which may still be saved as it is."""
        carried = state.carried
        start, progress = carried["clip"].tolist() if "clip" in carried else (0, progress)
        clip = self._clip if start and self._clip else self._data.draw(state.span, progress)
        if clip is None:
            return None
        steps = self._objective.steps(clip.batch)
        pieces = clip.batch.pieces(steps)
        if len(pieces) == 1:
            return Rollout(clip, self._call(state, clip, None, return_state=False), lambda _: {})
        self._clip, number = clip, int(start)
        if number >= len(pieces) or (number and not self._fits(carried, clip.batch, clip.examples)):
            raise ArgumentError("cannot resume: the run stopped within a clip, and the clips have changed")
        piece = clip._replace(batch=pieces[number])
        before = self._share(carried, clip.examples) if number else None
        if number == len(pieces) - 1:
            return Rollout(piece, self._call(state, piece, before, return_state=False), lambda _: {})

        def carry(last: Mapping[str, Any]) -> Arrays:
            return self._gathered(last, clip) | {"clip": np.array([number + 1, progress], np.float64)}

        return Rollout(piece._replace(span=state.span), self._call(state, piece, before, return_state=True), carry)

    def _call(self, state: State, draw: Draw, start: Arrays | None, return_state: bool) -> Call:
        recipe, steps = self._recipe, self._objective.steps(draw.batch)
        if recipe.fewest_steps:
            random = generator(recipe.seed, Purpose.STEPS, state.update)
            steps = int(random.integers(recipe.fewest_steps, steps, endpoint=True))
        seed = None
        if self._network.random_inputs:
            first = self._ranks.share(draw.examples)[0]
            seed = feature_seed(recipe.seed, Purpose.FEATURES, state.update, first_example=first)
        return Call(steps, seed, start, return_state)

    def _shapes(self, batch: Batch, count: int) -> dict[str, Shape]:
        """Of the states of `count` such examples."""
        inputs = {name: array.shape for name, array in batch.inputs.items()}
        sizes = sizes_of(self._net.bundle.manifest, inputs, None)._replace(batch=count)
        return {name: sizes.shape(entry) for name, entry in self._net.states.items()}

    def _fits(self, carried: Arrays, batch: Batch, count: int) -> bool:
        return self._shapes(batch, count) == {name: array.shape for name, array in carried.items() if "." in name}

    def _share(self, states: Arrays, examples: int) -> Arrays:
        low, high = self._ranks.share(examples)
        return {name: states[name][low:high] for name in self._net.states}

    def _gathered(self, last: Mapping[str, Any], draw: Draw) -> Arrays:
        """Every rank's share."""
        low, high = self._ranks.share(draw.examples)
        whole = {name: np.zeros((draw.examples, *array.shape[1:]), np.float32) for name, array in last.items()}
        for name, array in whole.items():
            array[low:high] = to_host(last[name])
            self._ranks.sum(array)
        return whole


class PooledRollouts(Rollouts):
    """Each goes on from states that earlier ones ended in, so that a result learns to last, and to heal.

    A state keeps its example, by that one's number in the feed, until it restarts with a new one.
    """

    def next(self, state: State, progress: float) -> Rollout:
        recipe, example = self._recipe, self._data.example
        assert recipe.pool is not None and example is not None
        pool, random = self._pool(state, example(0)), generator(recipe.seed, Purpose.POOL, state.update)
        places = random.choice(len(pool["examples"]), recipe.batch, replace=False)
        numbers = pool["examples"][places].astype(int)
        states = {name: pool[name][places] for name in self._net.states}
        new_numbers = state.examples + np.arange(recipe.batch)
        examples = [Batch({}, {}, {})] * recipe.batch

        def restart(slot: int) -> None:
            numbers[slot], examples[slot] = new_numbers[slot], example(int(new_numbers[slot]))
            for name, initial in self._initial(examples[slot]).items():
                states[name][slot] = initial

        for slot, number in enumerate(numbers.tolist()):
            if number == _UNUSED:
                restart(slot)
            else:
                examples[slot] = example(number)
        worst_first = np.argsort(-self._objective.state_losses(join(examples), states), kind="stable").tolist()
        for slot in worst_first[: recipe.pool.restart]:
            restart(slot)
        for slot in worst_first[recipe.batch - recipe.pool.damage :]:
            self._cut_disc(states, slot, random)
        draw = Draw(join(examples).part(*self._ranks.share(recipe.batch)), state.span, recipe.batch)

        def carry(last: Mapping[str, Any]) -> Arrays:
            for name, array in self._gathered(last, draw).items():
                pool[name][places] = array
            pool["examples"][places] = numbers
            return pool

        return Rollout(draw, self._call(state, draw, self._share(states, recipe.batch), return_state=True), carry)

    def _pool(self, state: State, example: Batch) -> Arrays:
        assert self._recipe.pool is not None
        size = self._recipe.pool.size
        if state.carried:
            if not self._fits(state.carried, example, size) or np.shape(state.carried.get("examples", ())) != (size,):
                raise ArgumentError("cannot resume: the pool's states do not fit the examples, which have changed")
            return state.carried
        shapes = self._shapes(example, size)
        needed = _POOL_COPIES * 4 * sum(np.prod(shape, dtype=float) for shape in shapes.values())
        check_memory(int(needed), f"a pool of {size:,} states", "lower its `size`")
        pool: Arrays = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        return pool | {"examples": np.full(size, _UNUSED, np.float64)}

    def _initial(self, example: Batch) -> dict[str, Any]:
        """What each state of one example starts as, ready to broadcast to [C, H, W]."""
        first_frames = {name: array[0, 0] if array.ndim == 5 else array[0] for name, array in example.inputs.items()}
        initial = {}
        for name in self._net.states:
            feature = self._network.features[name]
            if feature.input is not None:
                initial[name] = first_frames.get(feature.input, 0)
            elif isinstance(feature.initial, str):
                initial[name] = first_frames.get(self._network.features[feature.initial].input or "", 0)
            else:
                assert feature.initial.fixed is not None  # the recipe's check
                initial[name] = feature.initial.fixed.reshape(-1, 1, 1)
        return initial

    def _cut_disc(self, states: Arrays, slot: int, random: np.random.Generator) -> None:
        """Zeroes the same part of the picture in every layer but a global one."""
        (y, x), radius = random.uniform(*_DISC_CENTRES, 2), random.uniform(*_DISC_RADII)
        for name, array in states.items():
            if (scale := self._net.states[name]["scale"]) is not None:
                spans = sides = array.shape[-2:]
                if self._recipe.margin is not None:  # a canvas is the middle of the spec's grid, however small
                    spans = tuple(-(-side // scale) for side in self._net.size)
                rows, columns = ((2 * np.arange(n) + 1 - n) / span for n, span in zip(sides, spans, strict=True))
                array[slot, :, np.hypot(rows[:, None] - y, columns - x) < radius] = 0
