"""The factorisation, and the rule that learns a projection with it."""

import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn.decomposition import NMF

import napc
from napc.learn.rules.nmf import factorise, project, sparseness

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
    errors = [error(*pair) for pair in factors]
    assert errors[-1] < errors[0] and (np.diff(errors) <= 1e-12).all()  # it may have converged
    w, h = factors[-1]
    assert np.linalg.norm(w, axis=0) == pytest.approx(1)
    for vectors, wanted in ((w.T, on_w), (h, on_h)):
        assert vectors.min() >= 0
        assert wanted is None or sparseness(vectors) == pytest.approx(wanted, abs=1e-6)


def test_without_constraints_the_error_is_scikit_learns():
    """There are several local minima, so both get the same number of random starts."""
    seeds = range(6)
    theirs = [NMF(5, init="random", random_state=seed, max_iter=2000, tol=1e-6).fit(DATA) for seed in seeds]
    ours = [error(*factorise(DATA, np.random.default_rng(seed).random((20, 5)), 300)) for seed in seeds]
    assert min(ours) == pytest.approx(min(model.reconstruction_err_ for model in theirs), rel=1e-3)


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_the_unit_of_the_data_does_not_matter(scale):
    assert factorise(scale * DATA, START, 10, 0.5)[0] == pytest.approx(factorise(DATA, START, 10, 0.5)[0], abs=1e-6)


def test_more_components_than_the_data_needs():
    data = np.outer(np.arange(20), np.ones(3))
    w, h = factorise(data, START, 300)
    assert w @ h == pytest.approx(data, abs=1e-3)
    assert np.linalg.norm(w, axis=0) == pytest.approx(1)


PARTS = {
    "napc": 1,
    "size": {"height": 4, "width": 4},
    "steps": 1,
    "layers": [
        {"name": "pixels", "features": [{"name": "image", "input": True}]},
        {
            "name": "top",
            "scale": 4,
            "features": [
                {"name": "parts", "count": 4, "projections": {"all": {"from": "below.image", "sign": "positive"}}}
            ],
        },
    ],
    "outputs": {"parts": "top.parts"},
}
ROWS = (np.random.default_rng(2).random((200, 1, 4, 1)) ** 4).repeat(4, axis=3).astype(np.float32)


def profiles(images, **settings):
    result = napc.train(PARTS, images, rule={"nmf": settings}, updates=5, batch=100, progress=False)
    return result.net.parameters["top.parts.all.weights"].reshape(4, -1)


def test_the_rule_finds_the_rows_that_the_pictures_are_made_of():
    matches = profiles(ROWS) @ np.eye(4).repeat(4, axis=1).T / 2
    assert sorted(matches.argmax(axis=1)) == [0, 1, 2, 3] and matches.max(axis=1).min() > 0.99


def test_the_rule_keeps_the_sparseness_asked_for():
    assert sparseness(profiles(ROWS, w_sparseness=0.4)) == pytest.approx(0.4, abs=1e-3)


def test_blank_pictures_teach_the_rule_nothing():
    assert np.linalg.norm(profiles(0 * ROWS), axis=1) == pytest.approx(1)


def test_a_sparseness_of_one_is_refused():
    with pytest.raises(napc.SpecError, match=r"w_sparseness.*a number between 0 and 1"):
        profiles(ROWS, w_sparseness=1)
