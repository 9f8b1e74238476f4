import dataclasses

import pytest

import napc
from cases import NAMES, load_case, relative_error
from napc.spec import load_network
from plans import GPU_PLANS, SIM_PLANS, compile_plan


def check(net, case):
    outputs = net.run(case.inputs, every_step=True)
    last = net.run(case.inputs)
    for name, expected in case.outputs.items():
        assert relative_error(outputs[name], expected) < 1e-4
        assert relative_error(last[name], expected[:, -1]) < 1e-4
    if case.loss is not None:
        loss, gradients = net.loss_and_grad(case.inputs, case.targets)
        assert loss == pytest.approx(case.loss, rel=1e-4)
        assert gradients.keys() == case.gradients.keys()
        for name, expected in case.gradients.items():
            assert relative_error(gradients[name], expected) < 1e-4, name


@pytest.mark.parametrize("name", NAMES)
def test_cpu(name):
    case = load_case(name)
    check(napc.compile(case.spec, "cpu", case.parameters), case)


@pytest.mark.parametrize("name", ["ratios", "reconstruction", "super_resolution"])
def test_cpu_with_examples_in_lanes(name):
    case = load_case(name)
    check(compile_plan(case.spec, "cpu", "examples", weights=case.parameters), case)


@pytest.mark.parametrize(("backend", "plan"), SIM_PLANS + GPU_PLANS)
@pytest.mark.parametrize("name", NAMES)
def test_cuda_in_both_thread_orders(name, backend, plan, monkeypatch):
    case = load_case(name)
    network = load_network(case.spec)
    if plan == "resident" and not network.tied:  # that plan is for the usual size
        layer = next(iter(network.inputs.values()))
        size = tuple(side * layer.scale for side in case.inputs[layer.input].shape[-2:])
        network = dataclasses.replace(network, size=size)
    net = compile_plan(network, backend, plan, weights=case.parameters)
    for order in ("forward", "reversed"):
        monkeypatch.setenv("NAPC_SIM_ORDER", order)
        check(net, case)
    assert ("resident" in net.plan) == (plan == "resident")


@pytest.mark.parametrize("name", NAMES)
def test_reference(name):
    case = load_case(name)
    outputs = napc.compile(case.spec, "reference", case.parameters).run(case.inputs, every_step=True)
    for key, expected in case.outputs.items():
        assert relative_error(outputs[key], expected) < 1e-6
