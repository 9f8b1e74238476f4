"""Seeded random legal layouts, on seeded random specs, give what the reference and the default layout give."""

import os
import random
import warnings

import pytest

import napc
from cases import relative_error
from napc import reference
from napc.bundle.layout_file import load_layout
from napc.spec import load_network
from plans import GPU, needs_gpu
from random_specs import random_case, random_spec

SEEDS = range(*map(int, os.environ.get("NAPC_TEST_LAYOUT_SEEDS", "0:3").split(":")))


def draw_settings(rng, target):
    options = {
        "registers": [rng.choice([1, 2, 3, 4, 8]), rng.choice([1, 1, 2, 3, 5]), rng.choice([1, 1, 2, 3])],
        "channel_order": rng.choice(["chw", "hcw", "hwc"]),
        "fuse": rng.random() < 0.5,
    }
    if target == "cuda":
        options["tile"] = [rng.choice([1, 2, 3, 8]), rng.choice([1, 4, 5, 8, 32])]
    return {key: value for key, value in options.items() if rng.random() < 0.45}


def draw_for_feature(rng, target):
    def some(**options):
        return {key: rng.choice(values) for key, values in options.items() if rng.random() < 0.5}

    either, update = [True, False], {k: v for k, v in draw_settings(rng, target).items() if k in ("registers", "tile")}
    gradient = some(registers=[[1, 1, 1, 1], [2, 3, 1, 3], [3, 1, 2, 2]], rows_at_once=[1, 3])
    if target == "cpu":
        update |= some(winograd=either, channels_per_vector=[1, 2, 4, 16])
        gradient |= some(winograd=either, deferred=either)
    else:
        update |= some(staged=either, float4=either, split=[1, 4, 5, 32], channel_tiles=[1, 2])
        gradient |= some(staged=either, split=[1, 8, 32], slices=[1, 7], patch=[[2, 8]], block_tiles=[[1, 2]])
    return {rng.choice(["forward", "backward"]): update, "weight_gradient": gradient}


def random_layout(network, target, seed):
    """Its plan is settled first, or those with the fewest limits would be drawn most."""
    rng = random.Random(seed)
    plans = ["sweep", "examples", "columns"] if target == "cpu" else ["resident", "tiled"]
    for attempt in range(1000):
        own = draw_settings(rng, target) | {"plan": plans[(seed + attempt // 200) % len(plans)]}
        own["layers"] = {layer.name: draw_settings(rng, target) for layer in network.layers if rng.random() < 0.5}
        own["features"] = {name: draw_for_feature(rng, target) for name in network.features if rng.random() < 0.6}
        options = {"threads": rng.choice([1, 2, 3] if target == "cpu" else [32, 64, 96, 256, 1024])}
        options["history"] = rng.choice([1, 2, 3])
        layout = {target: own | {key: value for key, value in options.items() if rng.random() < 0.6}}
        try:
            load_layout(network, layout)
        except napc.SpecError:
            continue
        return layout
    raise AssertionError("no legal layout was drawn")


def check(seed, backend):
    network = load_network(random_spec(seed))
    layout = random_layout(network, "cpu" if backend == "cpu" else "cuda", seed)
    (plan,) = (own["plan"] for own in layout.values())
    size = None if network.tied or plan == "resident" or seed % 4 < 2 else (seed % 31 + 5, seed % 43 + 19)
    inputs, _, parameters = random_case(network, seed, (1, 3, 17)[seed // 3 % 3], seed % 5 == 0, size)
    size = reference.image_size(network, inputs)
    _, targets, _ = random_case(network, seed, (1, 3, 17)[seed // 3 % 3], seed % 7 < 2, size)
    net = napc.compile(network, backend, parameters, layout=layout, threads=3)

    with warnings.catch_warnings(action="error"):
        outputs = net.run(inputs, every_step=True)
    assert plan in net.plan or (plan, "latency" in net.plan) == ("tiled", True)
    for name, expected in reference.run(network, inputs, parameters, network.steps, size).items():
        assert relative_error(outputs[name], expected) < 1e-4, layout

    if any(feature.update != "parallel" for feature in network.features.values()):
        return
    loss, gradients = net.loss_and_grad(inputs, targets)
    expected_loss, expected = napc.compile(network, "cpu", parameters).loss_and_grad(inputs, targets)
    assert loss == pytest.approx(expected_loss, rel=1e-4), layout
    assert relative_error(gradients.vector, expected.vector) < 1e-4, layout


@pytest.mark.parametrize("seed", SEEDS)
def test_on_the_cpu(seed):
    check(seed, "cpu")


@pytest.mark.parametrize("seed", SEEDS)
def test_on_the_simulator(seed, monkeypatch):
    monkeypatch.setenv("NAPC_SIM_ORDER", ("forward", "reversed")[seed // 2 % 2])
    check(seed, "cuda-sim")


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=needs_gpu) for seed in SEEDS])
def test_on_a_gpu(seed):
    check(seed, GPU)
