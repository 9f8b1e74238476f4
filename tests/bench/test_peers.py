"""The peers compute what the spec says."""

import numpy as np
import pytest

from cases import NAMES, load_case, relative_error
from napc.bench.peers import PEERS
from napc.bench.workload import LOSS, Problem
from napc.spec import load_network


def contender(peer, problem):
    pytest.importorskip(PEERS[peer].library, reason=f"the peer {peer} is not installed")
    return PEERS[peer].contender(problem, "cpu")


def problem_of(case, gradient):
    network = load_network(case.spec)
    name, feature = min(network.inputs.items(), key=lambda item: item[1].scale or np.inf)
    size = tuple(extent * feature.scale for extent in case.inputs[name].shape[-2:])
    steps = next(iter(case.outputs.values())).shape[1]
    return Problem(network, size, steps, case.parameters, case.inputs, case.targets if gradient else None)


@pytest.mark.parametrize("peer", ["eager", "channels-last", "jax"])
@pytest.mark.parametrize("name", NAMES)
def test_conformance(name, peer):
    case = load_case(name)
    outputs = contender(peer, problem_of(case, gradient=False)).call()
    for key, expected in case.outputs.items():
        assert relative_error(outputs[key], expected[:, -1]) < 1e-4, key
    if case.loss is not None:
        found = contender(peer, problem_of(case, gradient=True)).call()
        for key, expected in {LOSS: case.loss, **case.gradients}.items():
            assert relative_error(found[key], expected) < 1e-4, key
