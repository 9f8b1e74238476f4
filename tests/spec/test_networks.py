"""Layers, sources, geometry and values: what a spec resolves to, and what is refused."""

import subprocess
import sys

import jsonschema
import numpy as np
import pytest
from small_specs import errors_of, layer, one_projection, projection_of, spec_of

from napc.spec import load_network
from napc.spec.algebra import Var, evaluate
from napc.spec.network import Source
from napc.spec.schema import SCHEMA

FEATURE = "layers[1].features[0]"


def test_the_books_parameter_counts():
    def count(name, suffix=""):
        return sum(np.prod(p.shape) for n, p in load_network(name).parameters.items() if n.endswith(suffix))

    assert count("super_resolution") == 235
    assert (count("data_matrix", "weights"), count("data_matrix", "bias")) == (11_910, 30)


@pytest.mark.parametrize(
    ("name", "tied"),
    [
        ("contrast_norm", False),
        ("data_matrix", False),
        ("super_resolution", False),
        ("face_localization", True),
        ("reconstruction", True),
    ],
)
def test_shipped_specs_load_without_warnings(name, tied):
    network = load_network(name)
    assert (network.name, network.tied, network.warnings) == (name, tied, ())


def test_a_repeat_doubles_the_scale_and_drops_what_has_no_source():
    projections = {
        "down": {"from": "below.f", "when": "level > 0"},
        "up": {"from": "above.f"},
        "never": {"from": "nowhere", "gain": "1/0", "when": False},
        "image": {"from": "camera.image"},
    }
    feature = {"count": "2**level", "projections": projections, "combine": "image * (1 + up) + down + never"}
    network = load_network(spec_of(layer("l", feature=feature, scale=3, repeat=3)))
    assert [(x.name, x.scale, x.repeat_of) for x in network.layers[1:]] == [
        ("l0", 3, "l"),
        ("l1", 6, "l"),
        ("l2", 12, "l"),
    ]
    features = [network.features[name] for name in network.order]
    assert [f.count for f in features] == [1, 2, 4]
    assert [[p.name for p in f.projections] for f in features] == [
        ["up", "image"],
        ["down", "up", "image"],
        ["down", "image"],
    ]
    assert features[2].combine == Var("image") + Var("down")


def test_a_fault_in_a_repeated_layer_is_reported_once():
    (error,) = errors_of(spec_of(layer("l", {"from": "g"}, repeat=4)))
    assert error == f'{FEATURE}.projections.p.from: layer "l0" has no feature "g"; choose from f'


@pytest.mark.parametrize(
    ("order", "access", "delayed"),
    [
        (["a", "b"], {}, [False, False, True]),
        (["b.f", "camera", "a"], {}, [False, True, True]),
        (["a", "b"], {"access": "buffered"}, [True, True, True]),
    ],
)
def test_a_source_is_delayed_by_order_and_access(order, access, delayed):
    projections = {f"p{i}": {"from": s} | access for i, s in enumerate(["camera.image", "a.f", "f"])}
    network = load_network(spec_of(layer("a"), layer("b", feature={"projections": projections}), order=order))
    assert [p.sources[0].delayed for p in network.features["b.f"].projections] == delayed


def test_slices_and_joined_sources():
    spec = one_projection({"from": ["below.image[n]", "camera.image[0:n + 1]"]}, channels=4, constants={"n": 2})
    assert projection_of(spec).sources == (Source("camera.image", 2, 3), Source("camera.image", 0, 3))


def test_a_border_is_the_features_else_the_layers_else_the_specs():
    layers = layer("a"), layer("b", border="1/2"), layer("c", feature={"border": "zero"}, border="edge")
    network = load_network(spec_of(*layers, border="fade"))
    assert [network.features[name].border for name in network.order] == ["fade", 0.5, 0.0]


def test_names_that_would_collide_if_joined_stay_distinct():
    network = load_network(spec_of(layer("a", feature={"name": "b_c"}), layer("a_b", feature={"name": "c"})))
    assert list(network.parameters) == ["a.b_c.p.weights", "a_b.c.p.weights"]


@pytest.mark.parametrize(
    ("scale", "keys", "expected"),
    [
        (1, {}, ("lateral", (1, 1), (1, 1), (0, 0))),
        (1, {"window": [4, 3]}, ("lateral", (1, 1), (4, 3), (-2, -1))),
        (3, {}, ("forward", (3, 3), (3, 3), (0, 0))),
        (2, {"weights": "binomial(5)"}, ("forward", (2, 2), (5, 5), (-2, -2))),
        (2, {"weights": [[1, 2]], "offset": 1}, ("forward", (2, 2), (1, 2), (1, 1))),
        ("global", {}, ("forward", (4, 6), (4, 6), (0, 0))),
    ],
)
def test_default_windows_and_offsets(scale, keys, expected):
    p = projection_of(one_projection(keys, scale=scale))
    assert (p.direction, p.ratio, p.window, p.offset) == expected


@pytest.mark.parametrize(
    ("keys", "weight"),
    [
        ({"weights": "2 * mean"}, 0.2),
        ({"weights": 3}, 3),
        ({"weights": "learn"}, None),
        ({"weights": {"learn": "mean"}}, None),
        ({"weights": "binomial(4, 6)"}, None),
        ({"weights": "mean", "window": 2}, None),
        ({"weights": "mean", "offset": 1}, None),
    ],
)
def test_only_a_uniform_projection_to_a_global_layer_leaves_the_size_free(keys, weight):
    spec = one_projection(keys, scale="global")
    projection = projection_of(spec)
    assert load_network(spec).tied == (projection.uniform is None) == (weight is None)
    if weight is not None:
        assert evaluate(projection.uniform, {"mean": 0.1}) == weight
        assert projection.weights.fixed.tolist() == [[[[[[1]]]]]]


@pytest.mark.parametrize(
    ("keys", "weights", "bias", "tied"),
    [
        ({}, (4, 6), (1, 1), True),
        ({"shared": True, "bias": "learn"}, (1, 1), (1, 1), False),
        ({"weights": 0.5, "bias": [1]}, (1, 1), (1, 1), False),
        ({"weights": 0.5, "bias": "learn"}, (1, 1), (4, 6), True),
        ({"weights": np.ones((6, 1, 1, 1, 1))}, (4, 6), (1, 1), True),
    ],
)
def test_phase_axes_from_a_global_layer_tie_the_size(keys, weights, bias, tied):
    above = layer("all", {"weights": "mean"}, scale="global")
    spec = spec_of(layer("top", {"from": "above.f"} | keys, scale=1), above)
    p = projection_of(spec)
    assert (p.weights.shape[:2], p.bias.shape[:2], load_network(spec).tied) == (weights, bias, tied)


def test_large_fixed_values_take_no_memory():
    spec = one_projection({"weights": "binomial(9)", "channelwise": False}, {"count": 1000}, channels=1000)
    weights = projection_of(spec).weights.fixed
    assert (weights.shape, weights.strides[2:4]) == ((1, 1, 1000, 1000, 9, 9), (0, 0))


@pytest.mark.parametrize(
    ("keys", "where", "message"),
    [
        ({"from": "camra.image"}, "from", 'there is no layer "camra"; did you mean "camera"?'),
        ({"from": "image"}, "from", 'layer "top" has no feature "image"; did you mean "camera.image"?'),
        ({"from": "above.f"}, "from", 'there is no layer above "top"'),
        ({"from": "a.b.c"}, "from", '"a.b.c" is not a source; write feature, layer.feature,'),
        ({"from": "f[2]"}, "from", '"f[2]" is not within the channels of top.f, which has 2'),
        ({"from": "f[-1]"}, "from", '"f[-1]" is not within the channels'),
        ({"from": "f[1:1]"}, "from", '"f[1:1]" is not within the channels'),
        ({"from": ["f", "camera.image"]}, "from", "these sources are in different layers"),
        ({"from": ["f"] * 1025}, "from", "this list passes the limit of 1,024 sources"),
        ({"from": "f", "access": "direct"}, "access", "top.f cannot read top.f directly"),
        (
            {"channelwise": True},
            "channelwise",
            "`channelwise` needs as many source channels as the feature has, 2",
        ),
        (
            {"weights": 1},
            "weights",
            "these weights have no channel axes, so they could copy the 3 channels or sum",
        ),
        ({"weights": {"learn": "binomial(3)"}}, "weights.learn", "these weights have no channel axes"),
        ({"weights": [1, 2, 1]}, "weights", "a flat list of weights could be a row, a column or channels"),
        ({"weights": ["binomial(3)"] * 3}, "weights", "a flat list of weights could be"),
        ({"weights": [[[1]]], "window": 3}, "window", "the window is 3x3, but the weights are 1x1"),
        (
            {"weights": [[[1]], [[1]]]},
            "weights",
            "a value of shape [2, 1, 1] does not broadcast to [2, 3, 1, 1]",
        ),
        ({"weights": [[1, 2], [3]]}, "weights[1]", "this is not a list of 2, as the first at its depth is"),
        ({"weights": [[]]}, "weights[0]", "this list is empty"),
        ({"weights": [[[-1]]], "sign": "positive"}, "weights", "some of these weights are not positive"),
        ({"bias": [1, True]}, "bias[1]", "expected a number or an expression, not true"),
        ({"bias": [[1, 2]]}, "bias", "a value of shape [1, 2] does not broadcast to [2]"),
        ({"bias": {1, 2}}, "bias", "a spec cannot hold a set"),
        (
            {"window": 10**9},
            "window",
            '"window" is 1000000000; use a whole number from 1 to the limit of 1,024',
        ),
        ({"window": [3, "5/2"]}, "window[1]", '"window" is 2.5; use a whole number'),
        ({"offset": 10**9}, "offset", '"offset" is 1000000000; use a whole number from -65,536 to the limit'),
    ],
)
def test_faulty_projections(keys, where, message):
    (error,) = errors_of(one_projection(keys, {"count": 2}, channels=3))
    assert error.startswith(f"{FEATURE}.projections.p.{where}: {message}")


def many(kind, n):
    return [{"name": f"n{i}"} | kind for i in range(n)]


READER = {"projections": {"p": {"from": "camera.image"}}}
INPUT = {"name": "image", "input": True}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (spec_of(layer("below"), layer()), 'layers[1].name: a layer cannot be named "below"'),
        (spec_of(layer("a1"), layer("a", repeat=2)), 'layers[2].name: there is already a layer "a1"'),
        (
            spec_of(layer("a", scale="global"), layer("b")),
            "layers[2]: a layer above a global one has no default",
        ),
        (spec_of(layer(scale="globl")), 'layers[1].scale: unknown scale "globl"; did you mean "global"?'),
        (spec_of(layer(scale=0)), 'layers[1].scale: "scale" is 0; use a whole number from 1'),
        (
            spec_of(layer("a"), layer("b", {"from": "a.f"}, scale=3)),
            'the scales of "a" (2) and "b" (3) do not',
        ),
        (
            spec_of(layer("l", {"from": "l.f"}, repeat=2)),
            'layer "l" is repeated; name one of its copies: l0, l1',
        ),
        (spec_of(layer(features=many(READER, 1) * 2)), 'layer "top" already has a feature "n0"'),
        (spec_of(layer(features=[INPUT])), 'there is already an input "image", camera.image; rename one'),
        (
            spec_of(layer(features=[INPUT | {"name": "i"}], repeat=2)),
            "top0.i; move it out of the repeated layer",
        ),
        (spec_of(layer(feature={"input": True})), f"{FEATURE}.projections: an input is clamped"),
        (spec_of(layer(features=[{"name": "f"}])), f'{FEATURE}.name: feature "f" reads nothing'),
        (spec_of(layer(), layers=[layer("top", {"from": "f"})]), "layers: the network has no input"),
        (spec_of(layer(), border="warp"), 'border: unknown border "warp"; did you mean "wrap"?'),
        (spec_of(layer(feature={"combine": "p * q"})), f'{FEATURE}.combine: in "p * q": unknown name "q"'),
        (spec_of(layer(feature={"range": [1, 1]})), f"{FEATURE}.range: the range [1, 1] is empty"),
        (spec_of(layer(feature={"initial": {"from": "f"}})), "top.f is not an input"),
        (
            spec_of(
                layer(
                    features=[
                        INPUT | {"name": "i", "count": 2},
                        *many(READER | {"initial": {"from": "i"}}, 1),
                    ]
                )
            ),
            "top.i has a count of 2, and top.n0 of 1; give them the same count",
        ),
        (spec_of(layer("a"), layer("b"), order=["b"]), "order: `order` leaves out a.f"),
        (spec_of(layer(), order=["top", "top.f"]), "order[1]: `order` names top.f a second time"),
        (spec_of(layer(), order=["top", "camera.image"]), "order[1]: camera.image is an input"),
        (spec_of(layer(), outputs={"o": "f"}), 'outputs.o: "f" is not a source; write layer.feature'),
        (spec_of(layer(), outputs={"o": "above.f"}), "outputs.o: an output has no layer above it"),
        (spec_of(layer(), outputs={True: "top.f"}), "outputs: the key True is not text; put it in quotes"),
        (spec_of(layer(), size={"height": 10**9, "width": 1}), "from 1 to the limit of 65,536"),
        (spec_of(layer(), steps=10**9), "from 1 to the limit of 100,000"),
        (spec_of(layer(feature={"count": 10**9})), "from 1 to the limit of 16,384"),
        (spec_of(layer(repeat=10**9)), "from 1 to the limit of 24"),
        (spec_of(layer(scale=4, repeat=24)), "the scale doubles past the limit of 16,777,216"),
        (spec_of(*(layer(f"l{i}_", scale=1, repeat=24) for i in range(11))), "the limit of 256 layers"),
        (spec_of(layer(features=many(READER, 200), scale=1, repeat=24)), "the limit of 4,096 features"),
        (
            spec_of(layer(feature={"projections": {f"p{i}": {"from": "f"} for i in range(700)}}, scale=1, repeat=24)),
            "the limit of 16,384 projections",
        ),
        (
            one_projection({"window": 1000}, {"count": 1000}),
            "the network passes the limit of 268,435,456 weights",
        ),
        (one_projection({"weights": np.zeros((1001, 1000))}), "the spec expands past the limit of 1,000,000"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_faulty_networks(spec, message):
    (error,) = errors_of(spec)
    assert message in error


def test_a_mapping_that_holds_itself():
    spec = one_projection()
    spec["train"] = spec
    (error,) = errors_of(spec)
    assert "nested deeper than the limit of 32 levels" in error


def test_train_and_layout_pass_through_as_copies():
    train = {"rate": np.float32(0.5), "patch": (1, 2)}
    network = load_network(one_projection(train=train, layout={"cpu": {"plan": "sweep"}}))
    assert (network.train, network.layout) == ({"rate": 0.5, "patch": [1, 2]}, {"cpu": {"plan": "sweep"}})


def test_an_output_that_the_input_reaches_too_late():
    layers = layer("a"), layer("b", {"from": "a.f"}), layer("c", {"from": "b.f"})
    assert load_network(spec_of(*layers, order=["c", "b", "a"], steps=2)).warnings == (
        'outputs.out: warning: no input reaches output "out" by step 2; '
        "it takes 3 steps, so raise `steps` or change `order`",
    )
    assert load_network(spec_of(*layers, order=["c", "b", "a"], steps=3)).warnings == ()
    assert load_network(spec_of(*layers)).warnings == ()


def test_an_output_that_no_input_reaches():
    (warning,) = load_network(one_projection({"from": "f"})).warnings
    assert warning.endswith('reaches output "out"; add a projection that leads from an input to top.f')


def test_a_first_frame_counts_as_reaching():
    assert load_network(one_projection({"access": "buffered"})).warnings == ()
    state = {"name": "f", "initial": {"from": "i"}, "projections": {"p": {"from": "f"}}}
    assert load_network(spec_of(layer(features=[INPUT | {"name": "i"}, state]))).warnings == ()


def test_the_schema_is_valid_and_describes_every_key():
    jsonschema.Draft7Validator.check_schema(SCHEMA)
    for part in [SCHEMA, *SCHEMA["definitions"].values()]:
        assert all(key["description"] for key in part.get("properties", {}).values())


def test_slow_imports_wait_until_they_are_needed():
    program = """if True:
        import sys
        from napc.spec import algebra, find_spec, load_network, network
        path = find_spec("contrast_norm")
        print("yaml" in sys.modules)
        load_network(path)
        print("jsonschema" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["False", "False"]
