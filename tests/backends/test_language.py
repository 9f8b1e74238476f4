"""Competition, max pooling, tied weights and update modes, against the manual's words in plain loops."""

from functools import cache

import numpy as np
import pytest

import napc
from plans import CPU_PLANS, GPU_PLANS, SIM_PLANS, compile_plan, one_layer

SIZE = 5, 7
REFERENCE = ("reference", None)
COMPILED = [*CPU_PLANS, *SIM_PLANS, *GPU_PLANS]
ORDERED = [("cpu", "columns"), *SIM_PLANS, *GPU_PLANS]


def on(*plans):
    return pytest.mark.parametrize(("backend", "plan"), plans)


def feature(name, projection, **keys):
    return {"name": name, "count": 3, "projections": {"p": projection}, **keys}


@cache
def parallel_net(backend, plan):
    """Every feature is the output of its name."""
    copy = {"from": "image", "weights": 1, "channelwise": True}
    pool = {"from": "base.image", "pool": "max", "channelwise": True}
    layers = {
        ("base", 1): [
            {"name": "image", "input": True, "count": 3, "border": 1},
            feature("largest", copy, transfer="channel_max"),
            feature("total", copy, transfer="channel_sum(x) + channel_sum(2) + channel_max(10)"),
            feature("soft", copy, transfer="softmax"),
            feature("winners", copy, transfer="winner_takes_most(x, 0.5, theta=1)"),
            feature("around", pool | {"window": 3, "gain": 41}),
            feature("decoded", {"from": "above.code", "weights": "transpose(above.code.p)"}),
        ],
        ("half", 2): [
            feature("blocks", pool | {"gain": 41}),
            feature("code", {"from": "base.image", "window": [4, 3], "offset": [0, 1]}, count=2),
        ],
        ("top", "global"): [feature("peak", pool)],
    }
    spec = {
        "napc": 1,
        "size": {"height": SIZE[0], "width": SIZE[1]},
        "steps": 1,
        "layers": [{"name": name, "scale": scale, "features": own} for (name, scale), own in layers.items()],
        "order": ["top", "half", "base"],
        "outputs": {f["name"]: f"{name}.{f['name']}" for (name, _), own in layers.items() for f in own},
    }
    return compile_plan(spec, backend, plan)


def whole_numbers(seed, *shape, high=4):
    """So few values that most maxima are ties."""
    return np.random.default_rng(seed).integers(0, high, shape).astype(np.float32)


def at_first_cell(net, channels):
    image = np.zeros((1, 3, *SIZE), np.float32)
    image[0, :, 0, 0] = channels
    return {name: output[0, :, 0, 0] for name, output in net.run({"image": image}).items()}


@on(REFERENCE, *COMPILED)
def test_channels_compete_at_each_position(backend, plan):
    image = np.random.default_rng(0).standard_normal((2, 3, *SIZE)).astype(np.float32)
    outputs = parallel_net(backend, plan).run({"image": image})
    assert (outputs["largest"] == image.max(1, keepdims=True)).all()
    np.testing.assert_allclose(outputs["total"], image.sum(1, keepdims=True).repeat(3, 1) + 16, 1e-6)
    np.testing.assert_allclose(outputs["soft"], np.exp(image) / np.exp(image).sum(1, keepdims=True), 1e-5)


@on(REFERENCE, *COMPILED)
def test_winner_takes_most(backend, plan):
    for channels, expected in [
        ([4, 2.5, 2.25], [1, 1, 0]),  # the second is exactly at the threshold
        ([1, 1, 0], [1, 1, 0]),
        ([0.5, 0.5, 0.5], [0, 0, 0]),
        ([0, 0, -1], [0, 0, 0]),
        ([-1, -2, -3], [0, 0, 0]),
    ]:
        assert at_first_cell(parallel_net(backend, plan), channels)["winners"].tolist() == expected


@on(REFERENCE, *COMPILED)
def test_softmax_is_stable_and_a_nan_stays(backend, plan):
    net = parallel_net(backend, plan)
    for channels, expected in [([1000, 1000, 0], [0.5, 0.5, 0]), ([-3e38, 3e38, 0], [0, 1, 0])]:
        assert at_first_cell(net, channels)["soft"] == pytest.approx(expected)
    outputs = at_first_cell(net, [1, np.nan, 2])
    assert all(np.isnan(outputs[name]).all() for name in ("largest", "total", "soft", "winners"))
    assert all(np.isnan(outputs[name]).tolist() == [False, True, False] for name in ("around", "blocks", "peak"))


@on(*COMPILED)
def test_the_gradients_of_competition(backend, plan):
    image, seed = whole_numbers(1, 2, 3, *SIZE), whole_numbers(2, 2, 3, *SIZE)
    outputs, pullback = parallel_net(backend, plan).vjp({"image": image})
    soft, seeds = outputs["soft"], seed.sum(1, keepdims=True)
    is_first = np.arange(3)[:, None, None] == image.argmax(1, keepdims=True)
    for name, expected in {
        "largest": is_first * seeds,
        "total": seeds.repeat(3, 1),
        "soft": soft * (seed - (soft * seed).sum(1, keepdims=True)),
        "winners": 0 * seed,
    }.items():
        np.testing.assert_allclose(pullback({name: seed})[1]["image"], expected, atol=2e-6, err_msg=name)


def pooled(image, seed, window, stride, offset):
    """The maxima within a border of 1, and their gradient: in a tie, for the first tap."""
    framed = np.pad(image, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=1)
    maxima, gradient = np.zeros(seed.shape), np.zeros(framed.shape)
    for n, k, y, x in np.ndindex(seed.shape):
        top, left = 1 + stride * y + offset, 1 + stride * x + offset
        taps = framed[n, k, top : top + window[0], left : left + window[1]]
        v, u = np.unravel_index(taps.argmax(), window)
        maxima[n, k, y, x] = taps[v, u]
        gradient[n, k, top + v, left + u] += seed[n, k, y, x]
    return maxima, gradient[:, :, 1:-1, 1:-1]


@on(REFERENCE, *COMPILED)
def test_max_pooling_and_its_ties(backend, plan):
    net, image = parallel_net(backend, plan), whole_numbers(3, 2, 3, *SIZE, high=6) - 2
    outputs = net.run({"image": image})
    for name, gain, geometry in [
        ("around", 41, ((3, 3), 1, -1)),
        ("blocks", 41, ((2, 2), 2, 0)),
        ("peak", 1, (SIZE, 0, 0)),
    ]:
        seed = 1 + whole_numbers(4, *outputs[name].shape)
        maxima, gradient = pooled(image, seed, *geometry)
        np.testing.assert_array_equal(outputs[name], gain * maxima, name)
        if backend != "reference":
            np.testing.assert_array_equal(
                net.pullback({"image": image}, {name: seed})[1]["image"], gain * gradient, name
            )


@on(*COMPILED)
def test_tied_weights_are_the_adjoint_and_gather_both_gradients(backend, plan):
    net = parallel_net(backend, plan)
    assert list(net.parameters) == ["half.code.p.weights"]
    image, seed = np.random.default_rng(5).standard_normal((2, 2, 3, *SIZE)).astype(np.float32)
    outputs, pullback = net.vjp({"image": image})
    np.testing.assert_allclose(outputs["decoded"], pullback({"code": outputs["code"]})[1]["image"], atol=1e-5)

    # With A the forward links, seed . decoded = (A seed) . code, and the weights are in both factors.
    code_of_seed, code_of_zero = (net.run({"image": x})["code"] for x in (seed, 0 * seed))  # the border is not 0
    through_code = pullback({"code": code_of_seed - code_of_zero})[0]
    through_links = [net.pullback({"image": x}, {"code": outputs["code"]})[0] for x in (seed, 0 * seed)]
    expected = through_code.vector + through_links[0].vector - through_links[1].vector
    np.testing.assert_allclose(pullback({"decoded": seed})[0].vector, expected, atol=1e-4)


# Whole numbers modulo 8 are exact in float32, tie often, and change with any slip in the order.
AROUND, ACROSS = [[1, 2, 3], [4, 5, 6], [7, 1, 2]], [[1, 2, 3]]
CELLS = {
    "scan": ("scan", "wrap", AROUND),
    "activity": ("activity", "reflect", AROUND),
    "rows": ("activity", "edge", ACROSS),
}


@cache
def ordered_net(backend, plan):
    features = [
        {
            "name": name,
            "update": update,
            "border": border,
            "initial": {"from": "image"},
            "transfer": "x % 8",
            "projections": {
                "input": {"from": "image", "weights": 1},
                "lateral": {"from": name, "weights": weights},
                "left": {"from": name, "weights": 1, "offset": [0, -1], "access": "buffered"},
            },
        }
        for name, (update, border, weights) in CELLS.items()
    ]
    outputs = {name: f"base.{name}" for name in CELLS}
    return compile_plan(one_layer(*features, height=SIZE[0], width=SIZE[1], outputs=outputs), backend, plan)


def cell_by_cell(frames, update, border, weights):
    """[T, H, W] of one of those features, from one example's frames."""
    weights, steps = np.array(weights), [frames[0]]
    for frame in frames:
        before = np.pad(steps[-1], 1, border)
        now, cells = before.copy(), list(np.ndindex(frame.shape))
        if update == "activity":
            cells.sort(key=lambda cell: -np.nan_to_num(steps[-1][cell], nan=-1))
        for y, x in cells:
            top = y + 1 - len(weights) // 2
            lateral = (weights * now[top : top + len(weights), x : x + 3]).sum()
            now[y + 1, x + 1] = (frame[y, x] + lateral + before[y + 1, x]) % 8
        steps.append(now[1:-1, 1:-1])
    return np.array(steps[1:])


def check_cells(video, outputs):
    for name, kind in CELLS.items():
        np.testing.assert_array_equal(outputs[name][:, :, 0], [cell_by_cell(v[:, 0], *kind) for v in video], name)


@on(REFERENCE, *ORDERED)
def test_cells_see_those_updated_before_them(backend, plan):
    video = whole_numbers(6, 3, 4, 1, *SIZE, high=8)
    video[2, 0, 0, 1, 2:5] = np.nan  # which must not disturb the order of the other rows
    check_cells(video, ordered_net(backend, plan).run({"image": video}, every_step=True))


@on(*ORDERED)
def test_a_stream_updates_in_the_same_order(backend, plan):
    video, stream = whole_numbers(7, 2, 3, 1, *SIZE, high=8), ordered_net(backend, plan).stream()
    steps = [stream.step({"image": video[:, t]}) for t in range(3)]
    check_cells(video, {name: np.stack([step[name] for step in steps], 1) for name in CELLS})


@on(*ORDERED)
def test_an_ordered_update_has_no_gradient(backend, plan):
    net, image = ordered_net(backend, plan), np.zeros(SIZE)
    message = "a network with a `scan` or `activity` update has no gradient; use `update: parallel`"
    for call in (net.loss_and_grad, net.pullback):
        with pytest.raises(napc.ArgumentError, match=message):
            call({"image": image}, {"scan": image})
