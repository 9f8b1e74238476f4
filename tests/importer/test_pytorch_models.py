"""PyTorch's models import as short specs that compute the same, or are refused with every reason."""

import copy
import re
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import napc
from commands import succeed, write_noise
from napc import reference
from napc.spec import load_network

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
pytest.importorskip("onnxscript", reason="onnxscript is not installed")
pytest.importorskip("onnxruntime", reason="ONNX Runtime is not installed")

import torch.nn.functional as F  # noqa: E402
from random_models import SIZE, Block, exported, random_model  # noqa: E402
from torch import nn  # noqa: E402

from napc.importer import Refusal, elementwise, import_onnx  # noqa: E402
from napc.importer.pytorch import import_module  # noqa: E402

OPEN_SIZE = {"dynamic_axes": {"x": {0: "batch", 2: "height", 3: "width"}}}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def import_of(module, shape=(2, 4, 8, 12), dynamo=False, **options):
    return import_onnx(
        exported(module, (torch.randn(shape),), dynamo, input_names=["x"], output_names=["y"], **options)
    )


def assert_agrees(imported, module, shape):
    x = torch.randn(shape)
    (found,) = reference.run(imported.network, {"x": x.numpy()}, imported.weights, 1).values()
    expected = module(x).detach().numpy()
    np.testing.assert_allclose(found.reshape(expected.shape), expected, atol=1e-4)


def computed(imported):
    """The features that are stored, by name, without their names."""
    features = [feature for layer in imported.spec["layers"] for feature in layer["features"]]
    return {f["name"]: {key: f[key] for key in f if key != "name"} for f in features if "projections" in f}


@pytest.mark.parametrize("seed", range(20))
def test_a_random_model_agrees_at_another_size(seed, tmp_path):
    module, shape = random_model(seed), (1 + seed % 2, 4, *SIZE)
    imported = import_of(module, shape, dynamo=seed >= 18)
    assert imported.difference < 1e-4
    assert_agrees(imported, module, (3, 4, *(SIZE if imported.network.tied else (32, 24))))
    (tmp_path / "model.yaml").write_text(imported.text)
    assert load_network(tmp_path / "model.yaml").features.keys() == imported.network.features.keys()


class Upscaler(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(4, 6, 3, padding=1, padding_mode="circular"), nn.Conv2d(10, 4, 3, padding=1)
        self.body = nn.Sequential(nn.Conv2d(6, 6, 3, padding=2, dilation=2), nn.PReLU(6))

    def forward(self, x):
        first = self.first(x).relu()
        return F.pixel_shuffle(self.last(torch.cat([self.body(first) + first, x], 1)), 2).clamp(0, 1)


@pytest.mark.parametrize("dynamo", [False, True])
def test_the_spec_is_as_a_person_would_write_it(dynamo):
    assert import_of(Upscaler(), dynamo=dynamo).text == (
        """\
napc: 1
name: network
size: {height: 16, width: 24}
steps: 1
layers:
  - name: full
    scale: 1
    features:
      - {name: y, transfer: "clip(x, 0, 1)", projections: {last: {from: [half.body_0, half.x], window: 3, bias: learn}}}
  - name: half
    scale: 2
    features:
      - {name: x, input: true, count: 4}
      - {name: first, count: 6, bias: learn, transfer: relu, projections: {conv: {from: x, window: 3, border: wrap}}}
      - name: body_0
        count: 6
        combine: leaky_relu(conv, slope) + first
        parameters: {slope: learn}
        projections: {conv: {from: first, window: 3, dilation: 2, bias: learn}, first: first}
order: [half, full]
outputs: {y: full.y}
"""
    )


class Automaton(nn.Module):
    """Only cells near a living one keep their update."""

    def __init__(self, padding="constant"):
        super().__init__()
        slope = torch.outer(torch.tensor([1.0, 2, 1]), torch.tensor([-1.0, 0, 1])) / 8
        self.register_buffer("filters", torch.stack([F.pad(torch.ones(1, 1), (1, 1, 1, 1)), slope]).repeat(3, 1, 1))
        self.hidden, self.change, self.padding = nn.Conv2d(6, 8, 1), nn.Conv2d(8, 3, 1), padding

    def alive(self, x):
        return F.max_pool2d(F.pad(x[:, :1], (1, 1, 1, 1), self.padding), 3, 1) > 0.1

    def forward(self, state, fire):
        seen = F.conv2d(F.pad(state, (1, 1, 1, 1), self.padding), self.filters[:, None], groups=3)
        new = state + self.change(self.hidden(seen).relu()) * (fire > 0.5)
        return new * (self.alive(state) & self.alive(new))


def import_automaton(module, steps):
    model = exported(
        module, (torch.rand(1, 3, 9, 8), torch.rand(1, 1, 9, 8)), input_names=["state", "fire"], output_names=["new"]
    )
    return import_onnx(model, state={"state": "new"}, steps=steps)


@pytest.mark.parametrize("padding", ["constant", "circular"])
def test_an_automaton_is_updated_only_near_living_cells(padding):
    module = Automaton(padding)
    imported = import_automaton(module, 4)
    assert sorted(imported.weights) == [f"full.{m}.{p}" for m in ("change", "hidden") for p in ("bias", "conv.weights")]
    assert computed(imported)["hidden"]["projections"] == {"conv": {"from": ["state_t", "sobel_0"]}}

    start, fire = torch.randn(6, 3, 12, 14).clamp(max=0.05), torch.rand(6, 4, 1, 12, 14)
    start[:, 0, 0, 0] = 1
    state, activities = start, {}
    for t in range(4):
        state = module(state, fire[:, t])
    inputs = {"state": start.numpy(), "fire": fire.numpy()}
    found = reference.run(imported.network, inputs, imported.weights, 4)["new"][:, -1]
    assert state.any()
    np.testing.assert_allclose(found, state.detach(), atol=1e-5)
    reference.run(imported.network, inputs, imported.weights, 1, state=activities)
    assert 0 < activities["full.change"].any(axis=1).sum() <= 6 * 25


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.norm = nn.Conv2d(2, 4, 3, 2, 1), nn.GroupNorm(2, 4)
        self.gate, self.up = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)

    def forward(self, frame, memory):
        keep, value = self.gate(torch.cat([F.silu(self.norm(self.down(frame))), memory], 1)).chunk(2, 1)
        new = keep.sigmoid() * memory + value.tanh()
        return {"clean": frame + F.pixel_shuffle(self.up(torch.cat([new, memory], 1)), 2), "kept": new}


def test_a_recurrent_module_has_pytorchs_gradients():
    module, frames, start = Recurrent(), torch.randn(2, 3, 2, 8, 6, requires_grad=True), torch.randn(2, 4, 4, 3)
    imported = import_module(module, (frames[:, 0], start), state={"memory": "kept"})
    assert module.training and imported.network.name == "Recurrent"
    outputs, weight = {"kept": start}, torch.randn(2, 2, 8, 6)
    for t in range(3):
        outputs = module(frames[:, t], outputs["kept"])
    outputs["clean"].backward(weight)

    net = napc.compile(imported.spec, weights=imported.weights, backend="cpu")
    found, pullback = net.vjp({"frame": frames.detach().numpy(), "memory": start.numpy()})
    of_parameters, of_inputs = pullback({"clean": weight.numpy()})
    np.testing.assert_allclose(found["clean"], outputs["clean"].detach(), atol=1e-5)
    np.testing.assert_allclose(of_inputs["frame"], frames.grad, atol=1e-4)
    # A module that holds the gradients imports as them, in napc's arrangement.
    holder = copy.deepcopy(module)
    holder.load_state_dict({name: parameter.grad for name, parameter in module.named_parameters()})
    expected = import_module(holder, (frames[:, 0], start), state={"memory": 1}).weights
    assert expected.keys() == of_parameters.keys()
    for name in expected:
        np.testing.assert_allclose(of_parameters[name], expected[name], atol=1e-4, err_msg=name)


class Swap(nn.Module):
    def forward(self, a, b):
        return b * 2, a + 1, a


def test_a_state_is_read_as_it_was_before_the_step():
    ones = torch.ones(1, 2, 3, 4)
    imported = import_module(Swap(), (ones, ones + 1), outputs=["c", "d", "old"], state={"a": "c", "b": "d"}, steps=3)
    found = reference.run(imported.network, {"a": ones.numpy(), "b": 10 * ones.numpy()}, {}, 3)
    histories = {name: x[0, :, 0, 0, 0].tolist() for name, x in found.items()}
    assert histories == {"c": [20, 4, 42], "d": [2, 21, 5], "old": [1, 20, 4]}


def test_outputs_that_are_not_kept_still_carry_the_state():
    ones, options = torch.ones(1, 2, 3, 4), {"outputs": ["c", "d", "old"], "state": {"a": "c", "b": "d"}}
    imported = import_module(Swap(), (ones, ones + 1), **options, keep=["old"])
    found = reference.run(imported.network, {"a": ones.numpy(), "b": 10 * ones.numpy()}, {}, 3)
    assert {name: x[0, :, 0, 0, 0].tolist() for name, x in found.items()} == {"old": [1, 20, 4]}
    with pytest.raises(napc.ArgumentError, match='no output "olde"; did you mean "old"'):
        import_module(Swap(), (ones, ones + 1), **options, keep=["olde"])


@pytest.mark.parametrize(
    "mask", [lambda x: torch.rand_like(x[:, :1]) > 0.75, lambda x: (torch.rand(len(x), 1, *x.shape[2:]) + 0.25).floor()]
)
def test_a_random_mask_becomes_where(mask):
    imported = import_of(Block(lambda x, conv: conv(x) * mask(x), nn.Conv2d(4, 3, 1)))
    assert computed(imported)["y"]["where"] == "mask" and list(imported.network.random_inputs) == ["dice"]
    y = reference.run(imported.network, {"x": np.ones((1, 4, 100, 100))}, imported.weights, 1)["y"]
    assert np.mean(y != 0) == pytest.approx(0.25, abs=0.02)


def test_a_module_that_is_used_twice_has_its_weights_once():
    module = Block(lambda x, conv: conv(conv(x).relu()), nn.Conv2d(4, 4, 3, padding=1))
    with pytest.warns(UserWarning, match=r"each use of parts\.0\.bias is a parameter of its own"):
        imported = import_of(module)
    assert computed(imported)["y"]["projections"]["parts_0"]["weights"] == "same(full.parts_0.conv)"
    assert_agrees(imported, module, (1, 4, 5, 7))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.repeat(1, 2, 1, 1) * (x[:, :1] == x[:, :1].abs()),
        lambda x: torch.stack(x.unbind(1)[::-1], 1),
        lambda x: x.repeat_interleave(2, 1),
        lambda x: torch.cat([x, torch.ones_like(x[:, :1])], 1) + F.pad(x, (0, 0, 0, 0, 1, 0)),
        lambda x: x.flatten(2).mean(-1),
        lambda x: x.sum(1),
        lambda x: F.avg_pool2d(F.pad(x, (1, 1, 1, 1), value=-1).sigmoid(), 3, 1),
        lambda x: x.mean((2, 3), keepdim=True).expand_as(x),
    ],
)
def test_other_ways_to_move_values(function):
    assert_agrees(import_of(Block(function)), Block(function), (3, 4, 5, 7))


def test_an_open_size_is_checked_at_a_second_one():
    module = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(4, 2, 3, padding=1))
    imported = import_of(module, **OPEN_SIZE)
    assert imported.network.size == (64, 64) and "sides are multiples of 2" in imported.other_sizes
    assert not imported.network.tied
    imported = import_of(Block(lambda x: x / x.shape[2]), **OPEN_SIZE)
    assert imported.network.tied and imported.text.startswith("# The model computes with its own size")


def test_a_module_with_a_size_of_its_own_takes_no_other():
    module, x = nn.AdaptiveAvgPool2d(4), torch.rand(1, 2, 8, 8)
    imported = import_module(module, x)
    net = napc.compile(imported.spec, weights=imported.weights, backend="reference")
    np.testing.assert_allclose(net.run({"input": x.numpy()})["output"], module(x), atol=1e-6)
    with pytest.raises(napc.ArgumentError, match="8"):
        net.run({"input": np.ones((1, 2, 16, 16))})


@pytest.mark.parametrize("batch", [1, 2])
def test_a_list_of_channels_is_picked(batch):
    module = Block(lambda x: x[:, [2, 1, -4]])
    assert_agrees(import_of(module, (batch, 4, 8, 12), dynamo=True), module, (3, 4, 5, 7))


def test_a_misread_model_is_caught(monkeypatch):
    monkeypatch.setitem(elementwise.FORMULAS, "Tanh", "a")
    with pytest.raises(napc.ArgumentError, match=r'output "y" differs from ONNX Runtime.s by up to'):
        import_of(nn.Tanh())


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (nn.Conv2d(4, 4, 3), r'output "y": it has 6x10 cells where napc\'s layer has 8x12; pad each convolution'),
        (nn.Conv2d(4, 4, 3, (1, 2), 1), "its strides are 1x2"),
        (nn.Upsample(scale_factor=1.5), "it resizes 8x12 to 12x18, which is not by one whole factor"),
        (nn.UpsamplingBilinear2d(scale_factor=2), "as with align_corners or antialias; set both to False"),
        (nn.Softmax(3), "it is not over the channels of a cell"),
        (Block(lambda x: x - x.mean(0)), "it reduces neither all cells of a channel nor all channels of a cell"),
        (Block(lambda x: x + torch.arange(12.0)), "a constant that differs from cell to cell"),
        (Block(lambda x: x.flip(3)), "rearranged or padded in a way that no one border describes"),
        (Block(lambda x: torch.cat([x, x.relu()], 3)), "it puts different arrays side by side"),
        (Block(lambda x: x.transpose(2, 3)), "mixes examples, channels, rows and columns"),
        (Block(lambda x: x.int().float()), "it rounds to int32"),
        (Block(lambda x: x @ x.transpose(2, 3)), 'its input "B" is computed from the model\'s inputs'),
    ],
)
def test_a_refusal_says_why(module, reason):
    with pytest.raises(Refusal, match=reason):
        import_of(module)


def test_every_refused_node_is_named_and_no_other():
    module = nn.Sequential(Block(torch.atan), nn.Flatten(2), Block(lambda x: x.cumsum(2).relu().softmax(0).tan()))
    with pytest.raises(Refusal) as refusal:
        import_of(module)
    assert refusal.value.reasons == [
        f'{kind} "/{n}/{kind}": napc has no such operator' for n, kind in [(0, "Atan"), (2, "CumSum"), (2, "Tan")]
    ]


def test_a_refusal_names_the_module_behind_a_numbered_node():
    module = nn.Sequential(OrderedDict(up=nn.Upsample(scale_factor=2, mode="nearest-exact")))
    with pytest.raises(Refusal, match=r'GatherND "node_\w+" in up: .*"nearest-exact", use "nearest"'):
        import_module(module, torch.ones(1, 1, 4, 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"example_inputs": ()}, "the example inputs do not fit the module's forward: missing a required argument"),
        ({"example_inputs": np.ones((1, 1, 2, 2))}, "must be a tensor, or a tuple or a dict of them; got ndarray"),
        ({"outputs": ["a", "b"]}, "the module has 1 outputs, and each needs a name"),
        ({"outputs": ["input"]}, '"input" names an input and an output'),
        ({"module": Block(lambda x: None)}, "the module returns no tensor"),
        ({"state": {"input": 1}}, 'state "input": the module has no output 1, only 1'),
    ],
)
def test_arguments_that_do_not_fit_the_module(options, message):
    with pytest.raises(napc.ArgumentError, match=message):
        import_module(**{"module": nn.ReLU(), "example_inputs": torch.ones(1, 1, 2, 2)} | options)


def test_the_manual_can_be_followed(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/importing.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    write_noise("photo.jpg")
    for language, text in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page):
        if language == "python":
            exec(text, {"__name__": "manual"})
        else:
            for line in text.splitlines():
                succeed(*line.split()[1:])
    with Image.open("large.png") as picture:
        assert picture.size == (14, 10)


def test_clamp_passes_the_gradient_at_its_ends():
    """As in PyTorch. A state of zeros and a bias of zero lie exactly there."""
    x = torch.tensor([-1.0, 0, 1, 2, 3]).reshape(1, 1, 1, 5)
    imported = import_module(Block(lambda x: x.clamp(0, 2)), x)
    net = napc.compile(imported.spec, "cpu", imported.weights)
    (gradient,) = net.pullback(dict.fromkeys(net.inputs, x.numpy()), {"output": np.ones(x.shape, np.float32)})[
        1
    ].values()
    assert gradient.ravel().tolist() == [0, 1, 1, 1, 0]
