"""Each kind of setting reaches the operations that it names, and no others, and leaves the results as they were."""

import numpy as np
import pytest
from pyramids import pyramid

import napc
import napc_runtime
from cases import relative_error
from commands import ADDER, succeed, write_spec
from napc.bench.workload import Workload, make_problem
from napc.bundle.layout_file import load_layout
from napc.schedule.layout import Settings
from napc.spec import initial_parameters, load_network
from napc.tuning.explain import plan_call
from napc.tuning.own_layout import choices_made, plan_choices
from plans import one_layer

FACTS = {"threads": 2, "lanes": 16, "shared_limit": 0}


def convolution(name, source, window=3, **more):
    return {
        "name": name,
        "count": 6,
        "transfer": "tanh",
        "projections": {"p": {"from": source, "window": window}},
        **more,
    }


CHAIN = load_network(one_layer(convolution("a", "image"), convolution("b", ["a", "b"]), height=21, width=37, steps=3))


def planned(network, layout, gradient=True, **call):
    return plan_call(network, load_layout(network, layout), Workload(gradient=gradient, **call), "cpu", FACTS, 1 << 34)


def made(run):
    return {site.name: own for site, own in choices_made(run).items()}


def assert_same_results(network, layout, workload):
    problem = make_problem(network, workload, initial_parameters(network))
    results = []
    for each in (layout, {"cpu": {"plan": "columns"}}):
        net = napc.compile(network, "cpu", problem.parameters, layout=each, threads=2)
        if workload.gradient:
            results.append(net.loss_and_grad(problem.inputs, problem.targets)[1].vector)
        else:
            results.append(net.run(problem.inputs)["out"])
    assert relative_error(*results) < 1e-4


def test_a_feature_and_each_of_its_passes():
    own = {"registers": [2, 3, 1], "backward": {"registers": [3, 1, 2]}}
    own["weight_gradient"] = {"registers": [2, 4, 1, 3], "rows_at_once": 5, "deferred": True}
    layout = {"cpu": {"plan": "columns", "features": {"base.b": own}}}
    before, after = made(planned(CHAIN, {"cpu": {"plan": "columns"}})), made(planned(CHAIN, layout))
    assert after["base.b"] == Settings((2, 3, 1))
    assert after["base.b error"] == Settings((3, 1, 2))
    assert after["gradient of base.b.p.weights"] == Settings((2, 3, 1, 3), rows_at_once=5, deferred=True)  # 3 divides 6
    assert all(after[name] == own for name, own in before.items() if "base.b" not in name)
    assert_same_results(CHAIN, layout, Workload(gradient=True))


def test_the_narrowest_scope_decides():
    layout = {
        "plan": "columns",
        "registers": [1, 1, 1],
        "layers": {"level": {"registers": [1, 2, 1]}},
        "features": {"level.state": {"backward": {"registers": [2, 1, 1]}}, "level1.state": {"registers": [3, 1, 1]}},
        "operations": {"level0.state": {"registers": [4, 1, 1]}},
    }
    found = {name: own.registers for name, own in made(planned(load_network(pyramid()), {"cpu": layout})).items()}
    assert found["level0.state"] == (4, 1, 1) and found["level0.state invariant part"] == (1, 2, 1)
    assert found["level1.state"] == (3, 1, 1)
    assert found["level0.state error"] == found["level1.state error"] == (2, 1, 1)
    assert found["camera.image error"] == (1, 1, 1)


def test_fast_convolution_where_the_compiler_would_not_take_it():
    fast = {"winograd": True, "registers": [4, 1, 2], "weight_gradient": {"registers": [1, 3, 1, 1]}}
    layout = {"cpu": {"plan": "columns", "features": {"base.a": fast, "base.b": fast}}}
    found = made(planned(CHAIN, layout))
    assert not any(own.winograd for own in made(planned(CHAIN, {"cpu": {"plan": "columns"}})).values())
    assert found["base.a"] == found["base.b error"] == Settings((4, 1, 2), winograd=True)
    assert found["gradient of base.b.p.weights"] == Settings((1, 3, 1, 1), winograd=True)
    assert_same_results(CHAIN, layout, Workload(gradient=True))


@pytest.mark.parametrize(
    "cuts", [{"band": 16, "strips": 3, "slabs": 2, "steps_in_tile": 4}, {"strips": 40, "slabs": 30, "steps_in_tile": 1}]
)
def test_the_cuts_of_a_sweep(cuts):
    layout = {"cpu": {"plan": "sweep", **cuts}}
    assert plan_choices(planned(CHAIN, layout, False, size=(90, 200))).items() >= cuts.items()
    assert_same_results(CHAIN, layout, Workload(size=(90, 200)))


def test_lists_of_active_cells():
    mask = {"name": "mask", "projections": {"p": "image"}, "transfer": "max(x - 0.5, 0)"}
    hidden, change = convolution("hidden", "a", 1, count=48), convolution("change", "hidden", 1, where="mask")
    network = load_network(one_layer(convolution("a", "image"), mask, hidden, change, height=9, width=37))
    layout = {"cpu": {"plan": "columns", "list_cells": 7, "features": {"base.hidden": {"registers": [5, 1, 3]}}}}
    run = planned(network, layout)
    assert (plan_choices(run)["list_cells"], made(run)["base.hidden"].registers) == (7, (5, 1, 3))
    assert not any(update.mask for update in planned(network, {"cpu": {"compact": False}}).program.updates)
    assert_same_results(network, layout, Workload(gradient=True))


def test_a_case_holds_for_its_calls_and_leaves_the_others_their_kernels():
    cases = [
        {"when": {"batch": [2, 3], "gradient": False}, "plan": "examples"},
        {"when": {"height": 5}, "plan": "sweep"},
    ]
    layout = {"cpu": {"calls": cases}}
    for call in ({"batch": 1}, {"batch": 4}, {"batch": 2, "gradient": True}):
        own, default = (planned(CHAIN, each, **{"gradient": False, **call}).plan for each in (layout, {}))
        assert (own.name, own.source) == (default.name, default.source)
    assert planned(CHAIN, layout, False, batch=3, size=(5, 5)).plan.name == "run_examples_any_x16_case1"
    net = napc.compile(CHAIN, "cpu", layout=layout)
    net.run({"image": np.ones((5, 9))})
    assert net.plan.startswith("run_sweep") and net.plan.endswith("case2")


def test_a_bundle_keeps_its_cases(tmp_path):
    spec, cases = write_spec(tmp_path / "adder.yaml", ADDER), [{"when": {"batch": 2, "threads": 1}, "plan": "examples"}]
    layout = write_spec(tmp_path / "a.yaml", {"napc": 2, "cpu": {"calls": cases}})
    succeed("compile", spec, "--layout", layout, "-o", tmp_path / "bundle")
    net = napc_runtime.load(tmp_path / "bundle", "cpu", threads=1)
    for batch, is_case in ((2, True), (3, False)):
        assert (net.run({"image": np.ones((batch, 1, 4, 6))})["total"] == 0.5).all()
        assert net.plan.endswith("case1") == is_case
