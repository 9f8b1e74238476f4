"""napc show draws what the network holds."""

import re

import numpy as np
import pytest
from PIL import Image

import napc
from cases import relative_error
from commands import ADDER, contents, refusal, succeed, write_noise, write_spec
from napc import reference
from napc.show import panels
from napc.show.activity import Activities
from napc.show.panels import Scale
from napc.show.pyramid import draw_pyramid
from napc.show.recording import Recording, Trace, probed, record, reference_is_quicker, spread
from napc.show.weights import draw_weights, footprints
from napc.spec import initial_parameters, load_network
from plans import one_layer
from random_specs import random_case, random_spec

SHIPPED = ["contrast_norm", "data_matrix", "face_localization", "reconstruction", "super_resolution"]


@pytest.fixture
def adder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_noise("noise.png")
    return write_spec("adder.yaml", ADDER)


def shows(sheet, tile):
    """Whether the tile stands somewhere on the sheet, pixel for pixel."""
    line = int(tile.std(axis=1).sum(axis=1).argmax())  # the most varied one is found in few places
    data, wanted = np.ascontiguousarray(sheet).tobytes(), tile[line].tobytes()
    for found in re.finditer(re.escape(wanted), data):
        y, x = divmod(found.start() // 3, sheet.shape[1])
        if np.array_equal(sheet[y - line : y - line + len(tile), x : x + tile.shape[1]], tile):
            return True
    return False


def shows_text(sheet, *words, **style):
    return shows(sheet, panels.text(*words, **style))


def opened(path):
    with Image.open(path) as image:
        return np.asarray(image)


def reference_recording(network, seed=0):
    """Needs no kernels."""
    watched = probed(network, list(network.features), potentials=True)
    inputs, _, parameters = random_case(network, seed, batch=1)
    outputs = reference.run(watched, inputs, parameters, 2)
    return Recording([1, 2], {name: Trace(x[0], np.ones(2), x.shape[-2:]) for name, x in outputs.items()})


def test_recorded_potentials_are_the_summands_and_change_nothing(adder):
    network, image = load_network(adder), write_noise("noise.png")
    net = napc.compile(probed(network, list(network.features), potentials=True), "cpu")
    recording = record(net, {"image": image}, 100)
    steps = np.array(recording.steps)[:, None, None, None]
    assert (steps[0], steps[-1], len(steps)) == (1, 100, 40)
    expected = {"image": steps**0, "total": steps / 4, "total.new": steps**0 / 4, "total.old": (steps - 1) / 4}
    for name, factor in expected.items():
        assert relative_error(recording.traces[f"pixels.{name}"].planes, factor * image) < 1e-5
    strength = np.arange(1, 101) / 4 * np.sqrt(np.mean(image**2))
    assert relative_error(recording.traces["pixels.total"].strength, strength) < 1e-5


@pytest.mark.parametrize("seed", range(6))
def test_any_network_can_be_probed_and_drawn(seed):
    network = load_network(random_spec(seed, ordered=seed > 3))
    inputs, _, parameters = random_case(network, seed, batch=1)
    recording = reference_recording(network, seed)
    for name, expected in reference.run(network, inputs, parameters, 2).items():
        output = network.outputs[name]
        assert np.array_equal(recording.traces[output.feature].planes[:, output.start : output.stop], expected[0])
    activities = Activities(network, recording, "random")
    for frames in (activities.step_by_step(), activities.contributions(slice(None))):
        first, second = frames
        assert first.shape == second.shape
    over_steps, weights = activities.over_steps(), draw_weights(network, parameters, network.features, "random")
    for name in network.features:
        assert shows_text(over_steps, name, bold=True)
        assert shows_text(weights, name, bold=True) == (name in network.order)


@pytest.mark.parametrize("name", SHIPPED)
def test_the_pyramid_of_a_shipped_spec_has_every_layer(name):
    network = load_network(name)
    sheet = draw_pyramid(network, name)
    assert max(sheet.shape) < 2000
    assert all(shows_text(sheet, layer.name, size=15, bold=True) for layer in network.layers)


def test_a_backward_footprint_is_what_one_source_cell_feeds():
    spec = one_layer({"name": "fed", "projections": {"down": {"from": "top.cell", "window": 3}}}, height=6, width=6)
    spec["layers"].append({"name": "top", "features": [{"name": "cell", "input": True}]})
    network = load_network(spec)
    parameters, cell = initial_parameters(network), np.pad([[1.0]], 1)[None, None]
    fed = reference.run(network, {"image": np.zeros((1, 1, 6, 6)), "cell": cell}, parameters, 1)["out"]
    assert np.allclose(footprints(network.features["base.fed"].projections[0], parameters), fed[0])


@pytest.mark.parametrize(
    ("written", "factor", "scale"),
    [
        ({}, 1, "0 to 1"),
        ({}, 0.01, "0 to 0.01"),
        ({}, 30, "0 to 30"),
        ({}, -2, "±2"),
        ({}, np.nan, "0 to 1"),
        ({"range": [-5, 5]}, 0.01, "-5 to 5"),
    ],
)
def test_a_written_range_holds_and_the_default_gives_way(written, factor, scale):
    network = load_network(one_layer({"name": "f", "projections": {"p": {"from": "image"}}, **written}))
    planes = factor * np.linspace(0, 1, 400).reshape(1, 1, 20, 20).round(1)
    activities = Activities(network, Recording([1], {"base.f": Trace(planes, np.ones(1), (20, 20))}), "")
    assert str(activities.scales["base.f"]) == scale


def test_colours():
    values = np.array([[-9, 0, 1, np.nan, np.inf]])
    black, _, white, *not_finite = Scale(0, 1).paint(values)[0].tolist()
    assert (black, white, not_finite) == ([0, 0, 0], [255, 255, 255], [[255, 0, 255]] * 2)
    blue, zero, red = Scale(-1, 1, signed=True).paint(values)[0, :3]
    assert (blue.argmax(), red.argmax()) == (2, 0) and zero.min() > 240


def test_steps_are_spread_without_repeats():
    for count in range(1, 200):
        steps = spread(count, 12)
        assert steps == sorted(set(steps)) and (steps[0], steps[-1], len(steps)) == (1, count, min(count, 12))


def test_a_spec_alone_gives_its_pyramid(adder):
    assert succeed("show", adder) == "build/adder.png\n"
    assert succeed("show", adder, "-o", "folder") == "folder/adder.png\n"
    assert shows_text(opened("build/adder.png"), "total", bold=True)


def test_a_picture_gives_every_view(adder):
    written = succeed("show", adder, "noise.png", "-o", "out/").split()
    assert written == [f"out/noise-{view}.png" for view in ("pyramid", "activity", "projections", "weights")]
    image = write_noise("noise.png")
    assert shows(opened(written[1]), panels.tile(image, Scale(0, 1), 110))
    assert shows_text(opened(written[2]), "adder: projections at step 2 of 2", size=19, bold=True)
    assert shows_text(opened(written[3]), "0.25", panels.FAINT, 12)


def test_a_small_picture_needs_no_compiler_and_gives_the_kernels_values(adder, monkeypatch):
    succeed("show", adder, "noise.png", "--view", "activity", "-o", "kernels.png", "--backend", "cpu")
    monkeypatch.setenv("CC", "absent")
    succeed("show", adder, "noise.png", "--view", "activity", "-o", "numpy.png")
    assert np.abs(opened("numpy.png").astype(int) - opened("kernels.png")).max() <= 1
    assert not reference_is_quicker(load_network("contrast_norm"), 1920 * 1080, 15)


def test_each_page_is_drawn(adder):
    Image.new("L", (4, 4)).save("a.tif", save_all=True, append_images=[Image.new("L", (4, 4), 255)])
    written = succeed("show", adder, "a.tif", "--view", "activity", "-o", "out/").split()
    assert written == ["out/a-1.png", "out/a-2.png"]
    assert [shows(opened(path), panels.framed(panels.blank(110, 110, "black"), 0)) for path in written] == [True, False]


def test_a_plot_has_its_curve_at_the_right_height():
    panel = panels.plot([(np.array([1.0, 1.0, np.nan]), "#ff0000"), (np.array([0.5] * 3), "#0000ff")], 220, 110)
    red, blue = (np.nonzero((panel == colour).all(axis=2))[0].mean() for colour in ([255, 0, 0], [0, 0, 255]))
    assert (88 - red) / (88 - blue) == pytest.approx(2, abs=0.1)  # the axis is at row 88


def test_a_gif_plays_the_steps(adder):
    written = succeed("show", adder, "noise.png", "-o", "a.gif", "--steps", 5).split()
    assert written == ["a-activity.gif", "a-projections.gif"]
    for path in written:
        with Image.open(path) as animation:
            assert animation.n_frames == 5


def test_only_chooses_features(adder):
    succeed("show", "reconstruction", "--view", "weights", "--only", "edges", "--only", "d*.state", "-o", "w.png")
    layers = ("pixels", "edges", "strokes", "digit")
    assert [shows_text(opened("w.png"), f"{name}.state", bold=True) for name in layers] == [False, True, False, True]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--view", "activity"], "--view activity runs the network; pass a picture after the spec"),
        (["--only", "pixels.totl"], 'no layer or feature "pixels.totl"; did you mean "pixels.total"?'),
        (["noise.png", "--view", "activity", "-o", "noise.png"], "noise.png is an input, and a result would overwrite"),
        (["missing.png"], "missing.png: cannot be read"),
        (["-o", "a.svg"], 'cannot write ".svg" files'),
    ],
)
def test_refusals_write_nothing(adder, words, message):
    before = contents(".")
    assert message in refusal("show", adder, *words)
    assert contents(".") == before


def test_a_picture_of_the_wrong_size(adder):
    assert 'ties input "image" to 28x28; resize or crop' in refusal("show", "reconstruction", "noise.png")
