"""A compiled network, ready to be called."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from napc_runtime.arguments import Shape, Sizes, arrays_of, as_float32, sizes_of, step_weights_of
from napc_runtime.bundle import Bundle
from napc_runtime.devices import open_device
from napc_runtime.errors import ArgumentError
from napc_runtime.launch import Executor, Run
from napc_runtime.parameters import Gradients, Parameters, WeightsSource, write_weights

Arrays = Mapping[str, Any]
_MOST_PREPARED = 32  # kinds of call that stay ready


class _Prepared(NamedTuple):
    """All that follows from a call's shapes and options."""

    sizes: Sizes
    run: Run | None  # None for an empty batch
    constants: dict[str, Any]
    results: dict[str, Shape]


class Net:
    """Arrays are [N, C, H, W], or [N, T, C, H, W] for sequences. CuPy arrays in give CuPy arrays out.

    Where a method takes `parameters`, that vector, laid out like `net.parameters.vector` and possibly on the
    GPU, stands in for the network's own during the call. Any number of threads may call one network.
    """

    def __init__(self, bundle: Bundle, backend: str, weights: WeightsSource | None, threads: int | None) -> None:
        self.bundle, manifest = bundle, bundle.manifest
        # A network without a gradient updates a cell at a time, which would leave a GPU to a single thread.
        is_serial = all(plan["entry"] != "gradient" for plan in manifest["plans"])
        self._device = open_device("cpu" if backend == "auto" and is_serial else backend, threads)
        self._local = threading.local()
        self.backend, self.threads = self._device.name, self._device.threads
        self.name: str = manifest["name"]
        self.steps: int = manifest["steps"]
        self.size: tuple[int, int] = tuple(manifest["size"])
        # Each with its `channels`, `scale` (None if global) and `range`.
        self.inputs = {entry["name"]: entry for entry in manifest["inputs"]}
        self.outputs = {entry["name"]: entry for entry in manifest["outputs"]}
        self._numbers = (
            {name: n for n, name in enumerate(self.inputs)},
            {name: n for n, name in enumerate(self.outputs)},
        )
        self._parameters = Parameters(manifest["parameters"])
        self._parameters.start_from(bundle.start)
        if weights is not None:
            self._parameters.load(weights)
        self.plan: str | None = None  # the name of the plan that was last made ready

    @property
    def parameters(self) -> Parameters:
        return self._parameters

    def run(
        self, inputs: Arrays, steps: int | None = None, every_step: bool = False, *, parameters: Any = None
    ) -> dict[str, Any]:
        """The outputs after the last step, or after every one."""
        results = self._call("run", inputs, {}, steps, bool(every_step), parameters)
        return dict(zip(self.outputs, results.values(), strict=True))

    def loss_and_grad(
        self,
        inputs: Arrays,
        targets: Arrays,
        steps: int | None = None,
        step_weights: str | Sequence[float] = "linear",
        *,
        parameters: Any = None,
    ) -> tuple[Any, Gradients]:
        """Half the weighted squared error, summed over examples, steps and cells (equation 6.14), and its gradients."""
        if isinstance(targets, Mapping) and not targets:
            raise ArgumentError(f"the loss needs a target for at least one of {', '.join(self.outputs)}")
        option = step_weights if isinstance(step_weights, str) else tuple(np.ravel(step_weights).tolist())
        vector = self._call("loss", inputs, targets, steps, option, parameters)["gradient"]
        return float(vector[-1]) if isinstance(vector, np.ndarray) else vector[-1], self._parameters.split(vector[:-1])

    def pullback(
        self, inputs: Arrays, output_gradients: Arrays, steps: int | None = None, *, parameters: Any = None
    ) -> tuple[Gradients, dict[str, Any]]:
        """The gradients of the parameters and of the inputs, from those of some outputs: all of them after the
        last step, or all after every step. The forward pass is computed again, which is quicker than storing it."""
        results = self._call("pullback", inputs, output_gradients, steps, None, parameters)
        vector = results.pop("gradient")
        return self._parameters.split(vector[:-1]), dict(zip(self.inputs, results.values(), strict=True))

    def vjp(
        self, inputs: Arrays, steps: int | None = None, every_step: bool = False, *, parameters: Any = None
    ) -> tuple[dict[str, Any], Callable[[Arrays], tuple[Gradients, dict[str, Any]]]]:
        """The outputs, and their `pullback` at the inputs and parameters as they are now."""
        kept = {name: array.copy() for name, array in arrays_of(inputs, "input", self.inputs, self.backend).items()}
        then = self._parameters.snapshot() if parameters is None else self._vector(parameters).copy()
        outputs = self.run(kept, steps, every_step, parameters=then)
        return outputs, lambda gradients: self.pullback(kept, gradients, steps, parameters=then)

    def stream(self) -> Stream:
        return Stream(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the parameters as a safetensors file."""
        write_weights(Path(path), self._parameters, {"network": self.name})

    def __repr__(self) -> str:
        return f"<napc network {self.name} on {self.backend}: {', '.join(self.inputs)} -> {', '.join(self.outputs)}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a network cannot be pickled or copied; compile or load another, with weights=net.parameters")

    def _vector(self, parameters: Any) -> Any:
        vector, shape = as_float32(parameters, "parameters", self.backend), self._parameters.vector.shape
        if vector.shape != shape:
            raise ArgumentError(f"parameters has shape {list(vector.shape)}; expected {list(shape)}")
        return vector

    def _call(self, *arguments: Any) -> dict[str, Any]:
        """A call is checked against all of the device's memory, of which other programs may hold much."""
        try:
            return self._execute(*arguments)
        except MemoryError as error:
            self._local.__dict__.clear()
            raise ArgumentError(f"the device is out of memory ({error}); pass fewer or smaller images") from None

    def _execute(
        self,
        kind: str,
        inputs: Arrays,
        targets: Arrays,
        steps: Any,
        option: Any,
        parameters: Any,
        state: Arrays | None = None,
    ) -> dict[str, Any]:
        """The arrays that the kernels wrote, by their names in the kernels."""
        device, (input_numbers, output_numbers) = self._device, self._numbers
        given = arrays_of(inputs, "input", self.inputs, device.name)
        wanted = arrays_of(targets, _TARGETS[kind], self.outputs, device.name)
        shapes = (
            [(name, a.shape) for name, a in given.items()],
            [(name, a.shape) for name, a in wanted.items()],
        )
        executors, queue = self._local.__dict__, device.queue()
        if (executor := executors.get(queue)) is None:  # type: ignore[call-overload]
            executor = executors[queue] = Executor(self.bundle, device)  # type: ignore[index]
        key = kind, repr(steps), option, *shapes[0], None, *shapes[1]
        if (prepared := executor.prepared.get(key)) is None:
            prepared = self._prepare(executor, kind, dict(shapes[0]), dict(shapes[1]), steps, option)
            if len(executor.prepared) >= _MOST_PREPARED:
                del executor.prepared[next(iter(executor.prepared))]
            executor.prepared[key] = prepared

        read = {f"input{input_numbers[name]}": array for name, array in given.items()}
        for name, array in wanted.items():
            read[f"target{output_numbers[name]}"] = array
        if parameters is None:
            parameters = self._parameters.snapshot()
        elif not isinstance(parameters, bytes):
            parameters = self._vector(parameters)
        xp = device.xp
        to_host = xp is not np and all(
            isinstance(array, np.ndarray) for array in (*read.values(), parameters) if not isinstance(array, bytes)
        )
        if xp is not np:
            read = {symbol: xp.asarray(array) for symbol, array in read.items()}
        new = xp.zeros if kind == "pullback" or prepared.run is None else xp.empty
        results = {symbol: new(shape, np.float32) for symbol, shape in prepared.results.items()}
        if prepared.run is not None:
            prepared.run(parameters, {**read, **prepared.constants, **(state or {})}, results)
        if to_host:
            return {symbol: a if symbol.startswith("next_state") else a.get() for symbol, a in results.items()}
        return results

    def _prepare(
        self,
        executor: Executor,
        kind: str,
        inputs: dict[str, Shape],
        targets: dict[str, Shape],
        steps: Any,
        option: Any,
    ) -> _Prepared:
        manifest, constants = self.bundle.manifest, {}
        sizes = sizes_of(manifest, inputs, targets, steps, _TARGETS[kind])
        frames: dict[str, int] = {}
        results: dict[str, Shape] = {}

        def length(shape: Shape | None) -> int:
            return 0 if shape is None else shape[1] if len(shape) == 5 else 1

        every_step = kind == "run" and option
        for n, name in enumerate(self.inputs):
            frames[f"input{n}"] = frames[f"input_gradient{n}"] = length(inputs[name])
            results |= {f"input_gradient{n}": inputs[name]} if kind == "pullback" else {}
        for n, (name, entry) in enumerate(self.outputs.items()):
            frames[f"target{n}"], frames[f"output{n}"] = (
                length(targets.get(name)),
                sizes.steps if every_step else 1,
            )
            if kind in ("run", "step"):
                results[f"output{n}"] = sizes.shape(entry, *[sizes.steps] * every_step)
        for n, entry in enumerate(manifest["states"] if kind == "step" else ()):
            frames[f"state{n}"] = frames[f"next_state{n}"] = 1
            results[f"next_state{n}"] = sizes.shape(entry)
        if kind == "pullback":
            if len(forms := {len(shape) == 5 for shape in targets.values()}) > 1:
                raise ArgumentError("the outputs' gradients must all be for the last step, or all for every step")
            option = "constant" if True in forms else "last"
        if kind in ("loss", "pullback"):
            constants["step_weights"] = self._device.xp.asarray(step_weights_of(option, sizes.steps))
            results["gradient"] = (len(self._parameters.vector) + 1,)
        if not sizes.batch:
            return _Prepared(sizes, None, constants, results)

        variables = {
            **sizes._asdict(),
            **{f"{symbol}_frames": count for symbol, count in frames.items()},
            "first_output": 1 if every_step else sizes.steps,
            "moving": int(any(length(shape) > 1 for shape in inputs.values())),
            "resumed": int(kind == "step" and option),
            "pullback": int(kind == "pullback"),
        }
        entry_point = "gradient" if kind in ("loss", "pullback") else kind
        self.plan, run = executor.bind(entry_point, variables, 4 * sum(map(math.prod, results.values())))
        return _Prepared(sizes, run, constants, results)


_TARGETS = {"run": "target", "step": "target", "loss": "target", "pullback": "output gradient"}


class Stream:
    """Steps through video: each frame is one step, and the state carries over to the next."""

    def __init__(self, net: Net) -> None:
        self._net = net
        self.reset()

    def reset(self) -> None:
        """Forgets the frames so far."""
        self._state: dict[str, Any] = {}
        self._sizes: Sizes | None = None
        self._shapes: dict[str, Shape] | None = None

    def step(self, inputs: Arrays) -> dict[str, Any]:
        net = self._net
        arrays = arrays_of(inputs, "input", net.inputs, net.backend)
        sizes, shapes = self._sizes, {name: array.shape for name, array in arrays.items()}
        if shapes != self._shapes:
            sizes = sizes_of(net.bundle.manifest, shapes, {}, 1, "target")
            if self._sizes not in (None, sizes):
                before, now = (f"{s.batch} x {s.height} x {s.width}" for s in (self._sizes, sizes) if s)
                raise ArgumentError(f"the stream's frames are {before}, but this one is {now}; call reset() first")
        results = net._call("step", arrays, {}, 1, self._sizes is not None, None, self._state)
        outputs = {name: results.pop(f"output{n}") for n, name in enumerate(net.outputs)}
        self._state = {symbol.removeprefix("next_"): array for symbol, array in results.items()}
        self._sizes, self._shapes = sizes, shapes
        return outputs
