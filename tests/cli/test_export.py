"""What napc export replaces."""

from pathlib import Path

import pytest

from commands import ADDER, refusal, succeed, write_spec


def test_a_model_replaces_its_own_earlier_file_and_no_other(tmp_path, monkeypatch):
    onnx = pytest.importorskip("onnx")
    monkeypatch.chdir(tmp_path)
    words = ("export", write_spec("adder.yaml", ADDER), "--format", "onnx", "-o", "a.onnx")
    succeed(*words), succeed(*words)
    model = onnx.load("a.onnx")
    model.producer_name = "pytorch"
    for content in (model.SerializeToString(), b"no model"):
        Path("a.onnx").write_bytes(content)
        assert "a.onnx is not a file that napc wrote" in refusal(*words)
        assert Path("a.onnx").read_bytes() == content
    succeed(*words, "--overwrite")
    assert onnx.load("a.onnx").producer_name == "napc"
