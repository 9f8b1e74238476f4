"""A stream's state stays as the kernels store it, and a large image that wraps around is run in pieces."""

from itertools import pairwise

import numpy as np
import pytest

import napc
from napc_runtime import executor, pieces, stream_state
from plans import compile_plan


def pyramid(border="wrap", noise=False):
    def state(**projections):
        return {"name": "state", "count": 2, "transfer": "tanh", "bias": "learn", "projections": projections}

    inputs = [{"name": "image", "input": True}, {"name": "noise", "random": "uniform"}][: 1 + noise]
    fine = state(p={"from": [*(each["name"] for each in inputs), "state"], "window": 3}, back={"from": "above.state"})
    coarse = state(p={"from": "below.state", "window": 5}, own={"from": "state", "window": 3, "border": "zero"})
    layers = [{"name": "fine", "features": [*inputs, fine]}, {"name": "coarse", "scale": 3, "features": [coarse]}]
    outputs = {"fine": "fine.state", "coarse": "coarse.state"}
    size = {"height": 9, "width": 20}
    return {"napc": 1, "size": size, "steps": 3, "border": border, "layers": layers, "outputs": outputs}


def close(found, wanted):
    assert found.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("plan", "batch"), [("columns", 1), ("columns", 5), ("examples", 70)])
@pytest.mark.parametrize("room", [stream_state._MAX_BYTES_IN_PLACE, 0], ids=["in place", "copied"])
def test_a_stream_equals_a_run_at_every_step(plan, batch, room, monkeypatch):
    monkeypatch.setattr(stream_state, "_MAX_BYTES_IN_PLACE", room)
    net = compile_plan(pyramid(noise=True), "cpu", plan, threads=2)
    video = np.random.default_rng(0).random((batch, 6, 1, 10, 37), np.float32)
    stream = net.stream(seed=5)
    for _ in range(2):
        for t in range(video.shape[1]):
            outputs, state = net.run({"image": video[:, : t + 1]}, return_state=True, seed=5)  # in the same memory
            close(stream.step({"image": video[:, t]}), outputs)
            close(stream.state, state)
            assert stream.state.steps == t + 1
        assert isinstance(stream._storage, stream_state.InPlace) == bool(room)
        stream.reset()


def test_a_frame_of_another_size_is_refused_even_if_the_state_fits_it():
    total = {"name": "total", "projections": {"p": {"from": "fine.image", "weights": "mean"}, "own": "total"}}
    fine, top = {"name": "fine", "features": [{"name": "image", "input": True}]}, {"name": "top", "scale": "global"}
    spec = pyramid() | {"layers": [fine, top | {"features": [total]}], "outputs": {"total": "top.total"}}
    net, small, large = compile_plan(spec, "cpu", "columns"), {"image": np.ones((4, 4))}, {"image": np.ones((9, 30))}
    streams = net.stream(), net.stream()
    for _ in range(3):
        streams[0].step(large)
    streams[1].step(small)
    with pytest.raises(napc.ArgumentError, match="frames are 1 x 4 x 4, but this one is 1 x 9 x 30; call reset"):
        streams[1].step(large)
    assert streams[1].step(small)["total"].item() == pytest.approx(2)


def test_a_stream_without_a_seed_draws_what_the_first_run_would():
    video = np.random.default_rng(0).random((1, 5, 1, 10, 37), np.float32)
    net, other = (compile_plan(pyramid(noise=True), "cpu", "columns") for _ in range(2))
    stream = net.stream()
    close([stream.step({"image": video[:, t]}) for t in range(5)][-1], other.run({"image": video}))


@pytest.mark.parametrize("is_launched", [False, True])
def test_an_interrupted_step_is_taken_whole_or_not_at_all(is_launched, monkeypatch):
    net, image = compile_plan(pyramid(noise=True), "cpu", "columns"), {"image": np.ones((10, 37), np.float32)}
    stream, launch = net.stream(seed=1), executor._launch

    def interrupted(*arguments):
        if is_launched:
            launch(*arguments)
        raise KeyboardInterrupt

    stream.step(image)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(executor, "_launch", interrupted)
        stream.step(image)
    assert stream.state.steps == 1 + is_launched
    close(stream.step(image), net.run(image, 2 + is_launched, seed=1))


@pytest.mark.parametrize("length", [50, 200, 201, 203])
@pytest.mark.parametrize("count", [1, 2, 3, 7, 30])
def test_each_piece_has_its_overlap_on_both_sides(length, count):
    spans = pieces.spans(length, count, 12, 4)
    assert [pixel for span in spans for pixel in span.own] == list(range(length))
    for span in spans:
        held = np.concatenate([np.arange(length)[image] for _, image in span.parts(1)])
        own = np.arange(span.size)[span.results(1)[0]]
        assert len(held) == span.size and held[own].tolist() == list(span.own)
        around = held.take(range(own[0] - 12, own[-1] + 13), mode="wrap")
        assert all((b - a) % length == 1 for a, b in pairwise(around))


@pytest.mark.parametrize("size", [(300, 450), (401, 290), (20, 9001)])
def test_an_image_that_wraps_around_keeps_to_the_memory_limit(size):
    limited, whole = (napc.compile(pyramid(), "cpu", layout=layout) for layout in ({"memory": "2 MB"}, None))
    video = np.random.default_rng(0).random((2, 3, 1, *size), np.float32)
    _, state = whole.run({"image": video[:, 0]}, 1, return_state=True)
    found, wanted = (net.run({"image": video}, 3, True, state=state, return_state=True) for net in (limited, whole))
    for own, plain in zip(found, wanted, strict=True):
        close(own, plain)
    stream = limited.stream()
    close([stream.step({"image": video[:, t]}) for t in range(3)][-1], whole.run({"image": video}))
