"""Random features, ranges of steps, pools of states, and long clips."""

from copy import deepcopy

import numpy as np
import pytest
from PIL import Image
from training import AUTOMATON, CLIPS, GROWING, NETWORK, data_of, draws, figures, interrupted, refusal, train, whole

import napc
from napc.learn.files import Files
from napc.learn.optimization.objective import Objective
from napc.spec import load_network

DESCENT = {"optimizer": "momentum", "momentum": 0, "clip": 0, "warmup": 1, "schedule": "constant", "validation": 0}


@pytest.fixture
def calls(monkeypatch):
    """Each update's batch, call and last state."""
    seen, gradient = [], Objective.gradient

    def noted(objective, batch, call, parameters):
        results = gradient(objective, batch, call, parameters)
        seen.append((batch, deepcopy(call), results[2]))
        return results

    monkeypatch.setattr(Objective, "gradient", noted)
    return seen


def test_each_update_draws_its_steps_and_its_seed(calls):
    train(**GROWING | {"pool": None, "updates": 30})
    assert {call.steps for _, call, _ in calls} == {2, 3, 4}
    assert len({call.seed for _, call, _ in calls}) == 30
    assert all(batch.size == 4 for batch, _, _ in calls)  # one example, as its random numbers differ


def test_both_ways_to_a_gradient_draw_the_same_numbers():
    fused, pulled_back = (train(**GROWING, masks=masks) for masks in (None, np.ones((1, 6, 8), np.float32)))
    np.testing.assert_allclose(pulled_back.net.parameters.vector, fused.net.parameters.vector, atol=1e-4)


def test_step_weights_by_step_fit_any_number_of_steps():
    by_step = {2: 0.5, 9: 7, "last": 1}
    for listed in ([0, 1.5], [0, 0.5, 0, 1]):
        settings = GROWING | {"steps": len(listed), "updates": 3}
        found, expected = (train(**settings | {"step_weights": weights}) for weights in (by_step, listed))
        assert (found.net.parameters.vector == expected.net.parameters.vector).all()


def test_every_validation_draws_the_same_numbers():
    result = train(**GROWING | {"rate": 1e-30}, validation={"targets": GROWING["targets"]})
    assert len(result.history) > 2 and len({record.validation_loss for record in result.history}) == 1


def test_a_pool_restarts_its_worst_state_damages_its_best_and_keeps_the_rest(calls):
    train(**GROWING | {"pool": {"size": 4, "damage": 1}, "steps": 4})
    holes = 0
    for (_, _, last), (batch, call, _) in zip(calls, calls[1:], strict=False):  # noqa: RUF007
        before, starts = last["grid.state"], list(call.state["grid.state"])
        best, *middle, _ = before[((before[:, :1] - batch.targets["picture"]) ** 2).sum(axis=(1, 2, 3)).argsort()]
        for expected in (batch.inputs["seed"][0], *middle):
            del starts[[(start == expected).all() for start in starts].index(True)]
        cut = (starts[0] != best).any(axis=0)
        assert not starts[0][:, cut].any() and cut.mean() < 0.25
        holes += cut.any()
    assert holes > len(calls) / 2


def test_a_state_keeps_its_example_and_all_examples_get_their_turn(calls):
    levels = np.linspace(0.1, 0.9, 9, dtype=np.float32)[:, None, None] * np.ones((6, 8), np.float32)
    train(**GROWING | {"targets": levels, "pool": {"size": 6}, "updates": 40}, validation=0)
    owners = {}
    for batch, call, last in calls:
        for level, start, end in zip(
            batch.targets["picture"][:, 0, 0, 0], call.state["grid.state"], last["grid.state"], strict=True
        ):
            assert (start == batch.inputs["seed"][0]).all() or owners[start.tobytes()] == level
            owners[end.tobytes()] = level
    assert len(set(owners.values())) == 9


def test_an_automaton_learns():
    result = train(**GROWING | {"updates": 150})
    assert result.history[-1].loss < result.history[1].loss / 2


def test_unit_gradients_move_each_parameter_by_the_rate_until_it_drops():
    settings = GROWING | DESCENT | {"rate": 0.5, "rate_drops": [1]}
    first, second = (train(**settings | {"updates": updates}).net.parameters for updates in (1, 2))
    for name, start in napc.compile(AUTOMATON, "cpu").parameters.items():
        moves = np.linalg.norm(first[name] - start), np.linalg.norm(second[name] - first[name])
        assert moves == pytest.approx((0.5, 0.05), rel=1e-4)


def test_a_long_clip_is_trained_in_pieces_that_pass_the_state_on():
    clip = {"image": CLIPS["inputs"][0][None, :6]}
    net = napc.compile(NETWORK, "cpu")
    net.parameters.vector += 0.3 * np.sign(net.parameters.vector)  # away from the signs' bounds
    result = train(inputs=clip, targets=clip["image"], steps=3, updates=2, rate=0.1, weights=net.parameters, **DESCENT)
    state = None
    for frames in np.split(clip["image"], 2, axis=1):
        _, gradients, state = net.loss_and_grad({"image": frames}, {"clean": frames}, state=state, return_state=True)
        net.parameters.vector -= 0.1 * gradients.vector * 2 / (6 * 8 * (1 + 2 + 3))
    np.testing.assert_allclose(result.net.parameters.vector, net.parameters.vector, atol=1e-6)


def test_validation_passes_the_state_on_too():
    clip = CLIPS["inputs"][0][None, :6]
    result = train(inputs=clip, targets=clip, validation=(clip, clip), steps=3, step_weights="constant", epochs=2)
    outputs = result.net.run({"image": clip}, every_step=True)["clean"]
    assert result.best.validation_loss == pytest.approx(((outputs - clip) ** 2).mean(), rel=1e-5)
    assert result.history[-1].update == 4


@pytest.mark.parametrize("suffix", ["npy", "tif", "gif"])
def test_crops_in_time_line_up_and_cover_clips_of_any_length(tmp_path, suffix):
    for first, length in ((0, 4), (100, 8)):
        clip = np.uint8(first + np.arange(length)[:, None, None, None] * np.ones((6, 8)))
        if suffix == "npy":
            np.save(tmp_path / f"{first}.npy", clip)
        else:
            page, *pages = (Image.fromarray(frame[0]) for frame in clip)
            page.save(tmp_path / f"{first}.{suffix}", save_all=True, append_images=pages)
    data = data_of(inputs=tmp_path, targets=tmp_path, frames=4, patch=4, validation=0, batch=90)
    (batch,) = draws(data, 1)
    assert batch.inputs["image"].shape == (90, 4, 1, 4, 4) and data.epoch == 3 + 6
    assert (batch.inputs["image"] == batch.targets["clean"]).all()
    crops = np.rint(255 * batch.targets["clean"][:, :, 0, 0, 0])
    assert (np.diff(crops) == 1).all() and set(crops[:, 0]) == {0, 100, 101, 102, 103, 104}


@pytest.mark.parametrize(
    "settings",
    [
        GROWING,
        CLIPS,
        CLIPS | {"optimizer": "rprop", "batch": 1},
        {"batches": [(CLIPS["inputs"][0][None, :9],) * 2], "steps": 3},
    ],
)
def test_resuming_is_exact(tmp_path, monkeypatch, settings):
    monkeypatch.setattr(Files, "write_plot", lambda *arguments: None)
    settings = {**settings, "updates": 12, "validate_every": 3}
    expected, files = train(**settings), {"out": tmp_path / "run.safetensors", "resume": True}
    for after in (4, 5, 9):
        assert interrupted(monkeypatch, after, **settings, **files).stopped == "interrupted"
    resumed = train(**settings, **files)
    np.testing.assert_array_equal(figures(resumed.history), figures(expected.history))
    assert (resumed.net.parameters.vector == expected.net.parameters.vector).all()


def test_a_pool_is_not_resumed_with_examples_of_another_size(tmp_path, monkeypatch):
    monkeypatch.setattr(Files, "write_plot", lambda *arguments: None)
    settings = GROWING | {"out": tmp_path / "run.safetensors", "resume": True}
    train(**settings)
    other = {"updates": 20, "targets": np.zeros((1, 4, 4))}
    assert "the pool's states do not fit the examples" in refusal(**settings | other)


def test_a_picture_is_premultiplied_shrunk_and_centred_around_the_seed(tmp_path):
    Image.new("RGBA", (160, 80), (255, 102, 0, 51)).save(tmp_path / "wide.png")
    Image.new("RGBA", (2, 4), (255, 102, 0, 51)).save(tmp_path / "small.png")
    batch = whole(load_network("growing_nca"), targets=tmp_path)
    expected = np.zeros((2, 4, 56, 56))
    expected[0, :, 26:30, 27:29] = expected[1, :, 18:38, 8:48] = np.reshape([0.2, 0.08, 0, 0.2], (4, 1, 1))
    np.testing.assert_allclose(batch.targets["picture"], expected, atol=1e-6)
    assert np.argwhere(batch.inputs["seed"][0]).tolist() == [[channel, 28, 28] for channel in range(3, 16)]


def test_a_picture_with_nothing_where_the_seed_starts_is_pointed_out(tmp_path):
    ring = Image.new("RGBA", (40, 40), "red")
    ring.paste((0, 0, 0, 0), (10, 10, 30, 30))
    ring.save(tmp_path / "ring.png")
    with pytest.warns(UserWarning, match="ring.png is transparent at its centre, where the seed starts"):
        whole(load_network("growing_nca"), targets=tmp_path / "ring.png")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (GROWING | {"pool": {"size": 3}}, "a batch takes 4 states, and the pool has 3"),
        (GROWING | {"pool": {"size": 8, "damage": 4}}, "take more than the 4 states of a batch"),
        (GROWING | {"pool": {"size": 10**13}}, "a pool of 10,000,000,000,000 states needs"),
        (GROWING | {"renew": 0.5}, 'it has no use for "renew"'),
        (GROWING | {"step_weights": [1, 1, 1, 1]}, "a list fits one number of steps"),
        (GROWING | {"step_weights": {3: 1}}, "no step counts"),
        (GROWING | {"step_weights": {0: 1, "last": 1}}, '"0" is not a step; use a number from 1, or last'),
        (GROWING | {"centre": {"seed": [1]}}, 'input "seed" has 2 channels, and here are 1 values'),
        (GROWING | {"margin": 3}, "this leaves no room"),
        ({"pool": {"size": 8}}, 'a pool gives no gradient to the `initial` of "pixels.state"'),
        ({"frames": 3}, "`frames` crops clips, and the data has none"),
        ({"frames": 3, "batches": []}, "`batches` are used as they come, so remove `frames`"),
        (CLIPS | {"frames": 7}, "a crop is trained in pieces of 3 steps; use a multiple"),
        (CLIPS | {"frames": 12}, 'example 1 of input "image" has only 9 frames'),
        (CLIPS | {"frames": None}, "only heights and widths may differ, and with `frames` set, lengths"),
        (CLIPS | {"targets": CLIPS["inputs"][::-1]}, 'has 20 frames, but example 0 of input "image" has 14'),
        ({"degrade": [{"frames": 4}], "steps": 3}, "sequences of 4 frames do not divide into pieces of 3 steps"),
    ],
)
def test_settings_that_do_not_fit(settings, message):
    assert message in refusal((napc.ArgumentError, napc.SpecError), **settings)
