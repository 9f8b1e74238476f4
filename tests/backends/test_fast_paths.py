"""The CPU's ways of doing less: fast convolution, lists of active cells, and sweeps in strips. Each is checked
against the plain plan, which has none of them, and against the reference."""

import random
from pathlib import Path

import numpy as np
import pytest

import napc
from cases import relative_error
from napc.bundle.dry_run import dry_run
from napc.bundle.layout_file import load_layout
from napc.spec import load_network
from napc_runtime.arguments import Sizes
from napc_runtime.cpu import Cpu
from plans import compile_plan, one_layer


def planned(spec, height, width, entry="gradient", layout=None, steps=2, threads=2):
    network, facts = load_network(spec), {"threads": threads, "lanes": 16, "shared_limit": 0, "memory": 1 << 40}
    return dry_run(network, load_layout(network, layout), "cpu", entry, Sizes(1, height, width, steps), facts)


def check(spec, plan, sizes, monkeypatch, lanes=16, gradients=True, **settings):
    monkeypatch.setattr(Cpu, "facts", lambda _: {"threads": 3, "lanes": lanes, "shared_limit": 0})
    net = napc.compile(spec, "cpu", layout={"cpu": {"plan": plan, "threads": 3, **settings}})
    plain, reference = compile_plan(spec, "cpu", "examples"), napc.compile(spec, "reference")
    for size in sizes:
        random = np.random.default_rng(0)
        inputs = {name: random.random((2, e["channels"], *size), np.float32) for name, e in net.inputs.items()}
        expected = reference.run(inputs, every_step=True)
        for name, output in net.run(inputs, every_step=True).items():
            assert relative_error(output, expected[name]) < 1e-5
        if gradients:
            found, wanted = (each.pullback(inputs, expected) for each in (net, plain))
            for name in (*wanted[0], *wanted[1]):
                assert relative_error({**found[0], **found[1]}[name], {**wanted[0], **wanted[1]}[name]) < 2e-5, name


def convolutions(border):
    def feature(name, count, **projections):
        return {"name": name, "count": count, "transfer": "tanh", "bias": "learn", "projections": projections}

    first = feature("first", 16, p={"from": "image", "window": 3})
    state = feature("state", 24, p={"from": ["first", "state"], "window": 3}, old="state")
    wide = feature("wide", 15, p={"from": "state", "window": 3, "dilation": 2}, q={"from": "first", "window": 5})
    return one_layer(first, state, wide, height=32, width=64, steps=2, border=border)


def test_wide_windows_take_the_fast_form_forward_and_back():
    schedule = planned(convolutions("zero"), 32, 64, layout={"cpu": {"winograd": True}}).plan.schedule
    assert any(own.winograd for own in planned(convolutions("zero"), 32, 64).plan.schedule.updates.values())
    for operations in (schedule.program.forward, schedule.program.backward, schedule.program.weight_gradients):
        forms = {(fast.axis.taps, fast.axis.dilation) for op in operations if (fast := schedule.of(op).winograd)}
        assert forms == {(3, 1), (3, 2), (5, 1)}


@pytest.mark.parametrize(("lanes", "border"), [(16, "zero"), (8, "reflect")])
def test_fast_convolution(lanes, border, monkeypatch):
    check(convolutions(border), "columns", [(1, 1), (9, 21), (14, 67), (31, 150)], monkeypatch, lanes, winograd=True)


def few_channels(border):
    def feature(name, count, **projections):
        return {"name": name, "count": count, "transfer": "tanh", "bias": "learn", "projections": projections}

    first = feature("first", 2, p={"from": ["image", "first"], "window": 5})
    state = feature("state", 7, p={"from": ["first", "state"], "window": 5}, q={"from": "image", "window": 3})
    last = feature("last", 4, p={"from": "state", "window": 3}, q={"from": "first", "window": 3, "dilation": 2})
    return one_layer(first, state, last, height=32, width=64, steps=3, border=border)


@pytest.mark.parametrize(("plan", "lanes", "border"), [("columns", 16, "wrap"), ("sweep", 8, "reflect")])
def test_fast_convolution_down_the_rows(plan, lanes, border, monkeypatch):
    asked = {"winograd_rows": True, "winograd": False}
    schedule = planned(few_channels(border), 32, 64, layout={"cpu": asked}).plan.schedule
    taps = {update: own.winograd_rows.axis.taps for update, own in schedule.updates.items() if own.winograd_rows}
    assert set(taps.values()) == {3, 5} and not taps.keys().isdisjoint(schedule.program.backward)
    sizes = [(1, 1), (9, 21), (14, 67), (31, 150)]
    check(few_channels(border), plan, sizes, monkeypatch, lanes, gradients=plan == "columns", **asked)


def test_fast_convolution_follows_the_weights():
    net, image = compile_plan(convolutions("zero"), "cpu", "columns"), {"image": np.ones((9, 9), np.float32)}
    before = net.run(image)["out"]
    net.parameters["base.state.p.weights"] *= -1
    expected = napc.compile(convolutions("zero"), "reference", net.parameters).run(image)["out"]
    assert relative_error(net.run(image)["out"], expected) < 1e-5 < relative_error(before, expected)


def test_a_nan_stays_in_its_example():
    image = np.ones((2, 1, 12, 12), np.float32)
    image[0, 0, 5, 5] = np.nan
    out = compile_plan(convolutions("zero"), "cpu", "columns", threads=1).run({"image": image})["out"]
    assert np.isnan(out[0]).any() and not np.isnan(out[1]).any()


def automaton(border):
    see = {"own": {"from": ["state", "slope"]}, "learned": {"from": "image", "window": 3}}
    features = [
        {"name": "dice", "input": True},
        {"name": "firing", "transfer": "x > 0.6", "projections": {"dice": "dice"}},
        {
            "name": "slope",
            "count": 5,
            "transfer": "clip(x, -0.2, 0.2)",
            "projections": {"p": {"from": "state", "channelwise": True, "weights": "sobel(0)"}},
        },
        {"name": "hidden", "count": 37, "transfer": "silu", "bias": "learn", "projections": see},
        {"name": "change", "count": 5, "where": "firing", "transfer": "tanh", "projections": {"p": {"from": "hidden"}}},
        {"name": "state", "count": 5, "projections": {"old": "state", "change": "change"}},
    ]
    return one_layer(*features, height=32, width=32, steps=3, border=border)


def test_a_masked_chain_is_computed_on_lists_and_never_kept():
    schedule = planned(automaton("zero"), 32, 32).plan.schedule
    hidden = [tensor for tensor in schedule.storage if "hidden" in tensor.name]
    assert hidden and all(tensor.grid.mask and not schedule.storage[tensor].slots.kept for tensor in hidden)
    assert [gradient.title for gradient in schedule.gradients if not gradient.mask] == ["loss"]


@pytest.mark.parametrize(("lanes", "border"), [(16, "wrap"), (4, "zero")])
def test_lists_of_active_cells(lanes, border, monkeypatch):
    check(automaton(border), "columns", [(1, 1), (5, 17), (90, 83), (2, 1500)], monkeypatch, lanes)


def test_regions_in_one_phase_each_list_their_own_cells():
    features = [
        {"name": m, "transfer": t, "projections": {"p": "image"}} for m, t in [("m", "x > 0.3"), ("n", "x < 0.6")]
    ]
    for name, mask in zip("abc", "mnm", strict=True):
        features.append({"name": f"{name}_in", "count": 32, "projections": {"p": {"from": "image", "window": 3}}})
        features.append({"name": name, "count": 2, "where": mask, "projections": {"p": {"from": f"{name}_in"}}})
    joined = {"name": "joined", "projections": {"p": {"from": ["a", "b", "c"], "window": 3}}}
    spec = one_layer(*features, joined, height=6, width=20)
    assert len({update.mask for update in planned(spec, 6, 20, "run").plan.schedule.phases[0][1]} - {None}) == 3
    image = np.random.default_rng(0).random((6, 20), np.float32)
    found = compile_plan(spec, "cpu", "columns").run({"image": image})["out"]
    assert relative_error(found, napc.compile(spec, "reference").run({"image": image})["out"]) < 1e-5


@pytest.mark.parametrize("dice", [0, 1])
def test_a_mask_of_no_cells_and_of_all(dice):
    inputs = {"image": np.ones((40, 40), np.float32), "dice": np.full((40, 40), dice, np.float32)}
    found = compile_plan(automaton("wrap"), "cpu", "columns").run(inputs)["out"]
    expected = napc.compile(automaton("wrap"), "reference").run(inputs)["out"]
    assert relative_error(found, expected) < 1e-5 and found.any() == dice


@pytest.mark.parametrize("threads", [1, 3])
def test_rows_of_zeros_are_skipped_and_change_nothing(threads):
    skipping = planned("growing_nca", 40, 37).plan.schedule.memory.zero_rows.sources
    assert {"grid.state", "grid.state error"} <= {update.title for update in skipping}
    seeds, random = np.zeros((5, 16, 40, 37), np.float32), np.random.default_rng(0)
    for example, (row, column) in enumerate([(20, 18), (0, 0), (39, 36), (9, 30)]):  # the last example stays dead
        seeds[example, 3:, row, column] = 1
    layout = {"history": 5, "cpu": {"plan": "columns", "threads": threads}}
    net = napc.compile("growing_nca", "cpu", layout=layout, threads=threads)
    plain = compile_plan("growing_nca", "cpu", "examples")
    for order in (slice(None), slice(None, None, -1)):  # so that the memory holds another call's rows and flags
        inputs = {"seed": seeds[order], "dice": random.random((5, 12, 1, 40, 37), np.float32)}
        expected, state = plain.run(inputs, every_step=True, return_state=True)
        np.testing.assert_allclose(net.run(inputs, every_step=True)["picture"], expected["picture"], atol=1e-4)
        found, wanted = (each.loss_and_grad(inputs, {"picture": seeds[:, :4]}) for each in (net, plain))
        assert relative_error(found[1].vector, wanted[1].vector) < 1e-4
        stream = net.stream()
        for t in range(12):
            stream.step({"seed": inputs["seed"], "dice": inputs["dice"][:, t]})
        np.testing.assert_allclose(stream.state["grid.state"], state["grid.state"], atol=1e-4)


@pytest.mark.parametrize("spec", [convolutions("symmetric"), automaton("edge")], ids=["convolutions", "automaton"])
def test_fast_paths_in_a_sweep(spec, monkeypatch):
    check(spec, "sweep", [(3, 5), (230, 70)], monkeypatch, gradients=False)


def two_scales():
    def state(**projections):
        return {"name": "state", "count": 2, "transfer": "tanh", "projections": projections}

    fine = state(p={"from": ["image", "noise", "state"], "window": 3}, back={"from": "above.state", "window": 3})
    spec = one_layer({"name": "noise", "random": "uniform"}, fine, height=32, width=32, steps=3, border="reflect")
    spec["layers"].append({"name": "top", "scale": 3, "features": [state(p={"from": "below.state", "window": 5})]})
    return spec | {"outputs": {"fine": "base.state", "coarse": "top.state"}}


@pytest.mark.parametrize("threads", [1, 2])
def test_strips_and_sliding_give_the_same_bits_in_less_memory(threads):
    layout, size = {"memory": "4 MB", "cpu": {"plan": "sweep"}}, (701, 1003)
    run = planned(two_scales(), *size, "run", layout, 3, threads)
    assert run.variables["strips"] > 1 and run.variables["slides"] and sum(run.buffers.values()) < 4e6
    image = {"image": np.random.default_rng(0).random(size, np.float32)}
    nets = (
        napc.compile(two_scales(), "cpu", layout=own, threads=threads) for own in (layout, {"cpu": {"plan": "sweep"}})
    )
    (found, state), (expected, whole_state) = (
        net.run(image, every_step=True, return_state=True, seed=1) for net in nets
    )
    np.testing.assert_equal((found, dict(state)), (expected, dict(whole_state)))
    plain = compile_plan(two_scales(), "cpu", "columns").run(image, every_step=True, seed=1)
    assert all(relative_error(found[name], plain[name]) < 1e-6 for name in plain)


def test_threads_take_slabs_where_the_scales_do_not_divide_each_other():
    spec, size, layout = two_scales(), (1501, 333), {"cpu": {"plan": "sweep"}}
    side = {"name": "state", "projections": {"p": {"from": "base.state", "window": 5}}}
    spec["layers"].append({"name": "side", "scale": 5, "features": [side]})
    spec["outputs"]["side"] = "side.state"
    assert planned(spec, *size, "run", layout, 3, 3).variables["slabs"] == 3
    image = {"image": np.random.default_rng(0).random((2, 1, *size), np.float32)}
    nets = (napc.compile(spec, "cpu", layout=layout, threads=threads) for threads in (1, 3))
    np.testing.assert_equal(*(net.run(image, every_step=True, seed=1) for net in nets))


def with_totals():
    """A mean and a normalisation in a row, a recurrent global feature, and outputs that need none, one or all."""
    spec = two_scales()
    base, top = spec["layers"]
    level = {"from": "whole.level", "weights": 1, "channelwise": True}
    lit = {"name": "lit", "count": 2, "normalize": {"groups": 1}, "projections": {"own": "state", "level": level}}
    base["features"].append(lit | {"combine": "own * (1 + level)"})
    mean = {"from": "top.state", "weights": "mean", "channelwise": True}
    whole = {"name": "level", "count": 2, "transfer": "tanh", "projections": {"mean": mean, "own": {"from": "level"}}}
    spec["layers"] = [base, top, {"name": "whole", "scale": "global", "features": [whole]}]
    spec["outputs"] |= {"lit": "base.lit", "level": "whole.level"}
    return spec


@pytest.mark.parametrize("frames", [(), (3,)], ids=["still", "sequence"])
def test_a_sweep_sums_whole_layers_in_passes(frames):
    layout, size = {"memory": "5 MB"}, (901, 503)
    run = planned(with_totals(), *size, "run", layout, 3)
    assert run.plan.kind == "sweep" and run.variables["strips"] > 1 and run.variables["slides"]
    image = {"image": np.random.default_rng(0).random((3, *frames, 1, *size), np.float32)}
    nets = napc.compile(with_totals(), "cpu", layout=layout, threads=2), compile_plan(with_totals(), "cpu", "columns")
    found, expected = (net.run(image, every_step=True, return_state=True, seed=1) for net in nets)
    for own, plain in zip(found, expected, strict=True):
        assert all(relative_error(own[name], plain[name]) < 1e-5 for name in plain)


def test_a_sweep_takes_the_maximum_of_a_whole_layer():
    spec = one_layer({"name": "scaled", "combine": "a / b", "projections": {"a": "image", "b": "whole.peak"}})
    peak = {"name": "peak", "projections": {"p": {"from": "base.image", "pool": "max"}}}
    spec["layers"].append({"name": "whole", "scale": "global", "features": [peak]})
    spec["order"] = ["whole", "base"]
    assert sum(planned(spec, 14000, 10000, "run").buffers.values()) < 256e6
    images = -1 - np.random.default_rng(0).random((3, 1, 131, 37), np.float32)
    images[1, 0, -1, -1], images[2, 0, 5, 5] = -0.5, np.nan
    found = napc.compile(spec, "cpu", layout={"cpu": {"plan": "sweep", "threads": 2}}).run({"image": images})["out"]
    np.testing.assert_allclose(found, images / images.max((1, 2, 3), keepdims=True), rtol=1e-6)


@pytest.mark.parametrize("spec", ["document_binarization", "contrast_norm", "video_gru"])
@pytest.mark.parametrize("size", [(4000, 6000), (14030, 9920), (300, 200_000)])
def test_a_local_network_takes_at_most_256_mb_at_any_size(spec, size):
    run = planned(spec, *size, "run", steps=load_network(spec).steps, threads=16)
    assert sum(run.buffers.values()) <= 256e6


@pytest.mark.parametrize("masked", [True, False])
def test_bfloat16_stays_close_to_float32(masked):
    spec = automaton("wrap")
    for feature in spec["layers"][0]["features"][3:]:
        feature["count"] = feature["count"] if feature["name"] == "hidden" else 9
        if not masked:
            feature.pop("where", None)
    spec["layers"][0]["features"][4]["projections"].pop("learned")
    spec["layers"][0]["features"][-1]["projections"]["input"] = "image"
    inputs = dict(zip(("image", "dice"), np.random.default_rng(0).random((2, 2, 1, 40, 70), np.float32), strict=True))
    exact, rounded = (compile_plan(spec, "cpu", "columns", precision=own) for own in ("float32", "bfloat16"))
    errors = [relative_error(rounded.run(inputs)["out"], expected := exact.run(inputs)["out"])]
    errors.append(relative_error(*(net.pullback(inputs, {"out": expected})[0].vector for net in (rounded, exact))))
    assert max(errors) < 2e-2
    assert (min(errors) > 1e-4) == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())


def test_a_layout_may_ask_for_more_bfloat16_channels_than_a_vector_has():
    hidden = {"name": "hidden", "count": 16, "projections": {"p": {"from": "image", "window": 3}}}
    spec = one_layer(hidden, {"name": "wide", "count": 24, "projections": {"p": {"from": "hidden"}}}, width=20)
    layout = {"cpu": {"plan": "columns", "features": {"base.wide": {"registers": [24, 1, 1], "bfloat16": True}}}}
    inputs = {"image": np.random.default_rng(0).random((4, 20), np.float32)}
    found = napc.compile(spec, "cpu", layout=layout, precision="bfloat16").run(inputs)["out"]
    assert relative_error(found, napc.compile(spec, "reference").run(inputs)["out"]) < 2e-2


def random_totals(seed):
    """Features that read earlier ones, a step late or not, through means, maxima, global layers and normalisations."""
    rng, layers = random.Random(seed), {"base": [{"name": "image", "input": True, "count": 2}], "top": [], "whole": []}
    made = ["base.image"]
    for number in range(7):
        layer, projections = rng.choice(list(layers)), {}
        for n, source in enumerate(rng.choices(made, k=2)):
            projections[f"p{n}"] = own = {"from": source}
            if (layer == "whole") != source.startswith("whole"):
                own |= {"channelwise": True, "weights": "mean" if layer == "whole" else 0.7}
                if layer == "whole" and n:
                    projections[f"p{n}"] = {"from": source, "pool": "max", "channelwise": True}
            elif layer != "whole":
                own["window"] = 3
        feature = {"name": f"f{number}", "count": 2, "transfer": "tanh", "bias": "learn", "projections": projections}
        if layer != "whole" and rng.random() < 0.3:
            feature["normalize"] = {"groups": rng.choice([1, 2]), "epsilon": 0.01}
        elif rng.random() < 0.3:
            projections["own"] = {"from": f"f{number}"}
        layers[layer].append(feature)
        made.append(f"{layer}.f{number}")
    scales = {"base": 1, "top": 2, "whole": "global"}
    listed = [{"name": name, "scale": scales[name], "features": own} for name, own in layers.items() if own]
    outputs = {name.partition(".")[2]: name for name in made[-3:]}
    return {"napc": 1, "size": {"height": 8, "width": 8}, "steps": 5, "layers": listed, "outputs": outputs}


@pytest.mark.parametrize("seed", range(3))
def test_random_totals_in_a_sweep(seed):
    spec = random_totals(seed)
    image = {"image": np.random.default_rng(seed).random((2, *[(), (5,)][seed % 2], 2, 131, 37), np.float32)}
    net = napc.compile(spec, "cpu", layout={"cpu": {"plan": "sweep", "threads": 2, "fuse": seed % 5 != 2}})
    expected = napc.compile(spec, "reference").run(image, every_step=True)
    for every_step in (True, False):
        for name, found in net.run(image, every_step=every_step).items():
            assert relative_error(found, expected[name] if every_step else expected[name][:, -1]) < 1e-4
