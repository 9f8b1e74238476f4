"""The Python interface: what it accepts, what it refuses, and what it keeps from one call to the next."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import napc
from cases import relative_error
from napc.schedule.layout import Layout, TargetLayout
from napc_runtime import devices, executor, limits, toolchain
from plans import BACKENDS, CPU_PLANS, NO_GPU, SIM_PLANS, compile_plan, one_layer

STATE = {
    "name": "state",
    "count": 2,
    "transfer": "tanh",
    "bias": "learn",
    "projections": {"input": {"from": "image", "window": 3}, "lateral": {"from": "state", "window": 3}},
}
SPEC = one_layer(STATE, height=5, width=6, steps=4, border="reflect")


def random(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def run(net, image, **options):
    return net.run({"image": image}, **options)["out"]


@pytest.fixture(scope="module")
def net():
    return napc.compile(SPEC, "cpu")


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_example_is_the_same_in_any_batch(backend):
    net, images = napc.compile(SPEC, backend), random(70_000, 1, 2, 2)
    whole = run(net, images, steps=2)
    for part in (slice(0, 1), slice(3, 20), slice(69_999, None)):
        np.testing.assert_allclose(run(net, images[part], steps=2), whole[part], atol=1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_empty_batch(backend):
    net, empty = napc.compile(SPEC, backend), {"image": random(0, 1, 5, 6)}
    assert net.run(empty, every_step=True)["out"].shape == (0, 4, 2, 5, 6)
    loss, gradients = net.loss_and_grad(empty, {"out": random(0, 2, 5, 6)})
    assert loss == 0
    assert not gradients.vector.any()


def test_more_than_two_billion_stored_values():
    """The last example starts beyond 2^31 floats. Untouched zeros take no memory."""
    spec = one_layer({"name": "corner", "projections": {"p": {"from": "image", "weights": 1}}})
    spec["layers"][0]["features"].pop()
    pick = {"name": "pick", "projections": {"p": {"from": "base.image", "window": 1, "offset": 0, "weights": 1}}}
    spec["layers"].append({"name": "top", "scale": 512, "features": [pick]})
    spec["outputs"] = {"out": "top.pick"}
    images = np.zeros((2**13 + 2, 1, 512, 512), np.float32)
    images[-1, 0, 0, 0] = 7
    assert run(napc.compile(spec, "cpu"), images)[-2:].ravel().tolist() == [0, 7]


@pytest.mark.parametrize("threads", [2, 5])
def test_threads_that_share_a_sweep_give_one_threads_result(threads):
    inputs = {"image": random(1, 1, 333, 410)}
    alone = compile_plan("contrast_norm", "cpu", "columns", threads=1).run(inputs)["result"]
    layout = Layout(cpu=TargetLayout("sweep", threads=threads))
    shared = napc.compile("contrast_norm", "cpu", layout=layout, threads=threads).run(inputs)["result"]
    assert relative_error(shared, alone) < 1e-5


def test_a_team_of_more_threads_than_cores_repeats_its_gradient_bit_for_bit():
    """Its members then do each other's shares, in another way each time."""
    arguments = {"image": random(1, 1, 90, 70)}, {"out": random(1, 2, 90, 70)}, 40
    net = napc.compile(SPEC, "cpu", layout=Layout(cpu=TargetLayout("columns", threads=7)), threads=7)
    first, *others = (net.loss_and_grad(*arguments)[1].vector for _ in range(20))
    assert all(np.array_equal(other, first) for other in others)
    assert (
        relative_error(first, compile_plan(SPEC, "cpu", "columns", threads=1).loss_and_grad(*arguments)[1].vector)
        < 1e-5
    )


def test_a_call_past_the_memory_is_refused_before_allocating(net):
    with pytest.raises(
        napc.ArgumentError, match=r"100 examples of 500 by 600 pixels over 10000000 steps need [\d,.]+ GiB"
    ):
        run(net, np.zeros((100, 1, 500, 600), np.float32), steps=10**7, every_step=True)


def test_memory_that_others_hold_gives_a_refusal_and_the_network_goes_on(monkeypatch):
    def allocate(device, size):
        raise MemoryError("none is free")

    net, image = napc.compile(SPEC, "cpu"), random(1, 1, 5, 6)
    before = run(net, image)
    with monkeypatch.context() as patched:
        patched.setattr(devices.Cpu, "allocate", allocate)
        with pytest.raises(napc.ArgumentError, match=r"out of memory \(none is free\); pass fewer or smaller images"):
            run(net, random(1, 1, 50, 60))
    assert (run(net, image) == before).all()


def test_large_arrays_are_not_copied_for_a_recording(monkeypatch):
    arguments = {"image": random(2, 1, 9, 7)}, {"out": random(2, 2, 9, 7)}
    recorded = compile_plan(SPEC, "cuda-sim", "tiled").pullback(*arguments)
    monkeypatch.setattr(executor, "_MAX_RECORDED_BYTES", 100)
    monkeypatch.setattr(devices.Simulated, "record", lambda *_: None)
    direct = compile_plan(SPEC, "cuda-sim", "tiled").pullback(*arguments)
    assert (direct[0].vector == recorded[0].vector).all() and (direct[1]["image"] == recorded[1]["image"]).all()


def test_what_a_network_cannot_be_made_from(net):
    for options, message in (({"seed": -1}, "from 0 up"), ({"seed": None}, "got None"), ({"weights": net}, "by name")):
        with pytest.raises(napc.ArgumentError, match=message):
            napc.compile(SPEC, "cpu", **options)


def test_auto_keeps_a_cell_by_cell_update_off_the_gpu(monkeypatch):
    monkeypatch.setattr(devices, "_has_driver", lambda: True)
    monkeypatch.setattr(devices, "Gpu", devices.Simulated)
    chosen = [napc.compile(one_layer(STATE | {"count": 1, "update": mode})).backend for mode in ("parallel", "scan")]
    assert chosen == ["cuda-sim", "cpu"]


def test_any_arrangement_of_an_array_acts_as_its_contiguous_copy(net):
    image = random(2, 1, 5, 6)
    read_only = image.copy()
    read_only.flags.writeable = False
    unaligned = np.frombuffer(b"." + image.tobytes(), np.float32, offset=1).reshape(image.shape)
    arrangements = [image.swapaxes(2, 3), image[:, :, ::-1], np.broadcast_to(image[:1], image.shape), read_only]
    for array in [*arrangements, unaligned, image.astype(float), image.astype(">f4"), image.tolist()]:
        assert np.array_equal(run(net, array), run(net, np.array(array, np.float32, order="C")))
    assert np.array_equal(run(net, image[0, 0]), run(net, image[:1]))


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ({"image": random(2, 3, 5, 6)}, {}, r'input "image" has shape \[2, 3, 5, 6\]; expected \[2, 1, 5, 6\]'),
        ({"image": random(2, 5, 6, 1)}, {}, r"with 5 channels; expected 1\. If they are its last axis"),
        ({"image": random(2, 5, 6)}, {}, r"three axes are ambiguous; pass x\[:, None\]"),
        ({"image": random(5)}, {}, r"expected \[N, C, H, W\] or \[N, T, C, H, W\]"),
        ({"image": np.zeros((5, 6), np.uint8)}, {}, r"convert it with x.astype\(np.float32\) / 255"),
        ({"image": random(0, 6)}, {}, "holds no pixel"),
        ({"image": "photo.png"}, {}, "must be floating point"),
        ({"imag": random(5, 6)}, {}, 'no input "imag"; did you mean "image"'),
        ({}, {}, 'input "image" is missing'),
        (random(5, 6), {}, r'inputs are given by name, as \{"image": array\}'),
        ({"image": random(1, 3, 1, 5, 6)}, {"steps": 4}, "a sequence of 3 frames, but the call has 4 steps"),
        ({"image": random(5, 6)}, {"steps": 0}, "steps must be a whole number from 1"),
        ({"image": random(5, 6)}, {"steps": 2.0}, "steps must be a whole number from 1"),
        ({"image": random(5, 6)}, {"parameters": random(3)}, r"parameters has shape \[3\]; expected \[56\]"),
    ],
)
def test_a_bad_call_is_refused_with_the_cause(net, inputs, options, message):
    with pytest.raises(napc.ArgumentError, match=message):
        net.run(inputs, **options)


def test_a_tied_network_says_why_it_takes_one_size():
    with pytest.raises(napc.ArgumentError, match="global layer ties it to 28 by 28 pixels"):
        napc.compile("reconstruction").run({"image": random(30, 30)})


@pytest.mark.parametrize(
    ("given", "gamma"),
    [
        ("constant", [1, 1, 1, 1]),
        ("quadratic", [1, 4, 9, 16]),
        ("last", [0, 0, 0, 1]),
        ([0.5, 0, 2, 1], [0.5, 0, 2, 1]),
    ],
)
def test_step_weights(net, given, gamma):
    inputs, target = {"image": random(2, 1, 5, 6)}, random(2, 2, 5, 6, seed=1)
    outputs, pullback = net.vjp(inputs, every_step=True)
    error = outputs["out"] - target[:, None]
    weighted = np.reshape(gamma, (4, 1, 1, 1)) * error
    loss, gradients = net.loss_and_grad(inputs, {"out": target}, step_weights=given)
    assert loss == pytest.approx((weighted * error).sum() / 2, rel=1e-5)
    assert relative_error(gradients.vector, pullback({"out": weighted})[0].vector) < 1e-5


@pytest.mark.parametrize(
    ("targets", "weights", "message"),
    [
        ({"out": random(1, 2, 5, 6)}, "linaer", 'did you mean "linear"'),
        ({"out": random(1, 2, 5, 6)}, [1, 2], "one finite number for each of the 4 steps"),
        ({"out": random(1, 1, 5, 6)}, "last", r'target "out" has shape \[1, 1, 5, 6\]; expected \[1, 2, 5, 6\]'),
        ({}, "last", "needs a target for at least one of out"),
    ],
)
def test_a_bad_loss_is_refused(net, targets, weights, message):
    with pytest.raises(napc.ArgumentError, match=message):
        net.loss_and_grad({"image": random(5, 6)}, targets, step_weights=weights)


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_copy_of_a_parameter_goes_stale(backend):
    net, exact, image = napc.compile(SPEC, backend), napc.compile(SPEC, "reference"), random(5, 6)
    held = net.parameters["base.state.bias"]
    for change in (lambda: held.fill(0.5), lambda: net.parameters.update({"base.state.bias": [1, -1]})):
        before = run(net, image)
        change()
        exact.parameters.load(net.parameters)
        assert relative_error(run(net, image), run(exact, image)) < 1e-5 < relative_error(before, run(exact, image))


def test_assigning_the_vector_changes_the_network():
    net, other, image = napc.compile(SPEC, "cpu"), napc.compile(SPEC, "cpu", seed=1), random(1, 1, 5, 6)
    assert (run(net, image) != run(other, image)).any()
    net.parameters.vector = other.parameters.vector.astype(float)
    assert (run(net, image) == run(other, image)).all()
    with pytest.raises(napc.ArgumentError, match=r"the parameters' vector has shape \[\d+\], but got \[1\]"):
        net.parameters.vector = [0]


def test_parameters_are_checked(net):
    with pytest.raises(napc.ArgumentError, match=r'"base.state.bias" has shape \[2\], but got \[3\]'):
        net.parameters["base.state.bias"] = np.zeros(3)
    with pytest.raises(KeyError, match=r'did you mean "base.state.bias"'):
        net.parameters["base.state.bais"] = np.zeros(2)
    with pytest.raises(napc.BundleError, match=r"for another network: they lack base\.state\.input\.weights"):
        napc.compile(SPEC, weights={"other": np.zeros(1)})


def test_saved_weights_come_back(net, tmp_path):
    net.save(path := tmp_path / "new folder" / "wéights.safetensors")
    loaded = napc.compile(SPEC, weights=path, seed=5)
    assert np.array_equal(loaded.parameters.vector, net.parameters.vector)
    assert net.parameters.untrained
    assert not loaded.parameters.untrained


def test_a_pullback_keeps_the_inputs_and_parameters_of_its_call():
    net, image, seed = napc.compile(SPEC, "cpu"), random(5, 6), {"out": random(1, 2, 5, 6)}
    _, pullback = net.vjp({"image": image})
    before = pullback(seed)
    image += 1
    net.parameters.vector[:] = 0
    net.vjp({"image": image})
    after = pullback(seed)
    assert np.array_equal(before[0].vector, after[0].vector)
    assert np.array_equal(before[1]["image"], after[1]["image"])


@pytest.mark.parametrize(("backend", "plan"), CPU_PLANS + SIM_PLANS)
def test_a_nan_stays_in_its_example_and_its_call(backend, plan):
    net, images, target = compile_plan(SPEC, backend, plan), random(3, 1, 5, 6), {"out": random(3, 2, 5, 6)}
    clean, (loss, gradients) = run(net, images), net.loss_and_grad({"image": images}, target)
    spoilt = images.copy()
    spoilt[1] = np.nan
    assert np.array_equal(run(net, spoilt)[::2], clean[::2])
    net.loss_and_grad({"image": np.full((40, 1, 23, 37), np.nan)}, {"out": random(40, 2, 23, 37)})
    again, repeated = net.loss_and_grad({"image": images}, target)
    assert again == loss
    assert np.array_equal(repeated.vector, gradients.vector)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_memory_limit_changes_no_gradient(backend):
    arguments = {"image": random(5, 1, 7, 6)}, {"out": random(5, 2, 7, 6)}, 30
    loss, gradients = napc.compile(SPEC, backend).loss_and_grad(*arguments)
    limited, same = napc.compile(SPEC, backend, layout=Layout(memory=160_000)).loss_and_grad(*arguments)
    assert limited == pytest.approx(loss, rel=1e-5)
    assert relative_error(same.vector, gradients.vector) < 1e-5


def test_other_sizes_and_step_counts_compile_nothing(monkeypatch):
    net = napc.compile(SPEC, "cpu")
    run(net, random(9, 9))
    monkeypatch.setattr(toolchain, "build", lambda *_, **__: pytest.fail("compiled again"))
    exact = napc.compile(SPEC, "reference")
    for n in range(50):
        assert relative_error(run(net, image := random(20 + n, 90 - n)), run(exact, image)) < 1e-5
    assert run(net, random(9, 9), steps=1000, every_step=True).shape[1] == 1000


def test_subnormals_are_flushed_inside_and_kept_outside():
    spec = one_layer({"name": "less", "projections": {"p": {"from": "image", "weights": 0.5}}})
    tiny = np.full((4, 4), 1e-40, np.float32)
    assert not run(napc.compile(spec, "cpu"), tiny).any()
    assert (tiny * np.float32(0.5)).all()


def test_threads_may_share_a_network(net):
    images = [random(3, 1, 60, 70, seed=seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda image: run(net, image), images))
    assert all(np.array_equal(output, run(net, image)) for output, image in zip(outputs, images, strict=True))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_on_threads_of_its_own():
    net, images = napc.compile(SPEC, "cpu", threads=2), random(4, 1, 200, 200)
    expected = run(net, images)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(not np.array_equal(run(net, images), expected))
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_pytorch_may_be_imported_between_threaded_calls():
    pytest.importorskip("torch")
    program = (
        f"import numpy as np, napc; net = napc.compile({SPEC}, threads=2); x = {{'image': np.ones((4, 1, 200, 200))}}\n"
        "before = net.run(x)['out']; import torch; torch.ones(500, 500) @ torch.ones(500, 500)\n"
        "assert (net.run(x)['out'] == before).all()"
    )
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0


def test_the_default_threads_keep_to_the_quota(monkeypatch):
    monkeypatch.setattr(limits, "usable_cores", lambda: 1)
    assert napc.compile(SPEC, "cpu").threads == 1


@pytest.mark.skipif(NO_GPU is None, reason="needs a machine without a GPU")
def test_without_a_gpu():
    assert napc.compile(SPEC).backend == "cpu"
    with pytest.raises(napc.BackendError, match="or use the backend cpu"):
        napc.compile(SPEC, "cuda")
