"""napc doctor"""

import re
import sys

from commands import call, succeed
from napc_runtime import Net


def test_the_backends_that_need_no_gpu_work():
    out = succeed("doctor")
    assert {"cpu", "cuda-sim", "reference"} <= set(re.findall(r"(?m)^(\S+) +works", out))
    assert re.search(r"(?m)^auto +chooses (cpu|cuda)", out)


def test_each_missing_tool_comes_with_its_fix(monkeypatch, tmp_path):
    monkeypatch.setenv("NAPC_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", "absent")
    monkeypatch.setenv("CXX", "absent")
    monkeypatch.setitem(sys.modules, "cupy", None)
    status, out, _ = call("doctor")
    assert status == 1
    assert re.search(r"(?m)^cpu +does not work: .*apt install gcc", out)
    assert re.search(r"(?m)^cuda-sim +does not work: .*apt install g\+\+", out)
    assert re.search(r"(?m)^cuda +does not work: .*needs CuPy.*napc\[cuda13\]", out)
    assert re.search(r"(?m)^reference +works", out)


def test_a_backend_that_computes_something_else_does_not_work(monkeypatch):
    monkeypatch.setattr(Net, "run", lambda _, inputs: {"total": inputs["given"]})
    status, out, _ = call("doctor")
    assert status == 1 and "it computes [1.0, 2.0, 3.0] in place of [0.0, 2.0, 4.0]" in out
