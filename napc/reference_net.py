"""The `reference` backend: the runtime's interface and argument checks over napc.reference."""

from __future__ import annotations

from typing import Any

from napc import reference
from napc.spec import Network
from napc_runtime import BackendError, Net
from napc_runtime.arguments import arrays_of, full_shape, sizes_of
from napc_runtime.bundle import Bundle
from napc_runtime.net import Arrays
from napc_runtime.parameters import WeightsSource


class ReferenceNet(Net):
    """Computes and returns float64."""

    def __init__(self, network: Network, bundle: Bundle, weights: WeightsSource | None) -> None:
        super().__init__(bundle, "cpu", weights, threads=1)
        self.backend, self._network = "reference", network

    def run(
        self, inputs: Arrays, steps: int | None = None, every_step: bool = False, *, parameters: Any = None
    ) -> dict[str, Any]:
        arrays = arrays_of(inputs, "input", self.inputs, self.backend)
        sizes = sizes_of(self.bundle.manifest, {name: a.shape for name, a in arrays.items()}, {}, steps, "target")
        arrays = {name: a.reshape(full_shape(a.shape, self.inputs[name], name)) for name, a in arrays.items()}
        if parameters is None or isinstance(parameters, bytes):
            parameters = self.parameters.vector
        values = self.parameters.split(self._vector(parameters))
        outputs = reference.run(self._network, arrays, values, sizes.steps, (sizes.height, sizes.width))
        return {name: output if every_step else output[:, -1] for name, output in outputs.items()}

    def _call(self, *arguments: Any) -> dict[str, Any]:
        raise BackendError("the reference backend has `run` alone; use the backend cpu for gradients and streams")
