"""The gradient that training follows, against differences of each formula over the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest
from training import NETWORK, pictures, train

import napc
from napc import reference
from napc.learn.optimization.metrics import METRICS
from napc.spec import initial_parameters
from napc.spec.network import Source

RANDOM = np.random.default_rng(1)
IMAGES, CLEAN, MASK = RANDOM.random((3, 5, 1, 6, 8), np.float32)
VIDEO = RANDOM.random((5, 3, 1, 6, 8), np.float32)
LABELS, GAMMA = np.array([0, 2, 1, 1, 0]), np.array([1, 2, 3]).reshape(3, 1, 1, 1)
# Away from 0, where a sign constraint would cut the move short.
START = {name: value + 0.3 * np.sign(value) for name, value in initial_parameters(NETWORK).items()}
EXPOSED = replace(NETWORK, outputs={**NETWORK.outputs, "hidden": Source("pixels.state", 1, 2)})
PLAIN_DESCENT = {"optimizer": "momentum", "rate": 0.25, "clip": 0, "warmup": 1, "updates": 1, "validation": 0}


def mean(terms, weights=GAMMA):
    return np.average(terms, weights=np.broadcast_to(weights, terms.shape))


def squared(out, _):
    return mean((out["clean"] - CLEAN[:, None]) ** 2)


def masked_cross_entropy(out, _):
    p, y = out["clean"], CLEAN[:, None]
    return mean(-y * np.log(p) - (1 - y) * np.log(1 - p), GAMMA * MASK[:, None])


def dice(out, _, mask=MASK[:, None]):
    p, y, cells = out["clean"], CLEAN[:, None], {"axis": (3, 4), "keepdims": True}
    coefficient = (2 * (mask * p * y).sum(**cells) + 1) / ((mask * (p + y)).sum(**cells) + 1)
    return mean(1 - coefficient, GAMMA * mask.sum(**cells))


def two_outputs(out, _):
    scores = out["kind"][:, -1, :, 0, 0]
    surprise = np.log(np.exp(scores).sum(axis=1)) - scores[np.arange(5), LABELS]
    return (((out["clean"][:, -1] - CLEAN) ** 2).sum() + 20 * surprise.sum()) / (CLEAN.size + 5)


def decayed(out, parameters):
    return squared(out, None) + 0.1 / 2 * sum((a**2).sum() for n, a in parameters.items() if n.endswith("weights"))


def with_prior(out, _):
    means = np.concatenate([out[name].mean(axis=(0, 1, 3, 4)) for name in ("hidden", "half", "kind")])
    return squared(out, None) + 0.5 / 2 * ((means - 0.2) ** 2).sum()


CASES = {
    "squared": (squared, {}),
    "sequences": (lambda out, _: mean((out["clean"] - VIDEO) ** 2), {"inputs": VIDEO, "targets": VIDEO}),
    "masked sequences": (
        lambda out, _: mean((out["clean"] - VIDEO) ** 2, GAMMA * VIDEO),
        {"targets": VIDEO, "masks": VIDEO},
    ),
    "masked cross-entropy": (masked_cross_entropy, {"loss": "cross_entropy", "masks": MASK}),
    "l1": (lambda out, _: mean(abs(out["clean"] - CLEAN[:, None])), {"loss": "l1"}),
    "dice": (lambda out, _: dice(out, _, np.ones_like(MASK[:, None])), {"loss": "dice"}),
    "masked dice": (dice, {"loss": "dice", "masks": MASK}),
    "two outputs": (
        two_outputs,
        {
            "targets": {"clean": CLEAN, "kind": LABELS},
            "loss": {"kind": "softmax_cross_entropy"},
            "loss_weights": {"kind": 20},
            "step_weights": "last",
        },
    ),
    "weight decay": (decayed, {"weight_decay": 0.1}),
    "low activity": (with_prior, {"activity": {"strength": 0.5, "mean": 0.2}}),
}


@pytest.mark.parametrize("case", CASES)
def test_one_update_of_plain_descent_follows_the_gradient(case):
    formula, settings = CASES[case]
    settings = {"inputs": IMAGES, "targets": CLEAN, "weights": START, **PLAIN_DESCENT, **settings}

    def objective(parameters):
        return formula(reference.run(EXPOSED, {"image": settings["inputs"]}, parameters, 3), parameters)

    result = train(**settings)
    for name, start in START.items():
        direction = np.random.default_rng(2).normal(size=start.shape)
        ahead, behind = (objective(START | {name: start + step * direction}) for step in (1e-5, -1e-5))
        found = ((start - result.net.parameters[name]) / 0.25 * direction).sum()
        assert found == pytest.approx((ahead - behind) / 2e-5, rel=1e-3, abs=2e-6), name
    penalised = settings.keys() & {"weight_decay", "activity"}
    outputs = reference.run(EXPOSED, {"image": settings["inputs"]}, START, 3)
    assert result.history[-1].loss == pytest.approx((squared if penalised else formula)(outputs, START), rel=1e-5)


def test_clipping_limits_the_gradients_norm():
    result = train(inputs=IMAGES, targets=CLEAN, weights=START, **PLAIN_DESCENT | {"clip": 0.004})
    start = napc.compile(NETWORK, "cpu", weights=START).parameters.vector
    assert np.linalg.norm(result.net.parameters.vector - start) == pytest.approx(0.001, rel=1e-3)


def test_a_batch_that_is_masked_altogether_changes_nothing():
    result = train(masks=0 * pictures(), weights=START, validation=0)
    assert all((result.net.parameters[name] == start).all() for name, start in START.items())


@pytest.mark.parametrize("ink", [0, 1])
def test_metrics_equal_their_formulas_and_the_highest_is_kept(ink):
    rare = np.random.default_rng(3).random((24, 1, 6, 8)) < 0.3
    images, counted = np.float32(rare == ink), pictures(seed=1) > 0
    data = {"inputs": images, "targets": images, "masks": np.float32(counted)}
    for metric in ("psnr", "f_measure"):
        result = train(**data, validation=data, metric=metric, updates=30, rate=0.1)
        found = result.net.run({"image": images})["clean"][counted]
        found_ink, true_ink = (found > 0.5) == ink, rare[counted]
        expected = {
            "psnr": -10 * np.log10(np.mean((found - images[counted]) ** 2)),
            "f_measure": 2 * (found_ink & true_ink).sum() / (found_ink.sum() + true_ink.sum()),
        }
        assert result.best.metric == pytest.approx(expected[metric], rel=1e-5)
        assert result.best.metric == max(record.metric for record in result.history) > result.history[0].metric


def test_the_f_measure_of_several_classes_is_their_mean():
    found, true = np.eye(4)[[[0, 0, 1, 2], [0, 1, 1, 1]]][..., None, None]
    metric = METRICS["f_measure"]
    assert metric.value([metric.sums(found, true, np.ones((4, 1, 1, 1)), 1)]) == pytest.approx((2 / 3 + 1 / 2 + 0) / 3)
