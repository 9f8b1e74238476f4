"""napc.jax gives what the runtime gives, under JAX's transformations."""

import pickle
import runpy
import sys

import numpy as np
import pytest
from motion import EXAMPLES, WEIGHTS, assert_close, compiled, noise

import napc
from plans import one_layer

jax = pytest.importorskip("jax")
jnp = jax.numpy
VIDEO, WEIGHTING = noise(2, 3, 1, 7, 19), noise(2, 1, 4, 10)


@pytest.fixture(scope="module")
def function():
    return napc.jax.Function(compiled("cpu"))


def loss_of(function):
    return lambda parameters, video: jnp.vdot(function(parameters, {"video": video})["motion"], WEIGHTING)


def in_order(gradients):
    return {name: gradients[name] for name in WEIGHTS}


@pytest.mark.parametrize("every_step", [False, True])
def test_it_runs_with_and_without_jit(function, every_step):
    expected = compiled("reference").run({"video": VIDEO}, every_step=every_step)
    assert_close(function(WEIGHTS, {"video": VIDEO.astype(np.float64)}, every_step=every_step), expected)
    jitted = jax.jit(lambda video: function(WEIGHTS, {"video": video}, every_step=every_step)["motion"])
    assert_close({"motion": jitted(VIDEO)}, {"motion": expected["motion"]})


@pytest.mark.parametrize("way", ["_call_in_place", "_call_through_host"])
def test_gradients_equal_the_runtimes_on_the_cpus_way_and_on_that_of_other_devices(way, monkeypatch):
    monkeypatch.setattr(napc.jax, "_call_in_place", getattr(napc.jax, way))
    gradient = jax.grad(loss_of(napc.jax.Function(compiled("cpu"))), (0, 1))
    of_parameters, of_inputs = compiled("cpu").pullback({"video": VIDEO}, {"motion": WEIGHTING})
    for transformed in (gradient, jax.jit(gradient)):
        found, of_video = transformed(WEIGHTS, VIDEO)
        assert_close(in_order(found) | {"video": of_video}, of_parameters | of_inputs)


def test_a_scan_that_passes_the_state_on_has_the_gradient_of_one_call(function):
    def by_frames(parameters, video):
        def step(state, frame):
            outputs, state = function(parameters, {"video": frame}, 1, state=state, return_state=True)
            return state, outputs["motion"]

        state, _ = step(None, video[:, 0])
        return jnp.vdot(jax.lax.scan(step, state, video.swapaxes(0, 1)[1:])[1][-1], WEIGHTING)

    found, expected = (jax.jit(jax.grad(loss, (0, 1)))(WEIGHTS, VIDEO) for loss in (by_frames, loss_of(function)))
    assert_close(found[0] | {"video": found[1]}, expected[0] | {"video": expected[1]})


def test_vmap_over_images_and_over_parameters(function):
    images, net = noise(2, 3, 7, 19), compiled("reference")
    found = jax.vmap(jax.vmap(lambda image: function(WEIGHTS, {"video": image})["motion"][0]))(images)
    expected = net.run({"video": images.reshape(6, 1, 7, 19)})["motion"].reshape(2, 3, 1, 4, 10)
    assert_close({"motion": found}, {"motion": expected})

    ensemble = {name: np.stack([weights, 2 * weights]) for name, weights in WEIGHTS.items()}
    found = jax.vmap(lambda parameters: function(parameters, {"video": VIDEO})["motion"])(ensemble)
    expected = net.run({"video": VIDEO})["motion"]
    assert_close({"motion": found}, {"motion": np.stack([expected, 4 * expected])})


def test_vmap_gives_each_videos_gradient_and_grad_their_sum(function):
    videos, loss = np.stack([VIDEO, VIDEO**2, 1 - VIDEO]), loss_of(function)
    each = [compiled("cpu").pullback({"video": video}, {"motion": WEIGHTING})[0] for video in videos]
    expected = {name: np.stack([gradients[name] for gradients in each]) for name in WEIGHTS}
    assert_close(in_order(jax.vmap(jax.grad(loss), (None, 0))(WEIGHTS, videos)), expected)
    total = jax.grad(lambda parameters: jax.vmap(loss, (None, 0))(parameters, videos).sum())(WEIGHTS)
    assert_close(in_order(total), {name: gradients.sum(0) for name, gradients in expected.items()})


def test_random_features_follow_a_seed_or_a_key_without_parameters():
    scaled = {"name": "scaled", "combine": "a * b", "projections": {"a": "dice", "b": "image"}}
    net = napc.compile(one_layer({"name": "dice", "random": "uniform"}, scaled), "cpu")
    function, ones = napc.jax.Function(net), np.ones((4, 4), np.float32)

    def drawn(seed, image=ones):
        return function({}, {"image": image}, seed=seed)["out"][0, 0]

    expected = np.stack([net.run({"image": ones}, seed=seed)["out"][0, 0] for seed in (5, 6)])
    assert np.array_equal(drawn(2**32 + 5), expected[0])
    assert np.array_equal(jax.jit(jax.vmap(drawn))(jnp.array([5, 6])), expected)
    key = jax.random.key(1)
    assert np.array_equal(jax.grad(lambda image: drawn(key, image).sum())(ones), drawn(jax.random.PRNGKey(1)))
    assert not np.array_equal(drawn(key), drawn(jax.random.key(2)))
    with pytest.raises(napc.ArgumentError, match='dice" is random, and a JAX function is pure; pass seed='):
        drawn(None)


def test_bad_arguments_are_refused_while_tracing(function):
    first, second = WEIGHTS
    for message, parameters, inputs in [
        ('no input "vidoe"; did you mean "video"', WEIGHTS, {"vidoe": VIDEO}),
        ("inputs are given by name", WEIGHTS, VIDEO),
        ("three axes are ambiguous", WEIGHTS, {"video": noise(2, 7, 19)}),
        ("has type uint8, and must be floating point", WEIGHTS, {"video": VIDEO.astype(np.uint8)}),
        (f'parameter "{second}" is missing', {first: WEIGHTS[first]}, {"video": VIDEO}),
        (r"has shape \[1, 1, 2, 2\], but got \[4\]", WEIGHTS | {first: noise(4)}, {"video": VIDEO}),
    ]:
        with pytest.raises(napc.ArgumentError, match=message):
            jax.eval_shape(function, parameters, inputs)
    with pytest.raises(napc.BackendError, match="the reference backend has no gradients"):
        napc.jax.Function(compiled("reference"))


def test_a_network_without_a_gradient_says_so_while_tracing():
    function = napc.jax.Function(
        napc.compile(
            one_layer({"name": "x", "update": "scan", "projections": {"p": "image", "own": {"from": "x", "window": 3}}})
        )
    )
    with pytest.raises(napc.ArgumentError, match="has no gradient; use `update: parallel`"):
        jax.grad(lambda image: function(function.net.parameters, {"image": image})["out"].sum())(noise(4, 4))


def test_an_empty_batch_and_a_pickled_function(function):
    twin = pickle.loads(pickle.dumps(function))
    assert twin(twin.net.parameters, {"video": VIDEO[:0]})["motion"].shape == (0, 1, 4, 10)


def test_the_example_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path / "learned")])
    runpy.run_path(str(EXAMPLES / "jax_function.py"))
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[:-1])
    assert last < first / 4
    assert not napc.compile("reconstruction", "reference", tmp_path / "learned").parameters.untrained


def test_other_transformations_work_or_raise(function):
    def loss(video):
        return loss_of(function)(WEIGHTS, video)

    expected = {"video": jax.grad(loss)(VIDEO)}
    for transformed in (jax.grad(jax.checkpoint(loss)), jax.jacrev(loss)):
        assert_close({"video": transformed(VIDEO)}, expected)
    with pytest.raises((TypeError, ValueError), match=r"(?i)jvp"):
        jax.jvp(loss, (VIDEO,), (VIDEO,))
    with pytest.raises(ValueError, match="do not support JVP"):
        jax.grad(lambda video: jax.grad(loss)(video).sum())(VIDEO)
    with pytest.raises(NotImplementedError, match="host_callbacks"):
        jax.export.export(jax.jit(loss))(VIDEO)
