"""The words that go beyond the book: what they become in a network, and how their misuse is explained."""

import numpy as np
import pytest
from small_specs import errors_of, layer, one_projection, projection_of, spec_of

from napc.spec import load_network
from napc.spec.network import Normalize, Source


def with_features(*features, channels=4, **top):
    spec = spec_of({"name": "top", "scale": 1, "features": list(features)}, **top)
    spec["layers"][0]["features"][0]["count"] = channels
    return spec


def feature(name="f", count=4, **projections):
    return {"name": name, "count": count, "projections": projections}


IMAGE = {"from": "camera.image"}


@pytest.mark.parametrize(("source", "channelwise"), [("camera.image", True), ("camera.image[2]", False)])
def test_a_copy_is_its_long_form(source, channelwise):
    long = {"from": source, "weights": 1, "channelwise": channelwise}
    networks = [load_network(with_features(feature(copy=copy, learned=IMAGE))) for copy in (source, long)]
    assert repr(networks[0]) == repr(networks[1])


def test_a_slice_may_leave_out_its_ends():
    projection = projection_of(with_features(feature(p=["camera.image[3:]", "camera.image[:3]"])))
    assert [(source.start, source.stop) for source in projection.sources] == [(3, 4), (0, 3)]


def test_a_dilated_window_is_centred():
    assert projection_of(one_projection({"window": [3, 4], "dilation": [2, 3]})).offset == (-2, -5)
    assert projection_of(one_projection({"window": 3, "dilation": 3}, scale=2)).offset == (-3, -3)


def test_groups_shape_the_weights_and_the_fan_in():
    network = load_network(one_projection({"groups": 2, "window": 3}, {"count": 6}, channels=4))
    (parameter,) = network.parameters.values()
    assert (parameter.shape, parameter.fan_in) == ((6, 2, 3, 3), 18)
    assert projection_of(one_projection({"groups": 4}, {"count": 4}, channels=4)).channelwise


@pytest.mark.parametrize("weights", [0, {"learn": 0}])
def test_zero_weights_suit_any_channels(weights):
    assert projection_of(one_projection({"weights": weights}, {"count": 3}, channels=2)).weights.shape[2:4] == (3, 2)


def test_sobel():
    across, down = (projection_of(one_projection({"weights": f"sobel({a})"})).weights.fixed.squeeze() for a in (0, 90))
    assert (8 * across).tolist() == [[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]
    assert np.array_equal(down, across.T)


def test_features_may_take_each_others_weights():
    first = feature("a", own=IMAGE | {"window": 3}, other=IMAGE | {"weights": "same(top.b.own)"})
    second = feature("b", other=IMAGE | {"weights": "same(top.a.own)", "dilation": 2}, own=IMAGE)
    network = load_network(with_features(first, second))
    assert {name: p.fan_in for name, p in network.parameters.items()} == {
        "top.a.own.weights": 40,
        "top.b.own.weights": 40,
    }
    assert network.features["top.b"].projections[0].offset == (-2, -2)


def test_the_levels_of_a_repeated_layer_share_weights():
    state = feature(count=2, lateral={"from": "f", "window": 3, "weights": "same(level0.f.lateral)"}, input=IMAGE)
    network = load_network(spec_of({"name": "level", "repeat": 3, "features": [state]}))
    assert [name for name in network.parameters if "lateral" in name] == ["level0.f.lateral.weights"]


def test_a_random_feature_is_an_input_that_may_be_left_out():
    features = [{"name": "dice", "random": "normal"}, feature(count=1, p="dice")]
    network = load_network(spec_of({"name": "level", "repeat": 2, "features": features}))
    assert (list(network.inputs), list(network.random_inputs)) == (["image"], ["dice0", "dice1"])
    assert network.order == ("level0.f", "level1.f")


def test_masks_normalisation_and_parameters():
    keys = {"where": "late", "normalize": True, "parameters": {"slope": {"learn": 0.25}, "fixed": [1, 2, 3, 4]}}
    spec = with_features(feature(p=IMAGE) | keys, feature("late", 1, p=IMAGE), precision="bfloat16")
    network = load_network(spec)
    assert network.features["top.f"].where == Source("top.late", 0, 1, delayed=True)
    assert network.features["top.f"].normalize == Normalize(1, "cells", 1e-5)
    assert network.parameters["top.f.slope"].start.tolist() == [0.25] * 4
    assert "top.f.fixed" not in network.parameters
    assert network.precision == "bfloat16"


def test_a_network_keeps_its_text_and_what_was_set(tmp_path):
    network = load_network(one_projection(constants={"a": 1, "b": 2}), {"b": 5})
    (path := tmp_path / "network.yaml").write_text(network.text)
    again = load_network(path, network.constants)
    assert (again.text, again.constants) == (network.text, {"b": 5})


@pytest.mark.parametrize(
    ("projection", "keys", "message"),
    [
        ("camera.image[0:2]", {}, "a copy needs as many source channels as the feature has, 4, or one, not 2"),
        (IMAGE | {"groups": 3}, {}, "3 groups do not divide both the 4 source channels and the feature's 4"),
        (IMAGE | {"groups": 2, "channelwise": True}, {}, "makes each channel a group; remove `groups`"),
        (IMAGE | {"groups": 2, "weights": 1}, {}, "these weights have no channel axes"),
        (IMAGE | {"dilation": 0}, {}, '"dilation" is 0; use a whole number from 1'),
        (IMAGE | {"dilation": 1024, "window": [1, 99]}, {}, "spans 1x100,353 cells, which passes the limit"),
        (IMAGE | {"weights": "bilinear"}, {}, "bilinear weights enlarge a layer; read a coarser one"),
        (IMAGE | {"weights": "same(top.f.p)"}, {}, "these weights are tied to themselves, by way of top.f.p"),
        (IMAGE | {"weights": "same(top.f.q)"}, {}, 'top.f has no projection "q"'),
        (IMAGE, {"where": "camera.image"}, 'a mask is one channel, and this is 4; pick one, as in "camera.image[0]"'),
        (IMAGE, {"normalize": {"groups": 3}}, "3 groups do not divide the feature's 4 channels"),
        (IMAGE, {"normalize": {"epsilon": -1}}, "epsilon is -1; use a small number above 0"),
        (IMAGE, {"normalize": True, "update": "scan", "count": 1}, "one at a time cannot be normalised"),
        (IMAGE, {"parameters": {"p": 1}}, '"p" already means something in this feature; rename it'),
        (IMAGE, {"random": "uniform"}, "a random feature is drawn, so it has no `projections`"),
        (IMAGE | {"window": "3x5"}, {}, '"3x5" is not how a pair is written; write `window: [3, 5]`'),
        (IMAGE | {"offset": "(-1, 2)"}, {}, "write `offset: [-1, 2]`"),
        (IMAGE | {"kernel_size": 3}, {}, 'unknown key "kernel_size"; did you mean "window"?'),
        (IMAGE | {"stride": 2}, {}, "a stride is the ratio of two layers' `scale`"),
        (IMAGE | {"border": "circular"}, {}, 'unknown border "circular"; did you mean "wrap"?'),
        (IMAGE | {"pool": "avg"}, {}, "for an average, write `weights: mean`"),
        (IMAGE | {"shared": "yes"}, {}, 'not "yes"; write true'),
        ({"from": "a, b"}, {}, "join sources in a list, as in [a, b]"),
        (IMAGE, {"bias": True}, "write `learn` for a parameter, or leave the key out"),
        (IMAGE, {"transfer": "2x"}, "write a product with *, as in 2 * x"),
        (IMAGE, {"transfer": "x \N{MINUS SIGN} 1"}, "type a plain -"),
        (IMAGE, {"count": "1,000"}, "write 1000 for thousands"),
        (IMAGE, {"where": "image > 0.5"}, "compute that in a feature of its own"),
    ],
)
def test_a_fault_gets_its_fix(projection, keys, message):
    (error,) = errors_of(with_features(feature(p=projection) | keys))
    assert message in error


def test_faults_between_layers():
    (error,) = errors_of(spec_of({"name": "top", "features": [feature(count=1, p="camera.image")]}))
    assert "a copy cannot read a finer layer" in error
    (error,) = errors_of(spec_of(layer(feature={"where": "camera.image"})))
    assert "a mask has the scale of its feature" in error
    (error,) = errors_of(with_features(feature("a", p=IMAGE), feature(count=2, p=IMAGE | {"weights": "same(top.a.p)"})))
    assert "top.a.p leads from 4 channels to 4, and this from 4 to 2" in error


def test_a_product_as_a_window_keeps_its_meaning_with_a_warning():
    network = load_network(one_projection({"window": "3*3", "offset": "1 -2"}))
    (projection,), (warning,) = network.features["top.f"].projections, network.warnings
    assert (projection.window, projection.offset) == ((9, 9), (-1, -1))
    assert warning.endswith('"3*3" is a product, 9 each way; for rows and columns, write `window: [3, 3]`')


def test_a_long_row_of_ties_is_refused():
    ties = {f"p{n}": IMAGE | {"weights": f"same(top.f.p{n + 1})"} for n in range(500)}
    assert "ties lead to ties past the limit of 32" in errors_of(with_features(feature(**ties, p500=IMAGE)))[0]
