"""From arrays by name to a launch: what a kind of call reads and writes, worked out once for its shapes."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from napc_runtime.arguments import Arrays, Shape, Sizes, arrays_of, sizes_of, step_weights_of
from napc_runtime.bundle import Bundle
from napc_runtime.devices import Cpu
from napc_runtime.errors import ArgumentError
from napc_runtime.launch import ZEROED, Executor, Run

Kind = Literal["run", "loss", "pullback"]
Results = dict[str, dict[str, Any]]  # by role, then by name

_MOST_PREPARED = 32  # kinds of call that stay ready
# An array's name in the kernels is its role and its number in one of the manifest's lists.
_LISTS = {
    **dict.fromkeys(("input", "input_gradient"), "inputs"),
    **dict.fromkeys(("output", "target"), "outputs"),
    **dict.fromkeys(("state", "state_gradient", "next_state", "next_state_gradient"), "states"),
}
# The role of what a caller brings, by the words that errors use for it.
_ROLES = {
    "input": "input",
    "target": "target",
    "output gradient": "target",
    "state": "state",
    "state gradient": "next_state_gradient",
}


class State(dict[str, Any]):
    """Activities by `layer.feature`. `steps` counts the steps that led to them, so that a call that goes on from
    here with the same seed draws the random numbers of one long call. Any other mapping counts as 0 steps."""

    def __init__(self, activities: Arrays, steps: int = 0) -> None:
        super().__init__(activities)
        self.steps = steps


def steps_before(state: Arrays | None) -> int:
    return state.steps if isinstance(state, State) else 0


def call_variables(
    manifest: Mapping[str, Any],
    sizes: Sizes,
    frames: Mapping[str, int],
    every_step: bool = False,
    return_state: bool = False,
    pullback: bool = False,
) -> dict[str, int]:
    """What plans know of a call. `frames` has the steps in each array that it reads or writes."""
    symbols = [f"{role}{n}" for role, entries in _LISTS.items() for n in range(len(manifest[entries]))]
    return {
        **sizes._asdict(),
        **{f"{symbol}_frames": frames.get(symbol, 0) for symbol in symbols},
        "first_output": 1 if every_step else sizes.steps,
        "has_sequence_input": int(any(frames.get(f"input{n}", 0) > 1 for n in range(len(manifest["inputs"])))),
        "states_given": sum(f"state{n}" in frames for n in range(len(manifest["states"]))),
        "return_state": int(return_state and bool(manifest["states"])),
        "pullback": int(pullback),
    }


class _Result(NamedTuple):
    role: str
    name: str
    symbol: str
    shape: Shape
    zeroed: bool


class _Prepared(NamedTuple):
    """All that follows from a call's shapes and options."""

    sizes: Sizes
    run: Run | None  # None for an empty batch
    constants: dict[str, Any]
    roles: tuple[str, ...]  # of the results
    results: list[_Result]


class Caller:
    """The calls of one network on one device, from any number of threads."""

    def __init__(self, bundle: Bundle, device: Cpu) -> None:
        self.bundle, self.device = bundle, device
        self.plan: str | None = None  # the name of the one that was last made ready
        self.described = {role: {e["name"]: e for e in bundle.manifest[entries]} for role, entries in _LISTS.items()}
        self._symbols = {
            role: {name: f"{role}{n}" for n, name in enumerate(names)} for role, names in self.described.items()
        }
        self._local = threading.local()

    def call(
        self,
        kind: Kind,
        given: Mapping[str, Arrays],
        steps: Any,
        weights: Any,
        seed: int | None,
        steps_before: int,
        *,
        every_step: bool = False,
        step_weights: str | Sequence[float] = "last",
        return_state: bool = False,
        keep_state_on_device: bool = False,
    ) -> tuple[Sizes, Results]:
        """`given` has the keys of `_ROLES`. `weights` is a snapshot of the parameters, or a vector."""
        device, xp = self.device, self.device.xp
        read, key = {}, [kind, repr(steps), every_step, step_weights, return_state]
        for what, arrays in given.items():
            role = _ROLES[what]
            for name, array in arrays_of(arrays, what, self.described[role], device.name).items():
                read[symbol := self._symbols[role][name]] = array
                key += symbol, array.shape
        try:
            executors, queue = self._local.__dict__, device.queue()
            if (executor := executors.get(queue)) is None:  # type: ignore[call-overload]
                executor = executors[queue] = Executor(self.bundle, device)  # type: ignore[index]
            if (prepared := executor.prepared.get(tuple(key))) is None:
                prepared = self._prepare(executor, kind, read, steps, every_step, step_weights, return_state)
                if len(executor.prepared) >= _MOST_PREPARED:
                    del executor.prepared[next(iter(executor.prepared))]
                executor.prepared[tuple(key)] = prepared

            if seed is not None:
                read["seed"] = np.array([seed % 2**32, seed >> 32, steps_before % 2**32], np.uint32)
            to_host = False
            if xp is not np:
                placed = [a for symbol, a in read.items() if not (keep_state_on_device and symbol.startswith("state"))]
                to_host = all(isinstance(array, np.ndarray | bytes) for array in (*placed, weights))
                read = {symbol: xp.asarray(array) for symbol, array in read.items()}
            results: Results = {role: {} for role in prepared.roles}
            written = {}
            for role, name, symbol, shape, zeroed in prepared.results:
                results[role][name] = written[symbol] = (xp.zeros if zeroed else xp.empty)(shape, np.float32)
            if prepared.run is not None:
                prepared.run(weights, {**read, **prepared.constants}, written)
            if to_host:
                for role in results.keys() - ({"next_state"} if keep_state_on_device else set()):
                    results[role] = {name: array.get() for name, array in results[role].items()}
        except MemoryError as error:  # a call is checked against all memory, of which other programs may hold much
            self._local.__dict__.clear()
            raise ArgumentError(f"the device is out of memory ({error}); pass fewer or smaller images") from None
        return prepared.sizes, results

    def _prepare(
        self,
        executor: Executor,
        kind: Kind,
        read: Arrays,
        steps: Any,
        every_step: bool,
        step_weights: str | Sequence[float],
        return_state: bool,
    ) -> _Prepared:
        manifest, pullback = self.bundle.manifest, kind == "pullback"
        inputs, targets, state, state_gradients = (
            {name: read[symbol].shape for name, symbol in self._symbols[role].items() if symbol in read}
            for role in ("input", "target", "state", "next_state_gradient")
        )
        what = "output gradient" if pullback else "target"
        sizes = sizes_of(manifest, inputs, targets, steps, what, state, state_gradients)

        shapes: dict[str, dict[str, Shape]] = {}
        if kind == "run":
            time = (sizes.steps,) if every_step else ()
            shapes["output"] = {name: sizes.shape(e, *time) for name, e in self.described["output"].items()}
        if return_state:
            shapes["next_state"] = {name: sizes.shape(e) for name, e in self.described["state"].items()}
        if pullback:
            shapes |= {"input_gradient": inputs, "state_gradient": state}
            if len(forms := {len(shape) == 5 for shape in targets.values()}) > 1:
                raise ArgumentError("the outputs' gradients must all be for the last step, or all for every step")
            step_weights = "constant" if True in forms else "last"
        results = [
            _Result(role, name, self._symbols[role][name], shape, role in ZEROED)
            for role, named in shapes.items()
            for name, shape in named.items()
        ]
        arrays = {**{symbol: a.shape for symbol, a in read.items()}, **{r.symbol: r.shape for r in results}}
        frames = {symbol: shape[1] if len(shape) == 5 else 1 for symbol, shape in arrays.items()}

        constants, roles = {}, tuple(shapes)
        if kind != "run":
            constants["step_weights"] = self.device.xp.asarray(step_weights_of(step_weights, sizes.steps))
            count = sum(math.prod(entry["shape"]) for entry in manifest["parameters"])
            results.append(_Result("gradient", "vector", "gradient", (count + 1,), not sizes.batch))  # and the loss
            roles += ("gradient",)
        run = None
        if sizes.batch:
            variables = call_variables(
                manifest, sizes, frames, every_step, return_state or bool(state_gradients), pullback
            )
            size = 4 * sum(math.prod(result.shape) for result in results)
            self.plan, run = executor.bind("run" if kind == "run" else "gradient", variables, size)
        return _Prepared(sizes, run, constants, roles, results)
