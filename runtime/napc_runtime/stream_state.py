"""Where a stream keeps its state between two steps."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from napc_runtime.arguments import Arrays, Sizes
from napc_runtime.calls import Caller, call_variables
from napc_runtime.executor import CarriedState, Selected, aligned, select
from napc_runtime.launch import STEPS_DONE, evaluate

_MAX_BYTES_IN_PLACE = 64 << 20  # of working memory. Ctrl-C waits for a step in place, so it has to be short


def storage_for(caller: Caller, sizes: Sizes) -> DoubleBuffered | InPlace:
    manifest = caller.bundle.manifest
    if sizes.batch and manifest["states"]:
        variables = call_variables(manifest, sizes, {}, return_state=True, in_place=True)
        selected = select(caller.bundle, caller.device, "run", variables)
        if places := selected.code.plan.get("states"):
            needed = selected.bytes + sum(_bytes(place, selected) for place in places)
            if needed <= min(_MAX_BYTES_IN_PLACE, manifest["asked"]["memory"] or needed):
                return InPlace(caller, sizes, selected)
    return DoubleBuffered(caller, sizes)


def _bytes(place: Mapping[str, Any], selected: Selected) -> int:
    """A plan's own buffer has the state of as many groups of examples as there are teams."""
    groups: int = math.ceil(selected.variables["batch"] / place["group"])
    return selected.buffers[place["buffer"]] * math.ceil(groups / selected.variables["teams"])


def _by_symbol(caller: Caller, role: str, state: Arrays) -> dict[str, Any]:
    return {caller.symbols[role][name]: array for name, array in state.items()}


class DoubleBuffered:
    """A step reads one set of arrays and writes another. Two sets take turns."""

    def __init__(self, caller: Caller, sizes: Sizes) -> None:
        self._caller, self.sizes = caller, sizes
        self._pairs: list[CarriedState] = []  # from the second set into the first, and back
        self._is_writing = False
        self.forget()

    def forget(self) -> None:
        self.steps = 0
        self._current: Arrays = {}

    def begin(self, state: Arrays) -> None:
        self._current = _by_symbol(self._caller, "state", state)

    def next(self) -> CarriedState:
        if self._is_writing or not self._pairs:  # the kernels of an interrupted step may go on, so it keeps its arrays
            first, second = self._empty(), self._empty()
            self._pairs = [self._pair(second, first), self._pair(first, second)]
        self._is_writing = True
        pair = self._pairs[self.steps % 2]
        return pair if pair.read is self._current else CarriedState(self.sizes, self._current, pair.written)

    def advance(self) -> None:
        self._current, self.steps = self._pairs[(self.steps + 1) % 2].read, self.steps + 1
        self._is_writing = False

    def state(self) -> dict[str, Any]:
        return {name: self._current[symbol] for name, symbol in self._caller.symbols["state"].items()}

    def _empty(self) -> dict[str, Any]:
        empty, states = self._caller.device.xp.empty, self._caller.described["state"]
        return {name: empty(self.sizes.shape(entry), np.float32) for name, entry in states.items()}

    def _pair(self, read: Arrays, written: Arrays) -> CarriedState:
        return CarriedState(
            self.sizes, _by_symbol(self._caller, "state", read), _by_symbol(self._caller, "next_state", written)
        )


class InPlace:
    """The stream owns the plan's buffers for the state, and each call goes on where the last one ended.

    A tensor has two slots at most, so after step 1 the calls are the steps 2 and 3 in turn.
    """

    def __init__(self, caller: Caller, sizes: Sizes, selected: Selected) -> None:
        self._caller, self.sizes, self._variables = caller, sizes, selected.variables
        self._places = dict(zip(caller.described["state"], selected.code.plan["states"], strict=True))
        self._buffers = {p["buffer"]: aligned(caller.device, _bytes(p, selected)) for p in self._places.values()}
        for buffer in self._buffers.values():
            buffer.fill(0)  # kernels keep flags there, which they trust from one step to the next
        self._done = self._buffers[STEPS_DONE] = np.zeros(1, np.int64)
        self._shapes = {name: sizes.shape(entry) for name, entry in caller.described["state"].items()}
        self._later = [CarriedState(sizes, {}, self._buffers, step, self._shapes) for step in (3, 2)]

    def forget(self) -> None:
        self._done[0] = 0

    def begin(self, state: Arrays) -> None:
        self._first = CarriedState(self.sizes, _by_symbol(self._caller, "state", state), self._buffers, step=1)

    @property
    def steps(self) -> int:
        return self._done.item()  # type: ignore[no-any-return]

    def next(self) -> CarriedState:
        steps = self.steps
        return self._later[steps % 2] if steps else self._first

    def advance(self) -> None:
        """The kernels have, even if Ctrl-C comes between them and this."""

    def state(self) -> dict[str, Any]:
        return {name: self._activities(place, self._shapes[name]) for name, place in self._places.items()}

    def _activities(self, place: Mapping[str, Any], shape: tuple[int, ...]) -> Any:
        known, group = {**self._variables, "t": self.steps}, place["group"]
        start, *strides = (group * evaluate(size, known) for size in (place["start"], *place["strides"]))
        cells = self._buffers[place["buffer"]].view(np.float32)[start:]
        strides.insert(1, 1)  # between the examples of a group
        groups = as_strided(cells, (math.ceil(shape[0] / group), group, *shape[1:]), [4 * stride for stride in strides])
        return groups.reshape(-1, *shape[1:])[: shape[0]]
