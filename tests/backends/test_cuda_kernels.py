"""What can be shown about the CUDA kernels without a GPU: by the compiler, and by the simulator."""

import ctypes
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import napc
from benchmarks import kernels
from benchmarks.workloads import TEN
from cases import load_case, relative_error
from napc.schedule.cuda.machine import CARDS
from napc.schedule.layout import Layout
from napc.spec import load_network
from napc.tuning import nvrtc
from napc.tuning.explain import kernels_of, plan_call
from napc_runtime import simulator
from plans import compile_plan, plant

SHIPPED = sorted(path.stem for path in (Path(__file__).parents[2] / "specs").glob("*.yaml"))
SHARED_LIMITS = {"sm_75": 64 << 10, "sm_90": 227 << 10, "sm_120": 99 << 10}


class Recorder:
    """Stands in for the simulator's modules, and notes what would be launched."""

    def __init__(self, monkeypatch, shared_limit=227 << 10):
        self.sources, self.launches = [], []
        monkeypatch.setattr("napc_runtime.devices.Simulated.load", lambda _, source, shared: self.load(source))
        facts = {"processors": 132, "shared_limit": shared_limit}
        monkeypatch.setattr("napc_runtime.devices.Simulated.facts", lambda _: facts)

    def load(self, source):
        self.sources.append(source)
        return lambda kernel, blocks, threads, shared, call: self.launches.append((kernel, shared))


def zeros(net, described, batch, enlarged=1):
    def shape(entry):
        return [-(-enlarged * side // entry["scale"]) if entry["scale"] else 1 for side in net.size]

    return {name: np.zeros((batch, e["channels"], *shape(e)), np.float32) for name, e in described.items()}


@pytest.mark.parametrize("arch", SHARED_LIMITS)
@pytest.mark.parametrize("name", SHIPPED)
def test_the_plans_for_a_card_fit_it_and_build_without_spills_or_doubles(name, arch, monkeypatch):
    pytest.importorskip("cupy", reason="NVRTC is reached through CuPy")
    recorder, net = Recorder(monkeypatch, SHARED_LIMITS[arch]), napc.compile(name, "cuda-sim")
    net.run(zeros(net, net.inputs, 1))
    if arch == "sm_90" and not net.bundle.manifest["tied"]:
        net.run(zeros(net, net.inputs, 1, enlarged=3))
    if net.parameters and "rule" not in load_network(name).train:
        net.loss_and_grad(zeros(net, net.inputs, 16), zeros(net, net.outputs, 16))
    assert max(shared for _, shared in recorder.launches) <= SHARED_LIMITS[arch]
    for source in recorder.sources:
        compiled = nvrtc.compile_cuda(source, arch)
        assert not compiled.double_precision
        assert {kernel: r for kernel, r in compiled.kernels.items() if r.spill_bytes or r.stack_bytes} == {}


def test_the_trace_finds_the_products_of_a_batch_and_little_else():
    pytest.importorskip("cupy", reason="NVRTC is reached through CuPy")
    case = next(case for case in TEN if case.title == "data_matrix, gradient of 16")
    found = kernels.Inspection(load_network(case.spec), case.workload)
    products = sum(kernel.cost.flops for kernel in found.kernels) / 2
    assert 0.95 < 32 * sum(launch.trace.executed["FFMA"] for launch in found.launches) / products < 1.25
    assert min(found.share("FFMA"), found.share("FFMA", of_weights=True)) > 0.55
    assert found.fewest_blocks >= 132


def test_contrast_norm_at_1080p_stores_no_energy():
    card = CARDS["sm_90"]
    run = plan_call(load_network("contrast_norm"), Layout(), TEN[1].workload, "cuda", card.facts(), card.memory)
    stored = {tensor.name: tensor.grid.scale for tensor in run.plan.schedule.buffers}
    assert not [name for name in stored if "energy" in name]
    assert stored["level0.smoothed"] == 2  # the sums of its 2x2 cells alone
    assert sum(kernel.cost.bytes for kernel in kernels_of(run)) < 1.1e9


def test_contrast_norm_takes_35_launches_at_most(monkeypatch):
    recorder, net = Recorder(monkeypatch), napc.compile("contrast_norm", "cuda-sim")
    net.run(zeros(net, net.inputs, 1))
    assert 30 <= len(recorder.launches) <= 35


def test_a_resident_pass_is_one_launch_and_its_gradient_three(monkeypatch):
    recorder, net = Recorder(monkeypatch), napc.compile("reconstruction", "cuda-sim")
    net.run(zeros(net, net.inputs, 256))
    net.loss_and_grad(zeros(net, net.inputs, 256), zeros(net, net.outputs, 256))
    assert [kernel for kernel, _ in recorder.launches] == ["resident", "resident", "weight_gradients", "napc_reduce"]


@pytest.mark.parametrize(("name", "plan"), [("reconstruction", "resident"), ("contrast_norm", "tiled")])
def test_a_planted_missing_barrier_fails(name, plan, monkeypatch):
    plant(monkeypatch, "__syncthreads();", "")
    case = load_case(name)
    outputs = compile_plan(case.spec, "cuda-sim", plan, weights=case.parameters).run(case.inputs, every_step=True)
    assert not all(relative_error(outputs[key], expected) < 1e-4 for key, expected in case.outputs.items())


def sanitized(*cases, old="", new=""):
    program = f"""
from cases import load_case, relative_error
from plans import compile_plan
from napc_runtime import simulator
build = simulator.Module.__init__
simulator.Module.__init__ = lambda module, source: build(module, source.replace({old!r}, {new!r}))
for name, plan in {cases!r}:
    case = load_case(name)
    net = compile_plan(case.spec, "cuda-sim", plan, weights=case.parameters)
    outputs, pullback = net.vjp(case.inputs, every_step=True)
    assert all(relative_error(outputs[key], expected) < 1e-4 for key, expected in case.outputs.items())
    pullback(outputs)
"""
    return run_sanitized(program)


def run_sanitized(program):
    options = {"env": simulator.sanitizer_environment(), "cwd": Path(__file__).parents[1]}
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, **options)


def test_regions_and_computed_halos_are_clean_under_the_sanitizers():
    done = run_sanitized("""
import numpy as np
from plans import compile_plan
automaton = compile_plan("growing_nca", "cuda-sim", "tiled")
automaton.loss_and_grad({"seed": np.ones((2, 16, 7, 11), "f")}, {"picture": np.ones((2, 4, 7, 11), "f")}, steps=2)
compile_plan("contrast_norm", "cuda-sim", "tiled").run({"image": np.ones((75, 141), "f")}, steps=2)
""")
    assert done.returncode == 0, done.stderr


def test_the_kernels_are_clean_under_the_sanitizers():
    done = sanitized(("super_resolution", "tiled"), ("ratios", "resident"), ("stencils", "tiled"))
    assert done.returncode == 0, done.stderr


def test_a_planted_overrun_fails_under_the_sanitizers():
    done = sanitized(("stencils", "tiled"), old="(call->input0, ", new="(call->input0 + 1, ")
    assert "heap-buffer-overflow" in done.stderr


TRACE = """
#include <map>
#include <set>
#include <tuple>
static std::map<std::tuple<int, int, int>, int> visits;
static std::map<std::tuple<int, int, int, int>, std::set<long>> requests;
template <class T> T traced(const T *p, int site) {
    auto &words = requests[{blockIdx.x, threadIdx.x / 32, site, visits[{blockIdx.x, threadIdx.x, site}]++}];
    for (long i = 0; i < sizeof(T) / 4; ++i) words.insert((long)p / 4 + i);
    return *p;
}
extern "C" __attribute__((visibility("default"))) void traffic(long *totals) {
    for (auto &[_, words] : requests) {
        std::set<long> sectors;
        for (long word : words) sectors.insert((word - *words.begin()) / 8);
        totals[0] += (words.size() + 7) / 8, totals[1] += sectors.size();
    }
    visits.clear(), requests.clear();
}
#undef __ldg
#define __ldg(p) traced(p, __COUNTER__)
#define napc_sim_copy(to, from, bytes, read) \\
    bytes == 16 ? (void)__ldg((const float4 *)(from)) : (void)__ldg(from), napc_sim_copy(to, from, bytes, read)
"""


@pytest.mark.parametrize("name", ["contrast_norm", "data_matrix"])
def test_a_warps_global_loads_are_coalesced(name, monkeypatch):
    """The 32-byte sectors that each load or copy of a warp spans, against the fewest that could hold its values."""
    plant(monkeypatch, "#define INLINE", TRACE + "#define INLINE")
    launch, totals = simulator.Module.launch, (ctypes.c_long * 2)()

    def counted(module, *arguments):
        launch(module, *arguments)
        module._library.traffic(totals)

    monkeypatch.setattr(simulator.Module, "launch", counted)
    compile_plan(name, "cuda-sim", "tiled").run({"image": np.zeros((32, 128), np.float32)}, steps=3)
    assert totals[0] > 1000
    assert totals[1] < 1.2 * totals[0]


def test_two_staged_windows_of_one_shape_keep_their_own_sources():
    blurs = {name: {"from": name, "weights": "binomial(5)"} for name in "ab"}
    features = [{"name": "a", "input": True}, {"name": "b", "input": True}, {"name": "sum", "projections": blurs}]
    layers, size = [{"name": "only", "features": features}], {"height": 64, "width": 64}
    spec = {"napc": 1, "size": size, "steps": 1, "layers": layers, "outputs": {"sum": "only.sum"}}
    inputs = dict(zip("ab", np.random.default_rng(0).random((2, 50, 70), np.float32), strict=True))
    found, expected = (napc.compile(spec, backend).run(inputs)["sum"] for backend in ("cuda-sim", "reference"))
    assert relative_error(found, expected) < 1e-5
