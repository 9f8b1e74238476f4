"""Cost models and schedules, on small programs."""

import dataclasses
from itertools import pairwise

import numpy as np
import pytest

import napc
from cases import load_case, relative_error
from napc.bundle.choices import choices
from napc.bundle.layout_file import load_layout
from napc.ir.window import Axis
from napc.schedule.cpu import machine as cpu_machine
from napc.schedule.cuda import machine as gpu_machine
from napc.schedule.layout import Layout
from napc.schedule.tile_costs import WindowShape, choose_tile, choose_weight_tile, tile_cost
from napc.schedule.tiles import Tile
from napc.spec import load_network
from napc_runtime.cpu import Cpu
from plans import compile_plan, one_layer

CONVOLUTION = WindowShape((Axis(taps=3), Axis(taps=3)), 16, 16, channelwise=False, learned=True, has_source=True)


def plan_of(spec, name):
    return next(plan for plan in choices(load_network(spec), Layout()) if plan.name == name)


def chain(length):
    features = [
        {"name": f"f{n + 1}", "count": 2, "projections": {"p": {"from": f"f{n}", "window": 3}}} for n in range(length)
    ]
    return one_layer(
        {"name": "f0", "count": 2, "projections": {"p": {"from": "image"}}}, *features, height=40, width=40
    )


@pytest.mark.parametrize("lanes", cpu_machine.ALL_LANES)
def test_a_tile_uses_most_of_the_registers_and_no_more(lanes):
    core = cpu_machine.core("columns", lanes)
    tile = choose_tile((CONVOLUTION,), 1, 16, (64, 64), core)
    assert core.registers // 2 <= tile.channels * tile.cells < core.registers - 1
    assert core.registers // 2 <= choose_weight_tile(CONVOLUTION, core).size < core.registers - 1


def test_a_tile_that_shares_loads_costs_less():
    shared, single = (tile_cost(t, [CONVOLUTION], 1, 16, (64, 64), gpu_machine.CORE) for t in (Tile(4, 4), Tile()))
    assert shared < single / 2


def test_a_tile_that_hangs_over_the_layer_costs_more():
    core = cpu_machine.core("columns", 16)
    fitting, hanging = (tile_cost(Tile(4, rows), [CONVOLUTION], 1, 16, (5, 64), core) for rows in (5, 4))
    assert fitting < hanging


def test_a_schedule_is_a_value_that_prints():
    schedule = plan_of(chain(1), "gradient_columns_any_x16").schedule
    assert "base.f1: registers 2 x 8 x 1 sums" in str(schedule)
    assert "base.f0: hcw, 1 slot and activities if has_sequence_input, halo of [1, 1] rows" in str(schedule)
    with pytest.raises(dataclasses.FrozenInstanceError):
        schedule.lanes = 8


@pytest.mark.parametrize("name", ["gradient_examples_any_x8", "run_sweep_any_x16", "gradient_tiled_any"])
def test_updates_of_one_structure_share_a_function(name):
    short, long = (plan_of(chain(length), name).module for length in (4, 12))
    assert len(long.functions) == len(short.functions)


def test_the_levels_of_a_pyramid_share_functions():
    module = plan_of("contrast_norm", "run_columns_any_x16").module
    assert sum(function.role == "operation" for function in module.functions) < len(module.schedule.updates) / 2


@pytest.mark.parametrize("plan", ["columns", "examples"])
@pytest.mark.parametrize("lanes", cpu_machine.ALL_LANES)
@pytest.mark.parametrize("name", ["ratios", "borders"])
def test_every_vector_width(name, lanes, plan, monkeypatch):
    monkeypatch.setattr(Cpu, "facts", lambda _: {"threads": 2, "lanes": lanes, "shared_limit": 0})
    case = load_case(name)
    net = compile_plan(case.spec, "cpu", plan, weights=case.parameters)
    for key, output in net.run(case.inputs, every_step=True).items():
        assert relative_error(output, case.outputs[key]) < 1e-5
    assert net.plan.endswith(f"_x{lanes}")
    for key, gradient in net.loss_and_grad(case.inputs, case.targets)[1].items():
        assert relative_error(gradient, case.gradients[key]) < 1e-4


@pytest.mark.parametrize("shape", [(100, 65536), (65536, 100)])
def test_a_long_sum_does_not_drift(shape):
    spec = one_layer({"name": "copy", "projections": {"p": "image"}}, outputs={"mean": "top.mean"})
    mean = {"name": "mean", "projections": {"p": {"from": "base.image", "weights": "mean"}}}
    spec["layers"].append({"name": "top", "scale": "global", "features": [mean]})
    level = np.float32(230 / 255)
    assert napc.compile(spec, "cpu").run({"image": np.full(shape, level)})["mean"].item() == pytest.approx(
        level, rel=1e-5
    )


def test_a_barrier_stands_only_where_a_member_reads_anothers_rows():
    def feature(name, source, window):
        return {"name": name, "count": 3, "transfer": "tanh", "projections": {"p": {"from": source, "window": window}}}

    features = feature("a", "image", 1), feature("b", "a", [1, 3]), feature("c", "b", [3, 1])
    network = load_network(one_layer(*features))
    layout = load_layout(network, {"cpu": {"plan": "columns", "registers": [3, 1, 1], "fuse": False}})
    schedule = choices(network, layout)[0].schedule
    names = [
        [t.name for update in phase for t in update.tensors if not update.is_start] for phase in schedule.phases[0]
    ]
    assert names == [["base.image", "base.a", "base.b"], ["base.c"]]


def test_tensors_that_live_within_a_step_take_turns_in_a_buffer():
    names = ["image", "a", "b", "c", "d"]
    features = [
        {"name": name, "count": 3, "transfer": "tanh", "projections": {"p": {"from": source, "window": 3}}}
        for source, name in pairwise(names)
    ]
    features[0]["projections"]["back"] = "d"
    homes = plan_of(one_layer(*features), "run_columns_any_x16").schedule.memory.homes
    shared = {tensor.name: home.name for tensor, home in homes.items() if tensor != home}
    assert shared == {"base.c": "base.a"}
