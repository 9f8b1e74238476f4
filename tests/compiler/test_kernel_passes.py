"""The passes over the kernel IR, and its printers, on small trees."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from napc.emit.printer import Printer
from napc.emit.source import CudaPrinter
from napc.ir.index import Int, maximum, minimum, variable
from napc.kernel.addresses import hoist_addresses
from napc.kernel.builder import Builder
from napc.kernel.ranges import Facts, simplify
from napc.kernel.tree import Literal, Load, Local, Store, Type, arithmetic, real
from napc.kernel.unused import drop_unused
from napc_runtime.launch import evaluate

ONE = real(Literal(1.0))


def lines(function):
    return [line.strip() for line in str(function).splitlines()[1:]]


def start():
    b = Builder()
    return b, b.pointer("out", "out", Type.CELL)


def test_a_check_that_the_loops_imply_goes():
    b, out = start()
    with b.loop("tile", 0, 8) as tile, b.loop("y", 0, 4) as y:
        with b.when(4 * tile + y < 32):
            b.add(Store(out.plus(minimum(y, 3)), ONE))
        with b.when(4 * tile + y < 31):
            b.add(Store(out.plus(y % 4), ONE))
        with b.when(y >= 4):
            b.add(Store(out, ONE))
    kept = ["store(out + y, splat(1))", "if 4 * tile + y <= 30:", "store(out + y, splat(1))"]
    assert lines(simplify(b.function("f")))[2:] == kept


def test_a_bound_that_only_the_call_knows_counts_too():
    b, out = start()
    rows = b.given("rows", variable("height"), least=1)
    with b.loop("y", 0, rows) as y, b.when((y < rows) & (y >= 1)):
        b.add(Store(out.plus(maximum(minimum(y - 1, rows - 1), 0)), ONE))
    assert lines(simplify(b.function("f")))[1:] == ["if 1 <= y:", "store(out + y - 1, splat(1))"]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.tuples(*[st.integers(0, 9)] * 4), st.integers(1, 12))
def test_simplifying_by_ranges_keeps_the_value(numbers, k):
    low, span, above, b = numbers
    x, y, values = variable("x"), variable("y"), {"x": low + min(above, span), "y": low + span + b}
    facts = Facts({}, ()).assuming((x >= low) & (x <= low + span) & (x <= y))
    for value in (x % k, x // k, minimum(x, k), maximum(y - x, k - 6), x.equals(k), x + k <= y + 6, minimum(x, y)):
        assert evaluate(facts.simplify(value).text("python"), values) == evaluate(value.text("python"), values)


def test_what_a_tile_shares_of_an_address_is_named_outside_its_unrolled_loops():
    b, out = start()
    with b.loop("x", 0, 9) as x, b.unrolled(k=4) as (k,):
        b.add(Store(out.plus(16 * x + 200 * k + 1), ONE))
    expected = ["out_tile: *cell = out + 16 * x", "unrolled k in 0..4:", "store(out_tile + 200 * k + 1, splat(1))"]
    assert lines(hoist_addresses(b.function("f")))[1:] == expected


def test_a_row_is_a_step_from_its_neighbour():
    b, out = start()
    stride = b.given("stride", variable("width"), stride=True)
    with b.loop("x", 0, 9) as x:
        for row in (1, 2):
            b.add(Store(type(out)("out", Type.CELL, x + row * stride, stride), ONE))
    steps = [line for line in lines(hoist_addresses(b.function("f"))) if "step_pointer" in line]
    assert steps == ["out_row: cell = step_pointer(out_tile, stride)", "out_row2: cell = step_pointer(out_row, stride)"]


def test_unused_names_and_parameters_go():
    b, out = start()
    rows, columns = b.given("rows", variable("height")), b.given("columns", variable("width"))
    b.let("half", b.let("area", rows * columns + 1) // 2)
    b.add(Store(out.plus(b.let("last", rows // 2)), ONE))
    assert str(drop_unused(b.function("f"))) == "f(out, rows):\n  last: idx = rows / 2\n  store(out + last, splat(1))"


def test_functions_that_differ_in_name_alone_are_equal():
    (first, out), (second, _) = start(), start()
    first.add(Store(out, ONE)), second.add(Store(out, ONE))
    assert first.function("a", "One.") == second.function("b", "Another.")
    second.add(Store(out, ONE))
    assert first.function("a") != second.function("a")


def test_only_numbers_take_part_in_arithmetic():
    with pytest.raises(AssertionError):
        ONE + Local("WRAP", Type.BORDER)


def test_printers_keep_the_order_of_operations_and_no_more_parentheses():
    _, out = start()
    a, b = Local("a", Type.REAL), Load(out.plus(Int(2)), Type.REAL)
    value = arithmetic("-", arithmetic("-", a)) * (a + b) - (b - real(Literal(-0.1)) * a)
    assert Printer().operand(value) == "-(-a) * (a + out[2]) - (out[2] - splat(-0.1f) * a)"
    assert CudaPrinter().operand(value) == "-(-a) * (a + out[2]) - (out[2] - (-0.1f) * a)"
