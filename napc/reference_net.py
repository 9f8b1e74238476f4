"""The `reference` backend: the runtime's interface and argument checks over napc.reference."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from napc import reference
from napc.spec import Network
from napc_runtime import BackendError, Net, State
from napc_runtime.arguments import Arrays, arrays_of, full_shape, sizes_of
from napc_runtime.bundle import Bundle
from napc_runtime.net import Outputs
from napc_runtime.parameters import WeightsSource


class ReferenceNet(Net):
    """Computes and returns float64."""

    def __init__(self, network: Network, bundle: Bundle, weights: WeightsSource | None) -> None:
        super().__init__(bundle, "cpu", weights, threads=1)
        self.backend, self._network = "reference", network

    def _run(
        self,
        inputs: Arrays,
        steps: Any,
        every_step: bool,
        state: Arrays | None,
        return_state: bool,
        seed: int | None,
        weights: Any,
    ) -> tuple[Outputs, State | None]:
        if state is not None or return_state:
            self._compiled()
        arrays = arrays_of(inputs, "input", self.inputs, self.backend)
        sizes = sizes_of(self.bundle.manifest, {name: a.shape for name, a in arrays.items()}, {}, steps, "target")
        arrays = {name: a.reshape(full_shape(a.shape, self.inputs[name], name)) for name, a in arrays.items()}
        for name, entry in self.inputs.items():
            if name not in arrays and not entry["random"]:
                arrays[name] = np.zeros(sizes.shape(entry))
        values = self.parameters.split(np.frombuffer(weights, np.float32) if isinstance(weights, bytes) else weights)
        outputs = reference.run(self._network, arrays, values, sizes.steps, (sizes.height, sizes.width))
        return {name: output if every_step else output[:, -1] for name, output in outputs.items()}, None

    def _compiled(self) -> NoReturn:
        raise BackendError("the reference backend has `run` alone; use the backend cpu for gradients and streams")
