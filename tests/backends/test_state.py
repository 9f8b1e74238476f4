"""State between calls: two calls that pass it on equal one long call, in outputs and in gradients."""

import numpy as np
import pytest

import napc
from plans import GPU_PLANS, compile_plan

# `late` does not reach the output in a call's last step, `image` is read a step later, and `edges` is the same at
# every step of a still image. `fine.state` starts from learned values, and `memory` from the input `start`.
SPEC = {
    "napc": 1,
    "size": {"height": 6, "width": 8},
    "steps": 5,
    "border": "edge",
    "layers": [
        {
            "name": "fine",
            "features": [
                {"name": "image", "input": True},
                {"name": "start", "input": True},
                {"name": "edges", "transfer": "tanh", "projections": {"p": {"from": "image", "window": 3}}},
                {
                    "name": "state",
                    "count": 2,
                    "transfer": "tanh",
                    "initial": "learn",
                    "projections": {
                        "before": {"from": ["image", "edges"], "access": "buffered"},
                        "lateral": {"from": ["state", "memory"], "window": 3},
                        "down": {"from": "coarse.late"},
                    },
                },
                {"name": "memory", "initial": {"from": "start"}, "projections": {"p": {"from": ["memory", "state"]}}},
            ],
        },
        {
            "name": "coarse",
            "features": [{"name": "late", "transfer": "tanh", "projections": {"up": {"from": "fine.state"}}}],
        },
    ],
    "outputs": {"out": "fine.state"},
}
PLANS = [("cpu", "columns"), ("cuda-sim", "tiled"), *GPU_PLANS]
RANDOM = np.random.default_rng(0)
VIDEO, START, SEEDS = (RANDOM.random(shape, np.float32) for shape in ((2, 5, 1, 6, 8), (2, 1, 6, 8), (2, 5, 2, 6, 8)))


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("backend", "plan"), [*PLANS, ("cpu", "sweep"), ("cuda-sim", "resident")])
@pytest.mark.parametrize("image", [VIDEO, VIDEO[:, 0]], ids=["video", "still"])
def test_two_runs_equal_one_long_run(backend, plan, image):
    net = compile_plan(SPEC, backend, plan)
    whole = napc.compile(SPEC, "reference").run({"image": image, "start": START}, every_step=True)["out"]
    head, tail = (image[:, :2], image[:, 2:]) if image.ndim == 5 else (image, image)
    first, state = net.run({"image": head, "start": START}, 2, return_state=True)
    assert list(state) == ["fine.image", "fine.edges", "fine.state", "fine.memory", "coarse.late"]
    close(first["out"], whole[:, 1])
    close(net.run({"image": tail}, 3, every_step=True, state=state)["out"], whole[:, 2:])


@pytest.mark.parametrize(
    ("backend", "plan", "history"), [("cpu", "columns", 2), ("cuda-sim", "tiled", None), ("cuda-sim", "resident", None)]
)
def test_two_pullbacks_equal_one_long_pullback(backend, plan, history):
    net = compile_plan(SPEC, backend, plan, history)
    wanted, of_inputs = net.pullback({"image": VIDEO, "start": START}, {"out": SEEDS})
    _, state, first = net.vjp({"image": VIDEO[:, :2], "start": START}, every_step=True, return_state=True)
    _, second = net.vjp({"image": VIDEO[:, 2:]}, every_step=True, state=state)
    late, of_tail, of_state = second({"out": SEEDS[:, 2:]})
    early, of_head = first({"out": SEEDS[:, :2]}, of_state)
    close(early.vector + late.vector, wanted.vector)
    close(np.concatenate([of_head["image"], of_tail["image"]], axis=1), of_inputs["image"])
    close(of_head["start"], of_inputs["start"])
    assert not late["fine.state.initial"].any() and list(of_tail) == ["image"]

    *_, returned = net.loss_and_grad({"image": VIDEO[:, :2], "start": START}, {"out": SEEDS[:, :2]}, return_state=True)
    for name, activities in state.items():
        close(returned[name], activities)


@pytest.fixture(scope="module")
def net():
    return compile_plan(SPEC, "cpu", "columns")


def test_a_part_of_a_state_leaves_the_other_features_their_initial_values(net):
    inputs, part = {"image": VIDEO, "start": START}, {"fine.state": SEEDS[:, 0]}
    outputs, state = net.run(inputs, state=part, return_state=True)
    wanted, wanted_state = napc.compile(SPEC, "reference").run(inputs, state=part, return_state=True)
    close(outputs["out"], wanted["out"])
    for name in wanted_state:
        close(state[name], wanted_state[name])
    assert not np.allclose(outputs["out"], net.run(inputs)["out"], rtol=0, atol=1e-7)


def test_an_input_that_only_initial_reads_is_zero_when_left_out(net):
    assert np.array_equal(net.run({"image": VIDEO})["out"], net.run({"image": VIDEO, "start": 0 * START})["out"])


def test_a_streams_state_is_saved_and_set(net):
    whole = net.run({"image": VIDEO}, every_step=True)["out"]
    stream, other = net.stream(), net.stream()
    assert stream.state == {}
    for t in range(5):
        close(stream.step({"image": VIDEO[:, t]})["out"], whole[:, t])
        if t == 1:
            saved = stream.state
    close(net.run({"image": VIDEO[:, 2:]}, state=saved)["out"], whole[:, -1])
    other.state = saved
    for activities in saved.values():
        activities.fill(np.nan)
    with pytest.raises(
        napc.ArgumentError, match=r'state "fine.image" has shape \[2, 1, 6, 8\]; expected \[1, 1, 6, 8\]'
    ):
        other.step({"image": VIDEO[:1, 2]})
    for t in range(2, 5):
        close(other.step({"image": VIDEO[:, t]})["out"], whole[:, t])
        with pytest.raises(napc.ArgumentError, match=r"frames are 2 x 6 x 8, but this one is 1 x 6 x 8; call reset"):
            other.step({"image": VIDEO[:1, t]})


def test_an_empty_batch_has_an_empty_state(net):
    _, state, pullback = net.vjp({"image": VIDEO[:0]}, state={"fine.memory": START[:0]}, return_state=True)
    assert state["coarse.late"].shape == (0, 1, 3, 4)
    assert pullback({}, state)[2]["fine.memory"].shape == (0, 1, 6, 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": {"fine.stat": START}}, 'no state "fine.stat"; did you mean "fine.state"'),
        ({"state": {"fine.state": START}}, r'state "fine.state" has shape \[2, 1, 6, 8\]; expected \[2, 2, 6, 8\]'),
        ({"state": {"fine.state": SEEDS}}, r"a state is one step, \[N, C, H, W\]"),
        ({"state": START}, r'states are given by name, as \{"fine.image": array'),
        ({"seed": -1}, "seed must be a whole number from 0 up; got -1"),
        ({"seed": 0.5}, "seed must be a whole number from 0 up; got 0.5"),
    ],
)
def test_a_bad_state_or_seed_is_refused_with_the_cause(net, options, message):
    with pytest.raises(napc.ArgumentError, match=message):
        net.run({"image": VIDEO, "start": START}, **options)
