"""Generated code is kept on disk for `napc run`."""

import numpy as np
import pytest

import napc
from napc.bundle import code_cache
from napc.bundle.manifest import _Plans


def doubled(**constants):
    features = [{"name": "x", "input": True}, {"name": "y", "projections": {"in": {"from": "x", "weights": "gain"}}}]
    spec = {"napc": 1, "size": {"height": 2, "width": 2}, "steps": 1, "constants": {"gain": 2}}
    spec |= {"layers": [{"name": "a", "features": features}], "outputs": {"y": "a.y"}}
    net = napc.compile(spec, "cpu", constants=constants, cache_code=True)
    return net.run({"x": np.ones((2, 2), np.float32)})["y"].mean()


def test_code_is_generated_again_only_for_another_network_or_compiler(monkeypatch):
    assert doubled() == 2
    monkeypatch.setattr(_Plans, "code", lambda *_: 1 / 0)
    assert doubled() == 2
    with pytest.raises(ZeroDivisionError):
        doubled(gain=3)
    monkeypatch.setattr(code_cache, "_compiler_stamp", lambda: "newer")
    with pytest.raises(ZeroDivisionError):
        doubled()
