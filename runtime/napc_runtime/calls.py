"""From arrays by name to a launch: what a kind of call reads and writes, worked out once for its shapes."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from napc_runtime import borrowed, pieces
from napc_runtime.arguments import Arrays, Shape, Sizes, arrays_of, sizes_of, step_weights_of
from napc_runtime.bundle import Bundle
from napc_runtime.device import Device
from napc_runtime.errors import ArgumentError, NapcError
from napc_runtime.executor import ZEROED, BoundPlan, CarriedState, Executor, Executors, Selected, select

Kind = Literal["run", "loss", "pullback"]
Results = dict[str, dict[str, Any]]  # by role, then by name

SEEDS = 2**32
_MAX_PREPARED = 32  # kinds of call that stay ready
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


def check_frame(sizes: Sizes, expected: Sizes) -> None:
    if sizes != expected:
        before, now = (f"{s.batch} x {s.height} x {s.width}" for s in (expected, sizes))
        raise ArgumentError(f"the stream's frames are {before}, but this one is {now}; call reset() first") from None


def call_variables(
    manifest: Mapping[str, Any],
    sizes: Sizes,
    frames: Mapping[str, int],
    first_output: int = 1,
    return_state: bool = False,
    pullback: bool = False,
    in_place: bool = False,
) -> dict[str, int]:
    """What plans know of a call. `frames` has the steps in each array that it reads or writes.
    `first_output` is the first step whose outputs are returned, or have a weight in the loss."""
    symbols = [f"{role}{n}" for role, entries in _LISTS.items() for n in range(len(manifest[entries]))]
    has_sequence = any(frames.get(f"input{n}", 0) > 1 for n in range(len(manifest["inputs"])))
    return {
        **sizes._asdict(),
        **{f"{symbol}_frames": frames.get(symbol, 0) for symbol in symbols},
        "first_output": first_output,
        "has_sequence_input": int(in_place or has_sequence),
        "states_given": sum(f"state{n}" in frames for n in range(len(manifest["states"]))),
        "return_state": int(return_state and bool(manifest["states"])),
        "pullback": int(pullback),
        "in_place": int(in_place),
    }


class Call(NamedTuple):
    """A finished call; on a GPU, a queued one."""

    sizes: Sizes
    results: Results
    seed: int | None  # what gives these random numbers again, from a state that counts no steps
    on_host: bool  # whether the results are NumPy's


class _Options(NamedTuple):
    kind: Kind
    steps: Any
    every_step: bool
    step_weights: str | Sequence[float]
    return_state: bool


class _Result(NamedTuple):
    role: str
    name: str
    symbol: str
    shape: Shape
    zeroed: bool


class _Prepared(NamedTuple):
    """All that follows from a call's shapes and options."""

    sizes: Sizes
    plan: BoundPlan | pieces.InPieces | None  # None for an empty batch
    constants: dict[str, Any]
    roles: tuple[str, ...]  # of the results
    results: list[_Result]


class Caller:
    """The calls of one network on one device, from any number of threads."""

    def __init__(self, bundle: Bundle, device: Device) -> None:
        # Each new size chooses a plan, and reading one again can take longer than a small call.
        self.bundle, self.device = bundle._replace(code=cache(bundle.code)), device
        self.plan: str | None = None  # the name of the one that was last made ready
        self.described = {role: {e["name"]: e for e in bundle.manifest[entries]} for role, entries in _LISTS.items()}
        self.symbols = {
            role: {name: f"{role}{n}" for n, name in enumerate(names)} for role, names in self.described.items()
        }
        self.draws = any(entry["random"] for entry in bundle.manifest["inputs"])
        self._next_seed, self._seed_lock = bundle.manifest["seed"], threading.Lock()
        self._executors = Executors(self.bundle, device)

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
        carried: CarriedState | None = None,
    ) -> Call:
        """`given` has the keys of `_ROLES`. `weights` is a snapshot of the parameters, or a vector."""
        read: dict[str, Any] = {}
        key = kind, repr(steps), every_step, step_weights, return_state, carried and carried.key
        for what, arrays in given.items():
            symbols, described = self.symbols[_ROLES[what]], self.described[_ROLES[what]]
            for name, array in arrays_of(arrays, what, described, self.device.name).items():
                read[symbols[name]] = array
                key += symbols[name], array.shape  # type: ignore[assignment]
        executor, idle = self._executors.take()
        try:
            if (prepared := executor.prepared.get(key)) is None:
                try:
                    options = _Options(kind, steps, every_step, step_weights, return_state)
                    prepared = executor.prepared[key] = self._prepare(executor, options, read, carried)
                except NapcError:
                    idle.append(executor)
                    raise
                if len(executor.prepared) > _MAX_PREPARED:
                    del executor.prepared[next(iter(executor.prepared))]
            if self.draws:
                seed = self.first_seed(seed, steps_before, prepared.sizes.steps)
                # A step in place goes by a later number, and draws what it would as step 1.
                skipped = max(carried.step - 1, 0) if carried else 0
                read["seed"] = np.array([(seed - skipped * self.bundle.manifest["seed_per_step"]) % SEEDS], np.uint32)
            if self.device.xp is np:
                results, on_host = self._execute(prepared, weights, read, carried), True
            else:
                results, on_host = self._execute_on_gpu(prepared, weights, read, carried)
        except MemoryError as error:  # a call is checked against all memory, of which other programs may hold much
            self._executors.clear()
            raise ArgumentError(f"the device is out of memory ({error}); pass fewer or smaller images") from None
        idle.append(executor)  # not after an interruption, which leaves its memory in any state
        return Call(prepared.sizes, results, seed, on_host)

    def first_seed(self, seed: int | None, steps_before: int, steps: int) -> int:
        """What the kernels draw from. Calls without a seed go on where the last of them ended."""
        per_step: int = self.bundle.manifest["seed_per_step"]
        if seed is not None:
            return (seed + per_step * steps_before) % SEEDS
        with self._seed_lock:
            first: int = self._next_seed % SEEDS
            self._next_seed = first + per_step * steps
        return first

    def _execute(self, prepared: _Prepared, weights: Any, read: Arrays, carried: CarriedState | None) -> Results:
        xp, written = self.device.xp, {}
        results: Results = {role: {} for role in prepared.roles}
        for role, name, symbol, shape, zeroed in prepared.results:
            results[role][name] = written[symbol] = (xp.zeros if zeroed else xp.empty)(shape, np.float32)
        if prepared.plan is not None:
            prepared.plan.run(weights, {**read, **prepared.constants}, written, carried)
        return results

    def _execute_on_gpu(
        self, prepared: _Prepared, weights: Any, read: Arrays, carried: CarriedState | None
    ) -> tuple[Results, bool]:
        """The results come back to the host if all that the call brought is there."""
        xp, brought = self.device.xp, (*read.values(), weights)
        try:
            results = self._execute(prepared, weights, {symbol: xp.asarray(a) for symbol, a in read.items()}, carried)
        finally:
            borrowed.hold(xp, brought)
        if not all(isinstance(array, np.ndarray | bytes) for array in brought):
            return results, False
        self.device.wait()
        return {role: {name: a.get() for name, a in named.items()} for role, named in results.items()}, True

    def _prepare(self, executor: Executor, options: _Options, read: Arrays, carried: CarriedState | None) -> _Prepared:
        kind, steps, every_step, step_weights, return_state = options
        if carried:
            read = {**read, **carried.read, **carried.written}
        manifest, pullback = self.bundle.manifest, kind == "pullback"
        inputs, targets, state, state_gradients = (
            {name: read[symbol].shape for name, symbol in self.symbols[role].items() if symbol in read}
            for role in ("input", "target", "state", "next_state_gradient")
        )
        role = "output gradient" if pullback else "target"
        all_state = carried.shapes if carried and carried.shapes else state
        sizes = sizes_of(
            manifest, inputs, steps, all_state, targets=targets, state_gradients=state_gradients, target_role=role
        )
        if carried:  # a coarse state fits frames of several sizes, but its buffers suit one plan alone
            check_frame(sizes, carried.sizes)

        shapes: dict[str, dict[str, Shape]] = {}
        if kind == "run":
            time = (sizes.steps,) if every_step else ()
            shapes["output"] = {name: sizes.shape(e, *time) for name, e in self.described["output"].items()}
        if return_state:
            shapes["next_state"] = {name: sizes.shape(e) for name, e in self.described["state"].items()}
        if pullback:
            shapes |= {"input_gradient": inputs, "state_gradient": state}
            is_sequence = [len(shape) == 5 for shape in targets.values()]
            if any(is_sequence) and not all(is_sequence):
                raise ArgumentError("the outputs' gradients must all be for the last step, or all for every step")
            step_weights = "constant" if any(is_sequence) else "last"
        results = [
            _Result(role, name, self.symbols[role][name], shape, role in ZEROED)
            for role, named in shapes.items()
            for name, shape in named.items()
        ]
        arrays = {**{symbol: a.shape for symbol, a in read.items()}, **{r.symbol: r.shape for r in results}}
        frames = {symbol: shape[1] if len(shape) == 5 else 1 for symbol, shape in arrays.items()}

        constants, roles, first_output = {}, tuple(shapes), 1 if every_step else sizes.steps
        if kind != "run":
            gammas = step_weights_of(step_weights, sizes.steps)
            constants["step_weights"] = self.device.xp.asarray(gammas)
            first_output = int(min(np.flatnonzero(gammas), default=sizes.steps))
            count = sum(math.prod(entry["shape"]) for entry in manifest["parameters"])
            # The loss follows the gradient. An empty batch runs no kernel that would write them.
            results.append(_Result("gradient", "vector", "gradient", (count + 1,), zeroed=sizes.batch == 0))
            roles += ("gradient",)
        if not sizes.batch:
            return _Prepared(sizes, None, constants, roles, results)
        return_state = return_state or bool(carried or state_gradients)
        step = carried.step if carried else 0
        numbered = sizes._replace(steps=step) if step else sizes
        variables = call_variables(manifest, numbered, frames, step or first_output, return_state, pullback, step > 0)
        selected = select(self.bundle, self.device, "run" if kind == "run" else "gradient", variables)
        self.plan = selected.entry["name"]
        result_bytes = 4 * sum(math.prod(result.shape) for result in results)
        limit = min(pieces.MAX_BYTES, manifest["asked"]["memory"] or pieces.MAX_BYTES)
        plan: BoundPlan | pieces.InPieces
        if "reach" in selected.code.plan and selected.bytes > limit:
            plan = self._in_pieces(executor, selected, variables, arrays, result_bytes, limit)
        else:
            plan = executor.bind(selected, result_bytes)
        return _Prepared(sizes, plan, constants, roles, results)

    def _in_pieces(
        self,
        executor: Executor,
        whole: Selected,
        variables: Mapping[str, int],
        arrays: Mapping[str, Shape],
        result_bytes: int,
        limit: int,
    ) -> pieces.InPieces:
        shape = variables["height"], variables["width"]
        array_bytes_per_pixel = 4 * sum(map(math.prod, arrays.values())) / math.prod(shape)

        def of_piece(height: int, width: int) -> Selected:
            return select(self.bundle, self.device, "run", {**variables, "height": height, "width": width})

        def fits(height: int, width: int) -> bool:
            return of_piece(height, width).bytes + array_bytes_per_pixel * height * width <= limit

        down, across = pieces.cut(whole.code.plan["reach"], shape, variables["steps"], fits)
        scales = {
            symbol: self.described[role][name]["scale"]
            for role, symbols in self.symbols.items()
            for name, symbol in symbols.items()
        }
        plan = executor.bind(of_piece(down[0].size, across[0].size), result_bytes)
        return pieces.InPieces(plan, down, across, scales)
