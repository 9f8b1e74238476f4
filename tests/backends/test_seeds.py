"""Which random numbers a call draws, through every interface."""

import ctypes
import subprocess

import numpy as np
import pytest

import napc
from benchmarks.exported import Exported, Sizes, spans
from napc.export.c import export_c
from napc.spec import load_network
from napc_runtime import State
from plans import GPU_PLANS, compile_plan, one_layer

# The output is the image times the sum of all the dice so far.
SPEC = one_layer(
    {"name": "dice", "random": "uniform"},
    {"name": "sum", "projections": {"before": "sum", "dice": "dice"}},
    {"name": "scaled", "combine": "a * b", "projections": {"a": "sum", "b": "image"}},
    steps=6,
)
ONES = {"image": np.ones((2, 1, 4, 4), np.float32)}


def drawn(seed, steps=6):
    return napc.compile(SPEC, "reference").run(ONES, steps, seed=seed)["out"]


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-5)


# A tiled plan is recorded in its second call, and replayed from then on.
@pytest.mark.parametrize(("backend", "plan"), [("cpu", "columns"), ("cuda-sim", "tiled"), *GPU_PLANS])
def test_each_call_draws_from_its_own_seed(backend, plan):
    net = compile_plan(SPEC, backend, plan)
    for seed in (7, 8, 2**32 + 7, 9):
        close(net.run(ONES, seed=seed)["out"], drawn(seed % 2**32))
    assert not np.allclose(drawn(7), drawn(8))


def test_without_a_seed_calls_go_on_from_the_seed_of_the_network():
    net = compile_plan(SPEC, "cpu", "columns", seed=5)
    first, second = (net.run(ONES, 3)["out"] for _ in range(2))
    close(first, drawn(5, 3))
    close(first + second, drawn(5))


def test_with_one_seed_calls_and_streams_that_pass_the_state_on_equal_one_long_call():
    net = compile_plan(SPEC, "cpu", "columns")
    _, state = net.run(ONES, 2, return_state=True, seed=7)
    close(net.run(ONES, 4, state=State(dict(state), state.steps), seed=7)["out"], drawn(7))
    close(net.run(ONES, 2, state=dict(state), seed=7)["out"], 2 * drawn(7, 2))
    first, second = net.stream(seed=7), net.stream(seed=7)
    for _ in range(3):
        first.step(ONES)
    second.state = first.state
    close([second.step(ONES) for _ in range(3)][-1]["out"], drawn(7))


def test_a_pullback_draws_the_numbers_of_its_call():
    net = compile_plan(SPEC, "cpu", "columns")
    _, state = net.run(ONES, return_state=True)
    for options in ({}, {"seed": 7}, {"seed": 7, "state": state}):
        outputs, pullback = net.vjp(ONES, **options)
        net.run(ONES)
        close(pullback({"out": ONES["image"]})[1]["image"], outputs["out"])
    with pytest.raises(napc.ArgumentError, match="pass both one seed, or use vjp"):
        net.pullback(ONES, {"out": ONES["image"]})


def test_the_pytorch_module_follows_pytorchs_generator_or_its_seed():
    torch = pytest.importorskip("torch")
    from torch.utils.checkpoint import checkpoint

    module = napc.torch.Module(compile_plan(SPEC, "cpu", "columns"))
    image = torch.ones(2, 1, 4, 4, requires_grad=True)

    def call(image):
        return module({"image": image})["out"]

    for variant in (
        call,
        lambda x: checkpoint(call, x, use_reentrant=True),
        torch.compile(call, fullgraph=True, backend="aot_eager"),
    ):
        torch.manual_seed(0)
        image.grad, first, second = None, variant(image), variant(image)
        first.sum().backward()
        assert torch.allclose(image.grad, first) and not torch.allclose(first, second)
        torch.manual_seed(0)
        assert torch.equal(variant(image), first)

    _, state = module({"image": image}, 2, return_state=True, seed=7)
    close(module({"image": image}, 4, state=state, seed=7)["out"].detach(), drawn(7))
    close(module({"image": image, "dice": 2 * image})["out"].detach(), 12 * ONES["image"])


def test_the_c_interface(tmp_path):
    layout, library = {"cpu": {"plan": "columns"}}, tmp_path / "libnapc_network.so"
    files = export_c(load_network(SPEC), tmp_path, layout=layout, without=["gradient"], seed=5)
    sources = [file for file in files if file.suffix == ".c"]
    subprocess.run(["cc", "-shared", "-fPIC", "-pthread", "-Wno-psabi", *sources, "-lm", "-o", library], check=True)
    net, image = Exported(library), ONES["image"]

    def call(function, dice=None):
        out = np.empty_like(image)
        function(Sizes(2, 4, 4, 6), spans(image, dice), spans(out))
        return out

    close(call(net.run), drawn(5))
    close(call(net.run), drawn(5, 12) - drawn(5))
    close(call(net.run, 2 * image), 12 * image)
    net.set_seed(ctypes.c_uint32(7))
    close([call(net.step) for _ in range(6)][-1], drawn(7))
    net.destroy()
