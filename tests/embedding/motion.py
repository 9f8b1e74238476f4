"""The example network that the tests of the runtime and of the exports share, and calls of its C interface."""

import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import napc
from benchmarks.exported import Sizes, span, spans
from cases import relative_error

EXAMPLES = Path(__file__).parents[2] / "examples" / "embedding"
SPEC = EXAMPLES / "motion.yaml"
USUAL = (24, 32)
# What each example program prints: the square appears in frame 1, and moves three blocks a frame.
PRINTED = "frame 0: motion 0.00 at row 0, column 0\n" + "".join(
    f"frame {t}: motion 1.00 at row 5, column {3 * t}\n" for t in range(1, 5)
)
WARNINGS = ["-Wall", "-Wextra", "-Werror"]


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).random(shape, np.float32)


WEIGHTS = {"blocks.motion.now.weights": noise(1, 1, 2, 2), "blocks.motion.before.weights": -noise(1, 1, 2, 2, seed=1)}


@cache
def compiled(backend):
    return napc.compile(SPEC, backend, WEIGHTS)


def assert_close(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        assert relative_error(actual[name], array) < 1e-5, name


def sizes_of(video, steps=6):
    return Sizes(len(video), *video.shape[-2:], video.shape[1] if video.ndim == 5 else steps)


def blank_outputs(video, *frames):
    height, width = video.shape[-2:]
    cells = {"motion": ((height + 1) // 2, (width + 1) // 2), "background": (height, width)}
    return {name: np.full((len(video), *frames, 1, *shape), np.nan, np.float32) for name, shape in cells.items()}


def run(net, video, *stream, steps=6, every_step=False):
    sizes = sizes_of(video, steps)
    outputs = blank_outputs(video, sizes.steps) if every_step else blank_outputs(video)
    net.run(sizes, spans(video), spans(*outputs.values()), *stream)
    return outputs


def step(net, frame, *stream):
    outputs = blank_outputs(frame)
    net.step(sizes_of(frame), spans(np.ascontiguousarray(frame)), spans(*outputs.values()), *stream)
    return outputs


def gradient(net, video, target, *stream, step_weights=None):
    """The gradient and then the loss, with a target for `motion` alone."""
    vector = np.full(9, np.nan, np.float32)
    net.gradient(sizes_of(video), spans(video), spans(target, None), span(step_weights), span(vector), *stream)
    return {"gradient": vector[:-1], "loss": vector[-1]}


def expected_gradient(video, target, step_weights="linear"):
    loss, gradients = compiled("cpu").loss_and_grad({"video": video}, {"motion": target}, step_weights=step_weights)
    return {"gradient": gradients.vector, "loss": loss}


def stacked(steps):
    return {name: np.stack([outputs[name] for outputs in steps], axis=1) for name in steps[0]}


def check_state(net, *stream):
    """Calls that pass a state on, and a stream whose state is read and set, give what the runtime gives."""
    python, video = compiled("cpu"), noise(2, 5, 1, 7, 19)
    head, tail = np.ascontiguousarray(video[:, :2]), np.ascontiguousarray(video[:, 2:])
    _, expected = python.run({"video": head}, return_state=True)
    whole = python.run({"video": video})

    def blank_state():
        return {name: np.full_like(array, np.nan) for name, array in expected.items()}

    state, outputs = blank_state(), blank_outputs(video)
    net.run_with_state(sizes_of(head), spans(head), spans(*outputs.values()), None, spans(*state.values()), *stream)
    assert_close(state, expected)
    net.run_with_state(sizes_of(tail), spans(tail), spans(*outputs.values()), spans(*state.values()), None, *stream)
    assert_close(outputs, whole)

    vector, target, after = np.full(9, np.nan, np.float32), noise(2, 1, 4, 10), blank_state()
    first, *others = state
    part = spans(state[first], *[None] * len(others))
    loss = spans(tail), spans(target, None), span(None), span(vector)
    net.gradient_with_state(sizes_of(tail), *loss, part, spans(*after.values()), *stream)
    loss, gradients, returned = python.loss_and_grad(
        {"video": tail}, {"motion": target}, state={first: state[first]}, return_state=True
    )
    assert_close(
        {"gradient": vector[:-1], "loss": vector[-1]} | after, {"gradient": gradients.vector, "loss": loss} | returned
    )

    net.reset()
    saved = blank_state()
    for t in range(5):
        step(net, video[:, t], *stream)
        if t == 1:
            net.get_state(spans(*saved.values()), *stream)
    assert_close(saved, expected)
    net.set_state(sizes_of(video), spans(*saved.values()), *stream)
    assert_close([step(net, tail[:, t], *stream) for t in range(3)][-1], whole)


def check_pullback(net, *stream):
    python, video = compiled("cpu"), noise(2, 3, 1, 7, 19)
    for given, motion in [(video, noise(2, 3, 1, 4, 10)), (noise(2, 1, 7, 19), noise(2, 1, 4, 10))]:
        found = {"vector": np.full(8, np.nan, np.float32), "video": np.full_like(given, np.nan)}
        call = sizes_of(given), spans(given), spans(motion, None)
        net.pullback(*call, span(found["vector"]), spans(found["video"]), *stream)
        of_parameters, of_inputs = python.pullback({"video": given}, {"motion": motion})
        assert_close(found, {"vector": of_parameters.vector} | of_inputs)
        net.pullback(*call, span(alone := np.full(8, np.nan, np.float32)), None, *stream)
        assert np.array_equal(alone, found["vector"])

    first, last = python.states
    state, after = noise(2, 1, 7, 19, seed=1), noise(2, 1, 7, 19, seed=2)
    found = {"video": np.full_like(video, np.nan), first: np.full_like(state, np.nan)}
    call = sizes_of(video), spans(video), None, span(None), spans(found["video"])
    net.pullback_with_state(*call, spans(state, None), spans(None, after), spans(found[first], None), *stream)
    _, of_inputs, of_state = python.pullback({"video": video}, {}, state={first: state}, state_gradients={last: after})
    assert of_state[first].any()
    assert_close(found, of_inputs | of_state)
