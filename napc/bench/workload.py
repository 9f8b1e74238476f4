"""What is timed: a workload, the synthetic arrays that make it a problem, and its nominal cost."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from napc.bench.timing import BenchmarkError
from napc.reference import draw
from napc.spec.network import Feature, Network, Pair

Floats = dict[str, NDArray[np.float32]]
LOSS = "loss"  # its key among the gradients, whose own names all hold a dot
SEED = 0  # of every call, so that all draw the same numbers


@dataclass(frozen=True)
class Workload:
    """A run gives the last step's outputs; a gradient, the loss with linear step weights and its gradients."""

    batch: int = 1
    size: Pair | None = None  # height and width; the spec's own by default, as are the steps
    steps: int | None = None
    gradient: bool = False

    def __post_init__(self) -> None:
        if min(self.batch, *(self.size or ()), 1 if self.steps is None else self.steps) < 1:
            raise BenchmarkError("a workload's batch, size and steps must each be at least 1")

    def size_and_steps(self, network: Network) -> tuple[Pair, int]:
        """The size is rounded up to whole cells of the finest input, as a call finds it."""
        if self.size not in (None, network.size):
            if not any(feature.scale for feature in network.inputs.values()):
                raise BenchmarkError(f"{network.name} has no input that could bring another size; leave out --size")
            if network.tied:
                size = f"{network.size[1]}x{network.size[0]}"
                raise BenchmarkError(f"the global layer ties {network.name} to the size {size}; leave out --size")
        return network.size_seen(self.size or network.size), self.steps or network.steps

    def describe(self, name: str) -> str:
        size = [f"{self.size[1]}x{self.size[0]}"] if self.size else []
        steps = [f"{self.steps} steps"] if self.steps else []
        return ", ".join([name, *size, *steps, f"{'gradient of' if self.gradient else 'run'} {self.batch}"])


@dataclass(frozen=True)
class Problem:
    network: Network
    size: Pair
    steps: int
    parameters: Floats
    inputs: Floats
    targets: Floats | None  # None asks for the outputs

    @property
    def batch(self) -> int:
        return len(next(iter(self.inputs.values())))

    def inputs_and_draws(self) -> Floats:
        """For the peers: with the numbers that napc draws from `SEED`, where no input replaces a random feature."""
        found = dict(self.inputs)
        for name, feature in self.network.random_inputs.items():
            if name in found:
                found[before_first_step(feature)] = found[name][:, 0] if found[name].ndim == 5 else found[name]
                continue
            layer = next(layer for layer in self.network.layers if layer.name == feature.layer)
            shape = self.batch, feature.count, *layer.shape(self.size)
            first, *later = (draw(feature, SEED, t, shape).astype(np.float32) for t in range(self.steps + 1))
            found |= {before_first_step(feature): first, name: np.stack(later, axis=1)}
        return found


def before_first_step(feature: Feature) -> str:
    """The name of a random feature's numbers at step 0."""
    return f"{feature.input} at step 0"


def make_problem(network: Network, workload: Workload, parameters: Floats) -> Problem:
    """The workload on uniform noise, the same each time."""
    size, steps = workload.size_and_steps(network)
    shapes = {name: layer.shape(size) for layer in network.layers for name in layer.features}
    random = np.random.default_rng(0)

    def noise(feature: str, count: int) -> NDArray[np.float32]:
        return random.random((workload.batch, count, *shapes[feature]), np.float32)

    inputs = {name: noise(feature.name, feature.count) for name, feature in network.inputs.items()}
    problem = Problem(network, size, steps, parameters, inputs, None)
    if not workload.gradient:
        return problem
    return replace(problem, targets={n: noise(s.feature, s.stop - s.start) for n, s in network.outputs.items()})


def nominal_flops(network: Network, workload: Workload) -> int:
    """Two for each link of the spec as written, at every step; three times that for a gradient.

    Work that a compiler hoists or drops is counted all the same, and transfer functions are not.
    """
    size, steps = workload.size_and_steps(network)
    cells = {name: math.prod(layer.shape(size)) for layer in network.layers for name in layer.features}
    links = sum(
        math.prod(p.weights.shape[2:]) * cells[feature.name if p.uniform is None else p.sources[0].feature]
        for feature in network.features.values()
        for p in feature.projections
    )
    return 2 * links * steps * workload.batch * (3 if workload.gradient else 1)
