"""The `reference` backend: the runtime's interface and argument checks over napc.reference."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from napc import reference
from napc.spec import Network
from napc_runtime import BackendError, Net
from napc_runtime.arguments import Arrays, arrays_of, full_shape, seed_of, sizes_of
from napc_runtime.bundle import Bundle
from napc_runtime.calls import Call, steps_before
from napc_runtime.parameters import WeightsSource


class ReferenceNet(Net):
    """Computes and returns float64."""

    def __init__(self, network: Network, bundle: Bundle, weights: WeightsSource | None) -> None:
        super().__init__(bundle, "cpu", weights, threads=1)
        self.backend, self._network = "reference", network

    def __reduce__(self) -> tuple[Any, ...]:
        return ReferenceNet, (self._network, *self._bundle_and_weights())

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
        arrays = self._full(inputs, "input", self.inputs)
        activities = self._full({} if state is None else state, "state", self.states)
        input_shapes, state_shapes = ({name: a.shape for name, a in named.items()} for named in (arrays, activities))
        sizes = sizes_of(self.bundle.manifest, input_shapes, steps, state_shapes)
        for name, entry in self.inputs.items():
            if name not in arrays and not entry["random"]:
                arrays[name] = np.zeros(sizes.shape(entry))
        values = self.parameters.split(np.frombuffer(weights, np.float32) if isinstance(weights, bytes) else weights)
        seed = self._caller.first_seed(seed_of(seed), steps_before(state), sizes.steps)
        outputs = reference.run(
            self._network, arrays, values, sizes.steps, (sizes.height, sizes.width), seed=seed, state=activities
        )
        results = {
            "output": {name: output if every_step else output[:, -1] for name, output in outputs.items()},
            "next_state": {name: np.array(activities[name]) for name in self.states},
        }
        return Call(sizes, results, seed, on_host=True)

    def _full(self, given: Arrays, kind: str, known: Arrays) -> dict[str, Any]:
        arrays = arrays_of(given, kind, known, self.backend)
        return {name: a.reshape(full_shape(a.shape, known[name], f'{kind} "{name}"')) for name, a in arrays.items()}

    def _compiled(self) -> NoReturn:
        raise BackendError("the reference backend has `run` alone; use the backend cpu for gradients and streams")
