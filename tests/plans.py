"""The backends and plans that tests run on."""

import os

import pytest

import napc
from napc.schedule.layout import Layout, TargetLayout
from napc_runtime import simulator
from napc_runtime.devices import open_device

# Set to cuda-sim, this rehearses the GPU tests on a machine without one.
GPU = os.environ.get("NAPC_TEST_GPU_BACKEND", "cuda")


def _why_no_gpu():
    try:
        open_device(GPU, None)
    except napc.BackendError as error:
        return str(error)
    return None


NO_GPU = _why_no_gpu()
needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(NO_GPU is not None, reason=f"needs a GPU: {NO_GPU}")]

CPU_PLANS = [("cpu", "columns"), ("cpu", "examples")]
SIM_PLANS = [("cuda-sim", "tiled"), ("cuda-sim", "resident")]
GPU_PLANS = [pytest.param(GPU, plan, marks=needs_gpu, id=f"gpu-{plan}") for plan in ("tiled", "resident")]
BACKENDS = ["cpu", "cuda-sim", pytest.param(GPU, marks=needs_gpu, id="gpu")]


def compile_plan(spec, backend, plan=None, history=None, **options):
    own = {"cpu" if backend == "cpu" else "cuda": TargetLayout(plan)}
    return napc.compile(spec, backend, layout=Layout(**own, history=history), **options)


def plant(monkeypatch, old, new):
    """Changes the source that the simulator builds."""
    build = simulator.Module.__init__

    def changed(module, source):
        assert old in source
        build(module, source.replace(old, new))

    monkeypatch.setattr(simulator.Module, "__init__", changed)


def one_layer(*features, height=4, width=4, steps=1, outputs=None, **top):
    """A spec with the input `image` and these features, the last of which is the output `out`."""
    return {
        "napc": 1,
        "size": {"height": height, "width": width},
        "steps": steps,
        "layers": [{"name": "base", "features": [{"name": "image", "input": True}, *features]}],
        "outputs": outputs or {"out": f"base.{features[-1]['name']}"},
        **top,
    }
