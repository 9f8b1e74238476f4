"""The peers compute what the spec says."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import napc
from cases import FOLDER, NAMES, load_case, relative_error
from napc import reference
from napc.bench import PEERS
from napc.bench.timing import check
from napc.bench.workload import LOSS, SEED, Problem, Workload, make_problem
from napc.spec import initial_parameters, load_network
from random_specs import random_case, random_spec

WORDS = Path(__file__).with_name("words.yaml")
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
    network = load_network(random_spec(seed, extended=seed >= 15))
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


def small_problem(spec, gradient=False):
    """With no weights that are zero or equal, which would hide a mistake."""
    network, random = load_network(spec), np.random.default_rng(0)
    start = initial_parameters(network)
    parameters = {name: np.float32(x + random.normal(0, 0.03, x.shape)) for name, x in start.items()}
    return make_problem(
        network, Workload(2, (8, 12) if spec in ("growing_nca", "video_gru") else None, 3, gradient), parameters
    )


def by_reference(problem, parameters):
    return reference.run(problem.network, problem.inputs, parameters, problem.steps, seed=SEED)


@pytest.mark.parametrize(("spec", "peer"), [(WORDS, "eager"), ("growing_nca", "eager"), ("video_gru", "channels-last")])
def test_every_word(spec, peer):
    problem = small_problem(spec)
    outputs = result(peer, problem)
    for key, expected in by_reference(problem, problem.parameters).items():
        assert relative_error(outputs[key], expected[:, -1]) < 1e-4, key


@pytest.mark.parametrize("peer", ["channels-last", "jax-channels-last"])
def test_every_words_gradient(peer):
    """Against differences of the reference's loss, in a random direction for each parameter."""
    problem, random, step = small_problem(WORDS, gradient=True), np.random.default_rng(1), 1e-7

    def loss(changed):
        errors = by_reference(problem, problem.parameters | changed)["result"] - problem.targets["result"][:, None]
        return np.square(errors).sum((0, 2, 3, 4)) @ [1, 2, 3] / 2

    found = result(peer, problem)
    assert found[LOSS] == pytest.approx(loss({}), rel=1e-4)
    for name, x in problem.parameters.items():
        direction = random.normal(size=x.shape)
        expected = (loss({name: x + step * direction}) - loss({name: x - step * direction})) / (2 * step)
        assert abs((found[name] * direction).sum() - expected) < 1e-4 * np.linalg.norm(found[name]), name


def test_an_input_replaces_a_random_feature():
    problem = small_problem(WORDS)
    noise = np.random.default_rng(2).random((2, 3, 4, 7, 9), np.float32)
    problem = replace(problem, inputs={**problem.inputs, "noise": noise, "dice": noise[:, 0, :1]})
    expected = by_reference(problem, problem.parameters)["result"][:, -1]
    assert relative_error(result("eager", problem)["result"], expected) < 1e-4


@pytest.mark.parametrize("peer", ["eager", "jax"])
def test_a_peer_rounds_where_the_spec_allows_it(peer):
    problem = small_problem(FOLDER / "gated.yaml", gradient=True)
    rounded = result(peer, replace(problem, network=replace(problem.network, precision="bfloat16")))
    assert check(peer, rounded, result("eager", problem), tolerance=5e-2) > 1e-4


def test_onnx_runtime_is_given_the_random_numbers():
    problem = small_problem("growing_nca")
    expected = by_reference(problem, problem.parameters)["picture"][:, -1]
    assert relative_error(result("onnx", problem)["picture"], expected) < 1e-4
    with pytest.raises(napc.ArgumentError, match=r"cannot be given what fine\.noise draws before step 1"):
        result("onnx", small_problem(WORDS))
