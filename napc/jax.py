"""A compiled network as a JAX function, over two callbacks: the runtime's `run`, and its `pullback` for gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from napc_runtime import ArgumentError, BackendError, Net
from napc_runtime.arguments import Arrays, Sizes, full_shape, seed_of, sizes_of, unknown
from napc_runtime.calls import SEEDS
from napc_runtime.launch import choose


class _Options(NamedTuple):
    sizes: Sizes
    every_step: bool
    return_state: bool


class _Given(NamedTuple):
    """What a call reads, or the gradients of that."""

    vector: Any  # the parameters
    inputs: Arrays
    state: Arrays


class _Returned(NamedTuple):
    """What a call returns, or the gradients of that."""

    outputs: Arrays
    state: Arrays


class Function:
    """Takes and returns dictionaries of arrays, shaped as for `Net.run`, under `jit`, `grad` and `vmap` too.

    It holds no parameters: each call brings them, such as `dict(net.parameters)`.
    """

    def __init__(self, net: Net) -> None:
        if not isinstance(net, Net):
            raise ArgumentError(f"Function takes what napc.compile or napc_runtime.load returns; got {net!r}")
        if net.backend == "reference":
            raise BackendError("the reference backend has no gradients; compile with the backend cpu or cuda")
        self.net = net
        self._draws = any(entry["random"] for entry in net.inputs.values())
        differentiable = jax.custom_vjp(self._run, nondiff_argnums=(0,))
        differentiable.defvjp(self._forward, self._pullback)
        # Outside `jit`, each call would compile its callback anew.
        self._compiled = jax.jit(
            lambda options, parameters, inputs, state, seed: differentiable(
                options, _Given(_concatenated(parameters), inputs, state), seed
            ),
            static_argnums=0,
        )

    def __call__(
        self,
        parameters: Arrays,
        inputs: Arrays,
        steps: int | None = None,
        every_step: bool = False,
        *,
        state: Arrays | None = None,
        return_state: bool = False,
        seed: Any = None,
    ) -> Any:
        """The outputs in float32, after the last step or after every one; and on request the state after the last.

        `seed`, of the random features, is a whole number or a key of `jax.random`, and may be traced.
        """
        net = self.net
        inputs = _float32(inputs, "input", net.inputs)
        state = _float32({} if state is None else state, "state", net.states)
        input_shapes, state_shapes = ({name: x.shape for name, x in named.items()} for named in (inputs, state))
        sizes = sizes_of(net.bundle.manifest, input_shapes, steps, state_shapes)
        options = _Options(sizes, bool(every_step), bool(return_state))
        inputs, state = _with_all_axes(inputs, net.inputs), _with_all_axes(state, net.states)
        outputs, after = self._compiled(options, self._in_order(parameters), inputs, state, self._seed(seed, inputs))
        outputs = {name: outputs[name] for name in net.outputs}  # JAX sorts them
        return (outputs, {name: after[name] for name in net.states}) if return_state else outputs

    def __reduce__(self) -> tuple[Any, ...]:
        return Function, (self.net,)

    def _in_order(self, parameters: Arrays) -> list[Any]:
        own = self.net.parameters
        given = _float32(parameters, "parameter", own)
        for name, array in own.items():
            if name not in given:
                raise ArgumentError(f'parameter "{name}" is missing; pass all of them, as in dict(net.parameters)')
            if given[name].shape != array.shape:
                raise ArgumentError(
                    f'parameter "{name}" has shape {list(array.shape)}, but got {list(given[name].shape)}'
                )
        return [given[name] for name in own]

    def _seed(self, seed: Any, inputs: Arrays) -> Any:
        if seed is None:
            if drawn := [name for name, entry in self.net.inputs.items() if entry["random"] and name not in inputs]:
                raise ArgumentError(
                    f'"{drawn[0]}" is random, and a JAX function is pure; pass seed=, a number or a key'
                )
            return np.uint32(0)
        if not isinstance(seed, jax.Array):
            return np.uint32((seed_of(seed) or 0) % SEEDS)
        if jnp.issubdtype(seed.dtype, jnp.integer) and seed.ndim == 0:
            return seed.astype(np.uint32)
        return jax.random.bits(seed, dtype=np.uint32)

    def _run(self, options: _Options, given: _Given, seed: Any) -> Any:
        sizes, net = options.sizes, self.net
        time = (sizes.steps,) if options.every_step else ()
        shapes = _Returned(
            {name: _float32_shape(sizes.shape(entry, *time)) for name, entry in net.outputs.items()},
            {name: _float32_shape(sizes.shape(entry)) for name, entry in net.states.items() if options.return_state},
        )
        return _call(partial(self._run_on_host, options), shapes, given, seed)

    def _forward(self, options: _Options, given: _Given, seed: Any) -> Any:
        """The pullback runs the network again, so it needs nothing but the arguments."""
        if all(plan["entry"] != "gradient" for plan in self.net.bundle.manifest["plans"]):
            choose(self.net.bundle, "cpu", "gradient", {})  # raises with the cause, which a callback's error would bury
        return self._run(options, given, seed), (given, seed)

    def _pullback(self, options: _Options, residuals: tuple[_Given, Any], gradients: _Returned) -> Any:
        given, seed = residuals
        shapes = jax.tree.map(lambda x: _float32_shape(x.shape), given)
        return _call(partial(self._pullback_on_host, options), shapes, given, seed, gradients), None

    def _run_on_host(self, options: _Options, results: _Returned, given: _Given, seed: Any) -> None:
        def run(given: _Given, seed: Any) -> _Returned:
            call = given.inputs, options.sizes.steps, options.every_step
            common: dict[str, Any] = {"state": given.state, "seed": int(seed), "parameters": given.vector}
            if not options.return_state:
                return _Returned(self.net.run(*call, **common), {})
            outputs, state = self.net.run(*call, return_state=True, **common)
            return _Returned(outputs, dict(state))

        axes = seed.ndim  # that `vmap` has put in front
        mapped = next(iter(results.outputs.values())).shape[:axes]
        if axes == 0 or self._draws or math.prod(given.vector.shape[:axes]) != 1:
            _each_mapped(run, mapped, results, given, seed)
            return

        def as_batch(x: Any) -> Any:
            batch = math.prod(mapped) * options.sizes.batch
            return np.broadcast_to(x, mapped + x.shape[axes:]).reshape(batch, *x.shape[axes + 1 :])

        together = _Given(given.vector.ravel(), *jax.tree.map(as_batch, (given.inputs, given.state)))
        jax.tree.map(lambda result, x: np.copyto(result, x.reshape(result.shape)), results, run(together, 0))

    def _pullback_on_host(self, options: _Options, results: _Given, given: _Given, seed: Any, of: _Returned) -> None:
        def pullback(given: _Given, seed: Any, of: _Returned) -> _Given:
            of_parameters, of_inputs, of_state = self.net.pullback(
                given.inputs,
                of.outputs,
                options.sizes.steps,
                state=given.state,
                state_gradients=of.state,
                seed=int(seed),
                parameters=given.vector,
            )
            return _Given(of_parameters.vector, of_inputs, of_state)

        _each_mapped(pullback, results.vector.shape[: seed.ndim], results, given, seed, of)


def _float32(given: Any, kind: str, known: Arrays) -> dict[str, Any]:
    """Converts where `grad` sees it. An integer's scale is ambiguous, so it is refused."""
    if not isinstance(given, Mapping):
        example = ", ".join(f'"{name}": array' for name in known)
        raise ArgumentError(f"{kind}s are given by name, as {{{example}}}; got {type(given).__name__}")
    arrays = {}
    for name, value in given.items():
        if name not in known:
            raise ArgumentError(unknown(kind, name, known))
        # JAX reads a NumPy array later, and may not copy it, so a change in place would reach this call.
        array = value if isinstance(value, jax.Array) else jnp.array(value)
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise ArgumentError(
                f'{kind} "{name}" has type {array.dtype}, and must be floating point; convert it with x.astype(float)'
            )
        arrays[name] = array if array.dtype == np.float32 else array.astype(np.float32)
    return arrays


def _with_all_axes(arrays: Arrays, described: Arrays) -> dict[str, Any]:
    return {name: x.reshape(full_shape(x.shape, described[name], name)) for name, x in arrays.items()}


def _concatenated(parameters: list[Any]) -> Any:
    return jnp.concatenate([x.ravel() for x in parameters]) if parameters else jnp.zeros(0, np.float32)


def _float32_shape(shape: tuple[int, ...]) -> Any:
    return jax.ShapeDtypeStruct(shape, np.float32)


def _each_mapped(function: Callable[..., Any], mapped: tuple[int, ...], results: Any, *arguments: Any) -> None:
    """Calls it for each index of the axes that `vmap` has added. An argument that is not mapped has length 1 there."""

    def call_at(index: tuple[int, ...]) -> None:
        def part(x: Any) -> Any:
            return x[tuple(min(i, length - 1) for i, length in zip(index, x.shape, strict=False))]

        found = function(*jax.tree.map(part, arguments))
        jax.tree.map(lambda result, x: np.copyto(result[index], x), results, found)

    for index in np.ndindex(mapped):
        call_at(index)


def _call(fill: Callable[..., None], shapes: Any, *arguments: Any) -> Any:
    """The arrays of these shapes that `fill(results, *arguments)` writes. It gets NumPy arrays."""
    in_place, through_host = (partial(way, fill, shapes) for way in (_call_in_place, _call_through_host))
    return jax.lax.platform_dependent(*arguments, cpu=in_place, default=through_host)


def _call_in_place(fill: Callable[..., None], shapes: Any, *arguments: Any) -> Any:
    """`pure_callback` makes JAX arrays of its arguments, and work for JAX within a callback can deadlock on a CPU."""

    def callback(_: Any, *buffers: Any) -> None:
        fill(*jax.tree.map(np.asarray, buffers))

    return buffer_callback(callback, shapes, vmap_method="expand_dims")(*arguments)


def _call_through_host(fill: Callable[..., None], shapes: Any, *arguments: Any) -> Any:
    def callback(*arrays: Any) -> Any:
        results = jax.tree.map(lambda array: np.empty(array.shape, array.dtype), shapes)
        fill(results, *jax.tree.map(np.asarray, arrays))
        return results

    return jax.pure_callback(callback, shapes, *arguments, vmap_method="sequential")
