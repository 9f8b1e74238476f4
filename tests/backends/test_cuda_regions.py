"""Masked regions in CUDA: a block lists its active cells, and keeps their features in shared memory."""

import numpy as np
import pytest
import yaml

import napc
from cases import relative_error
from napc.bundle.choices import choices
from napc.schedule.layout import Layout
from napc.spec import find_spec, load_network
from plans import compile_plan, one_layer
from random_specs import random_case


def automaton(hidden=48, **top):
    sobel = {"from": "state", "channelwise": True, "weights": "sobel(0)"}
    features = [
        {"name": "firing", "transfer": "x > 0.5", "projections": {"dice": "image"}},
        {"name": "slope", "count": 12, "projections": {"sobel": sobel}},
        {"name": "hidden", "count": hidden, "transfer": "relu", "bias": "learn"},
        {"name": "change", "count": 12, "where": "firing", "bias": "learn", "projections": {"p": {"from": "hidden"}}},
        {"name": "state", "count": 12, "projections": {"old": "state", "change": "change"}},
    ]
    features[2]["projections"] = {"see": {"from": ["state", "slope"]}}
    return load_network(one_layer(*features, height=13, width=22, steps=3, border="wrap", **top))


@pytest.mark.parametrize(
    ("precision", "size", "tolerance"), [("float32", None, 1e-5), ("float32", (9, 37), 1e-5), ("bfloat16", None, 2e-2)]
)
def test_half_none_and_all_of_the_cells_may_be_active(precision, size, tolerance, monkeypatch):
    network = automaton(precision=precision)
    inputs, _, weights = random_case(network, 0, 3, size=size)
    inputs["image"][1], inputs["image"][2] = 0, 1
    expected = napc.compile(network, "reference", weights).run(inputs)["out"]
    net = compile_plan(network, "cuda-sim", "tiled", weights=weights)
    for order in ("forward", "reversed"):
        monkeypatch.setenv("NAPC_SIM_ORDER", order)
        found = net.run(inputs)["out"]
        assert relative_error(found, expected) < tolerance
        assert not found[1].any() and np.all(found[2])


def run_schedule(network):
    return next(plan.schedule for plan in choices(network, Layout()) if plan.name == "run_tiled_any")


def test_a_step_is_one_launch_and_stores_no_hidden_layer():
    schedule = run_schedule(automaton())
    assert len(schedule.orders[0].waves()) == 1
    assert {tensor.name for tensor in schedule.buffers} == {"base.firing", "base.state"}


def test_lists_that_shared_memory_cannot_hold_leave_the_layers_dense():
    schedule = run_schedule(automaton(hidden=512))
    assert "base.hidden" in {tensor.name for tensor in schedule.buffers}
    assert schedule.shared_bytes <= 48 << 10


@pytest.mark.parametrize(("precision", "size", "tolerance"), [("float32", (9, 37), 1e-5), ("bfloat16", None, 5e-2)])
def test_a_gradient_computes_the_lists_again(precision, size, tolerance, monkeypatch):
    monkeypatch.setattr("napc.schedule.cuda.machine.REGION_SLICES", 4)  # so that each block takes several runs
    inputs, targets, weights = random_case(automaton(), 0, 3, size=size)
    inputs["image"][1], inputs["image"][2] = 0, 1
    expected = napc.compile(automaton(), "cpu", weights).loss_and_grad(inputs, targets)[1]
    net = compile_plan(automaton(precision=precision), "cuda-sim", "tiled", weights=weights)
    for order in ("forward", "reversed"):
        monkeypatch.setenv("NAPC_SIM_ORDER", order)
        for name, found in net.loss_and_grad(inputs, targets)[1].items():
            assert relative_error(found, expected[name]) < tolerance, name


@pytest.mark.parametrize("name", ["run_tiled_usual", "gradient_tiled_usual"])
def test_a_step_with_pooled_masks_is_two_launches_each_way_and_stores_no_hidden_layer(name):
    schedule = next(plan.schedule for plan in choices(load_network("growing_nca"), Layout()) if plan.name == name)
    assert max(len(order.waves()) for order in schedule.orders) == 2
    assert max(tensor.channels for tensor in schedule.buffers) == 16


@pytest.mark.parametrize("border", [0, "wrap", "reflect"])
def test_pooled_masks_that_are_computed_where_they_are_read_agree_with_the_cpu(border, monkeypatch):
    spec = yaml.safe_load(find_spec("growing_nca").read_text())
    network = load_network({**spec, "size": {"height": 11, "width": 14}, "steps": 3, "border": border})
    inputs, targets, weights = random_case(network, 0, 2)
    inputs["seed"] *= np.random.default_rng(0).random((2, 1, 11, 14)) < 0.05
    cpu, net = napc.compile(network, "cpu", weights), compile_plan(network, "cuda-sim", "tiled", weights=weights)
    expected = cpu.loss_and_grad(inputs, targets, seed=1)[1]
    for order in ("forward", "reversed"):
        monkeypatch.setenv("NAPC_SIM_ORDER", order)
        for name, found in net.loss_and_grad(inputs, targets, seed=1)[1].items():
            assert expected[name].any() and relative_error(found, expected[name]) < 1e-5, name


@pytest.mark.parametrize(("backend", "plan"), [("cpu", "columns"), ("cuda-sim", "tiled")])
def test_a_masked_feature_reads_its_own_step_before(backend, plan):
    firing = {"name": "firing", "transfer": "x > 0.5", "projections": {"dice": "image"}}
    own = {"name": "state", "count": 24, "where": "firing", "bias": "learn", "projections": {"p": {"from": "state"}}}
    network = load_network(one_layer(firing, own, height=9, width=20, steps=3))
    assert any(update.mask for update in run_schedule(network).updates)
    inputs, _, weights = random_case(network, 0, 2)
    expected = napc.compile(network, "reference", weights).run(inputs)["out"]
    assert relative_error(compile_plan(network, backend, plan, weights=weights).run(inputs)["out"], expected) < 1e-5
