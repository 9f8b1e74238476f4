"""Competition, max pooling and update modes: what they resolve to, and what is refused."""

import pytest
from small_specs import errors_of, one_projection

from napc.spec import load_network
from napc.spec.algebra import X
from napc.spec.network import Source

POOL = {"pool": "max"}


def feature_of(spec):
    return load_network(spec).features["top.f"]


def test_a_constant_is_the_same_in_every_channel():
    spec = one_projection(feature={"count": 5, "transfer": "x / channel_sum(2) + channel_max(3)"})
    assert feature_of(spec).transfer == X / 10 + 3


def test_only_a_maximum_limits_the_channels():
    assert feature_of(one_projection(feature={"count": 1000, "transfer": "x / channel_sum(x)"})).count == 1000


def test_a_pool_covers_the_stride_and_has_no_parameter():
    network = load_network(one_projection(POOL | {"channelwise": True}, {"count": 3}, scale=2, channels=3))
    (pool,) = network.features["top.f"].projections
    assert (pool.pool, pool.window, pool.offset, pool.weights.shape) == ("max", (2, 2), (0, 0), (1, 1, 3, 1, 2, 2))
    assert (pool.weights.fixed == 1).all()
    assert (network.parameters, network.tied) == ({}, False)


def test_a_pool_into_a_global_layer_ties_the_size_only_with_a_window():
    assert not load_network(one_projection(POOL, scale="global")).tied
    assert load_network(one_projection(POOL | {"window": 2}, scale="global")).tied


def test_a_pool_counts_as_one_link_in_the_fan_in():
    projections = {"pool": POOL | {"from": "f", "window": 5}, "sum": {"from": "f", "window": 3}}
    (parameter,) = load_network(one_projection(feature={"projections": projections})).parameters.values()
    assert parameter.fan_in == 10


@pytest.mark.parametrize("update", ["scan", "activity"])
@pytest.mark.parametrize("access", [{}, {"access": "direct"}])
def test_an_ordered_feature_sees_its_own_new_cells(update, access):
    feature = feature_of(one_projection({"from": "f"} | access, {"update": update}))
    assert (feature.update, feature.projections[0].sources) == (update, (Source("top.f", 0, 1, True, fresh=True),))


@pytest.mark.parametrize("projection", [{}, {"from": "f", "access": "buffered"}])
def test_an_order_that_no_cell_can_see_is_parallel(projection):
    assert feature_of(one_projection(projection, {"update": "scan"})).update == "parallel"


@pytest.mark.parametrize(
    ("projection", "feature", "where", "message"),
    [
        ({"transfer": "softmax"}, {}, "p.transfer", "it compares channels, and exists only in a feature's `transfer`"),
        ({"gain": "channel_sum(1)"}, {}, "p.gain", "exists only in a feature's `transfer`"),
        ({}, {"combine": "channel_max(p)"}, "combine", "exists only in a feature's `transfer`"),
        ({}, {"transfer": "sofmax"}, "transfer", 'unknown name "sofmax"; did you mean "softmax"?'),
        ({}, {"transfer": "winner_takes_most"}, "transfer", "missing; write winner_takes_most(x, gamma, theta)"),
        ({}, {"transfer": "winner_takes_most(x, 1, 0)"}, "transfer", "gamma is 1; use a number below 1"),
        ({}, {"transfer": "softmax", "count": 257}, "transfer", "of 257 channels, which passes the limit of 256"),
        ({"pool": "mean"}, {}, "p.pool", '"pool" must be max, not "mean"'),
        (POOL | {"weights": "learn"}, {}, "p.weights", "a maximum has no weights; remove `weights`"),
        (POOL | {"sign": "positive"}, {}, "p.sign", "a maximum has no weights; remove `sign`"),
        (POOL, {"count": 2}, "p.pool", "the maximum of one source channel; write `channelwise: true`"),
        (POOL | {"channelwise": True}, {"count": 2}, "p.channelwise", "as many source channels as the feature has"),
        (POOL | {"window": [1, 65]}, {}, "p.pool", "over 1x65 taps passes the limit of 64 a side; pool in stages"),
        ({"from": "f", "access": "direct"}, {"update": "scann"}, "update", 'did you mean "scan"?'),
        ({}, {"update": "scan", "count": 2}, "update", "`update: scan` needs a count of 1, and top.f has 2"),
    ],
)
def test_faults(projection, feature, where, message):
    (error,) = errors_of(one_projection(projection, feature))
    assert f".{where}: " in error
    assert message in error


def test_an_input_has_no_update():
    spec = one_projection()
    spec["layers"][0]["features"][0] |= {"update": "scan"}
    assert errors_of(spec) == ["layers[0].features[0].update: an input is clamped, so it has no `update`; remove it"]
