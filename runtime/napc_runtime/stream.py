"""Video, one frame at a time."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from napc_runtime.arguments import Arrays, Sizes, arrays_of, copies_of, sizes_of
from napc_runtime.calls import Caller, State, check_frame, steps_before
from napc_runtime.errors import ArgumentError
from napc_runtime.parameters import Parameters
from napc_runtime.stream_state import DoubleBuffered, InPlace, storage_for


class Stream:
    """Steps through video: each frame is one step, and the state carries over to the next."""

    def __init__(self, caller: Caller, parameters: Parameters, seed: int | None) -> None:
        self._caller, self._parameters, self._seed = caller, parameters, seed
        self._storage: DoubleBuffered | InPlace | None = None
        self.reset()

    def reset(self) -> None:
        """Forgets the frames so far."""
        self.state = {}

    @property
    def state(self) -> State:
        """A copy of the state after the last frame. Assign one, whole or in part, to go on from there."""
        steps = self._steps
        current = self._storage.state() if self._storage and steps else self._given
        to_host = self._on_host and self._caller.device.xp is not np
        activities = {name: a.get() if to_host else a.copy() for name, a in current.items()}
        return State(activities, self._steps_given + steps)

    @state.setter
    def state(self, state: Arrays) -> None:
        caller = self._caller
        arrays = copies_of(state, "state", caller.described["state"], caller.device.name)
        self._on_host = all(isinstance(array, np.ndarray) for array in arrays.values())
        if self._storage:
            self._storage.forget()
        self._given = {name: caller.device.xp.asarray(array) for name, array in arrays.items()}
        self._steps_given = steps_before(state)

    @property
    def _steps(self) -> int:
        """Since the state was set."""
        return self._storage.steps if self._storage else 0

    def step(self, inputs: Arrays) -> dict[str, Any]:
        steps = self._steps
        storage = self._storage if self._storage and steps else self._begin(inputs)
        weights, before = self._parameters.snapshot(), self._steps_given + steps
        try:
            call = self._caller.call("run", {"input": inputs}, 1, weights, self._seed, before, carried=storage.next())
        except ArgumentError:
            self._check_size(inputs, storage.sizes)
            raise
        storage.advance()
        self._on_host = call.on_host
        return call.results["output"]

    def _begin(self, inputs: Arrays) -> DoubleBuffered | InPlace:
        sizes = self._sizes_of(inputs, {name: array.shape for name, array in self._given.items()})
        if not self._storage or self._storage.sizes != sizes:
            self._storage = None  # let go of its memory first
            self._storage = storage_for(self._caller, sizes)
        self._storage.begin(self._given)
        return self._storage

    def _sizes_of(self, inputs: Arrays, state: dict[str, Any]) -> Sizes:
        caller = self._caller
        arrays = arrays_of(inputs, "input", caller.described["input"], caller.device.name)
        return sizes_of(caller.bundle.manifest, {name: a.shape for name, a in arrays.items()}, 1, state)

    def _check_size(self, inputs: Arrays, expected: Sizes) -> None:
        """Where a frame is fine in itself but unlike those before, says so in place of blaming the state."""
        sizes = expected
        with suppress(ArgumentError):
            sizes = self._sizes_of(inputs, {})
        if self._steps:
            check_frame(sizes, expected)
