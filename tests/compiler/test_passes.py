"""Each pass, on a small network."""

from napc.ir.index import Int
from napc.ir.pipeline import passes
from napc.schedule.order import in_order, in_waves
from napc.spec import load_network
from plans import one_layer


def after(name, *features, entry="run", **top):
    network = load_network(one_layer(*features, steps=4, **top))
    return dict(passes(network, entry, (Int(4), Int(4)), lambda grid: True))[name]


def values(program):
    return {t.name: str(u.stores[t]) for u in program.updates if not u.is_start for t in u.tensors}


def feature(name, transfer="identity", **projections):
    written = {key: {"from": p, "weights": 1} if isinstance(p, str) else p for key, p in projections.items()}
    return {"name": name, "transfer": transfer, "projections": written}


def test_logarithms_under_an_exponential_become_a_division():
    top, bottom = ({"from": "image", "weights": w, "transfer": "log", "gain": g} for w, g in ((1, 1), (2, -1)))
    program = after("simplify", feature("ratio", "exp", top=top, bottom=bottom))
    assert values(program)["base.ratio"] == "(max(1e-30, base.image[t]) / max(1e-30, (2 * base.image[t])))"


def test_a_rim_of_zeros_is_trimmed():
    program = after("simplify", feature("edge", p={"from": "image", "weights": [[0, 0, 0], [0, 1, 2], [0, 0, 0]]}))
    assert values(program)["base.edge"] == "window(fixed * base.image[t], 1x2)"


def test_an_update_runs_only_at_the_steps_that_reach_an_output():
    late = {"from": "early", "weights": 1, "access": "buffered"}
    program = after("prune", feature("unused", p="image"), feature("early", p="image"), feature("out", p=late))
    active = {u.title: u.active.substitute({"return_state": 0}).bare() for u in program.forward}
    assert "base.unused" not in active
    assert active["base.early"] == "1 <= t && t <= steps - 1 && first_output <= t + 1"


STATE = feature("state", "sigmoid", input={"from": "image", "window": 3}, lateral={"from": "state", "window": 3})


def test_what_depends_on_the_input_alone_is_hoisted():
    program = after("hoist", STATE)
    assert "base.image" not in values(program)["base.state"]
    assert [t.name for t in program.tensors if t in program.varies] == ["base.image", "base.state invariant part 1"]


def test_a_derivative_comes_from_the_stored_activity_where_it_can():
    assert not any("sum" in name for name in values(after("differentiate", STATE, entry="gradient")))
    swish = {**STATE, "transfer": "x * sigmoid(x)"}
    assert "base.state sum 1" in values(after("differentiate", swish, entry="gradient"))


def test_biases_that_share_an_error_share_its_sum():
    projections = {name: p | {"bias": "learn"} for name, p in STATE["projections"].items()}
    program = after("merge", STATE | {"bias": "learn", "projections": projections}, entry="gradient")
    (biases,) = (c.title for c in program.weight_gradients if "bias" in c.title)
    assert set(biases.split(", ")) == {"base.state.bias", "base.state.input.bias", "base.state.lateral.bias"}


def test_pointwise_features_are_not_stored():
    program = after("merge", STATE, feature("twice", "2 * x", p="state"), feature("out", "tanh", p="twice"))
    assert [tensor.name for tensor in program.tensors] == ["base.image", "base.state", "base.state invariant part 1"]


def test_a_pyramid_takes_two_waves_a_step_and_two_steps_of_each_layer():
    *_, (_, program) = passes(load_network("data_matrix"), "run", (Int(216), Int(216)), lambda grid: True)
    waves = in_waves(program.forward, forward=True)
    assert waves.period == 2
    for schedule in (waves, in_order(program.forward)):
        assert {depth for tensor, depth in schedule.depth.items() if tensor.name.endswith(".state")} == {2}


def test_step_one_skips_a_state_of_zeros():
    program = after("skip zero state", STATE, entry="gradient")
    assert "base.state[t-1], 3x3, offset (-1, -1)) if (2 <= t) || (1 <= states_given))" in values(program)["base.state"]
    at_first = {g.title: g.active.substitute({"t": 1, "states_given": 0}).value for g in program.weight_gradients}
    assert at_first["base.state.lateral.weights"] == 0 != at_first["base.state.input.weights"]
    assert "states_given" not in str(after("skip zero state", STATE | {"initial": 0.5}, entry="gradient"))
