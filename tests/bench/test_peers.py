"""The peers compute what the spec says."""

import pytest

import napc
from cases import NAMES, load_case, relative_error
from napc import reference
from napc.bench import PEERS
from napc.bench.timing import check
from napc.bench.workload import LOSS, Problem
from napc.spec import load_network
from random_specs import random_case, random_spec

# JAX takes seconds to compile a case. The walk and the borders are shared with PyTorch, which runs them all.
JAX_CASES = [("stencils", "jax"), ("order", "jax-channels-last")]
JAX_CASES += [("transfers", "jax"), ("ratios", "jax-channels-last"), ("stencils", "jax-channels-last")]


def result(peer, problem):
    pytest.importorskip(PEERS[peer].library, reason=f"the peer {peer} is not installed")
    return PEERS[peer].contender(problem, "cpu").call()


@pytest.mark.parametrize(
    ("name", "peer"), [(name, peer) for name in NAMES for peer in ("eager", "channels-last")] + JAX_CASES
)
def test_conformance(name, peer):
    case = load_case(name)
    network, steps = load_network(case.spec), next(iter(case.outputs.values())).shape[1]
    given = network, reference.image_size(network, case.inputs), steps, case.parameters, case.inputs
    outputs = result(peer, Problem(*given, None))
    for key, expected in case.outputs.items():
        assert relative_error(outputs[key], expected[:, -1]) < 1e-4, key
    if case.loss is not None:
        found = result(peer, Problem(*given, case.targets))
        for key, expected in {LOSS: case.loss, **case.gradients}.items():
            assert relative_error(found[key], expected) < 1e-4, key


@pytest.mark.parametrize("seed", range(30))
def test_random_specs(seed):
    network = load_network(random_spec(seed))
    inputs, _, parameters = random_case(network, seed, batch=3, sequence=seed % 3 == 0)
    outputs = result("eager", Problem(network, network.size, network.steps, parameters, inputs, None))
    for key, expected in reference.run(network, inputs, parameters, network.steps).items():
        assert relative_error(outputs[key], expected[:, -1]) < 1e-4, key


@pytest.mark.parametrize("peer", ["eager", "jax", "jax-channels-last"])
def test_pooling_competition_and_tied_weights(peer):
    state = {"from": "above.code", "weights": "transpose(top.code.read)"}
    pooled = {"from": "below.state", "channelwise": True, "pool": "max", "window": 3}
    code = {"name": "code", "count": 3, "transfer": "softmax", "projections": {"read": {"from": "below.state"}}}
    code["projections"]["pooled"] = pooled
    base = [
        {"name": "image", "input": True},
        {"name": "state", "count": 3, "projections": {"image": {"from": "image", "window": 3}, "back": state}},
    ]
    layers = [{"name": "base", "features": base}, {"name": "top", "features": [code]}]
    spec = {"napc": 1, "size": {"height": 5, "width": 6}, "steps": 2, "border": "edge", "layers": layers}
    network = load_network({**spec, "name": "tied", "outputs": {"code": "top.code"}})
    inputs, targets, parameters = random_case(network, 0, batch=2)
    loss, gradients = napc.compile(network, "cpu", parameters).loss_and_grad(inputs, targets)
    found = result(peer, Problem(network, network.size, 2, parameters, inputs, targets))
    check(peer, found, {LOSS: loss, **gradients})
