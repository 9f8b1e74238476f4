"""Where the language says that it does what PyTorch does, the reference agrees with PyTorch."""

import numpy as np
import pytest

from napc import reference
from napc.spec import initial_parameters, load_network

torch = pytest.importorskip("torch")
F = torch.nn.functional
IMAGE = torch.from_numpy(np.random.default_rng(0).normal(size=(2, 4, 6, 12)))


def computed(projections, feature=None, scales=(1, 1)):
    """A feature that reads the image, and the network's parameters."""
    image = {"name": "a", "scale": scales[0], "features": [{"name": "image", "input": True, "count": 4}]}
    projections = {name: p if isinstance(p, str) else {"from": "a.image"} | p for name, p in projections.items()}
    own = {
        "name": "b",
        "scale": scales[1],
        "features": [{"name": "f", "count": 4, "projections": projections} | (feature or {})],
    }
    size = {"height": 6, "width": 12}
    network = load_network({"napc": 1, "size": size, "steps": 1, "layers": [image, own], "outputs": {"out": "b.f"}})
    parameters = initial_parameters(network)
    found = reference.run(network, {"image": IMAGE.numpy()}, parameters, 1)["out"][:, 0]
    return torch.from_numpy(found), [torch.from_numpy(array).double() for array in parameters.values()]


@pytest.mark.parametrize(("stride", "border", "mode"), [(1, "wrap", "circular"), (2, "edge", "replicate")])
@pytest.mark.parametrize(("groups", "count"), [(2, 6), (4, 8), (4, 4)])
def test_dilated_and_grouped_windows(stride, border, mode, groups, count):
    projection = {"window": 3, "dilation": [2, 3], "groups": groups, "border": border}
    found, (weights,) = computed({"p": projection}, {"count": count}, (1, stride))
    torch.testing.assert_close(
        found, F.conv2d(F.pad(IMAGE, (3, 3, 2, 2), mode), weights, None, stride, 0, (2, 3), groups)
    )


@pytest.mark.parametrize("ratio", [2, 3, 4])
def test_bilinear_weights(ratio):
    found, _ = computed({"p": {"weights": "bilinear"}}, scales=(ratio, 1))
    torch.testing.assert_close(found, F.interpolate(IMAGE, scale_factor=ratio, mode="bilinear"))


def test_a_transpose_at_one_scale():
    projections = {"p": {"window": 3, "dilation": 2, "groups": 2}, "q": {"weights": "transpose(b.f.p)"}}
    found, (weights,) = computed(projections, {"combine": "q"})
    torch.testing.assert_close(found, F.conv_transpose2d(IMAGE, weights, padding=2, dilation=2, groups=2))


def test_the_transpose_of_a_dilated_stride():
    up = {"from": "fine.f", "window": 3, "dilation": 3, "groups": 2}
    down = {"from": "coarse.image", "weights": "transpose(coarse.code.up)"}
    coarse = [{"name": "image", "input": True, "count": 4}, {"name": "code", "count": 4, "projections": {"up": up}}]
    fine = [{"name": "f", "count": 6, "projections": {"down": down}}]
    layers = [{"name": "fine", "features": fine}, {"name": "coarse", "features": coarse}]
    size = {"height": 12, "width": 24}
    network = load_network({"napc": 1, "size": size, "steps": 1, "layers": layers, "outputs": {"out": "fine.f"}})
    parameters = initial_parameters(network)
    weights = torch.from_numpy(parameters["coarse.code.up.weights"]).double()
    found = reference.run(network, {"image": IMAGE.numpy()}, parameters, 1)["out"][:, 0]
    torch.testing.assert_close(torch.from_numpy(found), F.conv_transpose2d(IMAGE, weights, None, 2, 3, 1, 2, 3))


@pytest.mark.parametrize(
    ("feature", "expected"),
    [
        ({"normalize": {"groups": 2}}, lambda x: F.group_norm(x, 2)),
        ({"normalize": {"groups": 4, "epsilon": 0.1}}, lambda x: F.instance_norm(x, eps=0.1)),
        ({"normalize": {"over": "channels"}}, lambda x: F.layer_norm(x.movedim(1, 3), [4]).movedim(3, 1)),
        (
            {"transfer": "leaky_relu(x, slope)", "parameters": {"slope": [0.1, 0.2, -1, 2]}},
            lambda x: F.prelu(x, x.new_tensor([0.1, 0.2, -1, 2])),
        ),
        ({"transfer": "silu"}, F.silu),
        ({"transfer": "gelu"}, F.gelu),
        ({"transfer": "elu(x, alpha=2)"}, lambda x: F.elu(x, 2)),
        ({"transfer": "leaky_relu"}, F.leaky_relu),
        ({"transfer": "clip(x, -0.5, 1)"}, lambda x: x.clamp(-0.5, 1)),
        ({"transfer": "erf(x) + sin(x) * cos(3 * x)"}, lambda x: x.erf() + x.sin() * (3 * x).cos()),
    ],
)
def test_normalisation_and_functions(feature, expected):
    torch.testing.assert_close(computed({"p": "a.image"}, feature)[0], expected(IMAGE))
