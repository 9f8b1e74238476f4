"""A compiled network, ready to be called."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np

from napc_runtime.arguments import Arrays, as_float32, copies_of, copy_of, seed_of
from napc_runtime.bundle import Bundle
from napc_runtime.calls import Call, Caller, State, steps_before
from napc_runtime.devices import open_device
from napc_runtime.errors import ArgumentError
from napc_runtime.parameters import Gradients, Parameters, WeightsSource, write_weights
from napc_runtime.stream import Stream

Outputs = dict[str, Any]
Pullback = Callable[..., tuple[Any, ...]]


class Net:
    """Arrays are [N, C, H, W], or [N, T, C, H, W] for sequences. CuPy arrays in give CuPy arrays out.

    A `state` takes the place of the initial activities of the features that it holds. `seed` decides the
    values of random features. Where a method takes `parameters`, that vector, laid out like
    `net.parameters.vector` and possibly on the GPU, stands in for the network's own during the call.
    Any number of threads may call one network.
    """

    def __init__(self, bundle: Bundle, backend: str, weights: WeightsSource | None, threads: int | None) -> None:
        self.bundle, manifest = bundle, bundle.manifest
        # A serial network updates a cell at a time, which would leave a GPU to a single thread.
        self._device = open_device("cpu" if backend == "auto" and manifest["serial"] else backend, threads)
        self._device.prebuilt = bundle.prebuilt
        self._asked = backend, threads
        self.backend, self.threads = self._device.name, self._device.threads
        self.name: str = manifest["name"]
        self.steps: int = manifest["steps"]
        self.size: tuple[int, int] = tuple(manifest["size"])
        # Each with its `channels`, `scale` (None if global) and `range`.
        self.inputs = {entry["name"]: entry for entry in manifest["inputs"]}
        self.outputs = {entry["name"]: entry for entry in manifest["outputs"]}
        self.states = {entry["name"]: entry for entry in manifest["states"]}
        self._caller = Caller(bundle, self._device)
        self._parameters = Parameters(manifest["parameters"], manifest.get("migrate"))
        self._parameters.start_from(bundle.start)
        if weights is not None:
            self._parameters.load(weights)

    @property
    def parameters(self) -> Parameters:
        return self._parameters

    @property
    def plan(self) -> str | None:
        """The name of the plan that was last made ready."""
        return self._caller.plan

    @overload
    def run(
        self,
        inputs: Arrays,
        steps: int | None = ...,
        every_step: bool = ...,
        *,
        state: Arrays | None = ...,
        return_state: Literal[False] = ...,
        seed: int | None = ...,
        parameters: Any = ...,
    ) -> Outputs: ...

    @overload
    def run(
        self,
        inputs: Arrays,
        steps: int | None = ...,
        every_step: bool = ...,
        *,
        state: Arrays | None = ...,
        return_state: Literal[True],
        seed: int | None = ...,
        parameters: Any = ...,
    ) -> tuple[Outputs, State]: ...

    def run(
        self,
        inputs: Arrays,
        steps: int | None = None,
        every_step: bool = False,
        *,
        state: Arrays | None = None,
        return_state: bool = False,
        seed: int | None = None,
        parameters: Any = None,
    ) -> Any:
        """The outputs after the last step, or after every one; and on request the state after the last."""
        call = self._run(inputs, steps, bool(every_step), state, bool(return_state), seed, self._weights(parameters))
        return (call.results["output"], _state_after(call, state)) if return_state else call.results["output"]

    @overload
    def loss_and_grad(
        self,
        inputs: Arrays,
        targets: Arrays,
        steps: int | None = ...,
        step_weights: str | Sequence[float] = ...,
        *,
        state: Arrays | None = ...,
        return_state: Literal[False] = ...,
        seed: int | None = ...,
        parameters: Any = ...,
    ) -> tuple[Any, Gradients]: ...

    @overload
    def loss_and_grad(
        self,
        inputs: Arrays,
        targets: Arrays,
        steps: int | None = ...,
        step_weights: str | Sequence[float] = ...,
        *,
        state: Arrays | None = ...,
        return_state: Literal[True],
        seed: int | None = ...,
        parameters: Any = ...,
    ) -> tuple[Any, Gradients, State]: ...

    def loss_and_grad(
        self,
        inputs: Arrays,
        targets: Arrays,
        steps: int | None = None,
        step_weights: str | Sequence[float] = "linear",
        *,
        state: Arrays | None = None,
        return_state: bool = False,
        seed: int | None = None,
        parameters: Any = None,
    ) -> Any:
        """Half the weighted squared error, summed over examples, steps and cells (equation 6.14), and its gradients."""
        if isinstance(targets, Mapping) and not targets:
            raise ArgumentError(f"the loss needs a target for at least one of {', '.join(self.outputs)}")
        if not isinstance(step_weights, str):
            step_weights = tuple(np.ravel(step_weights).tolist())
        given = {"input": inputs, "target": targets, "state": {} if state is None else state}
        call = self._compiled().call(
            "loss",
            given,
            steps,
            self._weights(parameters),
            seed_of(seed),
            steps_before(state),
            step_weights=step_weights,
            return_state=bool(return_state),
        )
        vector = call.results["gradient"]["vector"]
        loss = float(vector[-1]) if isinstance(vector, np.ndarray) else vector[-1]
        gradients = self._parameters.split(vector[:-1])
        return (loss, gradients, _state_after(call, state)) if return_state else (loss, gradients)

    def pullback(
        self,
        inputs: Arrays,
        output_gradients: Arrays,
        steps: int | None = None,
        *,
        state: Arrays | None = None,
        state_gradients: Arrays | None = None,
        seed: int | None = None,
        parameters: Any = None,
    ) -> tuple[Any, ...]:
        """The gradients of the parameters, of the inputs and, if there is one, of `state`. They follow from those
        of some outputs (all after the last step, or all after every step) and of some of the returned state.

        The forward pass is computed again, which is quicker than storing it.
        """
        if self._caller.draws and seed is None:
            raise ArgumentError("a pullback draws the random numbers of its run again; pass both one seed, or use vjp")
        given = {
            "input": inputs,
            "output gradient": output_gradients,
            "state": {} if state is None else state,
            "state gradient": {} if state_gradients is None else state_gradients,
        }
        call = self._compiled().call(
            "pullback", given, steps, self._weights(parameters), seed_of(seed), steps_before(state)
        )
        results = call.results
        gradients = self._parameters.split(results["gradient"]["vector"][:-1]), results["input_gradient"]
        return gradients if state is None else (*gradients, results["state_gradient"])

    @overload
    def vjp(
        self,
        inputs: Arrays,
        steps: int | None = ...,
        every_step: bool = ...,
        *,
        state: Arrays | None = ...,
        return_state: Literal[False] = ...,
        seed: int | None = ...,
        parameters: Any = ...,
    ) -> tuple[Outputs, Pullback]: ...

    @overload
    def vjp(
        self,
        inputs: Arrays,
        steps: int | None = ...,
        every_step: bool = ...,
        *,
        state: Arrays | None = ...,
        return_state: Literal[True],
        seed: int | None = ...,
        parameters: Any = ...,
    ) -> tuple[Outputs, State, Pullback]: ...

    def vjp(
        self,
        inputs: Arrays,
        steps: int | None = None,
        every_step: bool = False,
        *,
        state: Arrays | None = None,
        return_state: bool = False,
        seed: int | None = None,
        parameters: Any = None,
    ) -> Any:
        """What `run` returns, and then its `pullback` at the inputs, state, seed and parameters as they are now."""
        inputs = copies_of(inputs, "input", self.inputs, self.backend)
        kept = None if state is None else copies_of(state, "state", self.states, self.backend)
        weights = self._weights(parameters)
        if not isinstance(weights, bytes):
            weights = copy_of(weights)
        call = self._run(inputs, steps, bool(every_step), state, bool(return_state), seed, weights)
        outputs, steps = call.results["output"], call.sizes.steps
        as_run = {"state": kept, "seed": call.seed, "parameters": weights}

        def pullback(output_gradients: Arrays, state_gradients: Arrays | None = None) -> tuple[Any, ...]:
            return self.pullback(inputs, output_gradients, steps, state_gradients=state_gradients, **as_run)

        return (outputs, _state_after(call, state), pullback) if return_state else (outputs, pullback)

    def stream(self, seed: int | None = None) -> Stream:
        """With a `seed`, the stream draws the random numbers that one long run with that seed would."""
        return Stream(self._compiled(), self._parameters, seed_of(seed))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the parameters as a safetensors file."""
        write_weights(Path(path), self._parameters, {"network": self.name})

    def __repr__(self) -> str:
        return f"<napc network {self.name} on {self.backend}: {', '.join(self.inputs)} -> {', '.join(self.outputs)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy opens a device of its own, so `auto` and the default number of threads are decided where it lands."""
        backend, threads = self._asked
        bundle, weights = self._bundle_and_weights()
        return Net, (bundle, backend, weights, threads)

    def _bundle_and_weights(self) -> tuple[Bundle, WeightsSource | None]:
        """What gives another network these parameters, and the random numbers that this one would draw next."""
        manifest = {**self.bundle.manifest, "seed": self._caller.first_seed(None, 0, 0)}
        return self.bundle._replace(manifest=manifest), None if self._parameters.untrained else dict(self._parameters)

    def _compiled(self) -> Caller:
        return self._caller

    def _run(
        self,
        inputs: Arrays,
        steps: Any,
        every_step: bool,
        state: Arrays | None,
        return_state: bool,
        seed: Any,
        weights: Any,
    ) -> Call:
        given = {"input": inputs} if state is None else {"input": inputs, "state": state}
        return self._caller.call(
            "run",
            given,
            steps,
            weights,
            seed_of(seed),
            steps_before(state),
            every_step=every_step,
            return_state=return_state,
        )

    def _weights(self, parameters: Any) -> Any:
        """A snapshot of the network's own parameters, or the vector that stands in for them."""
        if parameters is None:
            return self._parameters.snapshot()
        if isinstance(parameters, bytes):
            return parameters
        vector, shape = as_float32(parameters, "parameters", self.backend), self._parameters.vector.shape
        if vector.shape != shape:
            raise ArgumentError(f"parameters has shape {list(vector.shape)}; expected {list(shape)}")
        return vector


def _state_after(call: Call, state: Arrays | None) -> State:
    return State(call.results["next_state"], steps_before(state) + call.sizes.steps)
