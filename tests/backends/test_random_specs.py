"""Seeded random specs against the reference, and their gradients against its finite differences."""

import os

import numpy as np
import pytest

from cases import relative_error
from napc import reference
from napc.spec import load_network
from plans import CPU_PLANS, GPU, SIM_PLANS, compile_plan, needs_gpu
from random_specs import random_case, random_spec

SEEDS = range(*map(int, os.environ.get("NAPC_TEST_SEEDS", "0:17").split(":")))
SEED = 4_000_000_007  # of the random features


def reference_loss(network, inputs, targets, parameters, size):
    outputs = reference.run(network, inputs, parameters, network.steps, size, seed=SEED)
    gamma = np.arange(1, network.steps + 1).reshape(-1, 1, 1, 1)
    differences = (outputs[name] - (t if t.ndim == 5 else t[:, None]) for name, t in targets.items())
    return sum(0.5 * (gamma * d**2).sum() for d in differences)


def check_slopes(function, point, gradients, rng):
    """Each array's gradient, along a random direction and along itself."""
    scale = np.sqrt(sum(np.square(g, dtype=float).sum() for g in gradients.values()))
    here = function(point)
    for name, gradient in gradients.items():
        assert gradient.shape == point[name].shape
        for direction in (rng.standard_normal(gradient.shape), gradient.astype(float)):
            direction /= np.linalg.norm(direction) or 1
            ahead, behind = (function({**point, name: point[name] + h * direction}) for h in (1e-6, -1e-6))
            # Where a maximum changes hands within the step, only the difference on the other side is the slope.
            slopes = (ahead - behind) / 2e-6, (ahead - here) / 1e-6, (here - behind) / 1e-6
            found = pytest.approx(
                (gradient * direction).sum(), abs=1e-4 * np.linalg.norm(gradient) + 1e-6 * (scale + 1)
            )
            assert found in slopes, name


def check(seed, backend, plan):
    network = load_network(
        random_spec(seed, ordered=seed % 11 in (0, 8) and plan != "examples", extended=8 <= seed != 39)
    )
    check_network(network, seed, backend, plan)


def check_network(network, seed, backend, plan):
    rng = np.random.default_rng(seed)
    size = None if network.tied or plan == "resident" or seed % 5 < 3 else tuple(rng.integers(1, 40, 2))
    inputs, targets, parameters = random_case(network, seed, (1, 3, 17)[seed % 3], seed % 7 < 3, size)
    size = reference.image_size(network, inputs)
    _, targets, _ = random_case(network, seed + 1, (1, 3, 17)[seed % 3], seed % 7 in (1, 2, 3), size)
    history = None if plan == "resident" else (None, 1, 2)[seed // 4 % 3]
    net = compile_plan(network, backend, plan, history, weights=parameters, threads=(2, 3)[seed % 2])

    expected = reference.run(network, inputs, parameters, network.steps, size, seed=SEED)
    for every_step in (True, False):
        for name, output in net.run(inputs, every_step=every_step, seed=SEED).items():
            assert relative_error(output, expected[name] if every_step else expected[name][:, -1]) < 1e-4
    if any(feature.update != "parallel" for feature in network.features.values()):
        return  # it has no gradient

    loss, gradients = net.loss_and_grad(inputs, targets, seed=SEED)
    assert loss == pytest.approx(reference_loss(network, inputs, targets, parameters, size), rel=1e-4)
    check_slopes(lambda p: reference_loss(network, inputs, targets, p, size), parameters, gradients, rng)

    outputs, pullback = net.vjp(inputs, every_step=seed % 2 == 0, seed=SEED)
    seeds = {name: rng.standard_normal(output.shape).astype(np.float32) for name, output in outputs.items()}

    def projected(inputs, parameters):
        found = reference.run(network, inputs, parameters, network.steps, size, seed=SEED)
        return sum((g * (found[name] if g.ndim == 5 else found[name][:, -1])).sum() for name, g in seeds.items())

    of_parameters, of_inputs = pullback(seeds)
    check_slopes(lambda p: projected(inputs, p), parameters, of_parameters, rng)
    check_slopes(lambda x: projected(x, parameters), inputs, of_inputs, rng)


@pytest.mark.parametrize("seed", sorted({*SEEDS, 39}))  # 39 unrolls a window over a global source
def test_on_the_cpu(seed):
    check(seed, *CPU_PLANS[seed // 3 % 2])


@pytest.mark.parametrize("seed", SEEDS)
def test_on_the_simulator(seed, monkeypatch):
    monkeypatch.setenv("NAPC_SIM_ORDER", ("forward", "reversed")[seed % 2])
    check(seed, *SIM_PLANS[seed // 2 % 2])


@pytest.mark.parametrize("plan", [pytest.param(plan, marks=needs_gpu) for plan in ("tiled", "resident")])
@pytest.mark.parametrize("seed", SEEDS[::2])
def test_on_a_gpu(seed, plan):
    check(seed, GPU, plan)
