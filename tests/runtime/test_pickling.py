"""A network can be copied, and sent to another process."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import napc
import napc_runtime
from commands import LEARNED, LEARNER, succeed, write_spec
from plans import one_layer

IMAGE = {"image": np.random.default_rng(0).random((2, 1, 5, 7), np.float32)}


@pytest.fixture
def spec(tmp_path):
    return write_spec(tmp_path / "learner.yaml", LEARNER)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_has_the_same_settings_and_parameters_of_its_own(spec, backend, clone):
    net = napc.compile(spec, backend, threads=3)
    assert clone(net).parameters.untrained
    net.parameters[LEARNED] += 1
    twin, expected = clone(net), net.run(IMAGE)["total"]
    assert (twin.backend, twin.threads, twin.parameters.untrained) == (backend, net.threads, False)
    net.parameters.vector[:] = 0
    assert np.array_equal(twin.run(IMAGE)["total"], expected)
    twin.parameters[LEARNED] *= 2
    assert np.array_equal(twin.run(IMAGE)["total"], 2 * expected)


def test_a_copy_draws_what_the_original_would_next():
    net = napc.compile(one_layer({"name": "noise", "random": "uniform"}), "reference", seed=3)
    first = net.run(IMAGE)["out"]
    from_twin = copy.deepcopy(net).run(IMAGE)["out"]
    assert np.array_equal(from_twin, net.run(IMAGE)["out"]) and not np.array_equal(from_twin, first)


def test_a_network_that_arrives_twice_generates_its_kernels_once(spec):
    sent = pickle.dumps(napc.compile(spec, "cpu"))
    first, second = (pickle.loads(sent).bundle.code("cpu", "run_columns_any_x8") for _ in range(2))
    assert first.files is second.files


def test_compiled_and_loaded_networks_go_into_a_process_pool(spec, tmp_path):
    succeed("compile", spec, "-o", tmp_path / "bundle")
    nets = [napc.compile(spec, "cpu", threads=1), napc_runtime.load(tmp_path / "bundle", "cpu", threads=1)]
    expected = nets[0].run(IMAGE)["total"]
    spec.unlink()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as workers:
        for net in nets:
            assert np.array_equal(workers.submit(net.run, IMAGE).result(300)["total"], expected)
