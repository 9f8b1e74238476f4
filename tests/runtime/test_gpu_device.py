"""What the `cuda` backend has to get right about CuPy: each on a stand-in for it, and on a GPU."""

import gc
import threading

import numpy as np
import pytest
from cupy_stand_in import Foreign, install

import napc
from napc_runtime.devices import open_device
from plans import GPU, compile_plan, needs_gpu, one_layer

STATE = {
    "name": "state",
    "count": 2,
    "transfer": "tanh",
    "projections": {"input": {"from": "image", "window": 3}, "lateral": {"from": "state", "window": 3}},
}
SPEC = one_layer(STATE, height=5, width=6, steps=8)
IMAGE = np.random.default_rng(0).random((2, 1, 5, 6), np.float32)
real_gpu = [*needs_gpu, pytest.mark.skipif(GPU != "cuda", reason="needs CuPy itself")]


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=real_gpu)])
def cupy(request, monkeypatch):
    return install(monkeypatch) if request.param == "stand-in" else pytest.importorskip("cupy")


def assert_right(outputs):
    found = outputs["out"] if isinstance(outputs["out"], np.ndarray) else outputs["out"].get()
    np.testing.assert_allclose(found, napc.compile(SPEC, "reference").run({"image": IMAGE})["out"], atol=1e-5)


def test_a_foreign_input_lives_until_the_kernels_have_read_it_and_no_longer(monkeypatch):
    cupy, image = install(monkeypatch), Foreign(IMAGE)
    net = compile_plan(SPEC, "cuda", "resident")
    outputs = net.run({"image": image})
    assert cupy.queue
    assert_right(outputs)
    net.run({"image": IMAGE})
    assert np.isnan(image.values).all()


@pytest.mark.parametrize("dtype", [pytest.param(dtype, marks=real_gpu) for dtype in ("float32", "float64")])
def test_a_tensor_from_another_stream_lives_until_the_kernels_have_read_it(dtype):
    cupy, torch = pytest.importorskip("cupy"), pytest.importorskip("torch")
    net, busy = compile_plan(SPEC, "cuda", "resident"), cupy.ones((4096, 4096))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        net.run({"image": IMAGE})
        image = torch.tensor(IMAGE, dtype=getattr(torch, dtype), device="cuda")
        busy @ busy @ busy
        outputs = net.run({"image": image})
        del image
        torch.full(IMAGE.shape, np.nan, dtype=getattr(torch, dtype), device="cuda")  # takes the block, if it is free
        stream.synchronize()
        assert_right(outputs)


def test_an_interrupted_capture_is_never_replayed(cupy, monkeypatch):
    device, launched = type(open_device("cuda", None)), []
    load = device.load

    def load_with_interruption(*arguments):
        launch = load(*arguments)

        def counted(*launch_arguments):
            if cupy.cuda.get_current_stream().ptr:
                launched.append(launch_arguments[0])
                if len(launched) == 3:
                    raise KeyboardInterrupt
            launch(*launch_arguments)

        return counted

    monkeypatch.setattr(device, "load", load_with_interruption)
    net = compile_plan(SPEC, "cuda", "tiled")
    net.run({"image": 0 * IMAGE})
    with pytest.raises(KeyboardInterrupt):
        net.run({"image": 0 * IMAGE})
    for _ in range(3):
        assert_right(net.run({"image": IMAGE}))


def test_a_recording_survives_a_failed_capture(cupy):
    calls = []

    def launches():
        calls.append(len(calls))
        if len(calls) == 2:
            raise KeyboardInterrupt

    replay = open_device("cuda", None).record(launches)
    replay()
    with pytest.raises(KeyboardInterrupt):
        replay()
    replay()
    replay()
    assert calls == [0, 1, 2]


def test_faults_of_the_compiler_and_the_driver_are_napcs_errors(cupy):
    device, bundle = open_device("cuda", None), compile_plan(SPEC, "cuda", "resident").bundle
    with pytest.raises(napc.BackendError, match=r"(?s)cannot build the kernels for this GPU: .*error"):
        device.load("this is no CUDA", 0)
    code = bundle.code("cuda", "run_resident_usual")
    kernel = code.source.rpartition("__launch_bounds__")[2].partition(")")[2].partition("(")[0].strip()
    with pytest.raises(
        napc.BackendError, match=f"cannot launch the kernel {kernel} as 1 blocks of 2048 threads.*CUDA_ERROR"
    ):
        device.load(code.source, code.plan["shared"])(kernel, 1, 2048, 0, bytes(256))


def test_streams_and_threads_that_come_and_go_leave_no_memory_behind(cupy):
    net, images = compile_plan(SPEC, "cuda", "tiled"), {"image": np.zeros((2, 1, 5, 6), np.float32)}
    finish, ran = threading.Event(), threading.Semaphore(0)

    def used():
        gc.collect()
        if hasattr(cupy, "arrays"):
            return sum(memory.size for memory in cupy.arrays)
        return cupy.get_default_memory_pool().used_bytes()

    def call_and_stay():
        net.run(images)
        ran.release()
        finish.wait()

    def come_and_go(streams):
        for stream in streams:
            with stream:
                net.run(images)
        for _ in range(5):
            threading.Thread(target=call_and_stay).start()
            assert ran.acquire(timeout=300)
        return used()

    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(12)]
    try:
        assert come_and_go(streams[:6]) == come_and_go(streams[6:]) > 0
    finally:
        finish.set()


@pytest.mark.parametrize("plan", ["tiled", "resident"])
def test_a_streams_state_stays_on_the_gpu_and_is_read_where_the_frames_are(cupy, plan):
    stream = compile_plan(SPEC, "cuda", plan).stream()
    for _ in range(4):
        assert isinstance(stream.step({"image": IMAGE})["out"], np.ndarray)
    assert isinstance(stream.state["base.state"], np.ndarray)
    stream.state = stream.state
    assert_right([stream.step({"image": cupy.asarray(IMAGE)}) for _ in range(4)][-1])
    assert isinstance(stream.state["base.state"], cupy.ndarray)
