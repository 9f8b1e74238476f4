"""Video, one frame at a time."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from napc_runtime.arguments import Arrays, Sizes, arrays_of, copies_of, sizes_of
from napc_runtime.calls import Caller, State, steps_before
from napc_runtime.carried import Copied, InPlace, carry
from napc_runtime.errors import ArgumentError
from napc_runtime.parameters import Parameters


class Stream:
    """Steps through video: each frame is one step, and the state carries over to the next."""

    def __init__(self, caller: Caller, parameters: Parameters, seed: int | None) -> None:
        self._caller, self._parameters, self._seed = caller, parameters, seed
        self._carried: Copied | InPlace | None = None
        self.reset()

    def reset(self) -> None:
        """Forgets the frames so far."""
        self.state = {}

    @property
    def state(self) -> State:
        """A copy of the state after the last frame. Assign one, whole or in part, to go on from there."""
        steps = self._steps
        current = self._carried.state() if self._carried and steps else self._given
        to_host = self._on_host and self._caller.device.xp is not np
        activities = {name: a.get() if to_host else a.copy() for name, a in current.items()}
        return State(activities, self._steps_given + steps)

    @state.setter
    def state(self, state: Arrays) -> None:
        caller = self._caller
        arrays = copies_of(state, "state", caller.described["state"], caller.device.name)
        self._on_host = all(isinstance(array, np.ndarray) for array in arrays.values())
        if self._carried:
            self._carried.forget()
        self._given = {name: caller.device.xp.asarray(array) for name, array in arrays.items()}
        self._steps_given = steps_before(state)

    @property
    def _steps(self) -> int:
        """Since the state was set."""
        return self._carried.steps if self._carried else 0

    def step(self, inputs: Arrays) -> dict[str, Any]:
        steps = self._steps
        carried = self._carried if self._carried and steps else self._begin(inputs)
        weights, before = self._parameters.snapshot(), self._steps_given + steps
        try:
            call = self._caller.call("run", {"input": inputs}, 1, weights, self._seed, before, held=carried.next())
        except ArgumentError:
            self._check_size(inputs, carried.sizes)
            raise
        carried.advance()
        self._on_host = call.on_host
        return call.results["output"]

    def _begin(self, inputs: Arrays) -> Copied | InPlace:
        sizes = self._sizes_of(inputs, {name: array.shape for name, array in self._given.items()})
        if not self._carried or self._carried.sizes != sizes:
            self._carried = None  # let go of its memory first
            self._carried = carry(self._caller, sizes)
        self._carried.begin(self._given)
        return self._carried

    def _sizes_of(self, inputs: Arrays, state: dict[str, Any]) -> Sizes:
        caller = self._caller
        arrays = arrays_of(inputs, "input", caller.described["input"], caller.device.name)
        return sizes_of(caller.bundle.manifest, {name: a.shape for name, a in arrays.items()}, {}, 1, "target", state)

    def _check_size(self, inputs: Arrays, expected: Sizes) -> None:
        """Where a frame is fine in itself but unlike those before, says so in place of blaming the state."""
        sizes = expected
        with suppress(ArgumentError):
            sizes = self._sizes_of(inputs, {})
        if self._steps and sizes != expected:
            before, now = (f"{s.batch} x {s.height} x {s.width}" for s in (expected, sizes))
            raise ArgumentError(
                f"the stream's frames are {before}, but this one is {now}; call reset() first"
            ) from None
