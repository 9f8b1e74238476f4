"""The profile accounts for a call's operations. No test depends on how long they take."""

import re
import sys
from pathlib import Path

import pytest
from pyramids import pyramid

from commands import succeed, write_spec
from napc.bench.timing import BenchmarkError
from napc.bench.workload import Workload
from napc.bundle.layout_file import load_layout
from napc.cli import explain_profile
from napc.spec import load_network
from napc.tuning.profile import TooSlowError
from napc.tuning.runner import Runner, on_noise
from plans import GPU, needs_gpu, one_layer

NETWORK = load_network(pyramid())
real_gpu = [*needs_gpu, pytest.mark.skipif(GPU != "cuda", reason="needs CuPy itself")]


def start(layout, workload=None, backend="cpu", network=NETWORK):
    runner = Runner(on_noise(network, workload or Workload()), backend, 2)
    return runner, runner.plan(load_layout(network, layout))


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.setattr(explain_profile, "_SECONDS", 0)
    return write_spec(tmp_path / "pyramid.yaml", pyramid())


def test_the_report_on_the_cpu(spec):
    out = succeed("explain", spec, "--profile", "--target", "cpu", "--gradient", "--threads", 1)
    figures = r"[\d.]+ [num]?s +([\d.]+)% +[\d.]+ ?[kMG]? +\d+% +(?:arithmetic|memory)"
    assert re.search(f"napc_main +{figures}", out)
    for name in ("level0.state", "level1.state error", "gradient of level0.state.lateral.weights"):
        assert re.search(rf"{figures} +{name}: \{{registers: ", out)
    assert sum(map(float, re.findall(r"s +([\d.]+)%", out.partition("Operations")[2]))) == pytest.approx(100, abs=2)


def test_ordinary_kernels_have_no_timers():
    runner, run = start({})
    assert "timer" in run.plan.source and "timer" not in runner.plan(load_layout(NETWORK), profiled=False).plan.source


def test_it_counts_the_cells_that_a_mask_leaves():
    def dense(name, source, count, **more):
        return {"name": name, "count": count, "projections": {"p": {"from": source, "window": 1}}, **more}

    mask = {"name": "mask", "projections": {"p": "image"}, "transfer": "max(x - 0.75, 0)"}
    features = mask, dense("a", "image", 6), dense("hidden", "a", 48), dense("change", "hidden", 6, where="mask")
    runner, run = start({}, network=load_network(one_layer(*features, height=100, width=200)))
    assert runner.profiled(run)().active["base.hidden"] == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(("backend", "plan"), [("cpu", "columns"), ("cuda-sim", "tiled")])
def test_a_candidate_compiles_only_what_it_changes_and_gives_the_same_results(backend, plan):
    target = backend.removesuffix("-sim")
    runner, run = start({target: {"plan": plan}}, backend=backend)
    runner.ordinary(load_layout(NETWORK, {target: {"plan": plan}}))
    runner.profiled(run)
    before, own = runner.builds.compiled, {"level1.state": {"registers": [1, 2, 1]}}
    timing = runner.profiled(runner.plan(load_layout(NETWORK, {target: {"plan": plan, "operations": own}})))()
    assert (before >= 5, runner.builds.compiled - before) == (True, 1)
    assert timing.operations["level1.state"] > 0


def test_other_results_are_noticed():
    runner, run = start({"cpu": {"plan": "columns"}})
    runner.profiled(run)
    runner.subject = runner.subject._replace(parameters={k: v + 1 for k, v in runner.subject.parameters.items()})
    with pytest.raises(BenchmarkError, match='it and the default layout differ on "out"'):
        runner.profiled(run)


def test_a_first_call_is_stopped_at_its_limit():
    runner, run = start({"cpu": {"plan": "columns"}}, Workload(64, (256, 256), steps=100_000))  # many minutes
    with pytest.raises(TooSlowError, match=r"its first call was stopped after 0\.01 s"):
        runner.profiled(run, time_limit=0.01)


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=real_gpu)])
def cupy(request, monkeypatch):
    """Between two events of the stand-in lies a millisecond."""
    if request.param == "stand-in":
        monkeypatch.syspath_prepend(Path(__file__).parents[1] / "runtime")
        from cupy_stand_in import install

        def elapsed(start, end):
            assert start.reached and end.reached
            return 1.0

        install(monkeypatch).cuda.get_elapsed_time = elapsed
        monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    return request.param


def test_the_report_on_a_gpu(cupy, spec, tmp_path):
    layout = write_spec(tmp_path / "a.yaml", {"napc": 2, "cuda": {"plan": "tiled"}})
    out = succeed("explain", spec, "--profile", "--target", "cuda", "--layout", layout)
    kernels, _, operations = out.partition("Kernels\n")[2].partition("Operations (launched apart")
    assert re.search(r"forward\d* +[\d.]+ [um]s +[\d.]+% ", kernels)
    assert re.search(r"\n +[\d.]+ [um]s +[\d.]+% .* level0.state: \{registers", operations)
    if cupy == "stand-in":
        launches = re.search(r"(\d+) launches a call", out)[1]
        assert f"A call takes {launches} ms" in out
        assert re.search(r"\n +4 ms .* level0.state: ", operations)  # a launch for each step
