"""A graph as three plain functions over one array library: arrange the weights, begin a call, take a step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from napc.bench.expressions import Leaf, Op, Stage
from napc.bench.graph import Graph
from napc.bench.library import Array, Library
from napc.bench.workload import Problem
from napc.spec.algebra import Call, Const, Expr, walk

Arrays = dict[str, Array]


@dataclass(frozen=True)
class Instruction:
    result: str
    function: Callable[..., Array]
    operands: tuple[str | float, ...]
    settings: tuple[Any, ...]
    last_use_of: tuple[str, ...]


class Routine:
    """Computes `results` from the `known` arrays in a straight line, freeing each array after its last use."""

    def __init__(self, results: Mapping[str, Expr], known: Mapping[Expr, str], library: Library) -> None:
        names = dict(known)
        nodes: list[Op | Call] = []

        def name(node: Expr) -> str | float:
            if isinstance(node, Const):
                return node.value
            if node not in names:
                assert isinstance(node, Op | Call), node
                for operand in node.operands:
                    name(operand)
                names[node] = f"temporary {len(nodes)}"
                nodes.append(node)
            return names[node]

        self.results = {key: str(name(root)) for key, root in results.items()}
        self.instructions: list[Instruction] = []
        live = set(self.results.values())
        for node in reversed(nodes):
            operands = tuple(map(name, node.operands))
            dying = tuple(dict.fromkeys(o for o in operands if isinstance(o, str) and o not in live))
            live.update(dying)
            if isinstance(node, Op):
                function, settings = getattr(library, node.name), node.settings
            else:
                function, settings = library.primitives[node.op], ()
            self.instructions.insert(0, Instruction(names[node], function, operands, settings, dying))

    def __call__(self, known: Arrays) -> Arrays:
        values = dict(known)
        for i in self.instructions:
            values[i.result] = i.function(*[values[o] if isinstance(o, str) else o for o in i.operands], *i.settings)
            for name in i.last_use_of:
                del values[name]
        return {key: values[name] for key, name in self.results.items()}


class Model:
    """All arguments and results are dictionaries of arrays, which every library can trace."""

    def __init__(self, problem: Problem, library: Library) -> None:
        self.library = library
        self.outputs = problem.network.outputs
        self.given = (problem.inputs_and_draws(), problem.targets or {})  # NumPy arrays
        graph = Graph(problem.network, problem.size, list(sequences(self.given[0])), problem.targets is not None)
        self.fixed = {name: library.array(values) for name, values in graph.fixed.items()}
        counts = {name: problem.network.features[name].count for name in graph.updates}
        self.shapes = {name: (problem.batch, counts[name], *graph.shapes[name]) for name in graph.updates}

        nodes = list(walk(*graph.updates.values(), *graph.initial.values()))
        stages: dict[Expr, Stage] = {}
        for node in nodes:
            inherited = max((stages[operand] for operand in node.operands), default=Stage.PARAMETERS)
            stages[node] = node.stage if isinstance(node, Leaf) else inherited

        def handed_on(stage: Stage, roots: list[Expr]) -> dict[Expr, str]:
            """What is known at `stage` and read after it."""
            read = [o for node in nodes if stages[node] > stage for o in node.operands] + roots
            kept = dict.fromkeys(o for o in read if stages[o] <= stage and not isinstance(o, Const))
            return {node: f"{stage.name} {i}" for i, node in enumerate(kept)}

        def routine(results: Mapping[str, Expr], known: Mapping[Expr, str]) -> Routine:
            return Routine(results, {n: n.name for n in nodes if isinstance(n, Leaf)} | dict(known), library)

        weights = handed_on(Stage.PARAMETERS, [*graph.updates.values(), *graph.initial.values()])
        constants = handed_on(Stage.CALL, [*graph.updates.values()])
        self._arrange = routine({name: node for node, name in weights.items()}, {})
        self._begin = routine({name: node for node, name in constants.items()} | graph.initial, weights)
        self._step = routine(graph.updates, constants)

    def arrange(self, parameters: Arrays) -> Arrays:
        return self._arrange(parameters | self.fixed)

    def begin(self, weights: Arrays, inputs: Arrays) -> tuple[Arrays, Arrays]:
        """What no step changes, and the state before the first."""
        first = {name: self.library.image(x[:, 0] if x.ndim == 5 else x) for name, x in inputs.items()}
        constants = self._begin(weights | first)
        state = {name: self.library.fill(constants.pop(name), shape) for name, shape in self.shapes.items()}
        return constants, state

    def step(self, constants: Arrays, state: Arrays, frames: Arrays) -> Arrays:
        return self._step(constants | state | {name: self.library.image(x) for name, x in frames.items()})

    def read(self, state: Arrays) -> Arrays:
        """The outputs, as [N, C, H, W]."""
        outputs = {}
        for name, source in self.outputs.items():
            x = self.library.channels(state[source.feature], source.start, source.stop)
            outputs[name] = self.library.plain(x)
        return outputs

    def squared_error(self, state: Arrays, targets: Arrays) -> Array:
        outputs = self.read(state)
        return sum(((outputs[name] - target) ** 2).sum() for name, target in targets.items())


def sequences(arrays: Arrays) -> Arrays:
    """Those of the arrays that have a time axis, with it first."""
    return {name: x.swapaxes(0, 1) for name, x in arrays.items() if x.ndim == 5}
