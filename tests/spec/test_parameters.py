"""Where training starts."""

import numpy as np
import pytest
from small_specs import layer, one_projection, spec_of

from napc import reference
from napc.spec import initial_parameters, load_network
from random_specs import random_case


def start(spec, seed=0):
    return initial_parameters(load_network(spec), seed)


def test_values_start_at_their_default_or_as_written():
    projection = {"weights": {"learn": "binomial(1, 2)"}, "bias": "learn", "gain": "learn"}
    parameters = start(one_projection(projection, {"count": 2, "bias": {"learn": [1, 2]}, "initial": "learn"}))
    assert {name: array.tolist() for name, array in parameters.items()} == {
        "top.f.p.weights": [[[[0.5, 0.5]]]] * 2,
        "top.f.p.bias": [0, 0],
        "top.f.p.gain": [1, 1],
        "top.f.bias": [1, 2],
        "top.f.initial": [0, 0],
    }
    assert all(a.dtype == np.float32 and a.flags.c_contiguous and a.flags.writeable for a in parameters.values())


def test_random_weights_depend_on_the_seed_and_the_name_alone():
    alone = start(spec_of(layer("b", scale=2)))["b.f.p.weights"]
    together = start(spec_of(layer("a", scale=2), layer("b", scale=2)))
    np.testing.assert_array_equal(together["b.f.p.weights"], alone)
    assert (together["a.f.p.weights"] != alone).all()
    assert (start(spec_of(layer("b", scale=2)), seed=1)["b.f.p.weights"] != alone).all()


def test_random_weights_scale_with_the_whole_features_fan_in_and_keep_their_sign():
    projections = {
        "any": {"from": "f", "window": 3},
        "plus": {"from": "f", "window": 3, "sign": "positive"},
        "minus": {"from": "f", "window": 3, "sign": "negative"},
    }
    free, plus, minus = start(one_projection(feature={"count": 32, "projections": projections})).values()
    fan_in = 3 * 32 * 9
    assert free.var() * fan_in == pytest.approx(1, rel=0.05)
    assert (plus.mean() * fan_in, minus.mean() * fan_in) == pytest.approx((1, -1), rel=0.05)
    assert plus.min() >= 0 >= minus.max()


@pytest.mark.parametrize("seed", range(2))
def test_a_network_of_signed_rectifiers_starts_stable_and_alive(seed):
    network = load_network("face_localization")
    inputs, _, _ = random_case(network, seed, batch=1)
    for activity in reference.run(network, inputs, initial_parameters(network, seed), network.steps).values():
        assert 0.01 < activity[:, -1].mean() <= activity.max() < 2
        assert abs(activity[:, -1] - activity[:, -2]).max() < 0.01
