import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from training import NETWORK, NOISE, SPEC, figures, pictures, refusal, train

import napc
from napc.learn import loop
from plans import GPU, needs_gpu

START = napc.compile(NETWORK, "cpu").parameters


@pytest.mark.parametrize("settings", [{"rate": 0.1}, {"optimizer": "momentum", "rate": 3}, {"optimizer": "rprop"}])
def test_each_optimizer_learns_and_keeps_the_signs(settings):
    result = train(updates=150, **settings)
    assert result.stopped == "updates" and result.best.validation_loss < result.history[0].validation_loss / 10
    found = result.net.parameters
    assert found["pixels.state.lateral.weights"].min() >= 0 and found["pixels.state.backward.weights"].max() <= 0
    assert found["pixels.state.initial"].all() and len(result.step_losses) == 6


def test_a_weight_that_wants_the_other_sign_stays_at_zero():
    name = "pixels.state.lateral.weights"
    others = [other for other in START if other != name]
    found = train(targets=0 * pictures(), freeze=others, rate=0.5, validation=0).net.parameters
    assert START[name][0].all() and not found[name][0].any()
    assert all((found[other] == START[other]).all() for other in others)


def test_a_seed_reproduces_a_run():
    first, again, other = (train(seed=seed) for seed in (5, 5, 6))
    np.testing.assert_array_equal(figures(first.history), figures(again.history))
    assert (first.net.parameters.vector == again.net.parameters.vector).all()
    assert first.best.validation_loss != other.best.validation_loss


def test_classification_is_judged_by_its_error_rate():
    labels = np.arange(60) % 3
    images = 0.3 * pictures(60) + labels[:, None, None, None]
    settings = {"loss": {"kind": "softmax_cross_entropy"}, "metric": "error_rate", "validation": 0.25, "rate": 0.1}
    result = train(inputs=images, targets={"kind": labels}, updates=200, **settings)
    assert result.history[0].metric > 0.3 and result.best.metric == 0
    assert (result.net.run({"image": images})["kind"].argmax(axis=1).ravel() == labels).all()


def test_a_callers_metric_chooses_the_weights_and_stops_early():
    scores, seen = iter([5, 3, 1, np.nan, 2, 4]), []

    def metric(net):
        seen.append(net.parameters.vector.copy())
        return next(scores)

    result = train(metric=metric, patience=3, validate_every=2, updates=100)
    assert (result.stopped, result.best.update, result.history[-1].update) == ("patience", 4, 10)
    assert (result.net.parameters.vector == seen[2]).all()


def test_a_time_limit_ends_the_run_and_paces_the_schedule(monkeypatch):
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    result = train(minutes=0.5, warmup=1, schedule="linear", rate=1, validate_every=15)
    assert result.stopped == "minutes"
    assert [record.update for record in result.history] == [0, 15, 30]
    assert [record.rate for record in result.history] == [1 - record.seconds / 30 for record in result.history]


def test_epochs_count_passes_over_the_training_examples():
    assert train(epochs=3, validation=8).history[-1][:2] == (6, 48)


def test_a_part_of_other_weights_is_taken():
    other = {name: value + 1 for name, value in START.items() if name.startswith("coarse")} | {"else.bias": [1]}
    found = train(weights=other, take=["coarse"], freeze=["coarse.*.weights"]).net.parameters
    assert (found["coarse.state.forward.weights"] == other["coarse.state.forward.weights"]).all()
    assert "have the unknown else.bias; to start from a part" in refusal(napc.BundleError, weights=other)
    assert 'lack "top.scores.pool.gain"; narrow `take`' in refusal(napc.BundleError, weights=other, take=["top"])


def test_a_list_of_batches_repeats_and_a_generator_ends():
    batches = [(pictures(3), pictures(3)), ({"image": pictures(2, (4, 4))}, {"clean": pictures(2, (4, 4))})]
    listed = train(batches=batches, updates=4, degrade=NOISE)
    generated = train(batches=iter(2 * batches), updates=9, degrade=NOISE, schedule="constant")
    assert (listed.stopped, generated.stopped) == ("updates", "data")
    assert listed.best[:2] == generated.best[:2] == (4, 10)


def test_augment_sees_only_training_examples_and_degrade_all():
    seen = {"augment": set(), "degrade": set()}

    def noting(name):
        def function(batch, random):
            seen[name].update(batch.inputs["image"][:, 0, 0, 0].tolist())
            assert not np.shares_memory(batch.inputs["image"], batch.targets["clean"])
            return batch

        return function

    images = np.ones((4, 1, 6, 8), np.float32)
    train(targets=images, validation={"targets": 0 * images}, augment=noting("augment"), degrade=noting("degrade"))
    assert seen == {"augment": {1}, "degrade": {0, 1}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batches": []}, "`batches` is empty"),
        ({"batches": [pictures()]}, "`batches` gave a ndarray; a batch is (inputs, targets)"),
        ({"batches": [(pictures(2), pictures(3))]}, "gave arrays of [2, 3] examples"),
        ({"batches": [(pictures(), pictures(), pictures(shape=(1, 8)))]}, "expected [24, 1, 6, 8]"),
        ({"batches": [(pictures(), pictures(shape=(1, 8)))], "loss": "cross_entropy"}, "expected [24, 1, 6, 8]"),
        ({"batches": [], "targets": pictures()}, "`batches` replaces inputs, targets and masks"),
        ({"batches": [], "validation": 0.1}, "`batches` are used as they come"),
        ({"augment": lambda batch, random: batch.part(0, 1)}, "made 1 examples of"),
        ({"validation": 0, "patience": 2}, "need a validation set"),
        ({"take": ["top"]}, "`take` picks parameters from weights, and there are none"),
        ({"resume": True}, "to resume a run, name its weights file"),
        ({"out": "weights.npy"}, "the weights are a .safetensors file"),
        ({"backend": "reference"}, "the reference backend has no gradients"),
        ({"spec": "contrast_norm"}, "contrast_norm has nothing to learn"),
    ],
)
def test_calls_that_cannot_train(settings, message):
    assert message in refusal(**settings)


@pytest.mark.parametrize("backend", [pytest.param(GPU, marks=needs_gpu)])
@pytest.mark.parametrize(
    "settings", [{}, {"optimizer": "rprop"}, {"optimizer": "muon"}, {"masks": pictures(), "activity": {"strength": 1}}]
)
def test_a_gpu_trains_like_the_cpu(settings, backend):
    found, expected = (train(SPEC, backend=name, updates=4, **settings) for name in (backend, "cpu"))
    np.testing.assert_allclose(figures(found.history), figures(expected.history), rtol=1e-3)
