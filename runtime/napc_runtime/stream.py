"""Video, one frame at a time."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from napc_runtime.arguments import Arrays, Sizes, arrays_of, copies_of, sizes_of
from napc_runtime.calls import Caller, State, steps_before
from napc_runtime.errors import ArgumentError
from napc_runtime.executor import Held
from napc_runtime.parameters import Parameters


class Stream:
    """Steps through video: each frame is one step, and the state carries over to the next."""

    def __init__(self, caller: Caller, parameters: Parameters, seed: int | None) -> None:
        self._caller, self._parameters, self._seed = caller, parameters, seed
        self.reset()

    def reset(self) -> None:
        """Forgets the frames so far."""
        self.state = {}

    @property
    def state(self) -> State:
        """A copy of the state after the last frame. Assign one, whole or in part, to go on from there."""
        current = self._turn.read
        activities = {name: current[s] for name, s in self._caller.symbols["state"].items() if s in current}
        to_host = self._on_host and self._caller.device.xp is not np
        return State({name: a.get() if to_host else a.copy() for name, a in activities.items()}, self._steps)

    @state.setter
    def state(self, state: Arrays) -> None:
        caller = self._caller
        arrays = copies_of(state, "state", caller.described["state"], caller.device.name)
        self._on_host = all(isinstance(array, np.ndarray) for array in arrays.values())
        current = {caller.symbols["state"][name]: caller.device.xp.asarray(a) for name, a in arrays.items()}
        # A step reads one set of arrays and writes another. The first step makes two sets, which then take turns.
        self._turn = Held(current, {})
        self._coming: tuple[Held, Held] | None = None
        self._sizes: Sizes | None = None
        self._steps = steps_before(state)

    def step(self, inputs: Arrays) -> dict[str, Any]:
        turn, coming = (self._turn, self._coming) if self._coming else self._begin(inputs)
        self._coming = None  # the kernels of an interrupted step may go on writing
        weights = self._parameters.snapshot()
        try:
            call = self._caller.call("run", {"input": inputs}, 1, weights, self._seed, self._steps, held=turn)
        except ArgumentError:
            self._check_size(inputs)
            raise
        self._turn, self._coming = coming[0], coming[::-1]
        self._sizes, self._on_host, self._steps = call.sizes, call.on_host, self._steps + 1
        return call.results["output"]

    def _begin(self, inputs: Arrays) -> tuple[Held, tuple[Held, Held]]:
        caller, current = self._caller, self._turn.read
        self._check_size(inputs)
        states, next_states = caller.symbols["state"], caller.symbols["next_state"]
        sizes = self._sizes_of(inputs, {name: current[s].shape for name, s in states.items() if s in current})
        shapes = [sizes.shape(entry) for entry in caller.described["state"].values()]
        odd, even = ([caller.device.xp.empty(shape, np.float32) for shape in shapes] for _ in range(2))

        def named(symbols: dict[str, str], arrays: list[Any]) -> dict[str, Any]:
            return dict(zip(symbols.values(), arrays, strict=True))

        return Held(current, named(next_states, odd)), (
            Held(named(states, odd), named(next_states, even)),
            Held(named(states, even), named(next_states, odd)),
        )

    def _sizes_of(self, inputs: Arrays, state: dict[str, Any]) -> Sizes:
        caller = self._caller
        arrays = arrays_of(inputs, "input", caller.described["input"], caller.device.name)
        return sizes_of(caller.bundle.manifest, {name: a.shape for name, a in arrays.items()}, {}, 1, "target", state)

    def _check_size(self, inputs: Arrays) -> None:
        """Where a frame is fine in itself but unlike those before, says so in place of blaming the state."""
        sizes = self._sizes
        with suppress(ArgumentError):
            sizes = self._sizes_of(inputs, {})
        if self._sizes and sizes and sizes != self._sizes:
            before, now = (f"{s.batch} x {s.height} x {s.width}" for s in (self._sizes, sizes))
            raise ArgumentError(
                f"the stream's frames are {before}, but this one is {now}; call reset() first"
            ) from None
