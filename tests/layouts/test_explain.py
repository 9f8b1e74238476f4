import re
import sys

import numpy as np
import pytest
import yaml
from pyramids import pyramid

import napc
from commands import call, refusal, succeed, write_spec
from napc.bench.workload import Workload
from napc.bundle.layout_file import load_layout
from napc.schedule.cuda.machine import CARDS
from napc.schedule.layout import Layout
from napc.spec import load_network
from napc.tuning.costs import Cost, costs
from napc.tuning.explain import kernels_of, plan_call
from napc_runtime.devices import Simulated
from plans import one_layer

H100 = CARDS["sm_90"]


@pytest.fixture
def spec(tmp_path):
    return write_spec(tmp_path / "pyramid.yaml", pyramid())


def planned(spec, workload, layout=None):
    network = load_network(spec)
    return plan_call(network, load_layout(network, layout), workload, "cuda", H100.facts(), H100.memory)


@pytest.mark.parametrize("layout", [{}, {"history": 3}])
def test_it_shows_the_launches_that_the_runtime_makes(layout, monkeypatch):
    launched = []
    monkeypatch.setattr(Simulated, "load", lambda *_: lambda *launch: launched.append(launch[:4]))
    net = napc.compile(pyramid(), "cuda-sim", layout=layout)
    net.loss_and_grad({"image": np.zeros((3, 1, 8, 12))}, {"out": np.zeros((3, 4, 2, 3))})
    run = planned(pyramid(), Workload(3, gradient=True), layout)
    assert run.plan.name == net.plan
    assert [launch[:4] for launch in run.launches()] == launched
    assert sum(kernel.launches for kernel in kernels_of(run)) == len(launched)


def test_costs_are_counted_for_the_steps_that_run():
    projections = {"invariant": {"from": "image", "window": 3}, "own": {"from": "f", "window": [1, 5]}}
    spec = one_layer({"name": "f", "count": 2, "projections": projections}, steps=7)
    cells = 5 * 4 * 4  # of the batch

    def cost_of(title, gradient=False, **layout):
        found = costs(planned(spec, Workload(5, gradient=gradient), {"cuda": {"plan": "tiled"}, **layout}))
        return sum((cost for operation, cost in found.items() if re.fullmatch(title, operation.title)), Cost())

    # The image's windows are summed once; the feature's own at every step, with one addition of the two.
    assert cost_of("base.f invariant.*") == Cost(cells * 2 * 9 * 2, cells * 4 * (1 + 2), cells * 2 * 9)
    # At step 1 the feature is still zero, so its window is skipped.
    step = Cost(cells * 2 * (2 * 5 * 2 + 1), cells * 4 * (2 + 2 + 2))
    first = Cost(cells * 2, cells * 4 * (2 + 2))
    assert cost_of("base.f") == first + Cost(6 * step.flops, 6 * step.bytes, 6 * cells * 2 * 5 * 2)
    assert cost_of("base.f", True, history=3).flops == 2 * first.flops + (6 + 5) * step.flops


@pytest.mark.parametrize(
    ("arch", "threads", "registers", "shared", "blocks"),
    [
        ("sm_90", 128, 32, 0, 16),  # all 2048 threads
        ("sm_90", 32, 16, 0, 32),  # all 32 blocks
        ("sm_90", 256, 65, 0, 3),  # 72 registers each leave room for 28 warps
        ("sm_90", 128, 32, 57 << 10, 3),  # four would fit, but for the reserved kibibyte
        ("sm_75", 512, 64, 64 << 10, 1),
    ],
)
def test_occupancy(arch, threads, registers, shared, blocks):
    assert CARDS[arch].blocks_at_once(threads, registers, shared) == blocks


def test_the_plan_depends_on_the_card():
    network, large = load_network(pyramid(size={"height": 80, "width": 120})), Workload(2640)
    runs = (plan_call(network, Layout(), large, "cuda", c.facts(), c.memory) for c in (H100, CARDS["sm_75"]))
    assert [run.plan.kind for run in runs] == ["resident", "tiled"]


def test_the_usual_size_may_end_within_a_cell_of_the_input():
    odd = pyramid(size={"height": 7, "width": 11})
    odd["layers"][0]["scale"] = 2
    run = planned(odd, Workload(), {"cuda": {"plan": "resident"}})
    assert (run.plan.kind, run.variables["height"], run.variables["width"]) == ("resident", 8, 12)


def test_the_report(spec):
    pytest.importorskip("cupy")
    out = succeed("explain", spec, "--batch", 264, "--arch", "sm_90")
    assert "pyramid, run 264: 8 rows by 12 columns, 4 steps\nFor sm_90" in out
    assert "1 launch a call." in out
    assert re.search(r"resident +1 +\d+ +\d+ +[\d.]+ Ki?B +\d+ +0 B +\d+% \(\d+\)\n", out)
    assert re.search(r"resident +[\d.]+ M +[\d.]+ KiB +[\d.]+ +[\d.]+ [nu]s +(memory|arithmetic)\n", out)
    assert re.search(r"level0.state\n +level0.state: \{registers: \[\d, \d, \d\].*\}  # layer level0", out)
    assert re.search(r"inputs and outputs +124 KiB", out)  # 264 x (96 + 24) floats
    assert out.endswith("~ marks an estimate, counted from the program. Nothing was run or timed.\n")


def test_without_nvrtc_the_rest_is_shown(spec, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    out = succeed("explain", spec, "--size", "640x480", "--gradient")
    assert "480 rows by 640 columns" in out and "replayed as one graph" in out and "Roofline" in out
    assert "Registers, spills and occupancy are unknown: compiling CUDA needs CuPy and NVRTC" in out


def test_the_cpu_and_the_passes(spec, tmp_path):
    layout = write_spec(tmp_path / "a.yaml", {"napc": 1, "history": 2, "cpu": {"registers": [2, 3, 1]}})
    out = succeed("explain", spec, "--target", "cpu", "--threads", 1, "--gradient", "--ir", "--layout", layout)
    assert "1 team of 1 thread. The backward pass keeps 2 steps at a time" in out
    assert "level0.state: {registers: [2, 3, 1]}" in out and "Roofline" not in out
    assert {"lower", "differentiate", "merge"} <= set(re.findall(r"(?m)^After (\w+)$", out))
    assert "for t = steps..0:" in out


def test_it_warns_as_the_runtime_would(spec, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    layout = write_spec(tmp_path / "a.yaml", {"napc": 1, "cuda": {"plan": "resident"}})
    result = call("explain", spec, "--layout", layout, "--size", "4000x4000", "--batch", 5000)
    assert result.err.startswith("warning: the layout asks for the resident plan, but this call runs run_tiled_any")
    assert "That is more than the device's 80 GiB, so the call would be refused." in result.out


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_what_it_prints_can_be_pasted_into_a_layout(spec, target, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    words = "explain", spec, "--target", target, "--gradient", "--size", "40x30"
    out = succeed(*words)
    operations = yaml.safe_load("\n".join(re.findall(r"(?m)^ +(\S.*  # layer \w+)$", out)))
    assert {"level0.state", "level1.state error", "gradient of level0.state.lateral.weights"} <= set(operations)
    own = yaml.safe_load(re.search(r"As a layout: (.*)", out)[1]) | {"operations": operations}
    again = call(*words, "--layout", write_spec(tmp_path / "a.yaml", {"napc": 2, target: own}))
    assert (again.status, again.err, again.out) == (0, "", out)


def test_writing_the_layout(spec, tmp_path):
    words, file = ("explain", spec, "--target", "cpu"), tmp_path / "own.yaml"
    out = succeed(*words, "--write-layout", file)
    assert succeed(*words, "--write-layout", file, "--layout", file).replace("_case1", "") == out
    file.write_text(edited := file.read_text() + "# mine\n")
    assert "pass --overwrite to replace it, or another --write-layout" in refusal(*words, "--write-layout", file)
    assert file.read_text() == edited


def test_it_says_which_settings_a_call_goes_without(spec, tmp_path):
    own = {"plan": "examples", "features": {"level1.state": {"winograd": True}}}
    own["operations"] = {"level0.state": {"registers": [5, 1, 1]}, "level0.state eror": {"registers": [1, 1, 1]}}
    layout = write_spec(tmp_path / "a.yaml", {"napc": 2, "cpu": own})
    assert call("explain", spec, "--target", "cpu", "--layout", layout).err.splitlines() == [
        'warning: "level0.state" cannot have the registers asked for',
        'warning: this call has no operation "level0.state eror" with sums to lay out',
        "warning: no forward operation of level1.state has the winograd asked for",
    ]


def test_bad_options(spec):
    assert "runs on this machine's own device; leave out --arch" in refusal(
        "explain", spec, "--profile", "--arch", "sm_80"
    )
    assert 'no architecture "sm_10"; choose from sm_75, sm_80' in refusal("explain", spec, "--arch", "sm_10")
    assert "'12' is not WIDTHxHEIGHT" in refusal("explain", spec, "--size", "12")
    assert "ties reconstruction to the size 28x28" in refusal("explain", "reconstruction", "--size", "9x9")
