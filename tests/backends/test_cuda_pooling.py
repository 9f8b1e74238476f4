"""Stencils that store the sums of their 2x2 cells, for the layer above."""

import numpy as np
import pytest

import napc
from cases import relative_error
from napc.bench.workload import Workload
from napc.bundle.layout_file import load_layout
from napc.schedule.cuda import machine as gpu_machine
from napc.schedule.cuda.machine import CARDS
from napc.schedule.cuda.pooling import pooled_tensors
from napc.spec import load_network
from napc.tuning.explain import plan_call


def pyramid(border, height, width):
    """Only the mean of `blurred` is read; `state` is read whole too. `still` is time-invariant."""

    def blurred(name, source, **more):
        return {"name": name, "projections": {"blur": {"from": source, "weights": "binomial(3)"}, **more}}

    means = {name: {"from": f"below.{name}", "weights": "0.7 * mean"} for name in ("still", "state", "blurred")}
    fine = [
        {"name": "image", "input": True},
        blurred("still", "image"),
        blurred("state", "state", input="still", above={"from": "above.state", "weights": 0.5}),
        {**blurred("blurred", "state"), "transfer": "tanh"},
    ]
    coarse = [{"name": "state", "projections": means}]
    return {
        "napc": 1,
        "size": {"height": height, "width": width},
        "steps": 3,
        "border": border,
        "layers": [{"name": "fine", "features": fine}, {"name": "coarse", "features": coarse}],
        "outputs": {"out": "coarse.state"},
    }


def tiles(rows=2, **settings):
    own = {"registers": [1, rows, 4], "staged": True, "float4": True, "pooled": True, **settings}
    return {"cuda": {"plan": "tiled", "layers": {"fine": own}}}


@pytest.fixture(autouse=True)
def no_plan_for_latency(monkeypatch):
    monkeypatch.setattr(gpu_machine, "LATENCY_UP_TO", 0)


def pooled(network, layout, size=None):
    card = CARDS["sm_90"]
    run = plan_call(network, load_layout(network, layout), Workload(2, size), "cuda", card.facts(), card.memory)
    return {tensor.name for update in run.program.forward for tensor in pooled_tensors(update)}


@pytest.mark.parametrize(
    ("border", "usual", "size", "rows"),
    [
        ("symmetric", (16, 16), (37, 69), 4),
        (0.5, (16, 16), (35, 71), 2),
        ("edge", (19, 38), None, 4),
        ("wrap", (18, 70), None, 4),
    ],
)
def test_pooled_sums_agree_with_the_reference(border, usual, size, rows, monkeypatch):
    network = load_network(pyramid(border, *usual))
    assert pooled(network, tiles(rows), size) == {"fine.still pooled", "fine.state pooled", "fine.blurred"}
    frames = np.random.default_rng(0).normal(size=(2, 3, 1, *(size or usual))).astype(np.float32)
    net, reference = napc.compile(network, "cuda-sim", layout=tiles(rows)), napc.compile(network, "reference")
    for order, image in (("forward", frames[:, 0]), ("reversed", frames[:, 0]), ("reversed", frames)):
        monkeypatch.setenv("NAPC_SIM_ORDER", order)
        found, expected = (each.run({"image": image}, every_step=True)["out"] for each in (net, reference))
        assert relative_error(found, expected) < 1e-5


@pytest.mark.parametrize("border", ["reflect", "wrap", "fade"])
def test_an_odd_layer_is_not_pooled_if_its_border_copies_other_cells(border):
    assert not pooled(load_network(pyramid(border, 19, 38)), tiles())


@pytest.mark.parametrize("settings", [{"pooled": False}, {"float4": False}, {"rows": 3}, {"fuse": False}])
def test_a_layout_can_rule_it_out(settings):
    assert not pooled(load_network(pyramid("edge", 20, 40)), tiles(**settings))
