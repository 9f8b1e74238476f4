"""Comparisons: what is checked before anything is timed, and what is reported."""

import math
from dataclasses import replace

import numpy as np
import pytest
from rich.console import Console

from cases import FOLDER
from napc.bench import PEERS, BenchmarkError, Comparison, Row, Workload, compare, nominal_flops, table
from napc.bench.peers import time_peer
from napc.bench.timing import check
from napc.bench.workload import make_problem
from napc.spec import initial_parameters, load_network
from random_specs import random_spec

GATED = FOLDER / "gated.yaml"
QUICK = {"threads": 1, "budget": 0.001}


@pytest.fixture
def torch():
    pytest.importorskip("torch", reason="the PyTorch peers are not installed")


def printed(comparison):
    console = Console(width=120)
    with console.capture() as capture:
        console.print(table(comparison))
    return " ".join(capture.get().split())


def test_a_gradient_is_compared_on_the_cpu(torch):
    pytest.importorskip("jax", reason="the JAX peers are not installed")
    comparison = compare(GATED, Workload(3, (5, 9), 2, gradient=True), "cpu", peers=["eager", "jax"], **QUICK)
    assert comparison.title == "gated, 9x5, 2 steps, gradient of 3"
    assert [(row.name, row.failure) for row in comparison.rows] == [
        ("napc", None),
        ("PyTorch eager", None),
        ("JAX", None),
    ]
    assert all(row.seconds > 0 and math.isnan(row.resident_seconds) for row in comparison.rows)


def test_the_steps_for_a_gpu_are_rehearsed_on_the_simulator(torch):
    comparison = compare(GATED, Workload(2), "cuda-sim", peers=["graph"], **QUICK)
    assert all(row.seconds > 0 and row.resident_seconds > 0 for row in comparison.rows)
    assert "Resident" in printed(comparison) and "say nothing about a GPU" in printed(comparison)


def test_a_size_is_rounded_up_to_whole_cells_of_a_coarse_input():
    problem = make_problem(load_network("super_resolution"), Workload(size=(7, 9), gradient=True), {})
    assert (problem.inputs["image"].shape[2:], problem.targets["sharp"].shape[2:]) == ((2, 3), (8, 12))


def test_a_peer_that_differs_is_not_timed(torch):
    network = load_network(GATED)
    problem = make_problem(network, Workload(), initial_parameters(network))
    wrong = {"state": 1.01 * PEERS["eager"].contender(problem, "cpu").call()["state"]}
    with pytest.raises(BenchmarkError, match=r'PyTorch eager and napc differ on "state" by 9\.9e-03'):
        time_peer(PEERS["eager"], problem, wrong, "cpu", **QUICK)


def test_a_peer_that_cannot_run_says_why(torch):
    network = load_network(random_spec(0))
    name = network.order[0]
    network = replace(network, features={**network.features, name: replace(network.features[name], update="scan")})
    row = time_peer(PEERS["eager"], make_problem(network, Workload(), initial_parameters(network)), {}, "cpu", **QUICK)
    assert f"{name} has `update: scan`" in row.failure


@pytest.mark.parametrize(
    ("result", "expected", "message"),
    [
        ([1.0, np.nan], [1.0, 2.0], 'differ on "y" by nan'),
        ([1.0, 2.0], [1.0, np.inf], '"y" is not finite'),
        ([1.0], [1.0, 1.0], r"the shape \(1,\), not \(2,\)"),
        ([1e-2], [0.0], 'differ on "y"'),
    ],
)
def test_the_check_refuses(result, expected, message):
    with pytest.raises(BenchmarkError, match=message):
        check("peer", {"y": np.array(result)}, {"y": np.array(expected)})


def test_only_a_gradient_that_is_all_rounding_error_may_differ():
    weights = np.ones(4)
    check("peer", {"w": weights, "b": np.array([3e-9])}, {"w": weights, "b": np.array([-1e-9])})
    with pytest.raises(BenchmarkError, match='differ on "b"'):
        check("peer", {"w": weights, "b": np.array([1.1e-4])}, {"w": weights, "b": np.array([1e-4])})


def test_refusals(monkeypatch):
    with pytest.raises(BenchmarkError, match="contrast_norm learns nothing, so it has no gradient"):
        compare("contrast_norm", Workload(gradient=True), "cpu")
    with pytest.raises(BenchmarkError, match='the backend cpu has no peer "graph"; choose from eager'):
        compare(GATED, Workload(), "cpu", peers=["graph"])
    with pytest.raises(BenchmarkError, match="must each be at least 1"):
        Workload(steps=0)
    monkeypatch.setattr("napc.bench.peers.find_spec", lambda _: None)
    with pytest.raises(BenchmarkError, match='"jax" is not installed; run: pip install jax'):
        compare(GATED, Workload(), "cpu", peers=["jax"])


def test_nominal_flops_count_every_link():
    network = load_network("reconstruction")
    links = 784 * 2 * (9 + 18 + 4) + 196 * 4 * (48 + 36 + 8) + 49 * 8 * (64 + 72 + 16) + 16 * (392 + 16)
    assert nominal_flops(network, Workload(256)) == 2 * links * 12 * 256
    assert nominal_flops(network, Workload(steps=5, gradient=True)) == 3 * 2 * links * 5


def test_the_table_gives_times_ratios_and_failures():
    peers = (Row("lost", failure="no [compiler]"), Row("slow", 1.5), Row("quick", 0.025))
    comparison = Comparison("net, run 1", "cpu", 2, 10**8, Row("napc", 0.002), peers)
    assert comparison.fastest_peer().name == "quick"
    text = printed(comparison)
    assert "quick │ 25.0 │ 12.5 │ 4.00" in text and "slow │ 1,500 │ 750" in text and "no [compiler]" in text
