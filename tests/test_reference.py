import numpy as np
import pytest

from cases import NAMES, load_case, relative_error
from napc import reference
from napc.spec import load_network
from napc.spec.algebra import ACROSS_CHANNELS
from plans import one_layer
from random_specs import random_case, random_spec


def output_of(projection, frames, **keys):
    """[T, H, W] of one projection from an image or a video. `above.average` is the image's mean."""
    inputs = {"image": np.array(frames, np.float64, ndmin=3)[None, :, None]}
    result = {"name": "result", "projections": {"p": {"from": "image"} | projection}}
    average = {"name": "average", "projections": {"p": {"from": "below.image", "weights": "mean"}}}
    layers = [
        {"name": "pixels", "features": [{"name": "image", "input": True}, result]},
        {"name": "top", "scale": "global", "features": [average]},
    ]
    spec = {"napc": 1, "size": {"height": 2, "width": 2}, "steps": 1, "layers": layers}
    network = load_network(spec | {"order": ["top", "pixels"], "outputs": {"out": "pixels.result"}} | keys)
    return reference.run(network, inputs, {}, inputs["image"].shape[1])["out"][0, :, 0]


@pytest.mark.parametrize("name", NAMES)
def test_conformance(name):
    case = load_case(name)
    network = load_network(case.spec)
    assert {n: p.shape for n, p in network.parameters.items()} == {n: a.shape for n, a in case.parameters.items()}
    outputs = reference.run(network, case.inputs, case.parameters, network.steps)
    assert outputs.keys() == case.outputs.keys()
    for output, expected in case.outputs.items():
        assert relative_error(outputs[output], expected) < 1e-6, output


@pytest.mark.parametrize("border", ["wrap", "reflect", "symmetric", "edge"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (2, 5)])
def test_borders_are_numpys_however_far_outside(border, shape):
    image = np.arange(1.0, 1 + np.prod(shape)).reshape(shape)
    for row, column in [(-13, 11), (7, -1)]:
        expected = np.pad(image, 20, border)[20 + row :, 20 + column :][: shape[0], : shape[1]]
        actual = output_of({"weights": 1, "offset": [row, column]}, image, border=border)
        np.testing.assert_array_equal(actual[0], expected)


def test_fade_halves_for_each_row_and_column_and_a_number_fills():
    shift = {"weights": 1, "offset": [-1, 2]}
    assert output_of(shift, [[1, 8], [1, 1]], border="fade").tolist() == [[[2, 1], [4, 2]]]
    assert output_of(shift, [[1, 2, 3], [4, 5, 6]], border=9).tolist() == [[[9, 9, 9], [3, 9, 9]]]


def test_a_window_wraps_around_more_than_once():
    actual = output_of({"weights": 1, "window": 7}, [[1, 0], [0, 0]], border="wrap")
    assert actual.tolist() == [[[9, 12], [12, 16]]]


def test_a_buffered_input_shows_the_first_frame_twice():
    video = np.array([1.0, 2, 3]).reshape(3, 1, 1)
    assert output_of({"weights": 1, "access": "buffered"}, video).ravel().tolist() == [1, 1, 2]


@pytest.mark.parametrize("shape", [(2, 2), (1, 1), (5, 7)])
def test_a_global_mean_works_at_any_size(shape):
    image = np.random.default_rng(0).random(shape)
    actual = output_of({"from": "above.average", "weights": -1}, image)
    np.testing.assert_allclose(actual[0], np.full(shape, -image.mean()))


def test_the_size_comes_from_the_finest_input_unless_it_is_given():
    network = load_network("super_resolution")
    inputs, _, parameters = random_case(network, 0, batch=1, size=(7, 10))
    assert reference.run(network, inputs, parameters, 1)["sharp"].shape == (1, 1, 1, 8, 12)
    assert reference.run(network, inputs, parameters, 1, (7, 10))["sharp"].shape == (1, 1, 1, 7, 10)


def test_an_empty_batch():
    network = load_network("reconstruction")
    inputs, _, parameters = random_case(network, 0, batch=0)
    assert reference.run(network, inputs, parameters, 2)["clean"].shape == (0, 2, 1, 28, 28)


@pytest.mark.parametrize("seed", range(40))
def test_random_specs_are_valid_and_treat_examples_apart(seed):
    network = load_network(random_spec(seed, ordered=seed % 2))
    assert 2 <= len(network.order) <= 5
    size = None if network.tied else (5, 3)
    inputs, targets, parameters = random_case(network, seed, batch=2, sequence=True, size=size)
    outputs = reference.run(network, inputs, parameters, network.steps)
    last = reference.run(network, {name: a[1:] for name, a in inputs.items()}, parameters, network.steps)
    for name, target in targets.items():
        assert outputs[name].shape == target.shape
        assert np.abs(outputs[name]).max() < 2
        np.testing.assert_allclose(outputs[name][1:], last[name], rtol=1e-12, atol=1e-14)


def test_the_extended_random_specs_of_the_backends_cover_the_rest():
    networks = [load_network(random_spec(seed, extended=True)) for seed in range(8, 17)]
    features = [f for network in networks for f in network.features.values()]
    projections = [p for f in features for p in f.projections]
    assert {f.random for f in features} == {None, "uniform", "normal"}
    assert {f.where.delayed for f in features if f.where} == {True, False}
    assert {f.normalize.over for f in features if f.normalize} == {"cells", "channels"}
    assert {p.direction for p in projections if p.dilation != (1, 1)} == {"forward", "lateral", "backward"}
    assert any(f.parameters for f in features)
    assert any(p.groups > 1 for p in projections)
    assert any(p.direction == "lateral" and p.weights.positions is not None for p in projections)
    assert all(any(f"{name}(" in str(f.transfer) for f in features) for name in ("erf", "sin", "pow"))


def test_random_numbers_are_uniform_and_independent():
    network = load_network(one_layer({"name": "dice", "random": "uniform"}))
    dice = network.random_inputs["dice"]
    draws = np.array([[reference.draw(dice, seed, step, (8, 8, 16, 16)) for step in range(8)] for seed in range(8)])
    assert draws.min() >= 0
    assert draws.max() < 1
    for axis in range(draws.ndim):  # neighbours along each counter fill the unit square evenly
        first, second = (np.moveaxis(draws, axis, 0)[start::2].ravel() for start in (0, 1))
        counts = np.histogram2d(first, second, 32, [(0, 1), (0, 1)])[0]
        chi_square = np.square(counts - counts.mean()).sum() / counts.mean()
        assert abs(chi_square - 1023) < 4 * np.sqrt(2 * 1023), axis


def test_forty_random_specs_cover_the_language():
    networks = [load_network(random_spec(seed, ordered=seed % 2)) for seed in range(40)]
    features = [f for network in networks for f in network.features.values()]
    projections = [p for f in features for p in f.projections]
    assert {f.border for f in features} == {0.0, 0.3, "wrap", "reflect", "symmetric", "edge", "fade"}
    assert {(p.direction, p.ratio) for p in projections} >= {
        (direction, (r, r)) for direction in ("forward", "backward") for r in (2, 3, 6)
    }
    assert {n.tied for n in networks if n.layers[-1].scale is None} == {True, False}
    assert any(p.uniform for p in projections)
    assert any(p.channelwise and p.weights.shape[2] > 1 for p in projections)
    assert any(p.bias.shape[0] > 1 for p in projections)
    assert any(len(p.sources) > 1 for p in projections)
    assert any(isinstance(f.initial, str) for f in features)
    assert any(len(network.inputs) > 1 for network in networks)
    assert {f.update for f in features} == {"parallel", "scan", "activity"}
    assert {p.direction for p in projections if p.pool} == {"forward", "lateral", "backward"}
    assert any(p.weights.positions is not None for p in projections)
    assert all(any(name in str(f.transfer) for f in features) for name in ACROSS_CHANNELS)
