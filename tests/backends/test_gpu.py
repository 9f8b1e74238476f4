"""Streams, graph replay and arrays on the device."""

from contextlib import nullcontext

import numpy as np
import pytest

from cases import load_case, relative_error
from plans import GPU, compile_plan, needs_gpu

pytestmark = needs_gpu


@pytest.fixture
def xp():
    return pytest.importorskip("cupy") if GPU == "cuda" else np


def host(array):
    return array if isinstance(array, np.ndarray) else array.get()


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("plan", ["tiled", "resident"])
def test_repeated_calls_on_device_arrays(xp, plan, own_stream):
    """A tiled plan is launched, then recorded, then replayed; each call has other arrays and weights."""
    case = load_case("reconstruction")
    net, cpu = compile_plan(case.spec, GPU, plan), compile_plan(case.spec, "cpu")
    results = []
    with xp.cuda.Stream(non_blocking=True) if own_stream and xp is not np else nullcontext():
        for scale in (1, 0.5, 0.25, 2):
            for each in (net, cpu):
                each.parameters.load({name: value * scale for name, value in case.parameters.items()})
            inputs = {name: array * scale for name, array in case.inputs.items()}
            given, wanted = ({name: xp.asarray(a) for name, a in arrays.items()} for arrays in (inputs, case.targets))
            results.append((net.run(given)["clean"], cpu.run(inputs)["clean"]))
            results.append(
                (net.loss_and_grad(given, wanted)[1].vector, cpu.loss_and_grad(inputs, case.targets)[1].vector)
            )
        for found, expected in results:
            assert isinstance(found, xp.ndarray)
            assert relative_error(host(found), expected) < 1e-4


def test_parameters_and_strided_arrays_may_be_on_the_device(xp):
    case = load_case("reconstruction")
    trained, net = compile_plan(case.spec, GPU, weights=case.parameters), compile_plan(case.spec, GPU)
    flipped = xp.asarray(case.inputs["image"][..., ::-1].astype(float))[..., ::-1]
    found = net.run({"image": flipped}, parameters=xp.asarray(trained.parameters.vector))["clean"]
    assert relative_error(host(found), case.outputs["clean"][:, -1]) < 1e-4


def test_numpy_in_gives_numpy_out_and_the_same_bits_each_time():
    case = load_case("data_matrix")
    net = compile_plan(case.spec, GPU, weights=case.parameters)
    (loss, first), (_, second) = (net.loss_and_grad(case.inputs, case.targets) for _ in range(2))
    assert isinstance(loss, float)
    assert isinstance(first.vector, np.ndarray)
    assert np.array_equal(first.vector, second.vector)
