"""A checked network: every name resolved, every default filled in, every repeat expanded."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from napc.spec.algebra import Expr
from napc.spec.errors import Place

Pair = tuple[int, int]  # rows, columns
# A number is a constant border; `zero` is 0.0.
Border = float | Literal["wrap", "reflect", "symmetric", "edge", "fade"]
Direction = Literal["lateral", "forward", "backward"]
UpdateMode = Literal["parallel", "scan", "activity"]
Precision = Literal["float32", "bfloat16"]

# Step t of example n draws what step 0 of example 0 draws with the seed + SEED_PER_EXAMPLE * n + SEED_PER_STEP * t,
# modulo 2^32. So a seed alone can continue another call's steps or batch. They are 2^32 over the plastic number and
# over its square, which keeps the sums of small multiples far apart.
SEED_PER_EXAMPLE, SEED_PER_STEP = 0xC13FA9A9, 0x91E10DA5


@dataclass(frozen=True, eq=False)
class Parameter:
    name: str
    shape: tuple[int, ...]  # as users see it
    start: NDArray[np.float64] | None  # of that shape; None starts at random
    fan_in: int = 1  # of its feature, which scales a random start
    sign: Literal["positive", "negative"] | None = None


@dataclass(frozen=True, eq=False)
class Value:
    """Weights, a bias, a gain or an initial activity. Exactly one of `fixed` and `parameter` is set.

    Weights have the shape [phase rows, phase columns, K, C, rows, columns] and a projection's bias
    [phase rows, phase columns, K]; the others [K]. The phase axes are 1 long where there are no phases,
    where they are `shared`, and where a fixed value was written without them.
    """

    shape: tuple[int, ...]
    fixed: NDArray[np.float64] | None = None  # of that shape
    parameter: Parameter | None = None  # reshapes to that shape, unless there are `positions`
    # For weights tied to another projection's parameter: each one's place in it, flattened, or -1 for a zero.
    positions: NDArray[np.int64] | None = None


@dataclass(frozen=True)
class Source:
    """Channels `start` to `stop` (half-open) of a feature."""

    feature: str  # layer.feature
    start: int
    stop: int
    delayed: bool = False  # reads step t-1
    fresh: bool = False  # delayed, but for the cells that its own `scan` or `activity` update has already done

    @property
    def count(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True, eq=False)
class Projection:
    name: str
    sources: tuple[Source, ...]
    direction: Direction
    ratio: Pair  # with a global layer, the other layer's shape at the usual size
    window: Pair
    offset: Pair
    channelwise: bool
    weights: Value
    bias: Value
    gain: Value
    transfer: Expr  # in Var("x")
    # Set where a global layer reads a whole layer with one fixed scalar weight, which works at any size.
    # It is that weight, in Var("mean") = 1 / cells, and `weights` is then ones, [1, 1, K, C, 1, 1].
    # With `pool` it is 1, and the maximum is the whole layer's.
    uniform: Expr | None = None
    pool: Literal["max"] | None = None  # the window's maximum replaces its weighted sum; `weights` are then ones
    dilation: Pair = (1, 1)  # tap u reads offset + dilation * u
    groups: int = 1  # the weights' C is then that of one group; a group for each channel is `channelwise` instead
    border: Border | None = None  # in place of each source's own

    @property
    def stride(self) -> Pair:
        return self.ratio if self.direction == "forward" else (1, 1)

    def border_of(self, source: Feature) -> Border:
        return source.border if self.border is None else self.border


@dataclass(frozen=True)
class Normalize:
    """To mean 0 and variance 1 in each example and group of channels: over all its cells, or in each cell alone."""

    groups: int = 1
    over: Literal["cells", "channels"] = "cells"
    epsilon: float = 1e-5  # added to the variance


@dataclass(frozen=True, eq=False)
class Feature:
    name: str  # layer.feature
    layer: str
    scale: int | None  # None is global
    count: int
    border: Border
    input: str | None  # the name of the input that it is clamped to; the fields below then keep their defaults
    projections: tuple[Projection, ...]
    combine: Expr  # in a Var for each projection's name; their sum unless the spec says otherwise
    bias: Value
    transfer: Expr  # in Var("x")
    initial: Value | str  # or the layer.feature of the input whose first frame it is
    range: tuple[float, float]
    update: UpdateMode = "parallel"  # parallel wherever no source is fresh
    random: Literal["uniform", "normal"] | None = None  # it is drawn, unless a call brings the input `input`
    where: Source | None = None  # one channel at this scale; the activity is 0 where that is 0
    normalize: Normalize | None = None  # between `bias` and `transfer`
    parameters: Mapping[str, Value] = field(default_factory=dict)  # [K] each; Var(name) in `combine` and `transfer`

    @property
    def sources(self) -> list[Source]:
        """All that it reads, its mask included."""
        read = [source for projection in self.projections for source in projection.sources]
        return [*read, self.where] if self.where else read

    @property
    def stream(self) -> int:
        """Which random numbers it draws. Normal ones also take the next stream."""
        return zlib.crc32(self.name.encode()) >> 2 << 1


@dataclass(frozen=True)
class Layer:
    name: str
    scale: int | None  # None is global
    features: tuple[str, ...]  # layer.feature
    repeat_of: str | None = None  # the name under which a repeated layer was written

    def shape(self, size: Pair) -> Pair:
        return layer_shape(size, self.scale)


def layer_shape(size: Pair, scale: int | Fraction | None) -> Pair:
    """The rows and columns of a layer, rounded up."""
    return (1, 1) if scale is None else (-(-size[0] // scale), -(-size[1] // scale))


@dataclass(frozen=True, eq=False)
class Network:
    name: str
    size: Pair  # the usual one
    tied: bool  # a global layer's weights or windows allow no other size
    steps: int
    layers: tuple[Layer, ...]
    features: Mapping[str, Feature]  # by layer.feature, as listed
    order: tuple[str, ...]  # the computed features, in update order
    outputs: Mapping[str, Source]
    train: Mapping[str, Any] = field(default_factory=dict)
    train_places: Mapping[tuple[str, ...], Place] = field(default_factory=dict)
    layout: Mapping[str, Any] = field(default_factory=dict)
    layout_places: Mapping[tuple[str, ...], Place] = field(default_factory=dict)  # by the keys that lead there
    warnings: tuple[str, ...] = ()  # each as FILE:LINE:COLUMN: warning: message
    precision: Precision = "float32"  # that the operands of learned window sums may be rounded to
    text: str = field(default="", repr=False)  # the spec as it was written; a mapping as JSON
    constants: Mapping[str, float] = field(default_factory=dict)  # those that were set in place of the spec's own
    migrate: Mapping[str, list[str]] = field(default_factory=dict)  # an earlier spec's parameters, to today's

    @cached_property
    def wraps(self) -> bool:
        """Whether a read may go round to the other side of a layer."""
        return any(f.border == "wrap" or any(p.border == "wrap" for p in f.projections) for f in self.features.values())

    @property
    def is_serial(self) -> bool:
        """Whether some feature is updated a cell at a time, and so has no gradient."""
        return any(feature.update != "parallel" for feature in self.features.values())

    @cached_property
    def inputs(self) -> dict[str, Feature]:
        """Those that every call brings."""
        return {f.input: f for f in self.features.values() if f.input is not None and not f.random}

    @cached_property
    def random_inputs(self) -> dict[str, Feature]:
        """The random features, by the name of the input that a call may bring in their place."""
        return {f.input: f for f in self.features.values() if f.input is not None and f.random}

    @cached_property
    def finest_input(self) -> tuple[str, int] | None:
        """The name and the scale of the input that sets a call's size. None if all are global."""
        scales = [(name, feature.scale) for name, feature in self.inputs.items() if feature.scale]
        return min(scales, key=lambda pair: pair[1], default=None)

    def size_seen(self, size: Pair) -> Pair:
        """The size that a call finds for an image of this one, from its finest input: whole cells of that."""
        if self.tied or self.finest_input is None:
            return size
        _, scale = self.finest_input
        rows, columns = layer_shape(size, scale)
        return rows * scale, columns * scale

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        values: list[Value | str] = []
        for feature in self.features.values():
            values += [v for p in feature.projections for v in (p.weights, p.bias, p.gain)]
            values += [feature.bias, feature.initial, *feature.parameters.values()]
        owned = (v.parameter for v in values if isinstance(v, Value) and v.positions is None)
        return {parameter.name: parameter for parameter in owned if parameter}
