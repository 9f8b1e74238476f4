"""Computes once what depends on the inputs alone."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from napc.ir.index import TRUE, Int, select
from napc.ir.program import HAS_SEQUENCE_INPUT, STEPS, Program, Random, T, Update, shared_nodes, summands, total, when
from napc.ir.window import Grid, Tensor, Window, load
from napc.spec.algebra import Call, Const, Expr, walk

_MIN_PRODUCTS = 4  # products for each value, below which computing it again is quicker than storing it
_MIN_WIDE_PRODUCTS = 100  # and from which a part also has a form for calls that would not reuse it
_IS_REUSED = ~HAS_SEQUENCE_INPUT & (STEPS >= 2)


def hoist(program: Program) -> Program:
    """Afterwards whatever is the same at every step, given constant inputs, is in updates of its own. They run
    at step 1 alone unless the call brings a sequence, so one program serves both kinds of call."""
    hoisting = _Hoisting()
    for update in program.forward:
        hoisting.add(update)
    varies = {**program.varies, **dict.fromkeys(hoisting.time_invariant, HAS_SEQUENCE_INPUT)}
    return replace(program, forward=tuple(hoisting.updates), varies=varies)


class _Hoisting:
    def __init__(self) -> None:
        self.updates: list[Update] = []
        self.time_invariant: set[Tensor] = set()
        self.parts: dict[tuple[Expr, Grid, Int], Tensor] = {}

    def add(self, update: Update) -> None:
        changing: set[Expr] = {read for tensor, read in update.reads if read.lag or tensor not in self.time_invariant}
        changing.update(node for node in update.nodes if isinstance(node, Random))
        if update.is_start or not update.tensors or update.mask:
            self.updates.append(update)
        elif not changing:
            self.add_once(update)
        else:
            self.updates.append(self.split(update, changing))

    def add_once(self, update: Update, needed: Int = TRUE) -> None:
        self.time_invariant.update(update.tensors)
        self.updates.append(replace(update, active=needed & select(HAS_SEQUENCE_INPUT, update.active, T.equals(1))))

    def split(self, update: Update, changing: set[Expr]) -> Update:
        for node in update.nodes:
            if not changing.isdisjoint(node.operands):
                changing.add(node)
        shared = shared_nodes(update.roots)

        @cache
        def visit(node: Expr) -> Expr:
            if node not in changing:
                return self.extract(node, update)
            terms = summands(node, shared)
            if len(terms) == 1:
                return node.with_operands(*map(visit, node.operands))
            invariant = [term for term in terms if term not in changing]
            rest = total(visit(term) for term in terms if term in changing)
            wide = [term for term in invariant if isinstance(term, Window) and term.products >= _MIN_WIDE_PRODUCTS]
            if not wide:
                return rest + self.extract(total(invariant), update)
            # Where nothing is used twice, one long sum is quicker than two with a tensor between them.
            once = self.extract(total(wide), update, _IS_REUSED)
            others = self.extract(total(term for term in invariant if term not in wide), update)
            return rest + total(when(~_IS_REUSED, term) for term in wide) + when(_IS_REUSED, once) + others

        return update.map(visit)

    def extract(self, value: Expr, user: Update, needed: Int = TRUE) -> Expr:
        if sum(n.products for n in walk(value) if isinstance(n, Window) and n.source) < _MIN_PRODUCTS:
            return value
        match value:
            case Call("neg", _) | Call("max" | "min", (Const(), _)):
                # Left in the loop it costs one instruction, and relu(c) and relu(-c) share one stored c.
                return value.with_operands(*(self.extract(operand, user) for operand in value.operands))
        key = value, user.grid, user.active & needed
        if key not in self.parts:
            name = f"{user.tensors[0].name} invariant part {len(self.parts) + 1}"
            self.parts[key] = Tensor(name, user.grid, user.channels)
            self.add_once(Update(user.grid, user.channels, {self.parts[key]: value}, user.active), needed)
        return load(self.parts[key])
