"""Video, one frame at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from napc_runtime.arguments import Arrays, Shape, Sizes, arrays_of, sizes_of
from napc_runtime.calls import Caller
from napc_runtime.errors import ArgumentError
from napc_runtime.parameters import Parameters


class Stream:
    """Steps through video: each frame is one step, and the state carries over to the next."""

    def __init__(self, caller: Caller, parameters: Parameters, new_seed: Callable[[], int | None]) -> None:
        self._caller, self._parameters, self._new_seed = caller, parameters, new_seed
        self.reset()

    def reset(self) -> None:
        """Forgets the frames so far."""
        self._state: dict[str, Any] = {}
        self._steps, self._seed = 0, self._new_seed()
        self._sizes: Sizes | None = None
        self._shapes: dict[str, Shape] | None = None

    def step(self, inputs: Arrays) -> dict[str, Any]:
        caller = self._caller
        arrays = arrays_of(inputs, "input", caller.described["input"], caller.device.name)
        shapes = {name: array.shape for name, array in arrays.items()}
        if shapes != self._shapes and self._sizes is not None:
            sizes = sizes_of(caller.bundle.manifest, shapes, {}, 1, "target")
            if sizes != self._sizes:
                before, now = (f"{s.batch} x {s.height} x {s.width}" for s in (self._sizes, sizes))
                raise ArgumentError(f"the stream's frames are {before}, but this one is {now}; call reset() first")
        given, weights = {"input": arrays, "state": self._state}, self._parameters.snapshot()
        self._sizes, results = caller.call(
            "run", given, 1, weights, self._seed, self._steps, return_state=True, keep_state_on_device=True
        )
        self._state, self._shapes, self._steps = results["next_state"], shapes, self._steps + 1
        return results["output"]
