"""Staged patches, 16-byte tiles, staged weight gradients and tensor cores, on images of several blocks."""

import numpy as np
import pytest

import napc
from cases import relative_error
from napc.bundle.choices import choices
from napc.schedule.cuda.gradients import BiasInProduct
from napc.schedule.layout import Layout
from napc.spec import load_network
from napc.tuning import nvrtc
from plans import compile_plan, one_layer, plant
from random_specs import random_case


def pyramid(border, height, width):
    """A fixed stencil, a pointwise feature, and learned windows that slide, shrink and enlarge."""
    lateral = {"lateral": {"from": "state", "window": 3}, "backward": {"from": "above.state"}}
    fine = [
        {"name": "image", "input": True},
        {"name": "blurred", "projections": {"blur": {"from": "image", "weights": "binomial(5)"}}},
        {"name": "state", "count": 2, "transfer": "tanh", "projections": {"input": {"from": "blurred"}, **lateral}},
    ]
    coarse = [{"name": "state", "count": 4, "projections": {"forward": {"from": "below.state", "window": 4}}}]
    layers = [{"name": "fine", "features": fine}, {"name": "coarse", "features": coarse}]
    size = {"height": height, "width": width}
    return {"napc": 1, "size": size, "steps": 2, "border": border, "layers": layers, "outputs": {"out": "fine.state"}}


def results(net, inputs, targets):
    return {**net.run(inputs), **net.loss_and_grad(inputs, targets)[1]}


@pytest.mark.parametrize(
    ("border", "usual", "size"),
    [("wrap", (40, 72), None), (0, (110, 131), None), ("reflect", (16, 16), (75, 141)), ("fade", (21, 38), None)],
)
def test_patches_inside_and_at_the_border_agree_with_the_cpu(border, usual, size, monkeypatch):
    network = load_network(pyramid(border, *usual))
    inputs, targets, weights = random_case(network, 0, 2, size=size)
    expected = results(napc.compile(network, "cpu", weights), inputs, targets)
    net = compile_plan(network, "cuda-sim", "tiled", weights=weights)
    for order in ("forward", "reversed"):
        monkeypatch.setenv("NAPC_SIM_ORDER", order)
        for name, found in results(net, inputs, targets).items():
            assert relative_error(found, expected[name]) < 1e-4, name


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    wait_for_copies();", "", "ends without waiting for its copies"),
        (
            "napc_sim_copy(to, from, 16,",
            "napc_sim_copy(to, from + 1, 16,",
            "16 bytes at an address that is no multiple",
        ),
    ],
)
def test_a_planted_fault_of_a_copy_fails(old, new, message, monkeypatch):
    plant(monkeypatch, old, new)
    spec = one_layer({"name": "wide", "projections": {"blur": {"from": "image", "window": 3}}}, height=64, width=64)
    with pytest.raises(napc.BackendError, match=message):
        compile_plan(spec, "cuda-sim", "tiled").run({"image": np.ones((64, 64), np.float32)})


def test_a_planted_late_wait_gives_nans(monkeypatch):
    late = "wait_for_copies();\n    __syncthreads();", "__syncthreads();\n    wait_for_copies();"
    plant(monkeypatch, *late)
    spec = one_layer({"name": "wide", "projections": {"blur": {"from": "image", "window": 3}}}, height=64, width=64)
    outputs = compile_plan(spec, "cuda-sim", "tiled").run({"image": np.ones((64, 64), np.float32)})
    assert np.isnan(outputs["out"]).any()


def wide_layers(**top):
    def layer(name, count, source, **window):
        return {"name": name, "count": count, "bias": "learn", "projections": {"p": {"from": source, **window}}}

    features = layer("a", 16, "image", window=3), layer("b", 32, "a", window=3), layer("c", 12, "b")
    return load_network(one_layer(*features, layer("d", 8, "c", window=3, dilation=2), height=13, width=22, **top))


@pytest.mark.parametrize("instruction", ["modelled", "shuffled"])
def test_tensor_cores_give_the_exact_result_where_bfloat16_holds_every_operand(instruction, monkeypatch):
    if instruction == "shuffled":
        plant(monkeypatch, "#if defined(NAPC_SIMULATED)\n    float c[]", "#if 0\n    float c[]")
    network, rng = wide_layers(precision="bfloat16"), np.random.default_rng(0)
    weights = {
        name: (rng.integers(-1, 2, x.shape) * (rng.random(x.shape) < 0.25)).astype(np.float32)
        for name, x in random_case(network, 0, 1)[2].items()
    }
    inputs = {"image": rng.integers(0, 2, (2, 1, 13, 22)).astype(np.float32)}
    net = compile_plan(network, "cuda-sim", "tiled", weights=weights)
    found = net.run(inputs)["out"]
    assert net.plan == "run_tiled_usual_mma"
    assert len(np.unique(found)) > 50
    np.testing.assert_array_equal(found, napc.compile(network, "reference", weights).run(inputs)["out"])


def test_tensor_cores_round_as_bfloat16_does_and_no_more(monkeypatch):
    inputs, targets, weights = random_case(wide_layers(), 0, 2)
    expected = results(napc.compile(wide_layers(), "cpu", weights), inputs, targets)
    net = compile_plan(wide_layers(precision="bfloat16"), "cuda-sim", "tiled", weights=weights)
    for order in ("forward", "reversed"):
        monkeypatch.setenv("NAPC_SIM_ORDER", order)
        errors = [relative_error(found, expected[name]) for name, found in results(net, inputs, targets).items()]
        assert 1e-4 < max(errors) < 2e-2


def test_a_card_before_sm_80_gets_plain_arithmetic(monkeypatch):
    facts = {"processors": 40, "shared_limit": 96 << 10}
    monkeypatch.setattr("napc_runtime.devices.Simulated.facts", lambda _: facts)
    inputs, _, weights = random_case(wide_layers(), 0, 1)
    net = compile_plan(wide_layers(precision="bfloat16"), "cuda-sim", "tiled", weights=weights)
    expected = napc.compile(wide_layers(), "reference", weights).run(inputs)["out"]
    assert relative_error(net.run(inputs)["out"], expected) < 1e-5


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_120"])
def test_bfloat16_kernels_use_tensor_cores_and_asynchronous_copies_from_sm_80_on(arch):
    pytest.importorskip("cupy", reason="NVRTC is reached through CuPy")
    plans = choices(wide_layers(precision="bfloat16"), Layout())
    compiled = nvrtc.compile_cuda(next(plan.source for plan in plans if plan.name == "run_tiled_usual_mma"), arch)
    code = "".join(nvrtc.disassemble(compiled.cubin).values())
    assert ("HMMA.16816.F32.BF16" in code) == ("LDGSTS" in code) == (arch != "sm_75")
    assert not any(used.spill_bytes for used in compiled.kernels.values())


def normalised(border):
    """A recurrent state, whose square goes through two stencils."""
    blurs = {"wide": {"from": "square", "weights": "binomial(5)"}, "slope": {"from": "square", "weights": "sobel(0)"}}
    features = [
        {
            "name": "square",
            "count": 2,
            "combine": "(s + i) * (s + i) + 0.5",
            "projections": {"s": "state", "i": "image"},
        },
        {"name": "state", "count": 2, "combine": "tanh(s + 0.3 * wide - 0.1 * slope)", "projections": {"s": "state"}},
    ]
    features[1]["projections"] |= {name: {**blur, "channelwise": True} for name, blur in blurs.items()}
    return load_network(one_layer(*features, height=64, width=64, steps=3, border=border))


@pytest.mark.parametrize("border", [0.25, "wrap", "symmetric"])
def test_a_pointwise_source_is_computed_in_the_blocks_of_its_stencils(border, monkeypatch):
    network = normalised(border)
    net = compile_plan(network, "cuda-sim", "tiled")
    schedule = next(plan.schedule for plan in choices(network, Layout()) if plan.name == "run_tiled_any")
    assert "base.square" not in {tensor.name for tensor in schedule.buffers}
    for order, size in (("forward", (70, 201)), ("reversed", (3, 2)), ("reversed", (35, 128))):
        monkeypatch.setenv("NAPC_SIM_ORDER", order)
        inputs = random_case(network, 0, 2, size=size)[0]
        expected = napc.compile(network, "reference").run(inputs)["out"]
        assert relative_error(net.run(inputs)["out"], expected) < 1e-5
        assert net.plan == "run_tiled_any"


def test_channelwise_windows_are_staged_and_biases_share_the_staged_errors(monkeypatch):
    own = {"from": "wide", "window": 3, "channelwise": True}
    features = (
        {"name": "wide", "count": 12, "bias": "learn", "projections": {"p": {"from": "image", "window": 3}}},
        {"name": "each", "count": 12, "bias": "learn", "transfer": "tanh", "projections": {"own": own}},
        {"name": "few", "count": 3, "bias": "learn", "projections": {"p": {"from": "each", "window": 3}}},
    )
    network = load_network(one_layer(*features, height=30, width=62, border="reflect"))
    schedule = next(plan.schedule for plan in choices(network, Layout()) if plan.name == "gradient_tiled_usual")
    assert all(own.windows[0].stage for update, own in schedule.updates.items() if update.title == "base.each")
    assert sum(isinstance(own, BiasInProduct) for own in schedule.gradients.values()) == 2
    inputs, targets, weights = random_case(network, 0, 2)
    expected = results(napc.compile(network, "cpu", weights), inputs, targets)
    net = compile_plan(network, "cuda-sim", "tiled", weights=weights)
    for order in ("forward", "reversed"):
        monkeypatch.setenv("NAPC_SIM_ORDER", order)
        for name, found in results(net, inputs, targets).items():
            assert relative_error(found, expected[name]) < 1e-4, name


def test_a_product_that_runs_a_step_behind_its_block_misses_none_between_segments():
    network, layout = load_network(pyramid(0, 21, 38) | {"steps": 5}), {"history": 2, "cuda": {"plan": "tiled"}}
    schedule = next(plan.schedule for plan in choices(network, Layout()) if plan.name == "gradient_tiled_usual")
    assert any(getattr(own, "delay", 0) for own in schedule.gradients.values())
    inputs, targets, weights = random_case(network, 0, 2)
    expected = results(napc.compile(network, "cpu", weights), inputs, targets)
    for name, found in results(napc.compile(network, "cuda-sim", weights, layout=layout), inputs, targets).items():
        assert relative_error(found, expected[name]) < 1e-4, name
