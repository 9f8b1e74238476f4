"""Reads numbers and expressions out of nodes, with the constants and `level` that hold there."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from numbers import Real
from typing import cast, get_args

from napc.spec import hints, limits
from napc.spec.algebra import Const, Expr, Var, X
from napc.spec.document import Node, describe
from napc.spec.errors import attempt, quoted, suggest
from napc.spec.expressions import COMPETITION_SIGNATURES, TRANSFER_SIGNATURES, ExpressionError, Site, names_in, parse
from napc.spec.network import Border, Pair

MEAN = Var("mean")
_BORDERS = ("zero", *get_args(get_args(Border)[1]))


@dataclass(frozen=True)
class Scope:
    names: ChainMap[str, Expr | None]  # None where the definition is faulty
    _parsed: dict[tuple[str, Site], Expr] = field(default_factory=dict)  # large specs repeat a few texts

    def with_names(self, names: Mapping[str, Expr | None]) -> Scope:
        return Scope(self.names.new_child(dict(names)))

    @cached_property
    def _with_x(self) -> Scope:
        return self.with_names({X.name: X})

    def parse(self, node: Node, text: str, site: Site = None) -> Expr:
        if (text, site) not in self._parsed:
            has_mean = site == "weights" and MEAN.name not in self.names
            names = self.names.new_child({MEAN.name: MEAN} if has_mean else {})
            try:
                self._parsed[text, site] = parse(text, names, site)
            except ExpressionError as error:
                node.fail(str(error) if text.isidentifier() else f"in {quoted(text)}: {error}")
        return self._parsed[text, site]

    def expression(self, node: Node, site: Site = None) -> Expr:
        if isinstance(node.value, str):
            return self.parse(node, node.value, site)
        if not isinstance(node.value, int | float) or isinstance(node.value, bool):
            node.fail(f"expected a number or an expression, not {describe(node.plain())}; write one, like 0.5")
        return Const(float(node.value))

    def number(self, node: Node) -> float:
        return cast(Const, self.expression(node)).value  # it folds, as every name here is a constant

    def integer(self, node: Node, key: str, low: int, high: int) -> int:
        number = self.number(node)
        if not (number.is_integer() and low <= number <= high):
            node.fail(f'"{key}" is {number:.12g}; use a whole number from {low:,} to the limit of {high:,}')
        return int(number)

    def pair(self, node: Node, key: str, low: int, high: int) -> Pair:
        if isinstance(text := node.value, str):
            if numbers := hints.pair_in(text):
                node.fail(f"{quoted(text)} is not how a pair is written; write `{key}: [{', '.join(numbers)}]`")
            if numbers := hints.pair_in(text.replace("*", "x")):
                cause = f"{quoted(text)} is a product, {self.number(node):g} each way"
                node.report.warn(node.place, f"{cause}; for rows and columns, write `{key}: [{', '.join(numbers)}]`")
        rows, columns = node.value if isinstance(node.value, list) else (node, node)
        return self.integer(rows, key, low, high), self.integer(columns, key, low, high)

    def condition(self, node: Node) -> bool:
        return node.value if isinstance(node.value, bool) else self.number(node) != 0

    def transfer(self, node: Node, site: Site = None) -> Expr:
        text = node.value.strip()
        is_bare_function = text in TRANSFER_SIGNATURES | COMPETITION_SIGNATURES and text not in self.names
        return self._with_x.parse(node, f"{text}(x)" if is_bare_function else text, site)

    def border(self, node: Node) -> Border:
        word = self.word(node, "border", _BORDERS)
        if word is None:
            return self.number(node)
        return 0.0 if word == "zero" else cast(Border, word)

    def word(self, node: Node, key: str, words: tuple[str, ...]) -> str | None:
        """Which of these words stands where a number may; None for a number. Constants shadow them."""
        word = node.value
        if not isinstance(word, str) or not word.isidentifier() or word in self.names or word == "pi":
            return None
        if word not in words:
            node.fail(f"unknown {key} {quoted(word)}; {suggest(word, [*words, *self.names])}")
        return word


def read_constants(node: Node, overrides: Mapping[str, float]) -> Scope:
    """The top-level scope. Constants may use each other, in any order."""
    written: dict[str, Node] = node.value
    scope = Scope(ChainMap(dict.fromkeys(written)))
    for name in written.keys() & {"x", "level", "learn"}:
        node.report.add(node.key_place(name), f'a constant cannot be named "{name}"; rename it')
    uses = {name: names_in(n.data) if isinstance(n.data, str) else set() for name, n in written.items()}
    try:
        order = list(TopologicalSorter({n: sorted(uses[n] & written.keys()) for n in written}).static_order())
    except CycleError as error:
        cycle = error.args[1]
        written[cycle[0]].fail(f"constants depend on each other ({' -> '.join(cycle)}); make one a number")
    valid = _valid_overrides(node, overrides)
    for name in order:
        value = attempt(scope.expression, written[name])
        scope.names[name] = valid.get(name, value)
    return scope


def _valid_overrides(node: Node, overrides: Mapping[str, float]) -> dict[str, Expr]:
    valid: dict[str, Expr] = {}
    for name, value in overrides.items():
        if name not in node:
            fix = suggest(str(name), node.value) if node.value else "declare it under `constants`"
            node.report.add(node.place, f"there is no constant {quoted(str(name))} to set; {fix}")
        elif isinstance(value, Real) and -limits.NUMBER <= value <= limits.NUMBER:
            valid[name] = Const(float(value))
        else:
            fix = f"give a number within +-{limits.NUMBER:.2g}"
            node.report.add(node.key_place(name), f'the constant "{name}" cannot be set to {value!r}; {fix}')
    return valid
