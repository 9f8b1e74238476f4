"""From a network to its forward program: one update for each feature, as equations 4.1 and 4.2 have it."""

from __future__ import annotations

import math
from dataclasses import replace

from napc.ir.builder import Builder
from napc.ir.builder import Size as Size
from napc.ir.potentials import Potentials, borders
from napc.ir.program import FIRST_OUTPUT, IN_PLACE, RETURN_STATE, STEPS, Array, Program, Random, T, Update, reads, when
from napc.ir.reductions import compete, normalize
from napc.ir.window import Tensor, Window, load, ones, select_channels
from napc.spec.algebra import ACROSS_CHANNELS, ZERO, Call, Expr, Var, X, call, substitute, walk
from napc.spec.network import Feature, Network

_START = T.equals(0)
_RETURNS_STATE = RETURN_STATE & ~IN_PLACE & T.equals(STEPS)


def lower(network: Network, size: Size, in_passes: bool = False) -> Program:
    """Afterwards every feature is computed at every step, whether or not an output needs it.

    Each feature in `carried(network)` starts from the caller's state, where that has it, and is handed back on request.
    A feature with a mask stores if_equal(mask, 0, 0, value), where `mask` is one tap of one channel.
    `in_passes` is for a program that `sum_in_passes` will get.
    """
    return _Lowering(network, size, in_passes).program()


def carried(network: Network) -> list[Feature]:
    """The features that are read a step later: all the state that a network has."""
    delayed = {s.feature for feature in network.features.values() for s in feature.sources if s.delayed}
    return [feature for feature in network.features.values() if feature.name in delayed]


def optional_inputs(network: Network) -> set[str]:
    """Those that a call may leave out: a random feature is then drawn, and what only `initial` reads is zero."""
    features = network.features.values()
    sources = [*network.outputs.values(), *(s for feature in features for s in feature.sources)]
    starts = {f.initial for f in features if isinstance(f.initial, str)} - {source.feature for source in sources}
    return {name for name, feature in network.inputs.items() if feature.name in starts} | set(network.random_inputs)


class _Lowering:
    def __init__(self, network: Network, size: Size, in_passes: bool) -> None:
        self.network = network
        self.builder = Builder(network, size)
        grids = {layer.name: self.builder.grid(layer.name, layer.scale) for layer in network.layers}
        border = borders(network)
        self.tensors = {
            name: Tensor(name, grids[f.layer], f.count, border[name]) for name, f in network.features.items()
        }
        self.potentials = Potentials(self.builder, network, self.tensors, in_passes)

    def program(self) -> Program:
        network, builder, optional = self.network, self.builder, optional_inputs(self.network)
        inputs: dict[str, Expr] = {}
        for number, (name, feature) in enumerate((network.inputs | network.random_inputs).items()):
            array = self.array("input", name, number, feature, name in optional)
            inputs[feature.name] = _given_or(array, _drawn(feature)) if array.optional else array
        states = {f.name: self.array("state", f.name, n, f, True) for n, f in enumerate(carried(network))}
        for feature in (network.features[name] for name in (*inputs, *network.order)):
            tensor = self.tensors[feature.name]
            start: Expr
            if feature.input is not None:
                start = inputs[feature.name]
            elif isinstance(feature.initial, str):
                start = load(self.tensors[feature.initial])
            else:
                start = builder.coefficient(feature.initial)
            if feature.name in states:
                start = _given_or(states[feature.name], start)
            builder.updates.append(Update(tensor.grid, tensor.channels, {tensor: start}, _START, is_start=True))
            value = inputs[feature.name] if feature.input is not None else self.activity(feature)
            is_ordered = feature.update != "parallel" and any(read.fresh for _, read in reads(value))
            builder.store(tensor, value, order=feature.update if is_ordered else None)

        for number, (name, source) in enumerate(network.outputs.items()):
            tensor = self.tensors[source.feature]
            output = Array("output", name, number, tensor.grid, source.count)
            builder.store(output, select_channels(tensor, source.start, source.stop), T >= FIRST_OUTPUT)
        for name, state in states.items():
            builder.store(replace(state, role="next_state"), load(self.tensors[name]), _RETURNS_STATE)
        return Program(tuple(builder.updates), sum(math.prod(p.shape) for p in network.parameters.values()))

    def array(self, role: str, name: str, number: int, feature: Feature, optional: bool) -> Array:
        return Array(role, name, number, self.tensors[feature.name].grid, feature.count, optional)

    def activity(self, feature: Feature) -> Expr:
        builder, name, count = self.builder, feature.name, feature.count
        grid = self.tensors[name].grid
        own: dict[Expr, Expr] = {Var(key): builder.coefficient(value) for key, value in feature.parameters.items()}
        potentials: dict[Expr, Expr] = {}
        for projection in feature.projections:
            value = self.potentials.of(feature, projection)
            if feature.update != "parallel" and not any(source.fresh for source in projection.sources):
                value = load(builder.temporary(f"{name}.{projection.name}", grid, value, count))  # all cells at once
            potentials[Var(projection.name)] = value
        summed = substitute(feature.combine, potentials | own) + builder.coefficient(feature.bias)
        if feature.normalize:
            summed = normalize(builder, name, summed, grid, count, feature.normalize)
        competes = any(isinstance(node, Call) and node.op in ACROSS_CHANNELS for node in walk(feature.transfer))
        if competes and count > 1:
            title = f"{name} normalised" if feature.normalize else f"{name} sum"
            summed = load(builder.temporary(title, grid, summed, count))
        activity = substitute(feature.transfer, {X: summed, **own})
        if competes:
            activity = compete(builder, name, activity, grid, count)
        if source := feature.where:
            mask = Window(self.tensors[source.feature], ones(count), lag=int(source.delayed), first=source.start)
            return call("if_equal", mask, ZERO, ZERO, activity)
        return activity


def _drawn(feature: Feature) -> Expr:
    if feature.random is None:
        return ZERO
    first = Random(feature.stream)
    if feature.random == "uniform":
        return first
    radius = call("root", -2 * call("ln", 1 - first))  # Box and Muller
    return radius * call("cos", 2 * math.pi * Random(feature.stream + 1))


def _given_or(array: Array, otherwise: Expr) -> Expr:
    return when(array.is_given, array) + when(~array.is_given, otherwise)
