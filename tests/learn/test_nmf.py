"""The factorisation, and the rule that learns a projection with it."""

import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn.decomposition import NMF

from napc.learn.nmf import factorise, project, sparseness

RNG = np.random.default_rng(0)
DATA = RNG.random((20, 9)) ** 4 @ RNG.random((9, 150)) ** 4 + 0.01 * RNG.random((20, 150))
START = RNG.random((20, 5))


def error(w, h):
    return np.linalg.norm(DATA - w @ h)


def test_sparseness_runs_from_equal_entries_to_a_single_one():
    assert sparseness(np.array([[2, 2, 2, 2], [0, 3, 0, 0], [3, 0, 4, 0]])) == pytest.approx([0, 1, 0.6])


@pytest.mark.parametrize("wanted", [1e-6, 0.025, 0.5, 0.975, 1 - 1e-6])
@pytest.mark.parametrize(
    "vector",
    [RNG.normal(size=5000), [1, 2], [0] * 9, [1, 1, 1, 1, 0, -3], -RNG.random(7), 1e-20 * RNG.random(7)],
    ids=["long", "pair", "zeros", "ties", "negative", "tiny"],
)
def test_a_projection_meets_its_constraints(vector, wanted):
    found = project(np.array(vector, float), wanted)
    assert found.min() >= 0
    assert (np.linalg.norm(found), sparseness(found)) == pytest.approx((1, wanted), abs=1e-6)


@pytest.mark.parametrize("wanted", [0.2, 0.5, 0.8])
def test_a_projection_is_what_a_general_solver_finds(wanted):
    vector = np.random.default_rng(1).normal(size=9)
    limits = [{"type": "eq", "fun": lambda x: x.sum() - 3 + 2 * wanted}, {"type": "ineq", "fun": lambda x: 1 - x @ x}]
    best = minimize(lambda x: -x @ vector, np.full(9, 0.2), bounds=[(0, 1)] * 9, constraints=limits, tol=1e-12)
    assert project(vector, wanted) == pytest.approx(best.x, abs=1e-4)


@pytest.mark.parametrize(("on_w", "on_h"), [(0.1, None), (0.9, None), (None, 0.1), (None, 0.975), (0.5, 0.6)])
def test_the_factors_have_the_sparseness_asked_for_and_the_error_falls(on_w, on_h):
    factors = [factorise(DATA, START, sweeps, on_w, on_h) for sweeps in (1, 2, 3, 20)]
    assert (np.diff([error(*pair) for pair in factors]) < 0).all()
    w, h = factors[-1]
    assert np.linalg.norm(w, axis=0) == pytest.approx(1)
    for vectors, wanted in ((w.T, on_w), (h, on_h)):
        assert vectors.min() >= 0
        assert wanted is None or sparseness(vectors) == pytest.approx(wanted, abs=1e-6)


def test_without_constraints_the_error_is_scikit_learns():
    theirs = NMF(5, init="nndsvda", max_iter=2000, tol=1e-6).fit(DATA).reconstruction_err_
    assert error(*factorise(DATA, START, 300)) == pytest.approx(theirs, rel=1e-3)


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_the_unit_of_the_data_does_not_matter(scale):
    assert factorise(scale * DATA, START, 10, 0.5)[0] == pytest.approx(factorise(DATA, START, 10, 0.5)[0], abs=1e-6)


def test_more_components_than_the_data_needs():
    data = np.outer(np.arange(20), np.ones(3))
    w, h = factorise(data, START, 300)
    assert w @ h == pytest.approx(data, abs=1e-3)
    assert np.linalg.norm(w, axis=0) == pytest.approx(1)
