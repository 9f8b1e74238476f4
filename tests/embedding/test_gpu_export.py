"""The CUDA export on a GPU. A rehearsal builds it with nvcc too, and then runs it over the stand-in for the runtime."""

import ctypes

import numpy as np
import pytest
from motion import (
    EXAMPLES,
    PRINTED,
    SPEC,
    USUAL,
    assert_close,
    blank_outputs,
    compiled,
    expected_gradient,
    need,
    noise,
    sizes_of,
)
from test_cuda import STAND_IN, simulated

from benchmarks.exported import Exported, build, span, spans
from napc.export.c import export_c
from napc.spec import load_network
from napc_runtime import toolchain
from napc_runtime.devices import open_device
from plans import GPU, needs_gpu

pytestmark = needs_gpu
DEFAULT_STREAM = ctypes.c_void_p()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("export")


@pytest.fixture(scope="module")
def library(folder):
    need("nvcc", "cmake")
    export_c(load_network(SPEC), folder, "cuda")
    built = build(folder, f"-DCMAKE_CUDA_ARCHITECTURES={'native' if GPU == 'cuda' else '90'}")
    return built if GPU == "cuda" else simulated(folder / "simulated", load_network(SPEC))


def to_host(array):
    return array if isinstance(array, np.ndarray) else array.get()


@pytest.mark.parametrize("size", [USUAL, (70, 190)])
def test_run_and_gradient_equal_the_cpus(library, size):
    net, to_device = Exported(library), open_device(GPU, None).xp.asarray
    net.set_parameters(span(compiled("cpu").parameters.vector))
    video = noise(2, 4, 1, *size)
    outputs = {name: to_device(x) for name, x in blank_outputs(video).items()}
    target, vector = noise(*outputs["motion"].shape), to_device(np.full(9, np.nan, np.float32))
    inputs, targets = spans(to_device(video)), spans(to_device(target), None)
    net.run(sizes_of(video), inputs, spans(*outputs.values()), DEFAULT_STREAM)
    net.gradient(sizes_of(video), inputs, targets, span(None), span(vector), DEFAULT_STREAM)
    assert_close({name: to_host(x) for name, x in outputs.items()}, compiled("cpu").run({"video": video}))
    assert_close({"gradient": to_host(vector)[:-1], "loss": to_host(vector)[-1]}, expected_gradient(video, target))
    net.destroy()


def test_the_example_prints_where_the_square_is(folder, library, tmp_path):
    compiler = ["nvcc", f"-Xlinker=-rpath={library.parent}"] if GPU == "cuda" else ["gcc", f"-I{STAND_IN}"]
    toolchain.run([*compiler, f"-I{folder}", str(EXAMPLES / "video_cuda.c"), str(library), "-o", f"{tmp_path}/a"])
    assert toolchain.run([f"{tmp_path}/a"]) == PRINTED
