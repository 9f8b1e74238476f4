"""A plan written by hand, as docs/formats.md describes it."""

import numpy as np

from napc_runtime import Net
from napc_runtime.bundle import FORMAT, Bundle, Code

HEADER = "typedef struct { float *output0, *tensors[2]; long width, integers[2]; } Call;"
KERNELS = """
void fill(const Call *call, long thread) {
    *call->tensors[0] = call->integers[0] + call->integers[1] + !!call->tensors[1];
}
void copy(const Call *call, long thread) {
    for (long x = 0; x < call->width; ++x) call->output0[x] = call->tensors[0][x] + call->tensors[1][0];
}
"""


def test_a_launch_brings_its_own_tensors_and_integers_and_a_source_may_have_several_files():
    def launch(kernel, **arguments):
        return {"launch": kernel, "blocks": "1", "threads": "1", "shared": 0, **arguments}

    fill = launch("fill", tensors=[["row", "x"]], integers=["10 * x"])
    plan = {
        **{"pointers": ["output0"], "launch_tensors": 2, "integers": ["width"], "launch_integers": 2},
        **{"derived": [], "buffers": [["row", "4 * width"]], "zeroed": [], "shared": 0},
        "steps": [
            {"for": "x", "from": "0", "to": "width", "do": [fill]},
            launch("copy", tensors=[["row", "0"], ["row", "width - 1"]]),
        ],
    }
    manifest = {
        **{"format": FORMAT, "name": "ramp", "size": [1, 3], "tied": True, "steps": 1, "seed": 0},
        **{"inputs": [], "outputs": [{"name": "ramp", "channels": 1, "scale": 1}], "states": [], "parameters": []},
        "asked": {"resident": False, "memory": None},
        "plans": [{"name": "only", "target": "cpu", "entry": "run", "kind": "columns", "guard": "1"}],
    }
    tables = {"constants": np.zeros(1, np.float32), "gather": np.zeros(1, np.int32)}
    code = Code(plan, {"cpu/call.h": HEADER, "cpu/only.c": KERNELS}, tables)
    net = Net(Bundle(manifest, lambda *_: code, {}), "cpu", None, 1)
    assert net.run({})["ramp"].ravel().tolist() == [20, 30, 40]
