"""The CUDA export builds with nvcc, and its host code runs over a stand-in for the CUDA runtime. No GPU is used."""

import ctypes
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
from motion import (
    EXAMPLES,
    PRINTED,
    SPEC,
    USUAL,
    WARNINGS,
    WEIGHTS,
    assert_close,
    check_pullback,
    check_state,
    compiled,
    expected_gradient,
    gradient,
    need,
    noise,
    run,
    stacked,
    step,
)

from benchmarks.exported import Exported, ExportError, build, span
from napc.export.c import export_c
from napc.spec import load_network
from napc_runtime import toolchain

STAND_IN = Path(__file__).with_name("cuda_stand_in")
STREAM = ctypes.c_void_p(0x1234)  # the stand-in refuses work on any other


def simulated(folder, network, **options):
    """The export as a library whose kernels run in the simulator."""
    need("g++")
    sources = [*export_c(network, folder, "cuda", **options), STAND_IN / "cuda_runtime.cpp"]
    languages = {".c": "-xc", ".cu": "-xc++", ".cpp": "-xc++"}
    words = [word for file in sources if file.suffix in languages for word in (languages[file.suffix], str(file))]
    flags = ["-shared", "-fPIC", "-fno-strict-aliasing", f"-I{STAND_IN}", f"-I{files('napc_runtime')}"]
    library = folder / "libnapc_motion.so"
    toolchain.run(["g++", *flags, *words, f"-o{library}"])
    return library


def setting(net, name, kind=ctypes.c_int):
    return kind.in_dll(net.library, f"stand_in_{name}")


def opened(library):
    net = Exported(library)
    setting(net, "stream", ctypes.c_void_p).value = STREAM.value
    return net


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return simulated(tmp_path_factory.mktemp("cuda"), load_network(SPEC))


@pytest.fixture
def net(library):
    net = opened(library)
    net.set_parameters(span(compiled("cpu").parameters.vector))
    yield net
    net.destroy()
    assert setting(net, "allocations").value == 0


@pytest.mark.parametrize("size", [USUAL, (7, 19)])
def test_run_step_and_gradient_equal_the_runtime(net, size):
    video, still = noise(2, 4, 1, *size), noise(1, 1, *size)
    expected = compiled("reference").run({"video": video}, every_step=True)
    assert_close(run(net, video, STREAM, every_step=True), expected)
    assert_close(run(net, still, STREAM), compiled("reference").run({"video": still}))
    assert_close(stacked([step(net, video[:, t], STREAM) for t in range(4)]), expected)
    target = noise(*expected["motion"].shape)
    assert_close(gradient(net, video, target, STREAM), expected_gradient(video, target))


def test_state(net):
    check_state(net, STREAM)


def test_pullback(net):
    check_pullback(net, STREAM)


def test_a_call_on_another_stream_waits_for_the_launches_of_the_last(net):
    video, other = noise(1, 2, 1, 7, 19), ctypes.c_void_p(0x5678)
    run(net, video, STREAM)
    launched, setting(net, "stream", ctypes.c_void_p).value = setting(net, "launches").value, other.value
    run(net, video, other)
    assert setting(net, "awaited_launches").value == launched > 0


def test_under_a_memory_limit_the_batch_goes_in_portions_and_time_in_segments(net):
    video, target = noise(3, 30, 1, 7, 19), noise(3, 1, 4, 10)
    launches, counts = setting(net, "launches"), []
    for limit in (2**30, 80_000):
        net.limit_memory(ctypes.c_int64(limit))
        launches.value = 0
        assert_close(gradient(net, video, target, STREAM), expected_gradient(video, target))
        counts.append(launches.value)
    assert counts[1] > 3 * counts[0]


def test_a_plan_is_taken_only_where_its_shared_memory_fits(tmp_path):
    spec = tmp_path / "motion.yaml"
    spec.write_text(SPEC.read_text().replace("{height: 24, width: 32}", "{height: 64, width: 80}"))
    layout, video = {"cuda": {"plan": "resident"}}, noise(1, 2, 1, 64, 80)
    library = simulated(tmp_path, load_network(spec), weights=WEIGHTS, layout=layout, without=["gradient", "step"])
    for limit, in_one_launch in [(227 << 10, True), (48 << 10, False)]:
        net = opened(library)
        setting(net, "shared_limit").value, setting(net, "launches").value = limit, 0
        assert_close(run(net, video, STREAM), compiled("reference").run({"video": video}))
        assert (setting(net, "launches").value == 1) == in_one_launch
        net.destroy()


def test_the_runtime_s_faults_are_passed_on_and_the_net_recovers(net):
    video = noise(1, 2, 1, 7, 19)
    with pytest.raises(ExportError, match=r"^4: CUDA: invalid argument"):
        run(net, video, None)
    for name, kind, message in [
        ("device", ctypes.c_int, r"^1: this net lives on GPU 0, but GPU 1 is current; call cudaSetDevice"),
        ("largest_allocation", ctypes.c_size_t, r"^3: CUDA: out of memory"),
    ]:
        value = setting(net, name, kind)
        before, value.value = value.value, 1
        with pytest.raises(ExportError, match=message):
            run(net, np.tile(video, 2), STREAM)
        value.value = before
    assert_close(run(net, video, STREAM), compiled("reference").run({"video": video}))


def test_the_example_prints_where_the_square_is(library, tmp_path):
    example = str(EXAMPLES / "video_cuda.c")
    toolchain.run(["gcc", *WARNINGS, f"-I{STAND_IN}", f"-I{library.parent}", example, str(library), f"-o{tmp_path}/a"])
    assert toolchain.run([f"{tmp_path}/a"]) == PRINTED


def test_nvcc_builds_it_without_warnings_and_links_the_example(tmp_path):
    need("nvcc", "cmake")
    export_c(load_network(SPEC), tmp_path, "cuda")
    flags = f"-DCMAKE_C_FLAGS={' '.join(WARNINGS)}", "-DCMAKE_CUDA_FLAGS=--Werror=all-warnings -Xcompiler=-Wall,-Wextra"
    library = build(tmp_path, *flags)
    toolchain.run(["nvcc", f"-I{tmp_path}", str(EXAMPLES / "video_cuda.c"), str(library), "-o", f"{tmp_path}/a"])
    assert b"napc_motion_step" in (tmp_path / "a").read_bytes()
