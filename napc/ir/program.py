"""A program: updates that run at each step going forward, and for a gradient, going back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from napc.ir.index import TRUE, Int, variable
from napc.ir.window import Grid, Mask, Tensor, Weights, Window
from napc.spec.algebra import ZERO, Call, Expr, rewrite, walk
from napc.spec.network import Border, Pair

# What a call tells its kernels.
HEIGHT, WIDTH, STEPS = variable("height"), variable("width"), variable("steps")
FIRST_OUTPUT = variable("first_output")  # outputs are wanted from this step on
HAS_SEQUENCE_INPUT = variable("has_sequence_input")
RETURN_STATE = variable("return_state")  # the state after the last step is wanted, or has a gradient
STATES_GIVEN = variable("states_given")  # features that start from the caller's state
# The call is one step of a stream, the last of `steps`. It finds and leaves the state as the kernels store it.
IN_PLACE = variable("in_place")
PULLBACK = variable("pullback")  # the targets are the outputs' gradients; the inputs' gradients are wanted too
ACTIVE_CELLS = variable("active_cells")  # in the lists of a masked region
T = variable("t")  # the step; 0 holds the initial activities

Stage = Literal["compact", "list", "expand"]  # of a masked region; see compact.py


@dataclass(frozen=True)
class Array(Expr):
    """The caller's [N, frames, C, H, W] array. Its last frame is the last step, and its first one stands for
    all steps before. As an expression, it is its value at this step, channel and cell."""

    role: str  # input, output, target, state, next_state; or input_gradient, state_gradient, next_state_gradient
    name: str
    number: int  # among those of its role
    grid: Grid
    channels: int
    optional: bool = False  # it, and its gradient, may be touched only where it `is_given`

    @property
    def symbol(self) -> str:
        return f"{self.role}{self.number}"

    @property
    def frames(self) -> Int:
        """0 when the caller left it out."""
        return variable(f"{self.symbol}_frames")

    @property
    def is_given(self) -> Int:
        return self.frames >= 1

    @property
    def gradient(self) -> Array:
        return replace(self, role=f"{self.role}_gradient")

    @property
    def accumulates(self) -> bool:
        """Whether a store adds: every step contributes to the gradient of an input that is no sequence."""
        return self.role == "input_gradient"

    def __str__(self) -> str:
        return f"{self.role}({self.name})"


@dataclass(frozen=True)
class StepWeight(Expr):
    """gamma_t of equation 6.14."""

    def __str__(self) -> str:
        return "gamma[t]"


@dataclass(frozen=True)
class Random(Expr):
    """Uniform in [0, 1): a hash of the call's seed, the stream, and this example, step, channel and cell."""

    stream: int

    def __str__(self) -> str:
        return f"random({self.stream})"


@dataclass(frozen=True)
class Count(Expr):
    """An integer as a real number."""

    number: Int

    def __str__(self) -> str:
        return f"({self.number})"


@dataclass(frozen=True)
class When(Expr):
    """`value` if the condition holds; otherwise zero, and nothing is read."""

    condition: Int
    value: Expr

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)

    def with_operands(self, *operands: Expr) -> Expr:
        return when(self.condition, *operands)

    def __str__(self) -> str:
        return f"({self.value} if {self.condition.bare()})"


def when(condition: Int, value: Expr) -> Expr:
    if condition.value == 0 or value == ZERO:
        return ZERO
    return value if condition == TRUE else When(condition, value)


@dataclass(frozen=True)
class Fold(Expr):
    """The adjoint of a border. `source` covers this grid and a halo, of which `margin` rows and columns lie
    in front; a cell gets its own value and those of the halo's cells that copy it."""

    source: Tensor
    border: Border
    margin: Pair
    lag: int = 0  # this and `fresh` never change; with them, any `Read` has both
    fresh: bool = False

    def __str__(self) -> str:
        return f"fold({self.source.name}, {self.border})"


Read = Window | Fold
Stores = dict[Tensor | Array, Expr]


def reads(*roots: Expr) -> Iterator[tuple[Tensor, Read]]:
    for node in walk(*roots):
        if isinstance(node, Window | Fold) and node.source is not None:
            yield node.source, node


def replace_sources(tensors: Mapping[Tensor, Tensor], value: Expr) -> Expr:
    """With other tensors in place of some."""

    def change(node: Expr) -> Expr:
        if isinstance(node, Window | Fold) and node.source is not None and node.source in tensors:
            return replace(node, source=tensors[node.source])
        return node

    return rewrite(value, change)


def shared_nodes(roots: Iterable[Expr]) -> set[Expr]:
    """The nodes whose value is used more than once."""
    uses = Counter(roots)
    uses.update(operand for node in walk(*list(uses)) for operand in node.operands)
    return {node for node, count in uses.items() if count > 1}


def summands(root: Expr, whole: Iterable[Expr] = ()) -> list[Expr]:
    """The terms of a sum, however it is nested. Inner sums that are in `whole` stay one term."""
    terms, stack = [], [root]
    while stack:
        node = stack.pop()
        if isinstance(node, Call) and node.op == "add" and (node is root or node not in whole):
            stack.extend(reversed(node.args))
        else:
            terms.append(node)
    return terms


def total(terms: Iterable[Expr]) -> Expr:
    return sum(terms, ZERO)


@dataclass(frozen=True, eq=False)
class Update:
    """Computes expressions for every channel and cell of a grid, and stores them, at the steps where it is
    `active`. A tensor has one update for step 0 at most, and one for the other steps."""

    grid: Grid
    channels: int
    stores: Mapping[Tensor | Array, Expr]
    active: Int
    is_start: bool = False  # it is active at step 0 alone
    order: str | None = None  # scan or activity (section 4.3.3): its cells are updated one at a time
    maximum: bool = False  # if it `is_total`: of its cells, in place of their sum

    @property
    def roots(self) -> tuple[Expr, ...]:
        return tuple(self.stores.values())

    @cached_property
    def nodes(self) -> list[Expr]:
        """Each one once, operands before their users."""
        return list(walk(*self.roots))

    @cached_property
    def reads(self) -> list[tuple[Tensor, Read]]:
        nodes = [*self.nodes, self.mask.read] if self.mask and self.stage != "list" else self.nodes
        return [(node.source, node) for node in nodes if isinstance(node, Window | Fold) and node.source]

    @cached_property
    def _mask_of_sources(self) -> Mask | None:
        sources = (node.source for node in self.nodes if isinstance(node, Window) and node.source)
        return next((source.grid.mask for source in sources if source.grid.mask), None)

    @property
    def mask(self) -> Mask | None:
        """That of its region, if it is in one; see compact.py."""
        return self.grid.mask or self._mask_of_sources

    @property
    def stage(self) -> Stage | None:
        if self._mask_of_sources:
            return "list" if self.grid.mask else "expand"
        return "compact" if self.grid.mask else None

    @cached_property
    def tensors(self) -> list[Tensor]:
        return [place for place in self.stores if isinstance(place, Tensor)]

    @property
    def is_total(self) -> bool:
        """Whether it adds up all its cells; see totals.py."""
        return self.grid.scale is not None and any(tensor.grid.scale is None for tensor in self.tensors)

    @cached_property
    def arrays(self) -> list[Array]:
        return list(dict.fromkeys(a for a in (*self.nodes, *self.stores) if isinstance(a, Array)))

    @property
    def returns_state(self) -> bool:
        return any(isinstance(place, Array) and place.role == "next_state" for place in self.stores)

    @property
    def title(self) -> str:
        names = [place.name if isinstance(place, Tensor) else str(place) for place in self.stores]
        return ("initial " if self.is_start else "") + ", ".join(names)

    def map(self, change: Callable[[Expr], Expr]) -> Update:
        return replace(self, stores={place: change(value) for place, value in self.stores.items()})

    def __str__(self) -> str:
        shape = f"{self.channels} x {self.grid.rows} x {self.grid.columns}"
        lines = [f"{self.stage or 'update'} {shape} if {self.active.bare()}:"]
        lines += [f"    {p.name if isinstance(p, Tensor) else p} = {value}" for p, value in self.stores.items()]
        return "\n".join(lines)


@dataclass(frozen=True, eq=False)
class WeightGradient:
    """The gradient of the learned weights of `window`: to each, it adds `error` times the source value that
    the weight multiplies, over all examples, active steps and cells."""

    grid: Grid
    window: Window
    error: Expr  # reads only its own cell
    active: Int
    aliases: tuple[Weights, ...] = ()  # other weights that have the same gradient

    @property
    def channels(self) -> int:
        return self.window.channels

    @property
    def roots(self) -> tuple[Expr, ...]:
        return self.error, self.window

    def map(self, change: Callable[[Expr], Expr]) -> WeightGradient:
        window = change(self.window)
        assert isinstance(window, Window)
        return replace(self, window=window, error=change(self.error))

    @property
    def mask(self) -> Mask | None:
        return self.grid.mask

    @property
    def stage(self) -> Stage | None:
        return "list" if self.mask else None

    @cached_property
    def reads(self) -> list[tuple[Tensor, Read]]:
        return list(reads(*self.roots))

    @property
    def title(self) -> str:
        return ", ".join(weights.name for weights in (self.window.weights, *self.aliases))

    def __str__(self) -> str:
        aliases = "".join(f", and for {weights.name}" for weights in self.aliases)
        return f"weight gradient if {self.active.bare()}:\n    {self.error} with {self.window}{aliases}"


Operation = Update | WeightGradient


@dataclass(frozen=True)
class Program:
    """`forward` runs for t = 0..T, then `backward` and `weight_gradients` for t = T..0, each list in order."""

    forward: tuple[Update, ...]
    parameters: int  # how many there are; a weight gradient that points just past them sums the loss
    backward: tuple[Update, ...] = ()
    weight_gradients: tuple[WeightGradient, ...] = ()
    # Tensors that differ from step to step only under a condition, and are otherwise computed once.
    varies: Mapping[Tensor, Int] = field(default_factory=dict)

    @property
    def updates(self) -> tuple[Update, ...]:
        return self.forward + self.backward

    @cached_property
    def has_globals(self) -> bool:
        """Whether some update is of a single cell for the whole image."""
        return any(update.grid.scale is None for update in self.forward)

    @property
    def operations(self) -> tuple[Operation, ...]:
        return self.forward + self.backward + self.weight_gradients

    @cached_property
    def tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(tensor for update in self.updates for tensor in update.tensors))

    @cached_property
    def readers(self) -> dict[Tensor, list[tuple[Operation, Read]]]:
        found: dict[Tensor, list[tuple[Operation, Read]]] = {tensor: [] for tensor in self.tensors}
        for operation in self.operations:
            for tensor, read in operation.reads:
                found[tensor].append((operation, read))
        return found

    @cached_property
    def arrays(self) -> list[Array]:
        stored = [place for update in self.updates for place in update.stores]
        nodes = (node for update in self.updates for node in update.nodes)
        return list(dict.fromkeys(a for a in (*nodes, *stored) if isinstance(a, Array)))

    @cached_property
    def draws(self) -> bool:
        """Whether its kernels need the call's seed."""
        return any(isinstance(node, Random) for update in self.forward for node in update.nodes)

    def __str__(self) -> str:
        sections = [
            ("for t = 0..steps", self.forward),
            ("for t = steps..0", self.backward + self.weight_gradients),
        ]
        return "\n".join(
            f"{head}:\n" + "\n".join("  " + line for op in body for line in str(op).splitlines())
            for head, body in sections
            if body
        )
