"""Arithmetic, constants, transfer functions and stencils."""

import numpy as np
import pytest
from small_specs import errors_of, one_projection, projection_of

from napc.spec import load_network
from napc.spec.algebra import Call, Const, X, evaluate, walk
from napc.spec.expressions import TRANSFER_SIGNATURES

POINTS = np.array([-200, -3, -1, -0.25, 0, 0.25, 1, 3, 200])


def number(text, overrides=None, **constants):
    network = load_network(one_projection({"gain": text}, constants=constants), overrides)
    return network.features["top.f"].projections[0].gain.fixed.item()


def transfer(text):
    return projection_of(one_projection({"transfer": text})).transfer


def stencil(weights, **keys):
    return projection_of(one_projection({"weights": weights} | keys)).weights.fixed[0, 0, 0, 0]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1/2", 0.5),
        ("-2**2 + 2**-1", -3.5),
        ("7 // 2 + -7 % 3", 5),
        ("1e-12", 1e-12),
        ("2 * pi", 2 * np.pi),
        ("min(3, 1, 2) + max(4, 5)", 6),
        ("(1 < 2 <= 2) + (3 > 2 > 2) + (2 >= 3) + (1 == 1) + (1 != 1)", 2),
        ("(0 or 3) + (2 and 5) + (not 0)", 9),
        ("1/0 if 0 else 4", 4),
        ("sqrt(16)", 4),
        (" 1 +\n 2\n", 3),
    ],
)
def test_arithmetic_is_pythons(text, value):
    assert number(text) == value


def test_constants_use_each_other_in_any_order_and_follow_an_override():
    assert number("a", a="b + 1", b="2 * c", c=3) == 7
    assert number("a", {"c": 5}, a="b + 1", b="2 * c", c=3) == 11


@pytest.mark.parametrize("name", ["pi", "max", "relu", "mean", "beta", "lambda", "if", "None", "edge", "e3"])
def test_a_constant_shadows_whatever_is_built_in(name):
    assert number(f"1e3 * {name} + sigmoid(0)", **{name: 2}) == 2000.5
    spec = one_projection({"weights": name}, {"border": name}, constants={name: 2})
    assert projection_of(spec).weights.fixed.item() == load_network(spec).features["top.f"].border == 2


def test_a_constant_does_not_leak_into_a_function():
    spec = one_projection({"transfer": "sigmoid"}, constants={"beta": 5, "logistic": 1})
    assert projection_of(spec).transfer == transfer("sigmoid(x, beta=1)")


@pytest.mark.parametrize(
    ("constants", "overrides", "message"),
    [
        ({"a": "b", "b": "a"}, {}, "constants.a: constants depend on each other (a -> b -> a)"),
        ({"a": 1, "level": 1}, {}, 'constants.level: a constant cannot be named "level"; rename it'),
        ({"a": "1/0", "b": "a"}, {}, 'constants.a: in "1/0": it divides by zero'),
        (
            {"a": 1, "floor": 1},
            {"flor": 1},
            'constants: there is no constant "flor" to set; did you mean "floor"?',
        ),
        ({"a": 1}, {"a": float("nan")}, 'constants.a: the constant "a" cannot be set to nan; give a number'),
        ({"a": 1}, {"a": "2"}, "constants.a: the constant \"a\" cannot be set to '2'; give a number"),
    ],
)
def test_faulty_constants(constants, overrides, message):
    (error,) = errors_of(one_projection({"gain": "a"}, constants=constants), overrides)
    assert error.startswith(message)


def logistic(x):
    return (1 + np.tanh(x / 2)) / 2


@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("identity", lambda x: x),
        ("sigmoid", logistic),
        ("sigmoid(x, beta=3)", lambda x: logistic(3 * x)),
        ("pn_sigmoid(x, 3)", lambda x: np.tanh(1.5 * x)),
        ("p_sigmoid", lambda x: np.tanh(x / 2).clip(0)),
        ("sat(x, alpha=2)", lambda x: (0.5 + x / 4).clip(0, 1)),
        ("pn_sat(x, alpha=2)", lambda x: (x / 2).clip(-1, 1)),
        ("p_sat", lambda x: x.clip(0, 1)),
        ("relu", lambda x: x.clip(0)),
        ("softplus(x, beta=10)", lambda x: x.clip(0) + np.log1p(np.exp(-10 * abs(x))) / 10),
        ("square", np.square),
        ("abs", np.abs),
        ("exp", np.exp),
        ("tanh", np.tanh),
        ("sqrt", lambda x: x.clip(0) ** 0.5),
        ("log", lambda x: np.log(x.clip(1e-30))),
        ("x * (x >= 1) + (x != 0)", lambda x: x * (x >= 1) + (x != 0)),
        ("x if x > 0 and x < 3 else 0.1 * x", lambda x: np.where((x > 0) & (x < 3), x, 0.1 * x)),
        ("x % 2", lambda x: x % 2),
    ],
)
def test_transfer_functions(text, function):
    np.testing.assert_allclose(evaluate(transfer(text), {"x": POINTS}), function(POINTS), rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize("name", sorted(TRANSFER_SIGNATURES.keys() - {"clip"}))
def test_a_nan_stays_a_nan_and_a_tie_goes_to_the_constant(name):
    with np.errstate(invalid="ignore"):
        assert np.isnan(evaluate(transfer(name), {"x": np.nan}))
    extrema = [node for node in walk(transfer(name)) if isinstance(node, Call) and node.op in ("min", "max")]
    assert all(isinstance(node.args[0], Const) for node in extrema)


def test_the_default_transfer_is_the_identity():
    assert projection_of(one_projection()).transfer == transfer("identity") == X


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("transfer", "x.real", "an expression has no attributes"),
        ("transfer", "np.exp(x)", "an expression has no attributes"),
        ("transfer", "open(x)", 'unknown function "open"; choose from min, max, identity'),
        ("transfer", "logistic(x)", 'unknown function "logistic"'),
        ("transfer", "sigmod", 'unknown name "sigmod"; did you mean "sigmoid"?'),
        ("transfer", "2 * relu", '"relu" is a function; write relu(x)'),
        ("transfer", "sat(x, beta=2)", 'the argument "beta" is unknown; write sat(x, alpha=1)'),
        ("transfer", "sat(x, 1, alpha=2)", 'the argument "alpha" is given twice'),
        ("transfer", "relu(x, 1)", "too many arguments; write relu(x)"),
        ("transfer", "max(x)", "max takes two or more values"),
        ("transfer", "softplus(x, beta=0)", "it divides by zero"),
        ("transfer", "x^2", "'^' cannot stand in an expression; write a power as a ** b"),
        ("transfer", "2x", "this is not an expression"),
        ("transfer", "x << 2", "this operator is not supported"),
        ("transfer", "1j * x", "this is not arithmetic"),
        ("transfer", "relu(x", "the parentheses do not match"),
        ("gain", "0,5", "a comma makes two values; write 0.5 for a decimal"),
        ("gain", "9**9**9", "it passes float32's limit of 3.4e+38"),
        ("gain", "1 / 9**9**9", "it passes float32's limit of 3.4e+38"),
        ("gain", "(-1)**0.5", "it has no real value"),
        ("gain", "1+" * 3000 + "1", "it is longer than the limit of 4096 characters"),
        ("gain", "1+" * 2000 + "1", "it is nested deeper than the limit of 200 operations"),
        ("gain", "-" * 4000 + "1", "it is nested deeper than the limit of 200 operations"),
        ("gain", "(" * 500 + "1" + ")" * 500, "it is nested deeper than the limit of 200 operations"),
        ("gain", "x", 'unknown name "x"; it exists only in a transfer'),
        ("gain", "level", 'unknown name "level"; it exists only inside a layer with `repeat`'),
        ("gain", "binomial(3)", 'unknown function "binomial"; it exists only in `weights`'),
        ("gain", "lern", 'unknown name "lern"; did you mean "learn"?'),
        ("weights", "gaussian(3)", 'the argument "sigma" is missing; write gaussian(n, sigma)'),
        ("weights", "gaussian(3, 0)", "gaussian's sigma is 0; use a number above 0"),
        ("weights", "gaussian(3, mean)", "gaussian's sigma must be a number"),
        ("weights", "binomial(2.5)", "a stencil cannot have 2.5 taps a side"),
        ("weights", "binomial(10**6)", "use a whole number from 1 to the limit of 255"),
        ("weights", "binomial(3) + binomial(4)", "stencils of 3x3 and 4x4 have no common centre"),
        ("weights", "gabor(3, 0, 2, 1, phase=pi/2)", "some of these weights are not finite"),
        ("weights", "1 / (mean - 1)", "some of these weights are not finite"),
    ],
    ids=lambda value: value[:24],
)
def test_faulty_expressions(key, text, message):
    (error,) = errors_of(one_projection({key: text}))
    assert error.startswith(f"layers[1].features[0].projections.p.{key}: ")
    assert message in error


def test_binomials_are_centred_and_padded():
    np.testing.assert_array_equal(stencil("16 * binomial(2, 4)"), [[1, 3, 3, 1]] * 2)
    np.testing.assert_array_equal(stencil("4 * (binomial(1, 3) - binomial(3, 1))"), [[0, -1, 0], [1, 0, 1], [0, -1, 0]])


def test_mean_is_one_over_the_window_area():
    np.testing.assert_array_equal(stencil("2 * mean", window=[2, 4]), np.full((2, 4), 0.25))
    np.testing.assert_allclose(stencil("binomial(1, 3) - mean"), [[-1 / 12, 1 / 6, -1 / 12]])
    np.testing.assert_array_equal(stencil([["mean", 0], [0, "-mean"]]), [[0.25, 0], [0, -0.25]])


def test_gaussian():
    bell = np.exp(-np.array([[2, 1, 2], [1, 0, 1], [2, 1, 2]]) / (2 * 0.7**2))
    np.testing.assert_allclose(stencil("gaussian(3, 0.7)"), bell / bell.sum())
    np.testing.assert_array_equal(stencil("gaussian(2, 0.001)"), np.full((2, 2), 0.25))


def test_gabor():
    v, u = np.mgrid[-2:3, -2:3]
    wave = np.exp(-(u**2 + v**2) / 4.5) * np.cos(2 * np.pi * (u * 3**0.5 / 2 + v / 2) / 4 + 1)
    wave -= wave.mean()
    np.testing.assert_allclose(stencil("gabor(5, 30, 4, 1.5, phase=1)"), wave / np.sqrt((wave**2).sum()))


def test_stencils_in_a_list_fill_the_channel_axes():
    spec = one_projection({"weights": [["binomial(1)"], ["4 * binomial(1, 3)"], [0]]}, {"count": 3})
    np.testing.assert_array_equal(projection_of(spec).weights.fixed[0, 0, :, 0, 0], [[0, 1, 0], [1, 2, 1], [0, 0, 0]])
