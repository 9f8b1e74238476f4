"""Tied weights: that they are the exact adjoint, and what is refused."""

import numpy as np
import pytest
from small_specs import errors_of, layer, spec_of

from napc import reference
from napc.spec import initial_parameters, load_network

TIED = {"from": "above.code", "weights": "transpose(above.code.up)"}
DOWN = "layers[0].features[2].projections.down"


def pair(up=None, down=None, scale=2, count=2, codes=3, size=(5, 7)):
    """`fine.f` reads `coarse.code` through the transpose of the projection by which that reads `fine.f`.

    They start from the inputs `x` and `y`, and each reads the other's start.
    """

    def feature(name, start, count, **projections):
        return {"name": name, "count": count, "initial": {"from": start}, "projections": projections}

    fine = [
        {"name": "x", "input": True, "count": count},
        {"name": "other", "input": True, "count": 2},
        feature("f", "x", count, down=TIED | {"access": "buffered"} | (down or {})),
    ]
    coarse = [
        {"name": "y", "input": True, "count": codes},
        feature("code", "y", codes, up={"from": "below.f", "access": "buffered"} | (up or {})),
    ]
    return {
        "napc": 1,
        "size": {"height": size[0], "width": size[1]},
        "steps": 1,
        "layers": [{"name": "fine", "features": fine}, {"name": "coarse", "scale": scale, "features": coarse}],
        "outputs": {"up": "coarse.code", "down": "fine.f"},
    }


def matrices(spec, size=None):
    """The links upward and downward, each as [source value, target value]."""
    network = load_network(spec)
    size = size or network.size
    cells = {name: layer.shape(size) for layer in network.layers for name in layer.features}
    shapes = {name: (feature.count, *cells[feature.name]) for name, feature in network.inputs.items()}

    def links(source, target):
        units = np.eye(np.prod(shapes[source])).reshape(-1, *shapes[source])
        inputs = {name: np.zeros((len(units), *shape)) for name, shape in shapes.items()} | {source: units}
        return reference.run(network, inputs, initial_parameters(network), 1, size)[target].reshape(len(units), -1)

    return links("x", "up"), links("y", "down")


def assert_adjoint(spec, size=None):
    upward, downward = matrices(spec, size)
    assert upward.any()
    np.testing.assert_array_equal(downward, upward.T)


@pytest.mark.parametrize("scale", [2, 3, "global"])
@pytest.mark.parametrize(
    "up",
    [
        {},
        {"window": 1},
        {"window": 4},
        {"window": [6, 3]},
        {"window": [2, 7], "offset": [3, -4]},
        {"weights": np.arange(-30, 24).reshape(3, 2, 3, 3)},
        {"weights": "binomial(4, 3)", "channelwise": False},
        {"weights": "0.5 - mean", "channelwise": False},
        {"from": ["below.other", "below.f[1]", "below.other[0]", "below.f[0]"], "window": 3},
        {"from": "below.f[1]"},
        {"from": ["below.other[0]", "below.f"], "channelwise": True},
    ],
    ids=lambda up: str(up)[:48],
)
def test_each_link_runs_the_other_way(up, scale):
    assert_adjoint(pair(up, scale=scale))


@pytest.mark.parametrize("up", [{"window": 3}, {"weights": "binomial(4)"}, {"weights": "mean"}])
@pytest.mark.parametrize("scale", [2, "global"])
def test_a_channelwise_projection_stays_channelwise_unless_told_otherwise(up, scale):
    for down, channelwise in [({}, True), ({"channelwise": False}, False)]:
        spec = pair(up | {"channelwise": True}, down, scale, count=3)
        assert load_network(spec).features["fine.f"].projections[0].channelwise == channelwise
        assert_adjoint(spec)


def test_a_slice_takes_its_own_channels_links():
    upward, downward = matrices(pair(down={"from": ["above.code[2]", "above.code[0]"]}))
    expected = upward.T.reshape(3, -1) * [[1], [0], [1]]
    np.testing.assert_array_equal(downward.reshape(3, -1), expected)


def test_other_features_of_the_same_width_may_stand_at_either_end():
    assert_adjoint(pair({"from": "below.x", "window": 3}, {"from": "above.y"}))


def test_the_window_is_the_smallest_that_holds_every_link():
    def geometry(**up):
        down = load_network(pair(up)).features["fine.f"].projections[0]
        return down.window, down.offset

    assert geometry() == ((1, 1), (0, 0))
    assert geometry(window=[6, 3]) == ((3, 2), (-1, 0))


def test_only_a_sum_over_a_whole_layer_leaves_the_size_free():
    def spec(weights):
        return pair({"weights": weights, "channelwise": False}, scale="global")

    assert [load_network(spec(weights)).tied for weights in (0.5, "mean", "learn")] == [False, True, True]
    assert_adjoint(spec(0.5), (6, 2))


def test_the_parameter_is_the_forward_projections_and_the_rest_is_its_own():
    network = load_network(pair({"gain": "learn"}, {"bias": "learn"}))
    assert {name: parameter.shape for name, parameter in network.parameters.items()} == {
        "fine.f.down.bias": (2, 2, 2),
        "coarse.code.up.weights": (3, 2, 2, 2),
        "coarse.code.up.gain": (3,),
    }
    upward, downward = matrices(pair({"gain": 4}, {"gain": -2}))
    np.testing.assert_array_equal(downward / -2, upward.T / 4)


def repeated(when):
    projections = {
        "up": {"from": "below.f", "window": "2 + level", "when": f"level > 0 and {when}"},
        "down": {"from": "above.f", "weights": " transpose( above.f.up ) "},
        "image": {"from": "camera.image", "weights": 1},
    }
    return spec_of(layer("l", feature={"count": "level + 1", "projections": projections}, repeat=3))


def test_each_copy_of_a_repeated_layer_is_tied_to_the_one_above():
    network = load_network(repeated(1))
    down = {f.name: p.weights for f in network.features.values() for p in f.projections if p.name == "down"}
    assert {name: (weights.parameter.name, weights.shape) for name, weights in down.items()} == {
        "l0.f": ("l1.f.up.weights", (2, 2, 1, 2, 2, 2)),
        "l1.f": ("l2.f.up.weights", (2, 2, 2, 3, 3, 3)),
    }
    (error,) = errors_of(repeated("level < 2"))
    assert error.endswith("l2.f.up is left out of its layer; leave this projection out too, with `when`")


@pytest.mark.parametrize(
    ("up", "down", "where", "message"),
    [
        ({}, {"weights": "transpose(code.up)"}, "weights", '"code.up" is not a projection; write transpose(layer.'),
        ({}, {"weights": "transpose(corse.code.up)"}, "weights", 'there is no layer "corse"; did you mean "coarse"?'),
        ({}, {"weights": "transpose(below.code.up)"}, "weights", 'there is no layer below "fine"'),
        ({}, {"weights": "transpose(above.cod.up)"}, "weights", 'layer "coarse" has no feature "cod"; did you mean'),
        ({}, {"weights": "transpose(above.code.upp)"}, "weights", 'coarse.code has no projection "upp"; did you mean'),
        ({}, {"weights": "transpose(above.y.up)"}, "weights", 'coarse.y has no projection "up"'),
        ({}, {"weights": "transpose(fine.f.down)"}, "weights", 'fine.f.down does not lead to the scale of "coarse"'),
        ({}, {"weights": "-transpose(above.code.up)"}, "weights", "stands alone, as a projection's `weights`; scale"),
        ({}, {"weights": {"learn": TIED["weights"]}}, "weights.learn", "transpose(...) stands alone"),
        ({}, {"from": "other"}, "weights", 'coarse.code.up does not lead to the scale of "fine", which this reads'),
        ({}, {"from": "above.y[0]"}, "from", "the transpose of coarse.code.up reads 3 channels, not 1; read coarse."),
        ({}, {"window": 3}, "window", "tied weights follow the forward projection; remove `window`"),
        ({}, {"offset": 0}, "offset", "remove `offset`"),
        ({}, {"shared": True}, "shared", "remove `shared`"),
        ({}, {"sign": "positive"}, "sign", "remove `sign`"),
        ({}, {"channelwise": True}, "channelwise", "does not join each channel k to channel k; remove this"),
        ({"from": "y"}, {}, "weights", 'coarse.code.up does not come from the scale of "fine"; name a projection'),
        (
            {"from": "below.x[0]"},
            {},
            "weights",
            "coarse.code.up does not read fine.f, and its sources' channels number 1, not 2",
        ),
        ({"from": ["below.f", "below.f[0]"]}, {}, "weights", "coarse.code.up reads a channel of fine.f twice"),
        (
            {"from": ["below.f", "below.x[0]"], "pool": "max", "channelwise": True},
            {},
            "weights",
            "coarse.code.up takes a maximum, and has no weights to transpose",
        ),
    ],
)
def test_faulty_ties(up, down, where, message):
    (error,) = errors_of(pair(up, down))
    assert error.startswith(f"{DOWN}.{where}: ")
    assert message in error


def test_a_fault_in_the_forward_projection_is_reported_once():
    (error,) = errors_of(pair({"window": 0}))
    assert error.startswith('layers[1].features[1].projections.up.window: "window" is 0')
