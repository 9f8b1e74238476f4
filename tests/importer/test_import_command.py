"""napc import"""

from pathlib import Path

import numpy as np
import pytest

import napc
from commands import call, contents, refusal, succeed

onnx = pytest.importorskip("onnx", reason="onnx is not installed")
pytest.importorskip("onnxruntime", reason="ONNX Runtime is not installed")

from onnx import parser  # noqa: E402

# Adds half of its input to its state.
STEP = """
<ir_version: 9, opset_import: ["" : 19]>
step (float[N, 1, H, W] "input.1", float[N, 1, H, W] total) => (float[N, 1, H, W] "7")
<float[1, 1, 1, 1] "rate.weight" = {0.5}>
{
    added = Conv("input.1", "rate.weight")
    "7" = Add(added, total)
}
"""


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parser.parse_model(STEP), "step.onnx")


def test_it_writes_a_spec_and_its_weights():
    said = succeed("import", "step.onnx", "-o", "new/my net.yaml", "--state", "total=7", "--steps", 4, "--size", "6x5")
    assert "my_net: 1 layer, 3 features, 1 parameter, 4 steps, 6x5 or any other size" in said
    assert "differs from ONNX Runtime by at most" in said
    net = napc.compile("new/my net.yaml", weights="new/my net.safetensors", backend="reference")
    np.testing.assert_array_equal(net.run({"input_1": np.ones((2, 3))})["output_7"], np.full((1, 1, 2, 3), 2))


@pytest.mark.parametrize("changed", ["step.yaml", "step.safetensors"])
def test_it_replaces_only_its_own_untouched_files(changed):
    for _ in range(2):
        succeed("import", "step.onnx")
    if changed == "step.yaml":
        Path(changed).write_text(Path(changed).read_text().replace("steps: 1", "steps: 2"))
    else:
        napc.compile("step.yaml", backend="reference").save(changed)  # as training does
    before = contents(".")
    assert f"{changed} is not a file that napc wrote, or has been edited" in refusal("import", "step.onnx")
    assert contents(".") == before
    succeed("import", "step.onnx", "--overwrite")
    assert contents(".") != before


def test_an_output_with_the_name_of_an_input_is_numbered():
    model = parser.parse_model(STEP)
    model.graph.output.append(model.graph.input[1])
    onnx.save(model, "step.onnx")
    succeed("import", "step.onnx")
    assert "outputs: {output_7: full.output_7, total_2: full.total}" in Path("step.yaml").read_text()


def test_a_refusal_has_a_line_for_each_node_and_writes_nothing():
    onnx.save(
        parser.parse_model(STEP.replace("Add(added, total)", "Atan(t)").replace("added = Conv", "t = Mod")), "step.onnx"
    )
    result = call("import", "step.onnx")
    assert (result.status, result.err.splitlines()) == (
        2,
        [
            "step.onnx: napc cannot express this model:",
            '  Mod "t": napc has no such operator',
            '  Atan "7": napc has no such operator',
        ],
    )
    assert list(contents(".")) == ["step.onnx"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.onnx"], "cannot read absent.onnx: No such file"),
        (["text.onnx"], "text.onnx is no ONNX model"),
        (["cut.onnx"], "cut.onnx is no ONNX model"),
        (["empty.onnx"], "empty.onnx is no valid ONNX model"),
        (["half.onnx"], 'input "input.1" holds float16; export the model for float32'),
        (["step.onnx", "-o", "step.onnx"], "the spec is a .yaml file"),
        (["step.onnx", "--state", "total"], "is not INPUT=OUTPUT"),
        (["step.onnx", "--state", "totl=7"], 'no input "totl"; did you mean "total"?'),
        (["step.onnx", "--state", "total=8"], 'no output "8"; there is 7'),
        (["fixed.onnx", "--size", "8x8"], "the model has a size of its own; leave the size out"),
        (["step.onnx", "--steps", "3"], "without a state, each step would compute the same"),
        (["step.onnx", "--size", "total=7x5"], "5x7 cells are no whole multiple or fraction of the input's 64x64"),
    ],
)
def test_bad_input(words, message):
    Path("text.onnx").write_text("napc: 1\n")
    Path("cut.onnx").write_bytes(Path("step.onnx").read_bytes()[:90])
    Path("empty.onnx").touch()
    onnx.save(parser.parse_model(STEP.replace("float[N", "float16[N")), "half.onnx")
    onnx.save(parser.parse_model(STEP.replace("H, W", "4, 4")), "fixed.onnx")
    assert message in refusal("import", *words)
