"""Words that become several updates or few windows, at sizes that the random specs do not reach."""

import numpy as np
import pytest
from test_random_specs import check_network

import napc
from napc import reference
from napc.ir.pipeline import build_program
from napc.ir.program import HEIGHT, WIDTH
from napc.ir.window import Window
from napc.spec import load_network
from plans import CPU_PLANS, compile_plan, one_layer

ENDS = ["cpu", "cuda-sim"]
HIDDEN = {"name": "hidden", "count": 72, "transfer": "tanh", "projections": {"p": {"from": "image"}}}


def windows_of(spec, entry="run"):
    program = build_program(load_network(spec), entry, (HEIGHT, WIDTH), lambda grid: True)
    return [node for update in program.updates for node in update.nodes if isinstance(node, Window)]


def reader(projection, count=1):
    return {"name": "reader", "count": count, "projections": {"p": projection}}


MANY_SOURCES = {
    "shuffled": reader({"from": [f"hidden[{7 * n % 72}]" for n in range(72)], "window": 2}),
    "gaps": reader({"from": [f"hidden[{n}]" for n in [*range(1, 72, 2), 5]], "window": 2}),
    "repeated": reader({"from": ["hidden[3]", "image"] * 20, "window": 2, "border": 0.5}),
    "copied": reader([f"hidden[{7 * n % 72}]" for n in range(40)], 40),
}


@pytest.mark.parametrize("name", MANY_SOURCES)
def test_many_sources_share_few_windows(name):
    assert len(windows_of(one_layer(HIDDEN, MANY_SOURCES[name]))) < 12


def test_many_sources_and_groups():
    grouped = [reader({"from": ["hidden[0:31]", "hidden[40:45]"], "groups": 3, "window": 2}, 12)]
    grouped += [reader({"from": "hidden[0:6]", "groups": 6, "window": [1, 2]}, 18)]
    features = [feature | {"name": f"f{n}"} for n, feature in enumerate([*MANY_SOURCES.values(), *grouped])]
    network = load_network(one_layer(HIDDEN, *features, outputs={f["name"]: f"base.{f['name']}" for f in features}))
    check_network(network, 0, "cpu", "columns")


def test_groups_waste_no_products():
    windows = windows_of(one_layer(HIDDEN, reader({"from": "hidden", "groups": 3, "window": 3}, 24)))
    assert sum(w.channels * w.products for w in windows if w.axes[0].taps == 3) == 24 * 24 * 9


def steep(scale, **keys):
    spec = one_layer(reader({"from": "top.code", "shared": True, "window": 2}), steps=2, **keys)
    code = {"name": "code", "count": 2, "projections": {"p": {"from": "base.image", "window": 2, "offset": 1}}}
    spec["layers"].append({"name": "top", "scale": scale, "features": [code]})
    return spec


def test_a_large_ratio_is_crossed_in_stages():
    assert max(window.weights.array.size for window in windows_of(steep(2048), "gradient")) < 10_000
    check_network(load_network(steep(37 * 2, height=80, width=150)), 0, "cpu", "columns")


def test_the_maximum_of_a_layer_of_any_size():
    spec = one_layer(outputs={"out": "top.most"})
    most = {"name": "most", "projections": {"p": {"from": "base.image", "pool": "max"}}}
    spec["layers"].append({"name": "top", "scale": "global", "features": [most]})
    net = napc.compile(spec, "cpu")
    for shape in [(1, 1), (3, 1030), (270, 5)]:
        image = -1 - np.random.default_rng(0).random(shape, np.float32)
        places = np.sort(np.random.default_rng(1).integers(image.size, size=4))
        image.flat[places] = -0.5
        outputs, pullback = net.vjp({"image": image})
        assert outputs["out"].item() == -0.5
        assert np.flatnonzero(pullback({"out": np.ones((1, 1))})[1]["image"]).tolist() == [places[0]]


@pytest.mark.parametrize("backend", ENDS)
def test_normalisation_survives_a_large_mean(backend):
    spec = one_layer(reader("image") | {"normalize": True})
    image = np.random.default_rng(0).normal(300, 1, (150, 200)).astype(np.float32)
    found = napc.compile(spec, backend).run({"image": image})["out"]
    assert found.std(dtype=float) == pytest.approx(1, abs=1e-4)
    assert found.mean(dtype=float) == pytest.approx(0, abs=2e-3)


@pytest.mark.parametrize(("backend", "plan"), [*CPU_PLANS, ("cuda-sim", "tiled")])
def test_every_plan_draws_the_same_numbers(backend, plan):
    features = [{"name": "uniform", "random": "uniform", "count": 3}, {"name": "normal", "random": "normal"}]
    outputs = {name: f"base.{name}" for name in ("uniform", "normal")}
    network, inputs = load_network(one_layer(*features, outputs=outputs)), {"image": np.zeros((19, 1, 5, 21))}
    expected = reference.run(network, inputs, {}, 3, seed=2**32 - 1)
    net = compile_plan(network, backend, plan)
    found = net.run(inputs, 3, every_step=True, seed=2**32 - 1)
    np.testing.assert_array_equal(found["uniform"], expected["uniform"])
    np.testing.assert_allclose(found["normal"], expected["normal"], atol=1e-5)
    assert (net.run(inputs | {"normal": inputs["image"] + 2})["normal"] == 2).all()


@pytest.mark.parametrize("backend", ENDS)
def test_an_untaken_branch_adds_nothing_to_a_gradient(backend):
    slopes = {
        "x**0.5 if x > 0 else 0": [0, 0, 0.25],
        "1 / x if x > 0 else 0": [0, 0, -0.0625],
        "(x**0.5 if x > 0 else 0) + (2 * x**0.5 if x > 1 else x)": [1, 1, 0.75],
        "x and x * (1 / x) ** 2": [-1, 0, -0.0625],
        "min(1, 1 / x)": [-1, 0, -0.0625],
    }
    features = [reader("image") | {"name": f"f{n}", "transfer": text} for n, text in enumerate(slopes)]
    # The NaN lies in another feature, which a learned window reads behind an `if` and behind a mask.
    learned = {"from": "root", "weights": {"learn": 3}}
    features += [
        reader("image") | {"name": "root", "transfer": "x**0.5"},
        reader("image") | {"name": "valid", "transfer": "x > 0"},
        {"name": "f5", "combine": "p if valid else 0", "projections": {"p": learned, "valid": "valid"}},
        reader(learned) | {"name": "f6", "where": "valid", "transfer": "square"},
    ]
    net = napc.compile(one_layer(*features, outputs={f"f{n}": f"base.f{n}" for n in range(7)}), backend)
    _, pullback = net.vjp({"image": np.float32([[-1, 0, 4]])})
    for n, slope in enumerate([*slopes.values(), [0, 0, 0.75], [0, 0, 9]]):
        parameters, inputs = pullback({f"f{n}": np.ones((1, 3))})
        assert inputs["image"].ravel().tolist() == pytest.approx(slope), n
        assert [gradient.item() for gradient in parameters.values()] == {5: [2, 0], 6: [0, 24]}.get(n, [0, 0])


def test_a_sweep_computes_the_local_words():
    dilated = {"from": ["state", "dice"], "window": 3, "dilation": [3, 2], "groups": 2, "border": "reflect"}
    projections = {"p": dilated, "up": {"from": "top.code", "weights": "bilinear"}, "image": "image"}
    state = {"name": "state", "count": 2, "where": "mask", "transfer": "tanh", "projections": projections}
    dice, mask = (
        {"name": "dice", "random": "normal", "count": 2},
        reader("image") | {"name": "mask", "transfer": "x > 0.2"},
    )
    spec = one_layer(dice, mask, state, height=70, width=21, steps=4)
    down = {"from": "base.state", "window": 3, "dilation": 2}
    code = reader(down, 2) | {"name": "code", "normalize": {"over": "channels", "epsilon": 0.1}}
    spec["layers"].append({"name": "top", "features": [code]})
    network, inputs = load_network(spec), {"image": np.random.default_rng(0).random((1, 1, 70, 21), np.float32)}
    net = compile_plan(network, "cpu", "sweep", threads=2)
    expected = reference.run(network, inputs, net.parameters, 4, seed=1)["out"][:, -1]
    np.testing.assert_allclose(net.run(inputs, seed=1)["out"], expected, atol=1e-5)


@pytest.mark.parametrize("backend", ENDS)
def test_a_feature_and_a_suffix_hide_no_support_function(backend):
    r = {"name": "r", "transfer": "tanh(x) * (1 + tanh(x))", "projections": {"p": {"from": "image"}}}  # r_tanh
    spec = one_layer(r, {"name": "lane", "projections": {"p": {"from": "r", "window": 3}}})  # lane_sum
    layout = {"cuda": {"plan": "tiled", "split": 4, "float4": False}}
    inputs = {"image": np.random.default_rng(0).random((4, 4), np.float32)}
    found = napc.compile(spec, backend, layout=layout).run(inputs)["out"]
    np.testing.assert_allclose(found, napc.compile(spec, "reference").run(inputs)["out"], atol=1e-5)
