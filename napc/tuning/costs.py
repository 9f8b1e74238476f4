"""Estimates each operation's arithmetic and memory traffic over a whole call, by counting in the optimised program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import ceil, prod

from napc.bundle.dry_run import DryRun
from napc.ir.index import Int
from napc.ir.program import Array, Fold, Operation, Update, WeightGradient, When
from napc.ir.window import Tensor, Window
from napc.schedule.cpu.winograd import POSITIONS
from napc.schedule.cuda.schedule import CudaSchedule
from napc.schedule.storage import FLOAT_BYTES
from napc.spec.algebra import Call, Expr, walk
from napc_runtime.launch import evaluate


@dataclass(frozen=True)
class Cost:
    flops: int = 0  # a multiply-add is two; any other primitive, even exp, is one
    bytes: int = 0  # each activity that an operation reads or writes, once a step; not the weights
    products: int = 0  # the multiply-adds alone, as few as the kernels do; with a mask, as if every cell were active

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.flops + other.flops, self.bytes + other.bytes, self.products + other.products)

    def __mul__(self, times: int) -> Cost:
        return Cost(self.flops * times, self.bytes * times, self.products * times)


def costs(run: DryRun) -> dict[Operation, Cost]:
    found = {}
    for operation in run.program.operations:
        steps = (_step_cost(run, operation, holding) * count for holding, count in _steps(run, operation).items())
        found[operation] = sum(steps, Cost()) * run.variables["batch"]
    return found


def times_run(run: DryRun, operation: Operation) -> int:
    """For each example."""
    return _steps(run, operation).total()


def _steps(run: DryRun, operation: Operation) -> Counter[frozenset[Int]]:
    """How often it runs, by which of the conditions inside it hold then."""
    steps, variables = run.variables["steps"], dict(run.variables)
    segment = variables.get("segment", steps)
    # Going back, all segments but the last are computed again.
    recomputed = (ceil(steps / segment) - 1) * segment if operation in run.program.forward else 0
    tests = {node.condition: node.condition.bare("python") for node in walk(*operation.roots) if isinstance(node, When)}
    active, counts = operation.active.bare("python"), Counter[frozenset[Int]]()
    for t in range(steps + 1):
        variables["t"] = t
        if evaluate(active, variables):
            holding = frozenset(condition for condition, test in tests.items() if evaluate(test, variables))
            counts[holding] += 2 if recomputed and t <= recomputed else 1
    return counts


def _live(roots: Iterable[Expr], holding: frozenset[Int]) -> Iterator[Expr]:
    seen, stack = set[Expr](), list(roots)
    while stack:
        if (node := stack.pop()) not in seen and (not isinstance(node, When) or node.condition in holding):
            seen.add(node)
            stack.extend(node.operands)
            yield node


def _step_cost(run: DryRun, operation: Operation, holding: frozenset[Int]) -> Cost:
    """For one example."""
    fast = run.plan.schedule.of(operation).winograd
    share = POSITIONS / (fast.outputs * fast.axis.taps) ** 2 if fast else 1
    in_rows = run.plan.schedule.updates[operation].winograd_rows if isinstance(operation, Update) else None
    flops, products, channels = 0.0, 0.0, dict[tuple[Tensor | Array, int], set[int]]()
    for node in _live(operation.roots, holding):
        if isinstance(node, Call):
            flops += operation.channels
        elif isinstance(node, Window):
            own = _window_flops(run, node) * (1 if node.is_single else share)
            if in_rows and in_rows.takes(node):
                own *= in_rows.positions / (in_rows.outputs * in_rows.axis.taps)
            products += own / 2
            flops += own or (operation.channels if isinstance(operation, WeightGradient) else 0)
            schedule = run.plan.schedule
            is_staged = isinstance(schedule, CudaSchedule) and schedule.is_staged_earlier(operation, node)
            if node.source is not None and not is_staged:
                read = range(*node.span) if node.span else range(node.depth)
                channels.setdefault((node.source, node.lag), set()).update(node.first + c for c in read)
        elif isinstance(node, Fold):
            channels[node.source, 0] = set(range(node.source.channels))
        elif isinstance(node, Array):
            channels[node, 0] = set(range(node.channels))
    moved = [
        (place, len(read)) for (place, _), read in channels.items() if not _is_in_shared_memory(run, operation, place)
    ]
    for place in operation.stores if isinstance(operation, Update) else ():
        if isinstance(place, Array) or run.plan.target == "cpu" or place in run.plan.schedule.buffers:
            moved.append((place, place.channels))
    floats = sum(
        count * run.value(place.grid.rows * place.grid.columns) for place, count in moved if not place.grid.mask
    )
    grid = operation.mask.grid if operation.mask else operation.grid
    cells = run.value(grid.rows * grid.columns)
    return Cost(round(flops * cells), FLOAT_BYTES * floats, round(products * cells))


def _window_flops(run: DryRun, window: Window) -> float:
    """For all channels of a cell. Fixed zeros are left out, and a plain load costs nothing."""
    weights = window.weights
    if window.source is None or (window.is_single and not weights.learned and (weights.array == 1).all()):
        return 0
    links = int((weights.array != weights.zero).sum()) / prod(weights.array.shape[:2])
    extents = zip(window.axes, window.source.grid.extents, strict=True)
    return float(2 * links * prod(run.value(cells) for axis, cells in extents if not axis.taps))


def _is_in_shared_memory(run: DryRun, reader: Operation, place: Tensor | Array) -> bool:
    """A resident kernel reads what its own pass has written from shared memory, where that has room."""
    program = run.program
    own = next((updates for updates in (program.forward, program.backward) if reader in updates), ())
    return run.plan.kind == "resident" and any(place in update.tensors for update in own)
