"""Integer expressions mean what Python's integers do, however they are simplified."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from napc.ir.index import Int, ceil_div, maximum, minimum, upper_bound, variable
from napc_runtime.launch import evaluate

VALUES = {"a": 7, "b": 12}
# Each is a pair of an expression and its value, which is never negative.
leaves = st.sampled_from([(variable(n), v) for n, v in VALUES.items()]) | st.integers(0, 9).map(lambda n: (Int(n), n))


def combine(pair, other, choice, divisor):
    (a, x), (b, y) = pair, other
    if choice < 2:
        return (a // divisor, x // divisor) if choice else (a % divisor, x % divisor)
    if choice < 4:
        return (operator.add, operator.mul)[choice - 2](a, b), (x + y, x * y)[choice - 2]
    return [
        (a - b, x - y) if x >= y else (b - a, y - x),
        (minimum(a, b), min(x, y)),
        (maximum(a, b), max(x, y)),
        (a.equals(b), int(x == y)),
        ((a <= b) & (a <= b + divisor) & (a >= divisor), int(divisor <= x <= y)),
    ][choice - 4]


trees = st.recursive(leaves, lambda inner: st.builds(combine, inner, inner, st.integers(0, 8), st.integers(1, 6)))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(trees)
def test_simplifying_keeps_the_value(tree):
    expression, value = tree
    assert evaluate(expression.text("python"), VALUES) == value
    assert expression.substitute(VALUES) == Int(value)


def test_known_multiples_fold_away():
    tile = variable("tile")
    assert (4 * tile + 3) // 2 == 2 * tile + 1
    assert (4 * tile + 3) % 2 == Int(1)


def test_the_bound_of_a_periodic_size():
    height = variable("height")
    assert upper_bound(3 * ceil_div(height, 6) - ceil_div(height, 2)) == 2


def test_the_bound_takes_no_longer_for_large_scales():
    height = variable("height")
    assert upper_bound(2 * ceil_div(height, 2**40) - ceil_div(height, 2**39)) == 1
    assert upper_bound(2**40 * ceil_div(height, 2**40) - height) == 2**40 - 1


def test_nested_divisions_become_one():
    width = variable("width")
    assert ceil_div(ceil_div(width, 2), 32) == ceil_div(width, 64)
