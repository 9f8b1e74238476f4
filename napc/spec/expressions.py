"""Parses the spec's expressions into the algebra. Python's parser reads them; nothing is ever executed."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache, reduce
from typing import Literal

from napc.spec import hints, limits, stencils
from napc.spec.algebra import ONE, PRIMITIVES, ZERO, Const, Expr, call
from napc.spec.errors import closest, need, quoted, suggest
from napc.spec.yaml_reader import QUOTES

# Written over the algebra's primitives. A tie in `max` or `min` sends the gradient to the first argument, so
# with the constant there, the derivative at the end of a flat piece is 0.
TRANSFERS = {
    "identity(x)": "x",
    "sigmoid(x, beta=1)": "logistic(beta * x)",
    "pn_sigmoid(x, beta=1)": "2 * sigmoid(x, beta) - 1",
    "p_sigmoid(x, beta=1)": "max(0, pn_sigmoid(x, beta))",
    "sat(x, alpha=1)": "min(1, max(0, 1/2 + x / (2 * alpha)))",
    "pn_sat(x, alpha=1)": "min(1, max(-1, x / alpha))",
    "p_sat(x, alpha=1)": "min(1, max(0, x / alpha))",
    "relu(x)": "max(0, x)",
    "softplus(x, beta=1)": "log1pexp(beta * x) / beta",
    "square(x)": "x * x",
    "abs(x)": "abs(x)",
    "exp(x)": "exp(x)",
    "tanh(x)": "tanh(x)",
    "sqrt(x)": "root(max(0, x))",
    "log(x)": "ln(max(1e-30, x))",
    "silu(x)": "x * logistic(x)",
    "gelu(x)": "x * (0.5 + 0.5 * erf(root(0.5) * x))",
    "elu(x, alpha=1)": "if_less(0, x, x, alpha * (exp(x) - 1))",
    "leaky_relu(x, slope=0.01)": "if_less(0, x, x, slope * x)",
    "clip(x, low, high)": "min(max(x, low), high)",  # as in PyTorch, x gets the gradient at both ends
    "erf(x)": "erf(x)",
    "sin(x)": "sin(x)",
    "cos(x)": "cos(x)",
}
# These compare the channels of a feature at one position.
_COMPETITIONS = {
    "channel_max(x)": "channel_max(x)",
    "channel_sum(x)": "channel_sum(x)",
    "softmax(x)": "exp(x - channel_max(x)) / channel_sum(exp(x - channel_max(x)))",
    # Equation 2 of Bax et al. A comparison with a NaN is 0, so the last branch keeps it.
    "winner_takes_most(x, gamma, theta)": """
        (channel_max(x) > 0) * (x >= gamma * channel_max(x)) * ((x - gamma * channel_max(x)) / (1 - gamma) >= theta)
        if channel_max(x) == channel_max(x) else channel_max(x)""",
}
TRANSFER_SIGNATURES, COMPETITION_SIGNATURES, _STENCIL_SIGNATURES = (
    {signature.partition("(")[0]: signature for signature in signatures}
    for signatures in (TRANSFERS, _COMPETITIONS, stencils.SIGNATURES)
)
# Where an expression stands, and the functions that exist only there.
Site = Literal["weights", "activity"] | None
_ONLY_IN: dict[Site, dict[str, str]] = {"weights": _STENCIL_SIGNATURES, "activity": COMPETITION_SIGNATURES, None: {}}

_BINARY: dict[type[ast.AST], Callable[[Expr, Expr], Expr]] = {
    ast.Add: lambda a, b: a + b,
    ast.Sub: lambda a, b: a - b,
    ast.Mult: lambda a, b: a * b,
    ast.Div: lambda a, b: a / b,
    ast.FloorDiv: lambda a, b: call("floor", a / b),
    ast.Mod: lambda a, b: a - b * call("floor", a / b),
    ast.Pow: lambda a, b: call("pow", a, b),
    ast.Lt: lambda a, b: call("if_less", a, b, 1, 0),
    ast.Gt: lambda a, b: call("if_less", b, a, 1, 0),
    ast.LtE: lambda a, b: call("if_less", a, b, 1, call("if_equal", a, b, 1, 0)),
    ast.GtE: lambda a, b: call("if_less", b, a, 1, call("if_equal", a, b, 1, 0)),
    ast.Eq: lambda a, b: call("if_equal", a, b, 1, 0),
    ast.NotEq: lambda a, b: call("if_equal", a, b, 0, 1),
}
_OPERATOR_WORDS = frozenset({"and", "or", "not", "if", "else"})
_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*")
_FOREIGN_CHARACTER = re.compile(r"[^\w\s.,+\-*/%()<>=!]", re.ASCII)
_ALLOWED = "use numbers, names, function calls, + - * / // % **, comparisons, and, or, not and if-else"
_TOO_DEEP = f"it is nested deeper than the limit of {limits.EXPRESSION_DEPTH} operations; simplify it"
_ELSEWHERE = {
    "x": "it exists only in a transfer",
    "level": "it exists only inside a layer with `repeat`",
    **{tie: f"write {tie}(layer.feature.projection) as a projection's `weights`" for tie in ("same", "transpose")},
    "random": "write `learn` for weights that start at random, or `random: uniform` on a feature",
    "bilinear": "it stands alone, as a projection's `weights`",
    "learn": "write `learn` alone, or {learn: VALUE} for a parameter that starts at VALUE",
    **dict.fromkeys(["mean", *_STENCIL_SIGNATURES], "it exists only in `weights`"),
    **dict.fromkeys(COMPETITION_SIGNATURES, "it compares channels, and exists only in a feature's `transfer`"),
}


class ExpressionError(Exception):
    """Says `cause; likely fix`."""


def parse(text: str, names: Mapping[str, Expr | None], site: Site = None) -> Expr:
    """The expression with `names` put in. A name whose own definition is faulty is None."""
    operators = frozenset(word for word in _OPERATOR_WORDS if word not in names)
    return _Translator(names, site).read(_syntax_tree(text, operators), 0)


def parse_definition(text: str, names: Mapping[str, Expr]) -> Expr:
    """An expression of the compiler's own, which may call the primitives."""
    return _Translator(names, with_primitives=True).read(_syntax_tree(text), 0)


def names_in(text: str) -> set[str]:
    """The names whose values an expression may use."""
    return {m[0] for m in _NAME.finditer(text) if not re.match(r"\s*(\(|=[^=])", text[m.end() : m.end() + 80])}


@lru_cache(maxsize=4096)
def _syntax_tree(text: str, operators: frozenset[str] = _OPERATOR_WORDS) -> ast.expr:
    """Every name in the tree gains a leading "_", so that Python's keywords, like `lambda`, are names."""
    if len(text) > limits.EXPRESSION:
        raise ExpressionError(f"it is longer than the limit of {limits.EXPRESSION} characters; shorten it")
    if foreign := _FOREIGN_CHARACTER.search(text):
        fix = hints.CHARACTERS.get(foreign[0], _ALLOWED)
        raise ExpressionError(f"{foreign[0]!a} cannot stand in an expression; {fix}")
    if text.count("(") != text.count(")"):
        raise ExpressionError(f"the parentheses do not match; close them, and note that {QUOTES}")
    source = _NAME.sub(lambda name: name[0] if name[0] in operators else "_" + name[0], text)
    try:
        tree = ast.parse(" ".join(source.split()), mode="eval").body
    except SyntaxError as error:
        if "too many nested" in error.msg:
            raise ExpressionError(_TOO_DEEP) from None
        raise ExpressionError(f"this is not an expression; {hints.fix_for_arithmetic(text) or _ALLOWED}") from None
    except (RecursionError, MemoryError):
        raise ExpressionError(_TOO_DEEP) from None
    if isinstance(tree, ast.Tuple) and (advice := hints.fix_for_arithmetic(text)):
        raise ExpressionError(f"a comma makes two values; {advice}")
    return tree


@cache
def _parameters(signature: str) -> dict[str, str | None]:
    """A function's parameters, each with the text of its default."""
    parts = (part.partition("=") for part in signature.partition("(")[2].rstrip(")").split(", "))
    return {name: default or None for name, _, default in parts}


def _bind(signature: str, positional: list[Expr], keywords: list[tuple[str, Expr]]) -> dict[str, Expr]:
    parameters = _parameters(signature)
    if len(positional) > len(parameters):
        raise ExpressionError(f"too many arguments; write {signature}")
    bound = dict(zip(parameters, positional, strict=False))
    for name, value in keywords:
        if name not in parameters or name in bound:
            cause = "is given twice" if name in bound else "is unknown"
            raise ExpressionError(f"the argument {quoted(name)} {cause}; write {signature}")
        bound[name] = value
    for name, default in parameters.items():
        if name not in bound:
            if default is None:
                raise ExpressionError(f'the argument "{name}" is missing; write {signature}')
            bound[name] = parse(default, bound)
    return {name: bound[name] for name in parameters}


def _stencil(kind: str, arguments: Mapping[str, Expr]) -> Expr:
    sides, others = [], []
    for name, argument in arguments.items():
        if not isinstance(argument, Const):
            raise ExpressionError(f"{kind}'s {name} must be a number; it cannot be a stencil or use `mean`")
        value = argument.value
        if name in ("n", "rows", "columns"):
            if not (value.is_integer() and 1 <= value <= limits.STENCIL):
                fix = f"use a whole number from 1 to the limit of {limits.STENCIL}"
                raise ExpressionError(f"a stencil cannot have {value:g} taps a side; {fix}")
            sides.append(int(value))
        elif name in ("sigma", "wavelength") and value <= 0:
            raise ExpressionError(f"{kind}'s {name} is {value:g}; use a number above 0")
        else:
            others.append(value)
    if kind == "sobel":
        sides = [3]
    return stencils.Stencil(kind, (sides[0], sides[-1]), tuple(others))


def _binary(op: ast.AST, a: Expr, b: Expr) -> Expr:
    if type(op) not in _BINARY:
        raise ExpressionError(f"this operator is not supported; {_ALLOWED}")
    if isinstance(op, ast.Div | ast.FloorDiv | ast.Mod) and b == ZERO:
        raise ExpressionError("it divides by zero; check its numbers and constants")
    return _BINARY[type(op)](a, b)


def _choose(condition: Expr, then: Callable[[], Expr], otherwise: Callable[[], Expr]) -> Expr:
    """Reads only the branch that a constant condition takes, so `1/level if level else 0` is valid."""
    if isinstance(condition, Const):
        return then() if condition.value else otherwise()
    return call("if_equal", condition, ZERO, otherwise(), then())


@dataclass(frozen=True)
class _Translator:
    names: Mapping[str, Expr | None]
    site: Site = None
    with_primitives: bool = False  # inside a named function's definition

    def read(self, tree: ast.expr, depth: int) -> Expr:
        if depth > limits.EXPRESSION_DEPTH:
            raise ExpressionError(_TOO_DEEP)
        result = self.translate(tree, depth + 1)
        if isinstance(result, Const) and math.isnan(result.value):
            raise ExpressionError("it has no real value; check its numbers and constants")
        if isinstance(result, Const) and abs(result.value) > limits.NUMBER:
            raise ExpressionError(f"it passes float32's limit of {limits.NUMBER:.2g}; use smaller numbers")
        return result

    def translate(self, tree: ast.expr, depth: int) -> Expr:
        match tree:
            case ast.Constant(int() | float() as number):
                return Const(float(number) if number <= limits.NUMBER else math.inf)
            case ast.Name(name):
                return self.lookup(name[1:])
            case ast.UnaryOp(op, operand):
                value = self.read(operand, depth)
                if isinstance(op, ast.Not):
                    return call("if_equal", value, ZERO, ONE, ZERO)
                return -value if isinstance(op, ast.USub) else value
            case ast.BinOp(left, op, right):
                return _binary(op, self.read(left, depth), self.read(right, depth))
            case ast.Compare(left, ops, others):
                terms = [self.read(term, depth) for term in (left, *others)]
                return reduce(Expr.__mul__, map(_binary, ops, terms, terms[1:]))
            case ast.BoolOp(op, [head, *tail]):
                first = self.read(head, depth)
                rest = ast.BoolOp(op, tail) if len(tail) > 1 else tail[0]
                if isinstance(op, ast.And):
                    return _choose(first, lambda: self.read(rest, depth), lambda: ZERO)
                return _choose(first, lambda: first, lambda: self.read(rest, depth))
            case ast.IfExp(test, then, otherwise):
                condition = self.read(test, depth)
                return _choose(condition, lambda: self.read(then, depth), lambda: self.read(otherwise, depth))
            case ast.Call(ast.Name("_transpose" | "_same" as name)):
                raise ExpressionError(
                    f"{name[1:]}(...) stands alone, as a projection's `weights`; scale it with `gain`"
                )
            case ast.Call(ast.Name(name), args, keywords):
                positional = [self.read(argument, depth) for argument in args]
                named = [((k.arg or "_**")[1:], self.read(k.value, depth)) for k in keywords]
                return self.apply(name[1:], positional, named)
            case ast.Attribute() | ast.Call(ast.Attribute()):
                raise ExpressionError('an expression has no attributes; remove the "." and what follows it')
            case ast.Tuple():
                raise ExpressionError("a comma makes two values; write 0.5 for a decimal, or [a, b] for a list")
        raise ExpressionError(f"this is not arithmetic; {_ALLOWED}")

    def functions(self) -> dict[str, str]:
        extrema = {"min": "min(a, b, ...)", "max": "max(a, b, ...)"}
        return extrema | TRANSFER_SIGNATURES | _ONLY_IN[self.site]

    def lookup(self, name: str) -> Expr:
        if name in self.names:
            return need(self.names[name])
        if name == "pi":
            return Const(math.pi)
        if name in self.functions():
            raise ExpressionError(f'"{name}" is a function; write {self.functions()[name]}')
        known = [*self.names, "pi"]
        if self.site or "x" in self.names:
            known += self.functions()
        if self.site == "weights":
            known.append("bilinear")
        if closest(name, [*known, "learn"]) == "learn":
            known = ["learn"]
        raise ExpressionError(f"unknown name {quoted(name)}; {_ELSEWHERE.get(name) or suggest(name, known)}")

    def apply(self, name: str, positional: list[Expr], named: list[tuple[str, Expr]]) -> Expr:
        if self.with_primitives and name in PRIMITIVES:
            return call(name, *positional)
        signature = self.functions().get(name)
        if signature is None:
            is_elsewhere = name in _STENCIL_SIGNATURES or name in COMPETITION_SIGNATURES
            fix = _ELSEWHERE[name] if is_elsewhere else suggest(name, self.functions())
            raise ExpressionError(f"unknown function {quoted(name)}; {fix}")
        if name in ("min", "max"):
            if named or len(positional) < 2:
                raise ExpressionError(f"{name} takes two or more values; write {signature}")
            return reduce(lambda a, b: call(name, a, b), positional)
        arguments = _bind(signature, positional, named)
        if name in _STENCIL_SIGNATURES:
            return _stencil(name, arguments)
        if isinstance(gamma := arguments.get("gamma"), Const) and gamma.value >= 1:
            raise ExpressionError(f"{name}'s gamma is {gamma.value:g}; use a number below 1")
        return parse_definition(TRANSFERS.get(signature) or _COMPETITIONS[signature], arguments)
